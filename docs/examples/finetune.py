"""Fine-tune a fused SmolLM2 on a text file, or on the language reference that comes with Python."""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import hp_modules

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--text", type=Path, help="a UTF-8 text file")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--seq-len", type=int, default=128)
parser.add_argument("--backend", default="auto")
args = parser.parse_args()

device = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else "cpu"
model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device)
hp_modules.fuse(model, backend=args.backend)

text = args.text.read_text(encoding="utf-8-sig") if args.text else topics["compound"]
tokens = torch.tensor(AutoTokenizer.from_pretrained(args.model)(text, verbose=False).input_ids, device=device)
if len(tokens) < 2 * args.seq_len:
    parser.error(f"the text has {len(tokens)} tokens, and two sequences need {2 * args.seq_len}")
*samples, held_out = tokens[: (args.steps + 1) * args.seq_len].unfold(0, args.seq_len, args.seq_len)[:, None]


@torch.no_grad()
def held_out_loss() -> float:
    return model.eval()(held_out, labels=held_out, skip_logits=True).loss.item()


before = held_out_loss()
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
model.train()
for step in range(args.steps):
    sample = samples[step % len(samples)]
    loss = model(sample, labels=sample, use_cache=False).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step + 1}: loss {loss.item():.3f}")
print(f"held-out loss: {before:.3f} -> {held_out_loss():.3f}")

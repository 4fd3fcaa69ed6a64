"""Fine-tune a fused model under FSDP2, on CPUs, GPUs or NPUs: `torchrun --nproc-per-node 2 fsdp2.py`."""

import argparse
import os
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer

import hp_modules

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--text", type=Path, help="a UTF-8 text file; by default, part of Python's language reference")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--seq-len", type=int, default=128)
parser.add_argument("--lr", type=float, default=5e-5)
parser.add_argument("--backend", default="auto")
parser.add_argument("--output", type=Path, help="a folder for the trained model")
args = parser.parse_args()
if "LOCAL_RANK" not in os.environ:
    parser.error("start this script with torchrun")

# torch finds torch_npu by itself where that is installed.
device = torch.accelerator.current_accelerator().type if torch.accelerator.is_available() else "cpu"
if device != "cpu":
    torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
dist.init_process_group(dist.get_default_backend_for_device(device))
rank, ranks = dist.get_rank(), dist.get_world_size()

tokenizer = AutoTokenizer.from_pretrained(args.model)
text = args.text.read_text(encoding="utf-8-sig") if args.text else topics["compound"]
tokens = torch.tensor(tokenizer(text, verbose=False).input_ids, device=device)
if len(tokens) < args.seq_len:
    parser.error(f"the text has {len(tokens)} tokens, fewer than --seq-len")
samples = tokens.unfold(0, args.seq_len, args.seq_len)[:, None]

model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).train()
hp_modules.fuse(model, backend=args.backend, quiet=rank != 0)
mesh = init_device_mesh(device, (ranks,))
policy = MixedPrecisionPolicy(torch.float32 if device == "cpu" else torch.bfloat16, reduce_dtype=torch.float32)
for unit in (*model.model.layers, model):
    fully_shard(unit, mesh=mesh, mp_policy=policy)

optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)
for step in range(args.steps):
    sample = samples[(step * ranks + rank) % len(samples)]
    loss = model(sample, labels=sample, use_cache=False).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    mean = loss.detach() / ranks
    dist.all_reduce(mean)
    if rank == 0:
        print(f"step {step + 1}: loss {mean.item():.4f}")

if args.output:
    weights = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
    if rank == 0:  # the only one to receive them
        model.save_pretrained(args.output, state_dict=weights)
        tokenizer.save_pretrained(args.output)
dist.destroy_process_group()

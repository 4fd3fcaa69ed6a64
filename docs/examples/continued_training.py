"""What attention_residuals.py and hyper_connections.py share: loading a checkpoint, and training it once rewired."""

import argparse
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import hp_modules
import hp_ops


class Branch(nn.Module):
    """What a pretrained sublayer adds to the residual stream: its norm, and then its attention or its MLP."""

    def __init__(self, norm: nn.Module, layer: nn.Module, *, attends: bool) -> None:
        super().__init__()
        self.norm, self.layer, self.attends = norm, layer, attends

    def forward(self, x: Tensor, rotary: tuple[Tensor, Tensor]) -> Any:
        """x is `[B, S, D]`, and so is the result."""
        if self.attends:
            return self.layer(self.norm(x), position_embeddings=rotary, attention_mask=None)[0]
        return self.layer(self.norm(x))


class Rewired(nn.Module):
    """The parts of a model that is built like Llama. A subclass connects its branches in `hidden_states`."""

    def __init__(self, pretrained: Any) -> None:
        super().__init__()
        decoder = pretrained.model
        self.embedding, self.rotary, self.norm = decoder.embed_tokens, decoder.rotary_emb, decoder.norm
        self.head, self.width = pretrained.lm_head, pretrained.config.hidden_size
        self.branches = nn.ModuleList()
        for layer in decoder.layers:
            self.branches.append(Branch(layer.input_layernorm, layer.self_attn, attends=True))
            self.branches.append(Branch(layer.post_attention_layernorm, layer.mlp, attends=False))

    def hidden_states(self, embedded: Tensor, rotary: tuple[Tensor, Tensor]) -> Tensor:
        """The final norm's input, `[B, S, D]`."""
        raise NotImplementedError

    def forward(self, tokens: Tensor) -> Tensor:
        """The mean loss of predicting each of the tokens, `[B, S]`, from those before it."""
        embedded = self.embedding(tokens[:, :-1])
        rotary = self.rotary(embedded, torch.arange(embedded.shape[1], device=tokens.device)[None])
        hidden = self.norm(self.hidden_states(embedded, rotary))
        return hp_ops.linear_cross_entropy(hidden, self.head.weight, tokens[:, 1:])


def train(rewire: Callable[[Any], Rewired], description: str | None) -> None:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, help="a UTF-8 text file; by default, Python's language reference")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--seq-len", type=int, default=128)
    args = parser.parse_args()

    device = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else "cpu"
    text = args.text.read_text(encoding="utf-8-sig") if args.text else topics["compound"]
    tokens = AutoTokenizer.from_pretrained(args.model)(text, verbose=False, return_tensors="pt").input_ids.to(device)
    *samples, held_out = tokens[:, : (args.steps + 1) * args.seq_len].split(args.seq_len, 1)
    if not samples or held_out.shape[1] < 2:
        parser.error(f"the text's {tokens.shape[1]} tokens make no sequence of {args.seq_len} and one to hold out")

    pretrained = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32, attn_implementation="sdpa")
    with torch.no_grad():
        print(f"held-out loss of the checkpoint: {pretrained.to(device)(held_out, labels=held_out).loss:.4f}")
    model = rewire(pretrained).to(device)
    hp_modules.fuse(model)
    with torch.no_grad():
        print(f"held-out loss once rewired: {model(held_out):.4f}")

    optimizer = torch.optim.AdamW(model.train().parameters(), lr=5e-5)
    for step in range(args.steps):
        loss = model(samples[step % len(samples)])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step + 1}: loss {loss.item():.3f}")
    with torch.no_grad():
        print(f"held-out loss once trained: {model.eval()(held_out):.4f}")

"""Dry runs of operators and of whole steps at their real sizes, in bf16. They need no device."""

import functools
import json
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hp_census._count import count_step
from hp_census._trace.costs import Cost
from hp_ops._conformance.cases import Case, Draw, Suite
from hp_ops._conformance.compare import outputs_of, with_leaves


class Model(NamedTuple):
    model_type: str
    settings: Mapping[str, Any]  # Where the published config differs from Transformers' defaults for the type.
    tokens: int = 8192


_QWEN3 = {"head_dim": 128, "num_attention_heads": 32}
MODELS = {
    "qwen3-8b": Model(
        "qwen3", _QWEN3 | {"num_hidden_layers": 36, "intermediate_size": 12288, "num_key_value_heads": 8}
    ),
    "qwen3-30b-a3b": Model("qwen3_moe", _QWEN3 | {"num_hidden_layers": 48, "norm_topk_prob": True}),
    "qwen3-next": Model("qwen3_next", {}),
    "deepseek-v4": Model("deepseek_v4", {}, tokens=4096),
}
BATCHES = ("plain", "padded", "packed")
SETUPS: dict[str, dict[str, Any]] = {"plain": {}, "checkpointed": {"recompute": "full"}, "lora": {"lora": 16}}
_PACKED_SIXTEENTHS = (5, 1, 3, 2, 4, 1)


def batch(kind: str, tokens: int) -> dict[str, Any]:
    """A model's arguments: one row; two rows, of which one ends in a quarter of padding; or six samples in one row."""
    ids = torch.full((2, tokens // 2) if kind == "padded" else (1, tokens), 5)
    inputs: dict[str, Any] = {"input_ids": ids, "labels": ids.clone(), "use_cache": False}
    if kind == "padded":
        inputs["attention_mask"] = mask = torch.ones_like(ids)
        mask[1, -tokens // 8 :] = 0
        inputs["labels"][mask == 0] = -100
    elif kind == "packed":
        positions = torch.cat([torch.arange(tokens * share // 16) for share in _PACKED_SIXTEENTHS])[None]
        inputs["position_ids"] = positions
        inputs["labels"][positions == 0] = -100
    return inputs


def step_costs(model: Model, device: str, *, plan: str, kind: str = "plain", setup: str = "plain") -> list[Cost]:
    """Forward, loss and backward. Layers of one kind are traced once."""
    options = {"device": device, "plan": plan, **SETUPS[setup]}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps({"model_type": model.model_type, **model.settings}))
        return count_step(folder, batch(kind, model.tokens), **options)


class Unfilled(Draw):
    """Floating tensors are left unfilled. Integers are drawn, since labels and boundaries decide what is launched."""

    def __init__(self) -> None:
        super().__init__(torch.bfloat16)

    def __call__(self, *shape: int, scale: float = 1.0, shift: float = 0.0, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(shape, dtype=dtype or self.dtype)


class _Call(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, **arguments: Any) -> Any:
        return self.function(**arguments)


class _Caller(nn.Module):
    """Gives the operator a module of its own, by whose name its costs are told from those of the stand-in loss."""

    def __init__(self, call: _Call) -> None:
        super().__init__()
        self.operator, self.anchor = call, nn.Parameter(torch.empty(()))

    def forward(self, **arguments: Any) -> Any:
        roots = [output for output in outputs_of(self.operator(**arguments)) if output.requires_grad]
        return self.anchor + sum((root * root).sum() for root in roots)


def operator_costs(suite: Suite, case: Case, device: str, backend: str = "auto") -> list[Cost]:
    arguments = with_leaves(case(Unfilled()), suite.constants + suite.frozen_when_huge)
    return call_costs(functools.partial(suite.function, backend=backend), arguments, device, backend)


def call_costs(
    function: Callable[..., Any], arguments: dict[str, Any], device: str, backend: str = "auto"
) -> list[Cost]:
    """Forward and backward of one call."""
    costs = count_step(_Caller(_Call(function)), arguments, device=device, backend=backend)
    return [cost for cost in costs if cost.site.module == "operator"]

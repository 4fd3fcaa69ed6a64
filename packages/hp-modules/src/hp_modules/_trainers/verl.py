"""verl. With `use_fused_kernels`, its models' forwards give the head's weight to one of two functions."""

import importlib
from types import ModuleType
from typing import Any

from torch import Tensor

import hp_ops
from hp_modules._core.guards import are_plain
from hp_modules._trainers.entry import Call, Entry
from hp_modules._trainers.operands import weight_for

_TORCH = "verl.utils.experimental.torch_functional"


def _with_entropy(call: Call, hidden: Tensor, weight: Tensor, labels: Tensor, temperature: float) -> Any:
    if not are_plain(hidden, weight, labels) or isinstance(temperature, Tensor):
        return call.stock()
    options: dict[str, Any] = {"temperature": temperature, "backend": call.backend("linear_log_probs")}
    return hp_ops.linear_log_probs(hidden, weight_for(hidden, weight), labels, return_entropy=True, **options)


def _torch_head(
    call: Call, hidden_states: Tensor, vocab_weights: Tensor, input_ids: Tensor, temperature: float, chunk_size: int
) -> Any:
    return _with_entropy(call, hidden_states, vocab_weights, input_ids, temperature)


def _triton_head(call: Call, hidden: Tensor, weight: Tensor, labels: Tensor, temperature: float) -> Any:
    return _with_entropy(call, hidden.flatten(0, -2), weight, labels.flatten().long(), temperature)


def _operands(model: Any) -> tuple[Any, ...]:
    hidden = model.base_model(model.input_ids).last_hidden_state
    return hidden, model.lm_head.weight, model.input_ids.roll(-1, -1), 0.7


def _torch_case(module: ModuleType, model: Any) -> Any:
    return module.FusedLinearForPPO().forward(*_operands(model))


def _triton_case(module: ModuleType, model: Any) -> Any:
    return module.linear_cross_entropy(*_operands(model), "none")


def _triton_reference(module: ModuleType, model: Any) -> Any:
    """verl's kernel runs on no host and overflows a 910B, so its twin in torch speaks for it."""
    return [each.flatten() for each in _torch_case(importlib.import_module(_TORCH), model)]


ENTRIES = (
    Entry("verl's torch head", _TORCH, {"FusedLinearForPPOFunction": _torch_head}, _torch_case),
    Entry(
        "verl's Triton head",
        "verl.utils.kernel.linear_cross_entropy",
        {"linear_cross_entropy": _triton_head},
        _triton_case,
        _triton_reference,
    ),
)

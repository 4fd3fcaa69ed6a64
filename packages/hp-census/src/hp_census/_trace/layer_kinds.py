"""Finds a model's layers, and tells which of them are built alike."""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

_EVERY_MODULE_HAS = frozenset(vars(nn.Module())) - {"training"} | {"_compiled_call_impl", "_is_hf_initialized"}


class Layer(NamedTuple):
    name: str
    number: int
    siblings: int  # how many layers its list has
    module: nn.Module


def find_layers(model: nn.Module, prefix: str = "") -> Iterator[Layer]:
    """The members of the outermost lists of modules."""
    if isinstance(model, nn.ModuleList | nn.Sequential) and len(model):
        for index, (name, child) in enumerate(model.named_children()):
            if isinstance(child, nn.ModuleList):
                yield from find_layers(child, f"{prefix}{name}.")
            else:
                yield Layer(prefix + name, index, len(model), child)
    else:
        for name, child in model.named_children():
            yield from find_layers(child, f"{prefix}{name}.")


def count_experts(model: nn.Module) -> int | None:
    """How many experts are stacked in one weight, if any are."""
    stacks = (weight for name, weight in model.named_parameters() if weight.dim() == 3 and "experts" in name)
    return min((weight.shape[0] for weight in stacks), default=None)


class Kinds:
    def __init__(self) -> None:
        self._configs: list[tuple[dict[str, Any], list[Any]]] = []  # the keys of each distinct one, and its lists

    def of(self, layer: Layer) -> Hashable:
        """Equal for layers that differ in nothing but their number and their weights' values."""
        parts: list[Hashable] = []
        for name, module in layer.module.named_modules():
            parts.append((name, type(module).__qualname__, len(module._forward_hooks), len(module._forward_pre_hooks)))
            parts += map(_summary, (*module._parameters.values(), *module._buffers.values()))
            for key, value in vars(module).items():
                if key == "config" and hasattr(value, "__dict__"):
                    parts.append(self._of_config(layer, vars(value)))
                elif key not in _EVERY_MODULE_HAS and not _is_number_of(layer, key, value):
                    parts.append((key, _summary(value)))
        return tuple(parts)

    def _of_config(self, layer: Layer, keys: dict[str, Any]) -> Hashable:
        """Which config it is, and this layer's entry in each list that has one for every layer."""
        for number, (known, lists) in enumerate(self._configs):
            if known is keys or known == keys:
                return number, _summary([items[layer.number] for items in lists if len(items) >= layer.siblings])
        self._configs.append((keys, [value for value in keys.values() if isinstance(value, list | tuple)]))
        return self._of_config(layer, keys)


def _summary(value: Any) -> Any:
    if value is None or isinstance(value, bool | int | str | torch.dtype):
        return value
    if isinstance(value, float):
        return value if value in (0.0, 1.0) else float  # a scale changes no size; a rate of 0 or 1 may
    if isinstance(value, Tensor):
        return value.shape, value.dtype, value.requires_grad
    if isinstance(value, list | tuple):
        return tuple(map(_summary, value))
    if isinstance(value, dict):
        return tuple((key, _summary(item)) for key, item in value.items())
    if dataclasses.is_dataclass(value) and not hasattr(value, "to_dict"):  # such as a fused module's settings
        return type(value), _summary(getattr(value, "__dict__", None))
    return type(value), getattr(value, "__qualname__", None)


def _is_number_of(layer: Layer, key: str, value: Any) -> bool:
    return type(value) is int and value == layer.number and key.endswith(("idx", "index", "layer_id", "layer_number"))


class Question(NamedTuple):
    """Something that a layer worked out from its own number, such as `% 4` or `== 0`."""

    method: str
    operands: tuple[Any, ...]
    answer: Any

    def has_same_answer(self, layer: Layer) -> bool:
        return bool(getattr(int, self.method)(layer.number, *self.operands) == self.answer)


@contextlib.contextmanager
def watching_number(layer: Layer, questions: list[Question]) -> Iterator[None]:
    """Collect the layer's questions. Indexing a list of the config is none: those entries are part of its kind."""

    def watched(name: str) -> Callable[..., Any]:
        def method(self: int, *operands: Any) -> Any:
            answer = getattr(int, name)(self, *operands)
            if answer is not NotImplemented:
                questions.append(Question(name, operands, answer))
            return answer

        return method

    names = "eq ne lt le gt ge bool hash mod floordiv add radd sub rsub mul rmul and"
    spy = type("LayerNumber", (int,), {f"__{name}__": watched(f"__{name}__") for name in names.split()})
    places = [
        (vars(module), key)
        for module in layer.module.modules()
        for key, value in vars(module).items()
        if _is_number_of(layer, key, value)
    ]
    for attributes, key in places:
        attributes[key] = spy(layer.number)
    try:
        yield
    finally:
        for attributes, key in places:
            attributes[key] = layer.number

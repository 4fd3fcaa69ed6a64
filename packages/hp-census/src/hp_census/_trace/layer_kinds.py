"""Decides when two calls of two layers allocate the same memory, so that one recording can serve both.

Three things must agree: how the layers are built (`LayerKinds`), their arguments (`call_signature`), and whatever the
forward computes from the layer's index (`LayerIndexGuard`).
"""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hp_census import _internals
from hp_census._setup.structure import Layer
from hp_census._tensors import TensorMeta
from hp_census._trace.tensor import TraceTensor, allocation_of, handle_of


class LayerKinds:
    """Gives each layer a key, its kind. Layers of one kind differ only in their index and their weights' values."""

    def __init__(self) -> None:
        self._configs: list[tuple[dict[str, Any], list[Any]]] = []  # Each distinct config's attributes, and its lists.
        # Fused layers share large records, so each is summed up once, by its id, and then goes by a number.
        # The record itself is kept so that no other gets its id.
        self._records: dict[int, tuple[object, int | None]] = {}
        self._numbers: dict[Hashable, int] = {}

    def of(self, layer: Layer) -> Hashable:
        parts: list[Hashable] = []
        for name, module in layer.module.named_modules():
            parts.append((name, type(module).__qualname__, *map(len, _internals.forward_hook_tables(module))))
            parts += (self._summary(tensor) for table in _internals.tensor_tables(module) for tensor in table.values())
            for key, value in vars(module).items():
                if key == "config" and hasattr(value, "__dict__"):
                    parts.append(self._of_config(layer, vars(value)))
                elif key not in _internals.MODULE_BOOKKEEPING and not _is_index_of(layer, key, value):
                    parts.append((key, self._summary(value)))
        return tuple(parts)

    def _of_config(self, layer: Layer, keys: dict[str, Any]) -> Hashable:
        """Identifies the config, and this layer's entry in each of its per-layer lists, such as `layer_types`."""
        for number, (known, lists) in enumerate(self._configs):
            if known is keys or known == keys:
                return number, self._summary([items[layer.number] for items in lists if len(items) >= layer.depth])
        self._configs.append((keys, [value for value in keys.values() if isinstance(value, list | tuple)]))
        return self._of_config(layer, keys)

    def _summary(self, value: Any) -> Any:
        """Reduce a module's attribute to the hashable part of it that can affect memory."""
        if value is None or isinstance(value, bool | int | str | torch.dtype):
            return value
        if isinstance(value, float):  # A scale changes no size, but a dropout rate of 0 or 1 can skip an operator.
            return value if value in (0.0, 1.0) else float
        if isinstance(value, Tensor):
            return value.shape, value.dtype, value.requires_grad
        if isinstance(value, tuple):
            return tuple(map(self._summary, value))
        if isinstance(value, list):
            return self._of_record(value, enumerate(value))
        if isinstance(value, dict):
            return self._of_record(value, value.items())
        if dataclasses.is_dataclass(value) and not hasattr(value, "to_dict"):  # A fused module's settings, no config.
            return self._of_record(value, getattr(value, "__dict__", {}).items())
        return type(value), getattr(value, "__qualname__", None)

    def _of_record(self, record: object, items: Iterable[tuple[Hashable, Any]]) -> Hashable:
        """A record may hold itself, as a file's globals do after `torch.compile`. There it has no number yet."""
        if id(record) not in self._records:
            self._records[id(record)] = record, None
            fields = tuple((key, self._summary(item)) for key, item in items)
            self._records[id(record)] = record, self._numbers.setdefault(fields, len(self._numbers))
        kind: type = type(record)
        return kind, self._records[id(record)][1]


def call_signature(value: Any) -> Any:
    """A key for a layer's arguments. Tensors go by their shape, unless a layer could branch on their known values."""
    if isinstance(value, Tensor):
        known = type(value) is TraceTensor and handle_of(value).values is not None
        allocation = allocation_of(value)
        return TensorMeta.of(value), value.requires_grad, allocation.nbytes, allocation if known else None
    if isinstance(value, list | tuple):
        return tuple(map(call_signature, value))
    if isinstance(value, dict):
        return tuple((key, call_signature(item)) for key, item in value.items())
    return value if value is None or isinstance(value, bool | int | float | str) else id(value)


def _is_index_of(layer: Layer, key: str, value: Any) -> bool:
    """Whether a module's attribute, such as `layer_idx`, holds the index of this layer."""
    return type(value) is int and value == layer.number and key.endswith(("idx", "index", "layer_id", "layer_number"))


class LayerIndexGuard(NamedTuple):
    """An operation that a recorded layer applied to its index, such as `% 4` or `== 0`, and the result.

    As with a guard of torch.compile, the recording is reused only for layers whose index gives the same result.
    """

    method: str
    operands: tuple[Any, ...]
    result: Any

    def holds_for(self, layer: Layer) -> bool:
        return bool(getattr(int, self.method)(layer.number, *self.operands) == self.result)


@contextlib.contextmanager
def recording_index_guards(layer: Layer) -> Iterator[list[LayerIndexGuard]]:
    """Swap the layer's index attributes for an int that logs its operations. Yields the list of guards that it fills.

    `config.layer_types[layer_idx]` adds no guard and needs none: that entry is already part of the layer's kind.
    """
    guards: list[LayerIndexGuard] = []

    def logged(name: str) -> Callable[..., Any]:
        def method(self: int, *operands: Any) -> Any:
            result = getattr(int, name)(self, *operands)
            if result is not NotImplemented:
                guards.append(LayerIndexGuard(name, operands, result))
            return result

        return method

    names = "eq ne lt le gt ge bool hash mod floordiv add radd sub rsub mul rmul and"
    logging_int = type("LayerIndex", (int,), {f"__{name}__": logged(f"__{name}__") for name in names.split()})
    tables = [vars(module) for module in layer.module.modules()]
    indices = [(table, key) for table in tables for key, value in table.items() if _is_index_of(layer, key, value)]
    for table, key in indices:
        table[key] = logging_int(layer.number)
    try:
        yield guards
    finally:
        for table, key in indices:
            table[key] = layer.number

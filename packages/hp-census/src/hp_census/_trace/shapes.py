"""What an operator returns, by torch's fake-tensor rules. Each rule runs once for each signature."""

import functools
import logging
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses import fake_tensor

from hp_census._errors import CensusError
from hp_census._trace.tensor import Layout, UnknownValuesError, map_leaves, tensors_in


class Argument(NamedTuple):
    """A result that is the operator's own tensor argument, perhaps resized as `out=` does."""

    position: int
    layout: Layout


class Shapes:
    def __init__(self) -> None:
        self._known: dict[Any, Any] = {}

    def infer(self, func: Any, args: Any, kwargs: Any) -> Any:
        """The operator's result, with a `Layout` for each new tensor and an `Argument` for each old one."""
        key = (func, _freeze(args), _freeze(list(kwargs.items())) if kwargs else None)
        if key not in self._known:
            self._known[key] = (
                _RULES[func.name()](*args, **kwargs) if func.name() in _RULES else _ask(func, args, kwargs)
            )
        return self._known[key]


def _freeze(values: Any) -> tuple[Any, ...]:
    return tuple(
        [
            (value.shape, value.stride(), value.dtype)
            if isinstance(value, Tensor)
            else _freeze(value)
            if isinstance(value, list | tuple)
            else (type(value), value)
            for value in values
        ]
    )


@functools.cache
def _fake_mode() -> fake_tensor.FakeTensorMode:
    mode = fake_tensor.FakeTensorMode(allow_fallback_kernels=False)
    mode.cache_enabled = False
    return mode


def _ask(func: Any, args: Any, kwargs: Any) -> Any:
    mode = _fake_mode()

    def fake(tensor: Tensor) -> Tensor:
        meta = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
        return fake_tensor.FakeTensor(mode, meta, torch.device("cpu"))

    args, kwargs = map_leaves(fake, (args, kwargs))
    positions = {id(tensor): position for position, tensor in enumerate(tensors_in((args, kwargs)))}
    log = logging.getLogger(fake_tensor.__name__)  # it prints a traceback for each error that it raises
    was_disabled, log.disabled = log.disabled, True
    try:
        with mode:
            result = func(*args, **kwargs)
    except fake_tensor.DataDependentOutputException:
        raise UnknownValuesError("it reads a tensor's values into Python") from None
    except fake_tensor.DynamicOutputShapeException:
        raise UnknownValuesError(f"the size that {func.name()} returns depends on a tensor's values") from None
    except fake_tensor.UnsupportedOperatorException:
        raise CensusError(f"{func.name()} has no shape rule; give it one with torch.library.register_fake") from None
    finally:
        log.disabled = was_disabled

    def describe(tensor: Tensor) -> Layout | Argument:
        layout = Layout.of(tensor)
        return (
            Argument(positions[id(tensor)], layout) if id(tensor) in positions and func._schema.is_mutable else layout
        )

    return map_leaves(describe, tuple(result) if isinstance(result, tuple) else result)


def _grouped_mm(
    a: Tensor, b: Tensor, offs: Tensor | None = None, bias: None = None, out_dtype: torch.dtype | None = None
) -> Layout:
    """torch's own rule takes bf16 alone, though the kernels take more. Rows are padded to 16 bytes."""
    dtype, rows, columns = out_dtype or a.dtype, a.shape[-2], b.shape[-1]
    pitch = columns + -columns % (16 // dtype.itemsize)
    if a.dim() != b.dim():
        return Layout((rows, columns), (pitch, 1), dtype)
    groups = a.shape[0] if offs is None else offs.shape[0]
    return Layout((groups, rows, columns), (rows * pitch, pitch, 1), dtype)


_RULES = {"aten::_grouped_mm": _grouped_mm}

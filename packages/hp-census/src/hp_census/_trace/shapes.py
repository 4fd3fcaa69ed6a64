"""Infers the shapes, strides and dtypes that an operator returns, by running it on torch's FakeTensors."""

import functools
import logging
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hp_census._errors import CensusError, UnknownValuesError
from hp_census._internals import GROUPED_MM, fake_tensor, schema_of
from hp_census._tensors import TensorMeta, map_leaves, tensors_in


class ReturnedInput(NamedTuple):
    """A result that is one of the operator's own inputs, perhaps resized, as with `out=`."""

    position: int  # It counts only the tensors among the arguments.
    meta: TensorMeta


class ShapeCache:
    """Running FakeTensors is slow, so it is done once for each operator and set of argument shapes."""

    def __init__(self) -> None:
        self._known: dict[Any, Any] = {}

    def infer(self, func: Any, args: Any, kwargs: Any) -> Any:
        """The operator's result, with a `TensorMeta` for each new tensor and a `ReturnedInput` for each input."""
        key = (func, _freeze(args), _freeze(list(kwargs.items())) if kwargs else None)
        if key not in self._known:
            is_grouped_mm = func.name() == GROUPED_MM
            self._known[key] = _grouped_mm(*args, **kwargs) if is_grouped_mm else _run_fake(func, args, kwargs)
        return self._known[key]


def _freeze(values: Any) -> tuple[Any, ...]:
    """A hashable key for arguments. It includes a scalar's type, because 1, 1.0 and True promote differently."""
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


def _run_fake(func: Any, args: Any, kwargs: Any) -> Any:
    mode = _fake_mode()

    def fake(tensor: Tensor) -> Tensor:
        meta = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
        return fake_tensor.FakeTensor(mode, meta, torch.device("cpu"))

    args, kwargs = map_leaves(fake, (args, kwargs))
    positions = {id(tensor): position for position, tensor in enumerate(tensors_in((args, kwargs)))}
    log = logging.getLogger(fake_tensor.__name__)  # It logs a traceback for each error that it raises.
    was_disabled, log.disabled = log.disabled, True
    try:
        with mode:
            result = func(*args, **kwargs)
    except fake_tensor.DataDependentOutputException:
        raise UnknownValuesError from None
    except fake_tensor.DynamicOutputShapeException:
        raise UnknownValuesError(f"the size that {func.name()} returns depends on a tensor's values") from None
    except fake_tensor.UnsupportedOperatorException:
        raise CensusError(f"{func.name()} has no shape rule; give it one with torch.library.register_fake") from None
    finally:
        log.disabled = was_disabled

    def describe(tensor: Tensor) -> TensorMeta | ReturnedInput:
        meta, is_input = TensorMeta.of(tensor), id(tensor) in positions and schema_of(func).is_mutable
        return ReturnedInput(positions[id(tensor)], meta) if is_input else meta

    return map_leaves(describe, tuple(result) if isinstance(result, tuple) else result)


def _grouped_mm(
    a: Tensor, b: Tensor, offs: Tensor | None = None, bias: None = None, out_dtype: torch.dtype | None = None
) -> TensorMeta:
    """The shape rule of `grouped_mm`, whose rows are padded to 16 bytes. torch's own refuses any dtype but bf16."""
    dtype, rows, columns = out_dtype or a.dtype, a.shape[-2], b.shape[-1]
    pitch = columns + -columns % (16 // dtype.itemsize)
    if a.dim() != b.dim():
        return TensorMeta((rows, columns), (pitch, 1), dtype)
    groups = a.shape[0] if offs is None else offs.shape[0]
    return TensorMeta((groups, rows, columns), (rows * pitch, pitch, 1), dtype)

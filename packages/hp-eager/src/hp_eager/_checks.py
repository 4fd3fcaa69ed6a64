"""Checks of one argument, from which each operator builds its own. Every error names its argument."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INDEX_DTYPES = (torch.int32, torch.int64)


def check_dtype(name: str, tensor: Tensor, dtypes: Sequence[torch.dtype]) -> None:
    """The argument `name` must be a tensor with one of these dtypes."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.dtype not in dtypes:
        allowed = " or ".join([str(dtype).removeprefix("torch.") for dtype in dtypes])
        raise TypeError(f"{name} must be {allowed}, not {tensor.dtype}")


def check_floating(**tensors: Tensor) -> None:
    """Each argument must be a float16, bfloat16, float32 or float64 tensor."""
    for name, tensor in tensors.items():
        check_dtype(name, tensor, FLOAT_DTYPES)


def check_same_device(**tensors: Tensor | None) -> None:
    """Each argument that is not None must be on the device of the first."""
    present = [(name, tensor) for name, tensor in tensors.items() if tensor is not None]
    first_name, first = present[0]
    for name, tensor in present[1:]:
        if tensor.device != first.device:
            raise ValueError(f"{name} is on {tensor.device}, but {first_name} is on {first.device}")


def check_shape(name: str, tensor: Tensor, expected: Sequence[int | str]) -> None:
    """`expected` has a size for each fixed axis, and a label such as "T" for each free one."""
    fits = tensor.dim() == len(expected)
    for size, wanted in zip(tensor.shape, expected, strict=False):
        fits = fits and (isinstance(wanted, str) or size == wanted)
    if not fits:
        raise ValueError(f"{name} must have shape [{', '.join(map(str, expected))}], not {list(tensor.shape)}")


def check_has_features(name: str, tensor: Tensor) -> None:
    if tensor.dim() == 0:
        raise ValueError(f"{name} must have a feature axis, but it is a scalar")


def check_has_heads(name: str, tensor: Tensor) -> None:
    """A tensor `[..., heads, features]` must have at least one of each."""
    if tensor.shape[-2] == 0 or tensor.shape[-1] == 0:
        raise ValueError(f"{name} must have at least one head and one feature, not shape {list(tensor.shape)}")


def check_square(name: str, tensor: Tensor) -> None:
    if tensor.dim() < 2 or tensor.shape[-1] != tensor.shape[-2]:
        raise ValueError(f"{name} must have shape [..., n, n], not {list(tensor.shape)}")


def check_flag(name: str, value: bool) -> None:
    if not isinstance(value, (bool, torch.SymBool)):
        raise TypeError(f"{name} must be True or False, not {type(value).__name__}")


def check_choice(name: str, value: object, choices: Sequence[object]) -> None:
    """The argument `name` must equal one of the choices."""
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def check_number(name: str, value: float, *, at_least: float = -math.inf, above: float = -math.inf) -> None:
    """The argument `name` must be a finite Python number within the bounds."""
    if isinstance(value, bool) or not isinstance(value, (int, float)):
        raise TypeError(f"{name} must be a Python number, not {type(value).__name__}")
    if not -math.inf < value < math.inf:
        raise ValueError(f"{name} must be finite, not {value}")
    if value < at_least:
        raise ValueError(f"{name} must be at least {at_least}, not {value}")
    if value <= above:
        raise ValueError(f"{name} must be above {above}, not {value}")


def check_integer(name: str, value: int, *, at_least: int | None = None) -> None:
    """The argument `name` must be a Python integer, and no less than `at_least`."""
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt)):
        raise TypeError(f"{name} must be a Python integer, not {type(value).__name__}")
    if at_least is not None and value < at_least:
        raise ValueError(f"{name} must be at least {at_least}, not {value}")

"""The references' argument checks, for code that stands in for a reference and must refuse the same input.

Each check returns None, or raises a TypeError or a ValueError that names the argument.
"""

import sys
from collections.abc import Callable

from hp_eager._checks import (
    check_choice,
    check_dtype,
    check_floating,
    check_integer,
    check_number,
    check_same_device,
    check_shape,
)  # fmt: skip
from hp_eager._values import check_group_sizes, check_indices, check_permutation

__all__ = [
    "argument_check", "check_choice", "check_dtype", "check_floating", "check_group_sizes", "check_indices",
    "check_integer", "check_number", "check_permutation", "check_same_device", "check_shape",
]  # fmt: skip


def argument_check(reference: Callable[..., object]) -> Callable[..., None]:
    """The check that `reference`, one of hp_eager's operators, makes of its arguments.

    Give the check all of the operator's arguments, by keyword. It reads shapes, dtypes and devices but no tensor's
    values, so it works on fake tensors and under `torch.compile`.
    """
    check: Callable[..., None] | None = None
    if reference.__module__.startswith("hp_eager."):
        check = getattr(sys.modules[reference.__module__], f"check_{reference.__name__}", None)
    if check is None:
        raise TypeError(f"reference must be one of hp_eager's operators, not {reference!r}")
    return check

"""What lets `torch.compile` trace the choice of a back end."""

from collections.abc import Callable
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])


def constant_when_compiled(function: _Function) -> _Function:
    """Make `torch.compile` call this function once, while it traces, and treat the result as a constant.

    `torch.compiler.assume_constant_result` does the same, but it imports Dynamo, which imports Triton.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function

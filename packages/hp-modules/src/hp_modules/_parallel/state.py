"""What `context_parallel` leaves on a decoder, and on the models around it."""

import contextlib
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import nn

_ATTRIBUTE = "_hp_context_parallel"


class OuterCall(NamedTuple):
    """The call of the language model around the decoder."""

    arguments: Mapping[str, Any]
    takes_stretch: bool  # Its fused loss can do without the whole hidden states.
    # What else the ranks must agree on, given their group and device. It runs where the host waits anyway.
    agree: Callable[[Any, Any], None] | None = None


class ContextParallel:
    """It holds no module, so a deep copy of the model is split over the same group. A pickled model is not split."""

    def __init__(self, group: Any, scheme: str, name: str) -> None:
        self.group, self.scheme = group, scheme
        self.name = name  # the decoder's, in the model
        self.tried: object = None  # the decoder's structure when the trial last passed
        self.outer: OuterCall | None = None

    @contextlib.contextmanager
    def called_from(self, outer: OuterCall) -> Iterator[None]:
        """The outermost model's call stands, because it has the caller's own arguments."""
        enclosing, self.outer = self.outer, self.outer or outer
        try:
            yield
        finally:
            self.outer = enclosing

    def __deepcopy__(self, memo: dict[int, Any]) -> "ContextParallel":
        copy = ContextParallel(self.group, self.scheme, self.name)
        copy.tried = self.tried
        return copy

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((None,), 0)


def parallel_of(module: nn.Module) -> ContextParallel | None:
    return module.__dict__.get(_ATTRIBUTE)


def set_parallel(module: nn.Module, parallel: ContextParallel | None) -> None:
    if parallel is None:
        vars(module).pop(_ATTRIBUTE, None)
    else:
        vars(module)[_ATTRIBUTE] = parallel

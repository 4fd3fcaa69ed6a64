"""Stops torch from permanently mistaking a contract for the vendor's real operator.

When an operator first reaches a dispatch mode, torch looks up its Python object in `torch.ops`, and caches the answer
for good. Inside `npu_contracts` it would find the contract, and pass that to every mode from then on, a checkpoint's
included. So each real operator is sent to a dispatch mode once before the stand-ins are installed.
"""

import contextlib
from collections.abc import Iterable
from typing import Any, NoReturn

import torch

from hp_census import _internals

_BLANKS = {"int": 0, "SymInt": 0, "float": 0.0, "number": 0, "bool": False, "str": ""}


class _ReachedError(Exception):
    pass


class _Stop(_internals.DispatchMode):
    """Ends a call as soon as it reaches the mode, before any kernel runs."""

    def __torch_dispatch__(self, *_: Any, **__: Any) -> NoReturn:
        raise _ReachedError


def pin_operators(namespace: str, names: Iterable[str]) -> None:
    """Make torch cache the Python object of each of these operators that the vendor has defined."""
    operators = getattr(torch.ops, namespace)
    for packet in filter(None, (getattr(operators, name, None) for name in names)):
        if isinstance(packet, _internals.OpOverloadPacket):
            for overload in packet.overloads():
                _pin(getattr(packet, overload))


def _pin(operator: Any) -> None:
    required = [each for each in _internals.schema_of(operator).arguments if not each.has_default_value()]
    blanks = {argument.name: _blank(argument.type) for argument in required}
    stop = _Stop()  # type: ignore[no-untyped-call]
    with _internals.below_autograd_and_views(), stop, contextlib.suppress(_ReachedError):
        operator(**blanks)


def _blank(kind: Any) -> Any:
    """Any value that a schema accepts for this type. None serves for a tensor and for anything optional."""
    return [] if isinstance(kind, torch.ListType) else _BLANKS.get(str(kind))

"""Keeps a contract from taking a real operator's place for good.

The first time that an operator reaches a dispatch mode, torch looks its Python object up in `torch.ops`, and never asks
again. Inside a block it would find the contract, and from then on hand that to every mode, a checkpoint's included.
So each real operator is shown to a mode before the stand-ins go in.
"""

import contextlib
from collections.abc import Iterable
from typing import Any, NoReturn

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_BLANKS = {"int": 0, "SymInt": 0, "float": 0.0, "number": 0, "bool": False, "str": ""}


class _ReachedError(Exception):
    pass


class _Stop(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first call imports the compiler

    def __torch_dispatch__(self, *_: Any, **__: Any) -> NoReturn:
        raise _ReachedError


def pin_operators(namespace: str, names: Iterable[str]) -> None:
    """No kernel runs."""
    operators = getattr(torch.ops, namespace)
    for packet in filter(None, (getattr(operators, name, None) for name in names)):
        if isinstance(packet, torch._ops.OpOverloadPacket):
            for overload in packet.overloads():
                _pin(getattr(packet, overload))


def _pin(operator: Any) -> None:
    required = [argument for argument in operator._schema.arguments if not argument.has_default_value()]
    blanks = {argument.name: _blank(argument.type) for argument in required}
    stop = _Stop()  # type: ignore[no-untyped-call]
    with torch._C._AutoDispatchBelowADInplaceOrView(), stop, contextlib.suppress(_ReachedError):
        operator(**blanks)


def _blank(kind: Any) -> Any:
    """None serves for a tensor and for anything optional."""
    return [] if isinstance(kind, torch.ListType) else _BLANKS.get(str(kind))

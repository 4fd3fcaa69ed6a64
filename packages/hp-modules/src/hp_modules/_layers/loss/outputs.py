"""Taking the logits out of whatever a forward has returned, and putting further results in."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from hp_modules._core.function_copy import used_globals

_FIELDS = ("scores", "log_probs", "entropy", "token_accuracy")
_EXTENDED: dict[type, type] = {}  # a class of output -> its subclass that also has those fields


def define_extended_outputs(forward: Callable[..., Any]) -> None:
    """The classes are made while fusing, because torch.compile cannot trace the making of a class."""
    from transformers.utils.generic import ModelOutput

    for kind in used_globals(forward).values():
        if isinstance(kind, type) and issubclass(kind, ModelOutput):
            _extended(kind)


def _extended(kind: type) -> type:
    """DDP and FSDP rebuild an output from its fields, so each of our results must be one."""
    if kind not in _EXTENDED:
        fields = [(name, Any, dataclasses.field(default=None)) for name in _FIELDS]
        _EXTENDED[kind] = dataclasses.make_dataclass(kind.__name__, fields, bases=(kind,))
    return _EXTENDED[kind]


def logits_in(output: Any) -> Tensor | None:
    """In a tuple only losses, which are scalars, come before the logits."""
    if isinstance(output, dict):
        return output.get("logits")
    for each in output if type(output) is tuple else ():
        if isinstance(each, Tensor) and each.dim() > 1:
            return each
    return None


def without_logits(output: Any) -> Any:
    logits = logits_in(output)
    if logits is None:
        return output
    if isinstance(output, dict):
        return type(output)(**dict(output.items(), logits=None))
    return tuple(each for each in output if each is not logits)


def with_fields(output: Any, found: Mapping[str, Any]) -> Any:
    """`output` is a ModelOutput, dict or tuple, and `found` has some of `_FIELDS`. A tuple gets them at its end."""
    found = {name: found[name] for name in _FIELDS if name in found}
    if type(output) is tuple:
        return (*output, *found.values())
    kind = _extended(type(output)) if hasattr(output, "to_tuple") else type(output)
    return kind(**dict(output.items()), **found)

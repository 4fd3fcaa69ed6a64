"""`skip_logits=True` and `return_token_accuracy=True`, applied to whatever a forward has returned."""

import dataclasses
from collections.abc import Callable
from typing import Any

from torch import Tensor

from hp_modules._core.function_copy import used_globals

_WITH_ACCURACY: dict[type, type] = {}  # a class of output -> its subclass that also has `token_accuracy`


def define_outputs_with_accuracy(forward: Callable[..., Any]) -> None:
    """The classes are made while fusing, because torch.compile cannot trace the making of a class."""
    from transformers.utils.generic import ModelOutput

    for kind in used_globals(forward).values():
        if isinstance(kind, type) and issubclass(kind, ModelOutput):
            _class_with_accuracy(kind)


def _class_with_accuracy(kind: type) -> type:
    """DDP and FSDP rebuild an output from its fields, so `token_accuracy` must be one."""
    if kind not in _WITH_ACCURACY:
        field = ("token_accuracy", Tensor | None, dataclasses.field(default=None))
        _WITH_ACCURACY[kind] = dataclasses.make_dataclass(kind.__name__, [field], bases=(kind,))
    return _WITH_ACCURACY[kind]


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


def with_accuracy(output: Any, accuracy: Tensor | None) -> Any:
    if accuracy is None or not (isinstance(output, dict) or type(output) is tuple):
        raise TypeError("return_token_accuracy needs a forward that returns its logits in a ModelOutput, dict or tuple")
    if not isinstance(output, dict):
        return (*output, accuracy)
    kind = _class_with_accuracy(type(output)) if hasattr(output, "to_tuple") else type(output)
    return kind(**dict(output.items()), token_accuracy=accuracy)

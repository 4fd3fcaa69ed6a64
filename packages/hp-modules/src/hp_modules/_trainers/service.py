"""Whose heads our operators compute. A trainer's function serves every model of its process, fused or not."""

import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

_ATTRIBUTE = "_hp_head_service"


@dataclass(eq=False)
class Service:
    """What `fuse_on_load` was asked for."""

    backend: str  # a name, or a text with one for each operator
    note: Callable[[str], None]
    has_run: bool = False  # whether one of our operators has stood in for a trainer's function

    def __deepcopy__(self, memo: dict[int, Any]) -> "Service":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle names nothing private of ours, so a stored model is as `fuse` leaves it."""
        return tuple, ()


def serve(model: nn.Module, service: Service) -> None:
    vars(model)[_ATTRIBUTE] = service


def stop_serving(module: nn.Module) -> None:
    vars(module).pop(_ATTRIBUTE, None)


def service_of(model: nn.Module) -> Service | None:
    """The model may be inside wrappers."""
    found = (vars(module).get(_ATTRIBUTE) for module in model.modules())
    return next((each for each in found if isinstance(each, Service)), None)


def model_at_work(first_argument: object) -> nn.Module | None:
    """The model of the nearest method in progress that belongs to a model or to a trainer.

    A trainer's function is often given only tensors, and a gathered weight does not tell whose it is.
    """
    if (model := _model_of(first_argument)) is not None:
        return model
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_varnames[:1] == ("self",) and (model := _model_of(frame.f_locals.get("self"))) is not None:
            return model
    return None


def _model_of(owner: object) -> nn.Module | None:
    if isinstance(owner, nn.Module):
        return owner if hasattr(type(owner), "get_output_embeddings") else None
    model = getattr(owner, "__dict__", {}).get("model")
    return model if isinstance(model, nn.Module) else None

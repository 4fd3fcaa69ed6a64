from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class LossSettings:
    loss: Callable[..., Any]  # the loss function that was recognised
    path: tuple[str, ...]  # the head's name, after that of the language model that holds it if the model has one
    passed_through: tuple[tuple[str, type], ...]  # the children that must take deferred logits: a soft cap, that model
    positions: tuple[tuple[str, int], ...]  # where `labels` and `return_dict` are among the positional arguments
    return_dict: bool | None  # the forward's default for that argument
    builds_tuple: bool  # whether the forward puts the logits in a tuple itself, under `if not return_dict:`
    forward: Callable[..., Any] = field(compare=False)  # the rewritten forward
    inner_forward: Callable[..., Any] | None = field(compare=False)  # and that of the language model inside

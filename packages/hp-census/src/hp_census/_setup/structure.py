"""Finds a model's repeated layers and its stacked experts."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor, nn


class Layer(NamedTuple):
    """A member of a `ModuleList` or `Sequential`, such as a decoder layer."""

    name: str
    number: int  # Its index in the list.
    depth: int  # The length of the list.
    module: nn.Module

    def trained_parameters(self) -> list[Tensor]:
        return [parameter for parameter in self.module.parameters() if parameter.requires_grad]


def find_layers(model: nn.Module, prefix: str = "") -> Iterator[Layer]:
    """The members of the model's outermost lists of modules. They are the units of replay, checkpointing and FSDP."""
    is_list = isinstance(model, nn.ModuleList | nn.Sequential)
    for index, (name, child) in enumerate(model.named_children()):
        if is_list and not isinstance(child, nn.ModuleList):
            yield Layer(prefix + name, index, len(model), child)  # type: ignore[arg-type]
        else:
            yield from find_layers(child, f"{prefix}{name}.")


def count_experts(model: nn.Module) -> int | None:
    """How many experts are stacked in one weight, or None if the model has no such weight.

    A module of experts declares `num_experts`, as all of Transformers' do, and has `[num_experts, ., .]` weights.
    """
    stacks = ((module, weight) for module in model.modules() for weight in module.parameters(recurse=False))
    counts = (w.shape[0] for module, w in stacks if w.dim() == 3 and w.shape[0] == getattr(module, "num_experts", None))
    return min(counts, default=None)

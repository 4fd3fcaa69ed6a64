"""Describes the weights that one rank has before FSDP shards them."""

import math
from typing import NamedTuple

from torch import nn

from hp_census._inputs.job import Job
from hp_census._inputs.layout import Layout
from hp_census._setup.lora import expert_adapter_weights
from hp_census._setup.structure import embedding_and_head, expert_modules, extra_units, find_layers, muon_parameters
from hp_census._tensors import local_part


class Weight(NamedTuple):
    """One parameter, already split by tensor and expert parallelism."""

    name: str
    shape: tuple[int, ...]
    itemsize: int  # In the dtype that the model computes with.
    trainable: bool
    for_muon: bool
    is_expert: bool
    layer: str | None
    unit: str  # The module that is its FSDP unit, unless EP makes it part of the layer's experts. "" is the root.
    is_embedding: bool = False
    is_head: bool = False
    keeps_dtype: bool = False  # Whether no precision widens it, as with packed integers.

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def shards(self, layout: Layout) -> int:
        return layout.expert_shards if self.is_expert else layout.fsdp

    def shard_numel(self, layout: Layout) -> int:
        """FSDP cuts the first dimension, and pads it to a multiple of the ranks."""
        if layout.zero == 3:  # DeepSpeed cuts the flattened weight.
            return -(-self.numel // layout.ranks)
        rows, *rest = self.shape or (1,)
        return -(-rows // self.shards(layout)) * math.prod(rest)

    def stored_itemsize(self, layout: Layout) -> int:
        is_wide = layout.precision == "mixed" and (self.trainable or layout.fp32_frozen)
        return max(self.itemsize, 4) if is_wide and not self.keeps_dtype else self.itemsize

    def updated_itemsize(self, layout: Layout) -> int:
        """Of the copy that the optimizer updates, and so of its gradient and its state."""
        return self.itemsize if layout.precision == "pure" or self.keeps_dtype else max(self.itemsize, 4)


def describe_weights(model: nn.Module, job: Job) -> list[Weight]:
    """In the order of `named_parameters`."""
    layers = {tensor: layer.name for layer in find_layers(model) for tensor in layer.module.parameters()}
    units = {tensor: name for name, unit in extra_units(model, job.fsdp_units).items() for tensor in unit.parameters()}
    experts = {tensor for _, module in expert_modules(model) for tensor in module.parameters(False) if tensor.dim() > 1}
    experts |= expert_adapter_weights(model)
    matrices = muon_parameters(model)
    embedding, head = (getattr(end, "weight", None) for end in embedding_and_head(model))
    # Under autocast, a weight that trains in half precision has been left so on purpose.
    trains_halves = job.has_half_adapters or (job.autocasts and bool(job.modules_to_save or job.trains_encoders))
    return [
        Weight(
            name,
            tuple(local_part(tensor).shape),
            tensor.itemsize,
            tensor.requires_grad,
            for_muon=tensor in matrices,
            is_expert=tensor in experts,
            layer=layers.get(tensor),
            unit=layers.get(tensor) or units.get(tensor, ""),
            is_embedding=tensor is embedding,
            is_head=tensor is head,
            keeps_dtype=not tensor.is_floating_point() or (tensor.requires_grad and trains_halves),
        )
        for name, tensor in model.named_parameters()
    ]

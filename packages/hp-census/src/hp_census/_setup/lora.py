"""Low-rank adapters that allocate and save what PEFT's do: fp32 factors beside each frozen linear layer."""

import sys

import torch
from torch import Tensor, nn

from hp_census._errors import CensusError
from hp_census._setup.structure import count_experts


class LoraLinear(nn.Module):
    """Computes `base_layer(x) + lora_B(lora_A(x)) * scale`, with the casts that PEFT makes."""

    def __init__(self, base_layer: nn.Module, in_features: int, out_features: int, rank: int) -> None:
        super().__init__()
        self.base_layer = base_layer
        self.lora_A = nn.Linear(in_features, rank, bias=False, device="meta", dtype=torch.float32)
        self.lora_B = nn.Linear(rank, out_features, bias=False, device="meta", dtype=torch.float32)

    @property
    def weight(self) -> Tensor:
        """Some models read a linear layer's weight to learn its dtype."""
        return self.base_layer.get_parameter("weight")

    @property
    def bias(self) -> object:
        return self.base_layer.bias

    def forward(self, x: Tensor) -> Tensor:
        total: Tensor = self.base_layer(x)
        dtype = total.dtype
        x = x.to(self.lora_A.weight.dtype)
        total = total + self.lora_B(self.lora_A(x)) * 2.0
        narrowed: Tensor = total.to(dtype)
        return narrowed


def add_adapters(model: nn.Module, rank: int, notes: list[str]) -> None:
    """Freeze the model, and adapt every linear layer but the output head."""
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None  # type: ignore[operator]
    # GPT-2 and its kin use Transformers' Conv1D, which is a linear layer with a transposed weight.
    transposed = getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", ())
    model.requires_grad_(False)
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child) is nn.Linear and child is not head:
                setattr(parent, name, LoraLinear(child, child.in_features, child.out_features, rank))
            elif isinstance(child, transposed):
                setattr(parent, name, LoraLinear(child, child.nx, child.nf, rank))
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise CensusError("--lora: the model has no linear layer to adapt")
    if count_experts(model):
        notes.append("LoRA adapts the linear layers; the stacked expert weights stay frozen, without adapters")

"""Low-rank adapters that allocate and save what PEFT's do: fp32 factors beside each frozen linear layer."""

import sys

import torch
from torch import Tensor, nn

from hp_census._errors import CensusError
from hp_census._inputs.job import Job
from hp_census._setup.hp_packages import PlanResult
from hp_census._setup.images import part_of
from hp_census._setup.structure import count_experts, embedding_and_head

# What the experts' projections were called before Transformers stacked them.
_EXPERTS_NAMES = ("gate_proj", "up_proj", "gate_up_proj", "down_proj", "w1", "w2", "w3")


class LoraLinear(nn.Module):
    """Computes `base_layer(x) + lora_B(lora_A(dropout(x))) * scale`, with the casts that PEFT makes."""

    def __init__(
        self, base_layer: nn.Module, in_features: int, out_features: int, job: Job, dtype: torch.dtype
    ) -> None:
        super().__init__()
        assert job.lora
        self.base_layer, self.dropout = base_layer, job.lora_dropout
        self.lora_A = nn.Linear(in_features, job.lora, bias=False, device="meta", dtype=dtype)
        self.lora_B = nn.Linear(job.lora, out_features, bias=False, device="meta", dtype=dtype)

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
        total = total + self.lora_B(self.lora_A(nn.functional.dropout(x, self.dropout) if self.dropout else x)) * 2.0
        narrowed: Tensor = total.to(dtype)
        return narrowed


def add_adapters(model: nn.Module, job: Job, outcome: PlanResult) -> None:
    """Freeze the model, and adapt the job's targets: by default, every linear layer but the output head."""
    head = embedding_and_head(model)[1]
    # GPT-2 and its kin use Transformers' Conv1D, which is a linear layer with a transposed weight.
    transposed = getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", ())
    # FSDP's mixed precision casts the adapters along with the model, and so does DeepSpeed below stage 3.
    is_cast = job.zero in (1, 2) or (job.uses_fsdp and job.precision == "mixed")
    model.requires_grad_(False)
    adapted = set()
    for name, module in list(model.named_modules()):
        targets = {target for target in job.lora_targets if f".{name}".endswith(f".{target}")}
        targets |= {"all-linear"} & set(job.lora_targets) if module is not head else set()
        if not name or part_of(name) in job.freeze or not (targets if job.lora_targets else module is not head):
            continue
        if type(module) is nn.Linear or isinstance(module, transposed):
            weight = module.get_parameter("weight")
            widths = weight.shape if isinstance(module, transposed) else weight.shape[::-1]
            dtype = weight.dtype if is_cast else torch.float32
            parent, _, child = name.rpartition(".")
            setattr(model.get_submodule(parent), child, LoraLinear(module, widths[0], widths[1], job, dtype))
            adapted |= targets
    if not any(parameter.requires_grad for parameter in model.parameters()):
        called = f" called {' or '.join(job.lora_targets)}" if job.lora_targets else ""
        raise CensusError(f"--lora: the model has no linear layer{called} to adapt")
    for target in job.lora_targets:
        if count_experts(model) and target in _EXPERTS_NAMES:
            outcome.unpriced.append(f"LoRA on {target}, which PEFT may take to mean the stacked experts too")
        elif target not in adapted:  # PEFT adapts embeddings too, and ms-swift has names for groups of modules.
            outcome.unpriced.append(f"LoRA on {target}, which names no linear layer")
    if count_experts(model):
        outcome.notes.append("LoRA adapts the linear layers; the stacked expert weights stay frozen, without adapters")

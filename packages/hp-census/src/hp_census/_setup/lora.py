"""Freezes a model and gives it low-rank adapters, as PEFT would.

Plain linear layers get `LoraLinear`, which needs no PEFT. What PEFT does with any other target changes from release to
release, so there the installed one is applied.
"""

import importlib.util
import sys
from typing import Any

import torch
from torch import Tensor, nn

from hp_census._errors import CensusError, describe
from hp_census._inputs.job import Job
from hp_census._inputs.unpriced import Adds
from hp_census._setup.hp_packages import PlanResult
from hp_census._setup.images import part_of
from hp_census._setup.quantized_layers import Linear4bit, Linear8bit
from hp_census._setup.structure import count_experts, embedding_and_head

_ALL = "all-linear"
_LISTING_TRAINERS = ("llamafactory", "ms-swift")
# What the experts' projections and their router were called before Transformers stacked the experts.
_EXPERTS_NAMES = {"gate_proj", "up_proj", "gate_up_proj", "down_proj", "w1", "w2", "w3", "gate"}


class LoraLinear(nn.Module):
    """Computes `base_layer(x) + lora_B(lora_A(dropout(x))) * scale`, with the casts that PEFT makes."""

    def __init__(self, base_layer: nn.Module, in_features: int, out_features: int, job: Job) -> None:
        super().__init__()
        assert job.lora
        self.base_layer, self.dropout = base_layer, job.lora_dropout
        self.sees_autocast = job.autocasts and job.device.type == "cuda"  # PEFT asks about a GPU's alone.
        dtype = base_layer.get_parameter("weight").dtype
        self.lora_A = nn.Linear(in_features, job.lora, bias=False, device="meta", dtype=dtype)
        self.lora_B = nn.Linear(job.lora, out_features, bias=False, device="meta", dtype=dtype)

    @property
    def weight(self) -> Tensor:
        """Some models read a linear layer's weight to learn its dtype."""
        weight: Any = self.base_layer.weight
        return weight  # type: ignore[no-any-return]

    @property
    def bias(self) -> object:
        return self.base_layer.bias

    def forward(self, x: Tensor) -> Tensor:
        if isinstance(self.base_layer, Linear4bit | Linear8bit):
            return self._beside_bitsandbytes(x)
        total: Tensor = self.base_layer(x)
        dtype = total.dtype
        x = x.to(self.lora_A.weight.dtype)
        total = total + self._update(x)
        return total.to(dtype)

    def _beside_bitsandbytes(self, x: Tensor) -> Tensor:
        """Here PEFT narrows the update before the sum, and copies a 4-bit layer's result."""
        base: Tensor = self.base_layer(x)
        if isinstance(self.base_layer, Linear4bit):
            base = base.clone()
        if self.sees_autocast:
            return base + self._update(x)
        x = x.to(self.lora_A.weight.dtype)
        return base + self._update(x).to(base.dtype)

    def _update(self, x: Tensor) -> Tensor:
        update: Tensor = self.lora_B(self.lora_A(nn.functional.dropout(x, self.dropout) if self.dropout else x)) * 2.0
        return update


def add_adapters(model: nn.Module, job: Job, outcome: PlanResult) -> None:
    if getattr(model, "peft_config", None):
        raise CensusError("--lora: the model has PEFT's adapters already, and is priced with those without this option")
    head, names = embedding_and_head(model)[1], set(job.lora_targets or [_ALL])
    # GPT-2 and its kin use Transformers' Conv1D, which is a linear layer with a transposed weight.
    transposed: Any = getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", nn.Linear)
    unadapted = (*job.freeze, "tower", "projector") if job.trains_encoders else job.freeze
    excluded = {name for name, _ in model.named_modules() if part_of(name) in unadapted}
    for name, module in model.named_modules():
        if _ALL in names and _is_grouped(module):
            excluded.add(name)
            outcome.notes.append(f"PEFT's adapter would fail on {type(module).__name__}, so the targets must omit it")
    modules = {name: module for name, module in model.named_modules() if name and name not in excluded}
    linear = [name for name, each in modules.items() if isinstance(each, (nn.Linear, transposed)) and each is not head]
    matches = {target: [name for name in modules if f".{name}".endswith(f".{target}")] for target in names}
    if _ALL in names:
        matches[_ALL] = linear
    chosen = {name for found in matches.values() for name in found}
    plain = [name for name in modules if name in chosen and type(modules[name]) in (nn.Linear, transposed)]
    # These trainers give PEFT the linear layers' last names, so it never sees the shorthand that takes in the experts.
    expands = _ALL in names and (len(names) > 1 or (job.trainer is not None and job.trainer.name in _LISTING_TRAINERS))
    targets = names - {_ALL} | {name.rpartition(".")[2] for name in linear} if expands else names
    last_names = {target.rpartition(".")[2] for target in targets}
    may_mean_experts = bool(count_experts(model) and last_names & {_ALL, *_EXPERTS_NAMES})

    model.requires_grad_(False)
    has_peft = importlib.util.find_spec("peft") is not None
    # DoRA reads each base weight outside its layer's forward, which dequantizes it or gathers it once more.
    dora = job.dora and has_peft and job.quantize == "none" and job.zero != 3
    if job.dora and not dora:
        cause = "with a quantized base or ZeRO-3" if has_peft else "which only PEFT can price: pip install peft"
        outcome.unpriced.append(Adds(f"use_dora, {cause}"))
    if (may_mean_experts or len(plain) < len(chosen) or dora) and has_peft:
        _apply_peft(model, job, targets, excluded, outcome, dora=dora)
    else:
        for name in plain:
            shape = modules[name].get_parameter("weight").shape
            inputs, outputs = shape[::-1] if type(modules[name]) is nn.Linear else shape
            parent, _, child = name.rpartition(".")
            setattr(model.get_submodule(parent), child, LoraLinear(modules[name], inputs, outputs, job))
        others = {type(modules[name]).__name__ for name in chosen - set(plain)}
        for what in sorted(others | {"the stacked experts"} if may_mean_experts else others):
            outcome.unpriced.append(Adds(f"LoRA on {what}, which only PEFT can price: pip install peft"))
    if not any(parameter.requires_grad for parameter in model.parameters()):
        called = f" called {' or '.join(job.lora_targets)}" if job.lora_targets else ""
        raise CensusError(f"--lora: the model has no linear layer{called} to adapt")
    for target in job.lora_targets:  # ms-swift has names for groups of modules.
        if not matches[target] and not (may_mean_experts and target.rpartition(".")[2] in _EXPERTS_NAMES):
            outcome.unpriced.append(Adds(f"LoRA on {target}, which names no linear layer"))
    # PEFT widens the adapters. FSDP's mixed precision casts them along with the model, and so do these.
    is_cast = job.megatron or job.head == "verl" or job.zero in (1, 2)
    if not (is_cast or (job.uses_fsdp and job.precision == "mixed")):
        for adapter in (parameter for parameter in model.parameters() if parameter.requires_grad):
            adapter.data = adapter.data.to(torch.bfloat16 if job.has_half_adapters else torch.float32)


def _trained(weight: Tensor, job: Job) -> nn.Parameter:
    """A copy that trains whole beside the adapters. Only ms-swift trains weights in bf16 as they are."""
    is_widened = job.autocasts and not (job.dtype == "bfloat16" and job.trainer and job.trainer.name == "ms-swift")
    return nn.Parameter(weight.to(torch.float32 if is_widened else weight.dtype, copy=True))


def train_encoders(model: nn.Module, job: Job) -> None:
    for path, module in model.named_modules():
        if part_of(path) not in ("language", *job.freeze):
            for name, weight in list(module.named_parameters(recurse=False)):
                setattr(module, name, _trained(weight, job))


def train_copies(model: nn.Module, job: Job, outcome: PlanResult) -> None:
    """PEFT trains a copy of each of `modules_to_save`, and keeps the original. So a tied weight is copied twice."""
    originals = nn.ParameterList()
    for target in job.modules_to_save:
        found = [module for name, module in model.named_modules() if name.endswith(target)]
        if not found or any(next(module.children(), None) for module in found) or job.quantize != "none":
            outcome.unpriced.append(Adds(f"the trained copy of {target}"))
            continue
        if outcome.has_fused_loss and embedding_and_head(model)[1] in found:
            outcome.unpriced.append(Adds(f"the logits of the trained copy of {target}, which the fused loss may need"))
        for module in found:
            for name, original in list(module.named_parameters()):
                originals.append(original.requires_grad_(False))
                setattr(module, name, _trained(original, job))
    model.add_module("original_modules", originals)


def _is_grouped(module: nn.Module) -> bool:
    """Whether a subclass of `nn.Linear` does not map `in_features` to `out_features`, as DeepSeek-V4 has one."""
    if not isinstance(module, nn.Linear) or type(module).forward is nn.Linear.forward:
        return False
    try:
        result: Tensor = module.forward(module.weight.new_empty(1, 1, module.in_features))
    except (RuntimeError, TypeError):
        return True
    return not isinstance(result, Tensor) or result.shape != (1, 1, module.out_features)


def _apply_peft(
    model: Any, job: Job, targets: set[str], excluded: set[str], outcome: PlanResult, *, dora: bool
) -> None:
    import peft

    wanted = _ALL if targets == {_ALL} else sorted(targets)
    config = peft.LoraConfig(
        r=job.lora or 0, target_modules=wanted, exclude_modules=sorted(excluded) or None, use_dora=dora
    )
    dtype = max(model.parameters(), key=Tensor.numel).dtype
    try:
        with torch.device("meta"):
            peft.inject_adapter_in_model(config, model)
    except (ValueError, TypeError) as error:
        raise CensusError(f"--lora: PEFT {peft.__version__} refuses these targets: {describe(error)}") from error
    for adapter in (parameter for parameter in model.parameters() if parameter.requires_grad):
        adapter.data = adapter.data.to(dtype)
    layers: list[Any] = [module for module in model.modules() if hasattr(module, "lora_dropout")]
    for layer in layers:  # Dropout is added afterwards, so that a job which PEFT would refuse still gets its figure.
        if job.lora_dropout and not hasattr(layer, "parameter_name"):
            layer.lora_dropout["default"] = nn.Dropout(job.lora_dropout)
    if _expert_adapters(model):
        outcome.notes.append(
            f"PEFT {peft.__version__} adapts the stacked experts too, so each layer saves a copy of them; "
            "--lora-targets can leave them out"
        )
        if job.recompute in ("selective", "alternate"):
            outcome.notes.append("with a router's adapter, selective checkpointing needs allow_cache_entry_mutation")
        if job.lora_dropout:
            outcome.notes.append("PEFT refuses dropout on stacked experts, so the job needs --lora-dropout 0")
    elif count_experts(model):
        outcome.notes.append(f"PEFT {peft.__version__} gives these stacked experts no adapters")


def _expert_adapters(model: nn.Module) -> list[Any]:
    """PEFT's wrappers of stacked weights. It wraps a router's weight in the same way."""
    return [each for each in model.modules() if "parameter_name" in vars(each) and _weight_of(each).dim() == 3]


def _weight_of(wrapper: Any) -> Any:
    return getattr(wrapper.get_base_layer(), wrapper.parameter_name)


def expert_adapter_weights(model: nn.Module) -> set[nn.Parameter]:
    return {factor["default"].weight for each in _expert_adapters(model) for factor in (each.lora_A, each.lora_B)}


def split_expert_adapters(model: nn.Module) -> None:
    """Keep the adapters of the experts that expert parallelism has left this rank."""
    for wrapper in _expert_adapters(model):
        ranks = wrapper.num_experts // wrapper.get_base_layer().num_experts
        wrapper.num_experts //= ranks
        for factor, axis in ((wrapper.lora_A["default"], 0), (wrapper.lora_B["default"], 1)):
            factor.weight = nn.Parameter(factor.weight.chunk(ranks, axis)[0].clone(), factor.weight.requires_grad)


def linear_parts(module: Any) -> tuple[nn.Module, nn.Module, nn.Module] | None:
    """The frozen layer, A and B of an adapted linear layer, ours or PEFT's. None for any other module."""
    if isinstance(module, LoraLinear):
        return module.base_layer, module.lora_A, module.lora_B
    if "default" in getattr(module, "lora_A", ()):
        return module.base_layer, module.lora_A["default"], module.lora_B["default"]
    return None

"""Replaces the linear layers that Transformers would quantize as it loads a model."""

import re
import sys
from typing import Any

import torch
from torch import nn

from hp_census import _internals
from hp_census._errors import CensusError
from hp_census._inputs.job import Job
from hp_census._inputs.quantization import BITSANDBYTES
from hp_census._setup.hp_packages import PlanResult
from hp_census._setup.quantized_layers import LAYERS, Linear8bit, RecomputedInputs, can_be_sharded
from hp_census._setup.structure import count_experts, decoder_layers, embedding_and_head, find_layers


def quantize(model: nn.Module, job: Job, outcome: PlanResult) -> None:
    """Adapters may have been added already. They stay as they are."""
    transposed: Any = getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", nn.Linear)
    embedding, head = embedding_and_head(model)
    patterns = [*job.quantization.skipped, *_fp32_patterns(model)]
    is_tied = None not in (embedding, head) and head.weight is embedding.weight
    spared = set(head.modules()) if head is not None and (job.quantization.skips_head or is_tied) else set()
    if job.quantize == "gptq":  # It quantizes only within the decoder's layers.
        spared |= set(model.modules()) - {each for layer in decoder_layers(model) for each in layer.module.modules()}
    replaced = 0
    for name, module in list(model.named_modules()):
        if type(module) not in (nn.Linear, transposed) or module in spared or re.search(r"\.lora_[AB]\b", name):
            continue
        if name and not _is_skipped(name.removesuffix(".base_layer"), patterns):
            shape = module.weight.shape
            inputs, outputs = shape[::-1] if type(module) is nn.Linear else shape
            parent, _, child = name.rpartition(".")
            setattr(model.get_submodule(parent), child, LAYERS[job.quantize](inputs, outputs, module.bias, job))
            replaced += 1
    if not replaced:
        raise CensusError(f"--quantize {job.quantize}: the model has no linear layer to quantize")
    numbers = {layer.name: layer.number for layer in decoder_layers(model)}
    for layer in find_layers(model) if job.quantization.is_reentrant else ():
        shared = RecomputedInputs() if job.recomputes(numbers.get(layer.name)) else None
        for module in layer.module.modules():
            if isinstance(module, Linear8bit):
                module.recomputed = shared
    _describe(model, job, outcome)


def _fp32_patterns(model: nn.Module) -> list[str]:
    return list(_internals.fp32_module_patterns(model)[1] or ()) if hasattr(model, "tie_weights") else []


def _is_skipped(name: str, patterns: list[str]) -> bool:
    """A pattern is the end of a module's name, or a regular expression for the name of the module or of a parent."""
    try:
        return any(name.endswith(each) or re.match(rf"(?:{each})(\.|$|(?<=\.))", name) for each in patterns)
    except re.error as error:
        raise CensusError(f"a module that quantization skips is named by a faulty pattern: {error}") from None


def _describe(model: nn.Module, job: Job, outcome: PlanResult) -> None:
    library = "bitsandbytes" if job.quantize in BITSANDBYTES else "GPT-QModel"
    if job.device.type == "npu":
        outcome.notes.append(f"on an NPU, {library} has no kernels, so its fallback to torch's operators is priced")
    if count_experts(model) and job.quantize in BITSANDBYTES:
        outcome.notes.append("bitsandbytes quantizes only linear layers, so the stacked experts keep their size")
    elif count_experts(model):
        outcome.unpriced.append(f"{job.quantize.upper()} in the stacked experts, which are priced unquantized")
    if job.quantize not in BITSANDBYTES and job.device.type != "cuda" and job.recompute == "none":
        outcome.notes.append("without checkpointing, each quantized layer saves its dequantized weight")
    if (job.uses_fsdp or job.zero == 3) and not can_be_sharded(job):
        if job.uses_fsdp and job.quantize in ("nf4", "fp4"):
            outcome.notes.append("accelerate shards the packed weights only if bnb_4bit_quant_storage is a float type")
        else:
            outcome.unpriced.append(f"the sharding of {job.quantize} weights in integers; each rank is given them all")


def widen_norms(model: nn.Module) -> None:
    """As LLaMA-Factory's `upcast_layernorm` does, which goes by names."""
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1 and re.search("norm|ln", name):
            parameter.data = parameter.data.to(torch.float32)

"""Sets up torch's own activation checkpointing and optimizers, as a training script would."""

import collections
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from hp_census import _internals
from hp_census._contracts.catalog import ATTENTION_CONTRACTS
from hp_census._errors import CensusError
from hp_census._inputs.job import Job
from hp_census._setup import hp_packages
from hp_census._setup.structure import find_layers

_COSTLY = (torch.ops.aten.mm, torch.ops.aten.addmm, *_internals.FUSED_ATTENTION)


def keep_costly(context: Any, operator: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    """The policy of selective recomputation: keep the results of linear layers and of fused attention."""
    costly = operator.overloadpacket in _COSTLY or operator in ATTENTION_CONTRACTS or hp_packages.is_attention(operator)
    return CheckpointPolicy.MUST_SAVE if costly else CheckpointPolicy.PREFER_RECOMPUTE


def enable_recompute(model: Any, mode: str) -> None:
    """Checkpoint each layer. `mode` is "full" or "selective"."""
    options: dict[str, Any] = {"use_reentrant": False}
    if mode == "selective":
        options["context_fn"] = functools.partial(create_selective_checkpoint_contexts, keep_costly)
    if hasattr(model, "supports_gradient_checkpointing"):
        if not model.supports_gradient_checkpointing:
            raise CensusError(f"--recompute: Transformers cannot checkpoint {type(model).__name__}")
        # Newer releases of Transformers have renamed the method.
        getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)(options)
        return
    layers = list(find_layers(model))
    if not layers:
        raise CensusError("--recompute: the model has no ModuleList or Sequential of layers to checkpoint")
    for layer in layers:
        layer.module.forward = functools.partial(checkpoint, layer.module.forward, **options)


def make_optimizers(model: nn.Module, job: Job, notes: list[str]) -> list[torch.optim.Optimizer]:
    """The job's optimizers. Muon takes only the layers' matrices, so it comes with an AdamW for the rest."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if job.optimizer == "none" or not trained:
        return []
    # On an accelerator torch updates all parameters at once, with a temporary for each; on a CPU, one by one.
    foreach = job.device.type != "cpu"
    if job.optimizer == "sgd":
        return [torch.optim.SGD(_groups(trained), foreach=foreach)]
    if job.optimizer == "adamw":
        return [torch.optim.AdamW(_groups(trained), foreach=foreach)]
    muon: Callable[..., torch.optim.Optimizer] | None = getattr(torch.optim, "Muon", None)
    if muon is None:
        raise CensusError(f"--optimizer muon needs torch 2.9 or newer, and this is {torch.__version__}")
    hidden = {parameter for layer in find_layers(model) for parameter in layer.module.parameters()} or set(trained)
    matrices = [parameter for parameter in trained if parameter.dim() == 2 and parameter in hidden]
    rest = [parameter for parameter in trained if parameter.dim() != 2 or parameter not in hidden]
    if any(parameter.dim() > 2 for parameter in rest):
        notes.append("torch's Muon takes matrices only, so stacked expert weights and filters are priced with AdamW")
    optimizers = [muon(matrices)] if matrices else []
    return [*optimizers, torch.optim.AdamW(_groups(rest), foreach=foreach)] if rest else optimizers


def _groups(parameters: list[nn.Parameter]) -> list[dict[str, Any]]:
    """Group the parameters by device mesh. One foreach call cannot mix two meshes, or DTensors and plain tensors."""
    by_mesh = collections.defaultdict(list)
    for parameter in parameters:
        by_mesh[getattr(parameter, "device_mesh", None)].append(parameter)
    return [{"params": group} for group in by_mesh.values()]

"""Sets up torch's own activation checkpointing and optimizers, as a training script would."""

import collections
import contextlib
import functools
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from hp_census import _internals
from hp_census._contracts.catalog import ATTENTION_CONTRACTS
from hp_census._errors import CensusError, LayoutError
from hp_census._inputs.job import FreezeTuning, Job
from hp_census._setup import hp_packages
from hp_census._setup.collectives import collective_name
from hp_census._setup.images import part_of
from hp_census._setup.structure import decoder_layers, find_layers, muon_parameters
from hp_census._setup.weights import Weight

aten = torch.ops.aten
_LINEAR = (aten.mm, aten.addmm)
_KEPT_COLLECTIVES = ("all_to_all_single", "reduce_scatter_tensor", "all_reduce")


def _is_attention(operator: Any) -> bool:
    fused = operator.overloadpacket in _internals.FUSED_ATTENTION or operator in ATTENTION_CONTRACTS
    return fused or hp_packages.is_attention(operator)


def _policy(keep: bool) -> CheckpointPolicy:
    return CheckpointPolicy.MUST_SAVE if keep else CheckpointPolicy.PREFER_RECOMPUTE


def _keep_every_matmul(allow_mutation: bool) -> Any:
    """The contexts of `selective`, which keeps the results of linear layers and of fused attention."""
    return create_selective_checkpoint_contexts(
        lambda context, operator, *args, **kwargs: _policy(
            operator.overloadpacket in _LINEAR or _is_attention(operator)
        ),
        allow_mutation,
    )


def _keep_every_other_matmul(allow_mutation: bool) -> Any:
    """The contexts of `alternate`, which keeps a layer's 1st, 3rd, 5th... matmul, and its attention and exchanges."""
    matmuls: collections.Counter[bool] = collections.Counter()  # The forward and its recomputation count apart.

    def policy(context: Any, operator: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
        if operator.overloadpacket in (*_LINEAR, aten.bmm) or operator.name() == _internals.GROUPED_MM:
            matmuls[context.is_recompute] += 1
            return _policy(matmuls[context.is_recompute] % 2 == 1)
        return _policy(_is_attention(operator) or collective_name(operator) in _KEPT_COLLECTIVES)

    return create_selective_checkpoint_contexts(policy, allow_mutation)


def enable_recompute(
    model: Any, mode: str, numbers: Collection[int] | None = None, allow_mutation: bool = False
) -> None:
    """Checkpoint the decoder's layers with these numbers, or else every layer. `mode` is a value of --recompute."""
    options: dict[str, Any] = {"use_reentrant": False}
    if mode != "full":
        contexts = _keep_every_matmul if mode == "selective" else _keep_every_other_matmul
        options["context_fn"] = functools.partial(contexts, allow_mutation)
    decoder = [] if numbers is None else decoder_layers(model)
    if numbers and max(numbers) >= len(decoder):
        raise LayoutError(
            f"--recompute-layers reaches layer {max(numbers)}, and the model's last is {len(decoder) - 1}"
        )
    spared = [layer for layer in decoder if numbers is not None and layer.number not in numbers]
    if hasattr(model, "supports_gradient_checkpointing"):
        if not model.supports_gradient_checkpointing:
            raise CensusError(f"--recompute: Transformers cannot checkpoint {type(model).__name__}")
        # Newer releases of Transformers have renamed the method.
        getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)(options)
        for layer in spared:
            if not getattr(layer.module, "gradient_checkpointing", False):
                raise CensusError(f"--recompute-layers: {type(model).__name__} checkpoints all of its layers or none")
            vars(layer.module)["gradient_checkpointing"] = False
        return
    layers = list(find_layers(model))
    if not layers:
        raise CensusError("--recompute: the model has no ModuleList or Sequential of layers to checkpoint")
    for layer in layers:
        if layer not in spared:
            layer.module.forward = functools.partial(checkpoint, layer.module.forward, **options)


def train_chosen_layers(model: nn.Module, tuning: FreezeTuning) -> None:
    """LLaMA-Factory matches parts of names, so a tower's blocks of the same numbers train unless it is frozen."""
    numbers = range(len(decoder_layers(model)))
    chosen = numbers[-tuning.layers :] if tuning.layers > 0 else numbers[: -tuning.layers]
    parts = [*(f".{number}.{module}" for number in chosen for module in tuning.modules or [""]), *tuning.others]
    for name, parameter in model.named_parameters():
        if part_of(name) != "projector" and not any(part in name for part in parts):
            parameter.requires_grad_(False)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise CensusError("finetuning_type: freeze leaves nothing to train: its layers and modules name no weight")


def spare_frozen_layers(model: Any, job: Job) -> None:
    """LLaMA-Factory checkpoints only the layers that train. The others save all that a backward through them needs.

    It does not make the embeddings need a gradient. PEFT does, in an unquantized model, and for some towers too.
    """
    for layer in find_layers(model):
        if getattr(layer.module, "gradient_checkpointing", False) and not layer.trained_parameters():
            vars(layer.module)["gradient_checkpointing"] = False
    with contextlib.suppress(AttributeError):  # Transformers 4 fails if it has set no hook.
        model.disable_input_require_grads()
    if job.lora and job.quantize == "none":
        model.enable_input_require_grads()


def caches_casts(job: Job) -> bool:
    """Whether the trace keeps autocast's cache, which holds each cast weight to the end of the forward.

    That shows only where autograd does not save them anyway, and a replayed layer could not leave them behind.
    """
    return job.autocasts and job.recompute != "none"


@contextlib.contextmanager
def autocast(job: Job, caches: bool | None = None) -> Iterator[None]:
    """Inside another such block, it leaves that one's choice of caching as it is."""
    is_needed = job.autocasts and not torch.is_autocast_enabled("cpu")
    casting = torch.autocast(
        "cpu", getattr(torch, job.dtype), is_needed, caches_casts(job) if caches is None else caches
    )
    with casting if is_needed else contextlib.nullcontext():
        yield


def has_torch_optimizer(job: Job, weights: list[Weight]) -> bool:
    """Whether one of torch's optimizers is worth tracing. A fused one has no scratch, and its Muon takes no stacks."""
    if job.optimizer == "muon" and job.update_kernel != "fused":
        stacks = any(weight.trainable and weight.for_muon and len(weight.shape) > 2 for weight in weights)
        return hasattr(torch.optim, "Muon") and not stacks
    return job.update_kernel != "fused"


def make_optimizers(model: nn.Module, job: Job) -> list[torch.optim.Optimizer]:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if job.optimizer == "none" or not trained:
        return []
    foreach = job.update_kernel == "foreach"
    if job.optimizer == "sgd":
        return [torch.optim.SGD(_groups(trained), momentum=0.9 if job.momentum else 0.0, foreach=foreach)]
    matrices = muon_parameters(model) if job.optimizer == "muon" else set()
    optimizers: list[torch.optim.Optimizer] = []
    if for_muon := [parameter for parameter in trained if parameter in matrices]:
        optimizers.append(torch.optim.Muon(for_muon))
    if rest := [parameter for parameter in trained if parameter not in matrices]:
        optimizers.append(torch.optim.AdamW(_groups(rest), amsgrad=job.amsgrad, foreach=foreach))
    return optimizers


def _groups(parameters: list[nn.Parameter]) -> list[dict[str, Any]]:
    """Group the parameters by device mesh. One foreach call cannot mix two meshes, or DTensors and plain tensors."""
    by_mesh = collections.defaultdict(list)
    for parameter in parameters:
        by_mesh[getattr(parameter, "device_mesh", None)].append(parameter)
    return [{"params": group} for group in by_mesh.values()]

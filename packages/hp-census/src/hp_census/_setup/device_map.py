"""Finds the devices on which `device_map="auto"` puts a model's parts, by running Transformers' own rule."""

import contextlib
import importlib.util
import logging
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from hp_census import _internals
from hp_census._errors import LayoutError
from hp_census._inputs.job import Job
from hp_census._inputs.quantization import BITSANDBYTES
from hp_census._setup.hp_packages import PlanResult
from hp_census._setup.quantizing import quantize
from hp_census._setup.structure import decoder_layers, embedding_and_head, find_layers

_AMPLE = 1 << 60  # A device's own size moves a cut only where the weights alone nearly fill it.


class Placement(NamedTuple):
    """The number of each part's device."""

    embedding: int
    layers: dict[str, int]  # By name.
    head: int


def place(model: Any, job: Job, outcome: PlanResult) -> Placement:
    """`model` is a new one in the job's dtype, as it is loaded: without a plan and without adapters."""
    embedding, head = embedding_and_head(model)
    if embedding is None or head is None or not decoder_layers(model):
        raise LayoutError(f"--device-map needs a Transformers language model, which {type(model).__name__} is not")
    if job.quantize != "none":
        quantize(model, job, PlanResult())
    if job.head is not None:
        outcome.unpriced.append("the trainer's scoring of the logits on the first device; it is priced on the head's")
    assigned = _infer(model, job)
    if assigned is None:
        outcome.unpriced.append(
            "the cuts of the device map, which need Transformers 5 and accelerate; even ones are priced"
        )
        layers = {each.name: each.number * job.device_map // each.depth for each in decoder_layers(model)}
        return Placement(0, layers, 0 if head.weight is embedding.weight else job.device_map - 1)
    names = {module: name for name, module in model.named_modules()}

    def device_of(module: nn.Module) -> int:
        """A map names the module, one that holds it, or its parts."""
        own = f"{names[module]}."
        return next(device for name, device in assigned.items() if _overlaps(f"{name}.".lstrip("."), own))

    layers = {layer.name: device_of(layer.module) for layer in find_layers(model)}
    return Placement(device_of(embedding), layers, device_of(head))


def _overlaps(first: str, second: str) -> bool:
    return first.startswith(second) or second.startswith(first)


def _infer(model: Any, job: Job) -> dict[str, int] | None:
    """None without the libraries. Transformers 4 leaves the rule to accelerate, which asks for real devices."""
    if importlib.util.find_spec("accelerate") is None:
        return None
    rules: Any = importlib.import_module("transformers.integrations.accelerate")
    if not hasattr(rules, "infer_auto_device_map"):
        return None
    whole = _internals.unsplit_classes(model)
    with _accelerate_quiet():
        limits = rules.get_balanced_memory(model, dict.fromkeys(range(job.device_map), _AMPLE), whole)
        if job.quantize in BITSANDBYTES:  # Its quantizer leaves room for its own buffers.
            limits = {device: 0.9 * limit for device, limit in limits.items()}
        return dict(rules.infer_auto_device_map(model, limits, whole))


@contextlib.contextmanager
def _accelerate_quiet() -> Iterator[None]:
    """It warns that this computer lacks the devices."""
    logger = logging.getLogger("accelerate")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)

"""Computes a report's figures from a traced step."""

import collections
import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from hp_census._inputs.devices import Device
from hp_census._inputs.job import STOCK, Job
from hp_census._report import Report
from hp_census._report.figures import module_pattern
from hp_census._setup.models import FromConfig, ModelSource, takes_tokens
from hp_census._setup.structure import find_layers
from hp_census._trace.memory import Allocation, CallSite, Category
from hp_census._trace.step import StepTrace

_LARGEST_TENSORS = 12
_TIMELINE_POINTS = 200  # The most points for one phase.
_NOT_COUNTED = {
    "cpu": ["what libraries allocate outside torch's allocator"],
    "cuda": ["kernels' workspaces", "fragmentation", "communication buffers (NCCL)", "the CUDA context"],
    "npu": ["kernels' workspaces", "fragmentation", "communication buffers (HCCL)", "CANN's own memory"],
}


@dataclass
class RunDetails:
    """What the set-up and the trace found out about a job, other than its memory."""

    parameters: int = 0
    replaced: Mapping[str, str] = field(default_factory=dict)
    left_alone: Mapping[str, str] = field(default_factory=dict)
    backends: Mapping[str, set[str]] = field(default_factory=dict)  # The back ends of hp-ops' operators.
    kernels: Mapping[str, set[str]] = field(default_factory=dict)  # The device's kernels for torch's attention.
    notes: list[str] = field(default_factory=list)


def summarize(source: ModelSource, job: Job, model: nn.Module, step: StepTrace, details: RunDetails) -> Report:
    memory, device = step.memory, job.device
    totals = memory.totals(device.rounded)
    phases = {
        "forward": totals[step.forward_start : step.backward_start + 1],
        "backward": totals[step.backward_start + 1 : step.optimizer_start + 1],
        "optimizer": totals[step.optimizer_start :] if job.optimizer != "none" else [],
    }
    phases = {name: values for name, values in phases.items() if values}
    phase_peaks = {name: max(values) for name, values in phases.items()}
    peak_bytes = max(phase_peaks.values())
    tick = totals.index(peak_bytes, step.forward_start)
    alive = list(memory.alive_at(tick))
    by_category = _sums((each.category.value, device.rounded(each.nbytes)) for each in alive)
    made_by = memory.call_site_at(tick) or CallSite("", "")
    capacity = job.capacity
    saved_by_module = _sums(((each.saved_by or each.made_by).module, each.nbytes) for each in step.saved)
    # The largest tensors are listed where the two passes peak, even if the optimizer's step peaks higher.
    busiest = max(range(step.forward_start, step.optimizer_start + 1), key=totals.__getitem__)
    return Report(
        model=source.name,
        settings=_settings(source, job),
        parameters=details.parameters,
        saved_bytes=sum(saved_by_module.values()),
        peak_bytes=peak_bytes,
        parameter_bytes=sum(each.nbytes for each in memory.allocations if each.category is Category.PARAMETER),
        gradient_bytes=sum(each.nbytes for each in step.gradients),
        optimizer_bytes=sum(each.nbytes for each in memory.allocations if each.category is Category.OPTIMIZER),
        capacity_bytes=capacity,
        headroom_bytes=None if capacity is None else capacity - peak_bytes,
        fits=None if capacity is None else peak_bytes <= capacity,
        peak={
            "phase": next(name for name, most in phase_peaks.items() if most == peak_bytes),
            **made_by._asdict(),
            "bytes": {category.value: by_category.get(category.value, 0) for category in Category},
        },
        phase_peak_bytes=phase_peaks,
        accumulating_peak_bytes=max(peak_bytes, _accumulating_peak(step, totals, device)),
        saved_by_kind=_by_kind(model, saved_by_module),
        saved_by_module=saved_by_module,
        largest_tensors=_largest(alive if busiest == tick else memory.alive_at(busiest)),
        backends={name: sorted(used) for name, used in sorted({**details.kernels, **details.backends}.items())},
        replaced=dict(collections.Counter(details.replaced.values())),
        left_alone={module_pattern(name): reason for name, reason in details.left_alone.items()},
        not_counted=_NOT_COUNTED[device.type],
        notes=_notes(source, job, model, details),
        timeline={name: _thinned(values) for name, values in phases.items()},
    )


def _sums(items: Iterable[tuple[str, int]]) -> dict[str, int]:
    """Add up the bytes for each key. The largest sum comes first, and zeros are left out."""
    sums: collections.Counter[str] = collections.Counter()
    for key, nbytes in items:
        sums[key] += nbytes
    return {key: nbytes for key, nbytes in sums.most_common() if nbytes}


def _by_kind(model: nn.Module, saved_by_module: Mapping[str, int]) -> dict[str, int]:
    """Sum the saved bytes by class. A module inside a layer counts towards the layer's child that contains it.

    So `layers.0.mlp.up_proj` counts as `LlamaMLP`, while `lm_head` counts as `Linear`.
    """
    modules, layers = dict(model.named_modules()), {layer.name for layer in find_layers(model)}

    def kind(name: str) -> str:
        prefixes = list(itertools.accumulate(name.split("."), "{}.{}".format))
        depth = next((depth for depth, prefix in enumerate(prefixes) if prefix in layers), len(prefixes))
        return type(modules[prefixes[min(depth + 1, len(prefixes) - 1)]]).__name__.removeprefix("FSDP")

    return _sums((kind(name), nbytes) for name, nbytes in saved_by_module.items())


def _largest(allocations: Iterable[Allocation]) -> list[dict[str, Any]]:
    """The largest activations and temporaries, for the JSON. Equal tensors of different layers share one entry."""
    groups: dict[Any, list[Allocation]] = collections.defaultdict(list)
    for each in allocations:
        if each.category in (Category.SAVED, Category.TEMPORARY):
            module, operator = each.saved_by or each.made_by
            groups[module_pattern(module), operator, each.shape, each.dtype, each.nbytes, each.category].append(each)
    ranked = sorted(groups.items(), key=lambda group: -group[1][0].nbytes * len(group[1]))[:_LARGEST_TENSORS]
    return [
        {
            "bytes": nbytes,
            "count": len(same),
            "shape": list(shape),
            "dtype": str(dtype).removeprefix("torch."),
            "module": module if len(same) > 1 else (same[0].saved_by or same[0].made_by).module,
            "operator": operator,
            "saved": category is Category.SAVED,
        }
        for (module, operator, shape, dtype, nbytes, category), same in ranked
    ]


def _accumulating_peak(step: StepTrace, totals: list[int], device: Device) -> int:
    """The peak of a later micro-batch under gradient accumulation.

    The earlier micro-batches' gradients are alive from its start, and each new gradient is added to them and freed.
    """
    earlier = [0] * (step.optimizer_start + 2)
    for each in step.gradients:
        earlier[0] += device.rounded(each.nbytes)
        earlier[each.start + 1] -= device.rounded(each.nbytes)
    passes = slice(step.forward_start, step.optimizer_start + 1)
    return max(map(int.__add__, totals[passes], list(itertools.accumulate(earlier))[passes]))


def _thinned(values: list[int]) -> list[int]:
    """Downsample a phase's timeline, keeping the maximum of each stretch so that no peak is lost."""
    points = min(len(values), _TIMELINE_POINTS)
    return [max(values[len(values) * i // points : len(values) * (i + 1) // points]) for i in range(points)]


def _settings(source: ModelSource, job: Job) -> dict[str, Any]:
    tokens = takes_tokens(source)
    return {
        "seq_len": job.seq_len if tokens else None,
        "batch_size": job.batch_size if tokens else None,
        "dtype": job.dtype,
        "plan": job.plan.name,
        "device": job.device.name,
        **{name: getattr(job, name) for name in ("backend", "cann", "recompute", "optimizer", "lora", "fsdp", "tp")},
    }


def _notes(source: ModelSource, job: Job, model: nn.Module, details: RunDetails) -> list[str]:
    notes = [*job.notes, *(source.spec.notes if isinstance(source, FromConfig) else ()), *details.notes]
    if job.plan != STOCK and not details.replaced:
        notes.append("the plan replaces nothing in this model")
    if job.backend != "auto" and not details.replaced:
        notes.append("--backend is for the modules that a plan replaces, and there are none")
    if job.recompute == "none" and any(getattr(part, "gradient_checkpointing", False) for part in model.modules()):
        notes.append("the model has gradient checkpointing switched on, and is priced with it")
    if job.gather_dtype not in (None, job.dtype):
        priced = f"FSDP computes in {job.gather_dtype}" if job.fsdp > 1 else "without FSDP, mix_precision is not priced"
        notes.append(f"the weights are {job.dtype}; {priced}")
    positions = getattr(getattr(model, "config", None), "max_position_embeddings", None)
    if takes_tokens(source) and isinstance(positions, int) and 0 < positions < job.seq_len:
        notes.append(f"{job.seq_len:,} tokens is more than the model's max_position_embeddings, {positions:,}")
    if job.memory is None and job.device.capacity_note:
        notes.append(f"{job.device.capacity_note} (--memory sets it)")
    return list(dict.fromkeys(notes))

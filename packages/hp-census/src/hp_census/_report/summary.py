"""From a traced step to its report."""

import collections
import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from hp_census._inputs.devices import Device
from hp_census._inputs.job import STOCK, Job
from hp_census._report import Report, family
from hp_census._setup.models import Configured, Subject, takes_tokens
from hp_census._trace.layer_kinds import find_layers
from hp_census._trace.memory import Block, Place, Role
from hp_census._trace.step import Step

_LARGEST_TENSORS = 12
_TIMELINE_POINTS = 200  # for each phase
_NOT_COUNTED = {
    "cpu": ["what libraries allocate outside torch's allocator"],
    "cuda": ["kernels' workspaces", "fragmentation", "communication buffers (NCCL)", "the CUDA context"],
    "npu": ["kernels' workspaces", "fragmentation", "communication buffers (HCCL)", "CANN's own memory"],
}


@dataclass
class Findings:
    """What setting a job up and running it has shown, apart from the ledger."""

    parameters: int = 0
    replaced: Mapping[str, str] = field(default_factory=dict)
    left_alone: Mapping[str, str] = field(default_factory=dict)
    backends: Mapping[str, set[str]] = field(default_factory=dict)  # of hp-ops' operators
    kernels: Mapping[str, set[str]] = field(default_factory=dict)  # of torch's, where the device has its own
    notes: list[str] = field(default_factory=list)


def summarize(subject: Subject, job: Job, model: nn.Module, step: Step, findings: Findings) -> Report:
    ledger, device = step.ledger, job.device
    totals = ledger.totals(device.rounded)
    phases = {
        "forward": totals[step.start : step.turn + 1],
        "backward": totals[step.turn + 1 : step.update + 1],
        "optimizer": totals[step.update :] if job.optimizer != "none" else [],
    }
    phases = {name: values for name, values in phases.items() if values}
    phase_peaks = {name: max(values) for name, values in phases.items()}
    peak_bytes = max(phase_peaks.values())
    tick = totals.index(peak_bytes, step.start)
    alive = list(ledger.alive_at(tick))
    by_role = _sums((block.role.value, device.rounded(block.nbytes)) for block in alive)
    maker = ledger.maker_at(tick) or Place("", "")
    capacity = job.capacity
    saved_by_module = _sums(((block.holder or block.maker).module, block.nbytes) for block in step.saved)
    busiest = max(range(step.start, step.update + 1), key=totals.__getitem__)
    return Report(
        model=subject.name,
        settings=_settings(subject, job),
        parameters=findings.parameters,
        saved_bytes=sum(saved_by_module.values()),
        peak_bytes=peak_bytes,
        parameter_bytes=sum(block.nbytes for block in ledger.blocks if block.role is Role.PARAMETER),
        gradient_bytes=sum(block.nbytes for block in step.gradients),
        optimizer_bytes=sum(block.nbytes for block in ledger.blocks if block.role is Role.OPTIMIZER),
        capacity_bytes=capacity,
        headroom_bytes=None if capacity is None else capacity - peak_bytes,
        fits=None if capacity is None else peak_bytes <= capacity,
        peak={
            "phase": next(name for name, most in phase_peaks.items() if most == peak_bytes),
            **maker._asdict(),
            "bytes": {role.value: by_role.get(role.value, 0) for role in Role},
        },
        phase_peak_bytes=phase_peaks,
        accumulating_peak_bytes=max(peak_bytes, _accumulating_peak(step, totals, device)),
        saved_by_kind=_by_kind(model, saved_by_module),
        saved_by_module=saved_by_module,
        largest_tensors=_largest(alive if busiest == tick else ledger.alive_at(busiest)),
        backends={name: sorted(used) for name, used in sorted({**findings.kernels, **findings.backends}.items())},
        replaced=dict(collections.Counter(findings.replaced.values())),
        left_alone={family(name): reason for name, reason in findings.left_alone.items()},
        not_counted=_NOT_COUNTED[device.type],
        notes=_notes(subject, job, model, findings),
        timeline={name: _thinned(values) for name, values in phases.items()},
    )


def _sums(items: Iterable[tuple[str, int]]) -> dict[str, int]:
    sums: collections.Counter[str] = collections.Counter()
    for key, nbytes in items:
        sums[key] += nbytes
    return {key: nbytes for key, nbytes in sums.most_common() if nbytes}


def _by_kind(model: nn.Module, saved_by_module: Mapping[str, int]) -> dict[str, int]:
    """A module's kind is the class of the part of a layer that it is in, or outside the layers its own class."""
    modules, layers = dict(model.named_modules()), {layer.name for layer in find_layers(model)}

    def kind(name: str) -> str:
        prefixes = list(itertools.accumulate(name.split("."), "{}.{}".format))
        depth = next((depth for depth, prefix in enumerate(prefixes) if prefix in layers), len(prefixes))
        return type(modules[prefixes[min(depth + 1, len(prefixes) - 1)]]).__name__.removeprefix("FSDP")

    return _sums((kind(name), nbytes) for name, nbytes in saved_by_module.items())


def _largest(blocks: Iterable[Block]) -> list[dict[str, Any]]:
    """Equal tensors of different layers are one entry. Weights and their gradients and state are left out."""
    groups: dict[Any, list[Block]] = collections.defaultdict(list)
    for block in blocks:
        if block.role in (Role.SAVED, Role.TEMPORARY):
            module, operator = block.holder or block.maker
            groups[family(module), operator, block.shape, block.dtype, block.nbytes, block.role].append(block)
    ranked = sorted(groups.items(), key=lambda group: -group[1][0].nbytes * len(group[1]))[:_LARGEST_TENSORS]
    return [
        {
            "bytes": nbytes,
            "count": len(same),
            "shape": list(shape),
            "dtype": str(dtype).removeprefix("torch."),
            "module": module if len(same) > 1 else (same[0].holder or same[0].maker).module,
            "operator": operator,
            "saved": role is Role.SAVED,
        }
        for (module, operator, shape, dtype, nbytes, role), same in ranked
    ]


def _accumulating_peak(step: Step, totals: list[int], device: Device) -> int:
    """The peak of a micro-batch that finds the gradients of the one before, and adds each new one to them at once."""
    earlier = [0] * (step.update + 2)
    for block in step.gradients:
        earlier[0] += device.rounded(block.nbytes)
        earlier[block.born + 1] -= device.rounded(block.nbytes)
    return max(
        map(int.__add__, totals[step.start : step.update + 1], list(itertools.accumulate(earlier))[step.start :])
    )


def _thinned(values: list[int]) -> list[int]:
    points = min(len(values), _TIMELINE_POINTS)
    return [max(values[len(values) * i // points : len(values) * (i + 1) // points]) for i in range(points)]


def _settings(subject: Subject, job: Job) -> dict[str, Any]:
    tokens = takes_tokens(subject)
    return {
        "seq_len": job.seq_len if tokens else None,
        "batch_size": job.batch_size if tokens else None,
        "dtype": job.dtype,
        "plan": job.plan.name,
        "device": job.device.name,
        **{name: getattr(job, name) for name in ("backend", "cann", "recompute", "optimizer", "lora", "fsdp", "tp")},
    }


def _notes(subject: Subject, job: Job, model: nn.Module, findings: Findings) -> list[str]:
    notes = [*job.notes, *(subject.blueprint.notes if isinstance(subject, Configured) else ()), *findings.notes]
    if job.plan != STOCK and not findings.replaced:
        notes.append("the plan replaces nothing in this model")
    if job.backend != "auto" and not findings.replaced:
        notes.append("--backend is for the modules that a plan replaces, and there are none")
    if job.recompute == "none" and any(getattr(part, "gradient_checkpointing", False) for part in model.modules()):
        notes.append("the model has gradient checkpointing switched on, and is priced with it")
    if job.gather_dtype not in (None, job.dtype):
        priced = f"FSDP computes in {job.gather_dtype}" if job.fsdp > 1 else "without FSDP, mix_precision is not priced"
        notes.append(f"the weights are {job.dtype}; {priced}")
    positions = getattr(getattr(model, "config", None), "max_position_embeddings", None)
    if takes_tokens(subject) and isinstance(positions, int) and 0 < positions < job.seq_len:
        notes.append(f"{job.seq_len:,} tokens is more than the model's max_position_embeddings, {positions:,}")
    if job.memory is None and job.device.capacity_note:
        notes.append(f"{job.device.capacity_note} (--memory sets it)")
    return list(dict.fromkeys(notes))

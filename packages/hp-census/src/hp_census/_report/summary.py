"""Computes a report's figures from a traced step."""

import collections
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from hp_census._inputs.job import SETTINGS, STOCK, Job
from hp_census._inputs.unpriced import may_lower
from hp_census._report import Report
from hp_census._report.figures import module_pattern
from hp_census._schedule.rank_memory import RankMemory
from hp_census._setup.models import FromConfig, ModelSource, takes_tokens
from hp_census._setup.objectives import objective_of
from hp_census._setup.structure import count_experts, find_layers
from hp_census._trace.memory import Allocation, Category
from hp_census._trace.run import TracedRun

_LARGEST_TENSORS = 12
_TIMELINE_POINTS = 200  # The most points for one phase.
_NOT_COUNTED = {
    "cpu": ["what libraries allocate outside torch's allocator"],
    "cuda": ["kernels' workspaces", "NCCL's buffers", "loading and initialising the model"],
    "npu": ["kernels' workspaces", "loading and initialising the model"],
}


def summarize(source: ModelSource, job: Job, run: TracedRun, ranks: list[RankMemory], accumulating_peak: int) -> Report:
    """`ranks` has one entry for each rank of the pipeline. The report's top level describes the fullest."""
    rank = max(ranks, key=lambda each: each.peak)
    phase_peaks = {phase: max(levels) for phase, levels in rank.timeline.items() if levels}
    saved_by_module = _sums(((each.saved_by or each.made_by).module, each.nbytes) for each in rank.saved)
    unpriced = list(
        dict.fromkeys([*job.unpriced, *source.unpriced, *run.outcome.unpriced, *objective_of(job).unpriced()])
    )
    if is_over := _is_over(job, rank.peak):
        unpriced += job.savings
    imbalance = max(each.peak + each.imbalance_bytes for each in ranks) - rank.peak
    capacity, verdict = job.capacity, verdict_of(job, rank.peak, unpriced, imbalance)
    return Report(
        model=source.name,
        settings=_settings(source, job),
        parameters=run.parameters,
        experts=(experts := count_experts(run.model)) and experts * job.ep,
        saved_bytes=sum(saved_by_module.values()),
        peak_bytes=rank.peak,
        parameter_bytes=rank.parameter_bytes,
        gradient_bytes=rank.gradient_bytes,
        optimizer_bytes=rank.optimizer_bytes,
        host_bytes=rank.host_bytes,
        capacity_bytes=capacity,
        headroom_bytes=None if capacity is None else capacity - rank.peak,
        reserve_bytes=list(job.device.reserve(rank.peak)),
        imbalance_bytes=imbalance,
        kept=_kept(job),
        fits=None if capacity is None or (is_over and verdict == "unknown") else not is_over,
        verdict=verdict,
        unpriced=list(map(str, unpriced)),
        peak={
            "phase": next(name for name, most in phase_peaks.items() if most == rank.peak),
            **rank.site._asdict(),
            "bytes": {category.value: rank.held[category] for category in Category},
        },
        phase_peak_bytes=phase_peaks,
        accumulating_peak_bytes=accumulating_peak,
        stages=[_stage(number, each, job, unpriced) for number, each in enumerate(ranks)],
        saved_by_kind=_by_kind(run.model, saved_by_module),
        saved_by_module=saved_by_module,
        largest_tensors=_largest(rank.activations),
        backends={name: sorted(used) for name, used in sorted(run.backends.items())},
        replaced=dict(collections.Counter(run.outcome.replaced.values())),
        left_alone={module_pattern(name): reason for name, reason in run.outcome.left_alone.items()},
        not_counted=_NOT_COUNTED[job.device.type],
        notes=_notes(source, job, run),
        timeline={phase: _thinned(levels) for phase, levels in rank.timeline.items() if levels},
    )


def verdict_of(job: Job, peak: int, unpriced: list[str], imbalance: int = 0) -> str:
    """A verdict is firm only if nothing that is unpriced could reverse it."""
    if _is_over(job, peak):
        return "unknown" if may_lower(unpriced) else "does_not_fit"
    if job.capacity is None or unpriced:
        return "unknown"
    return "fits" if peak + imbalance <= job.device.safe_peak(job.capacity) else "tight"


def _is_over(job: Job, peak: int) -> bool:
    if job.capacity is None:
        return False
    # A caching allocator always holds more than its tensors, so it cannot fill a device to the last byte.
    return peak > job.capacity if job.device.type == "cpu" else peak >= job.capacity


def _stage(number: int, rank: RankMemory, job: Job, unpriced: list[str]) -> dict[str, Any]:
    return {
        "stage": number,
        "layers": [layer for layers in rank.layers for layer in layers],
        "peak_bytes": rank.peak,
        "verdict": verdict_of(job, rank.peak, unpriced, rank.imbalance_bytes),
        "parameter_bytes": rank.parameter_bytes,
        "gradient_bytes": rank.gradient_bytes,
        "optimizer_bytes": rank.optimizer_bytes,
        "saved_bytes": sum(each.nbytes for each in rank.saved),
        "micro_batches_alive": rank.micro_batches_alive,
    }


def _kept(job: Job) -> dict[str, int] | None:
    """What the activation budget keeps of one micro-batch, in all stages together."""
    if not job.activation_budget:
        return None
    counts = collections.Counter(layer.keeps for layer in job.kept if layer.bytes)
    nbytes = sum(layer.bytes for layer in job.kept)
    return {"bytes": nbytes, "whole_layers": counts["layer"], "attention_layers": counts["attention"]}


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


def _thinned(values: list[int]) -> list[int]:
    """Downsample a phase's timeline, keeping the maximum of each stretch so that no peak is lost."""
    points = min(len(values), _TIMELINE_POINTS)
    return [max(values[len(values) * i // points : len(values) * (i + 1) // points]) for i in range(points)]


def _settings(source: ModelSource, job: Job) -> dict[str, Any]:
    """Every flag's value, with the defaults worked out that follow from other flags."""
    settings = {name: getattr(job, name) for name in SETTINGS if name != "memory"}
    settings |= {"plan": job.plan.name, "device": job.device.name, "reduce_dtype": job.reduced_in}
    settings |= {"world_size": job.ranks, "expert_fsdp": job.expert_shards, "replicas": job.replicas}
    settings |= {"micro_batches": job.micro_batches, "global_batch": job.micro_batches * job.batch_size * job.dp}
    settings |= {"optimizer_kernel": job.update_kernel, "pp_chunks": job.chunks, "ulysses_degree": job.head_groups}
    settings |= {"grad_sync": "last" if job.defers_reduction else "every"}
    settings |= {"reshard_after_backward": not job.stays_gathered, "trainer": job.trainer and job.trainer.name}
    settings |= {"completion_len": job.head and job.completion_tokens, "rollout_batch": job.generated_at_once or None}
    settings |= {"ep_overlap": job.overlaps_dispatch}
    settings |= {"reduce_dtype": job.dtype} if job.zero else {}
    settings |= {"node_size": job.speeds.node_size, "speed": dict(job.speed), "ep_imbalance": job.ep_imbalance or 1.0}
    if not takes_tokens(source):
        settings |= {"seq_len": None, "batch_size": None, "global_batch": None}
    return {name: list(value) if isinstance(value, tuple) else value for name, value in settings.items()}


def _notes(source: ModelSource, job: Job, run: TracedRun) -> list[str]:
    model, details = run.model, run.outcome
    notes = [*job.notes, *(source.spec.notes if isinstance(source, FromConfig) else ()), *details.notes]
    is_changed = details.replaced or details.partly
    if job.plan != STOCK and not is_changed:
        notes.append("the plan replaces nothing in this model")
    if job.backend != "auto" and not is_changed:
        notes.append("--backend is for the modules that a plan replaces, and there are none")
    if job.recompute == "none" and any(getattr(part, "gradient_checkpointing", False) for part in model.modules()):
        notes.append("the model has gradient checkpointing switched on, and is priced with it")
    sequences = job.micro_batches * job.batch_size * job.dp
    if job.global_batch not in (None, sequences):
        notes.append(
            f"the global batch of {job.global_batch:,} does not divide among the ranks, so {sequences:,} is priced"
        )
    if job.rollout is not None:
        notes.append("the step time leaves out generation and rewards, which may take longer than the rest")
    if job.pp > 1 and job.global_batch is None:
        notes.append(f"a step of {job.micro_batches} micro-batches is assumed (--global-batch sets it)")
    if job.ep > 1 and job.ep_imbalance is None:
        notes.append("routing is priced as balanced, and the verdict leaves a margin for real routers (--ep-imbalance)")
    if job.replicas > 1 and not (job.uses_fsdp or job.zero or job.ddp_buckets or job.megatron):
        notes.append("replicas are priced as summing their gradients in place; DDP's buckets would hold another copy")
    if job.zero and job.replicas == 1:
        notes.append("--zero shards over the replicas in --world-size, and there is only one")
    if job.tp == 1 and (job.sequence_parallel or job.loss_parallel):
        notes.append("sequence and loss parallelism split among the ranks of --tp, and there is only one")
    positions = getattr(getattr(model, "config", None), "max_position_embeddings", None)
    if takes_tokens(source) and isinstance(positions, int) and 0 < positions < job.seq_len:
        notes.append(f"{job.seq_len:,} tokens is more than the model's max_position_embeddings, {positions:,}")
    if job.memory is None and job.device.capacity_note:
        notes.append(f"{job.device.capacity_note} (--memory sets it)")
    return list(dict.fromkeys(notes))

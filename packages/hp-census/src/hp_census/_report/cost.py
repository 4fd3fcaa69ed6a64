"""Computes a report's `cost` from a modelled step."""

from typing import Any

from hp_census._cost.clock import levels_in_time, seconds_by_tick
from hp_census._cost.step import StepTime
from hp_census._cost.work import PARTS
from hp_census._inputs.job import Job
from hp_census._report.figures import Figures
from hp_census._schedule.compose import RankStep
from hp_census._schedule.profile import Profile


def rates(job: Job, profile: Profile, time: StepTime) -> dict[str, float]:
    """The step's seconds, one device's share of its tokens in a second, and its MFU."""
    speed = job.speeds
    seconds, tokens = time.seconds * speed.scale, job.micro_batches * job.batch_size * job.dp * job.seq_len
    tokens *= job.sequences_per_sample
    devices = job.ranks * job.device_map
    flops = profile.model_flops * job.micro_batches * job.dp / devices
    peak = speed.fp32_tflops if job.dtype == "float32" else speed.tflops
    return {
        "step_seconds": seconds,
        "tokens_per_second": tokens / devices / seconds,
        "mfu": flops / seconds / peak / 1e12,
    }


def describe_cost(report: Figures, job: Job, profile: Profile, ranks: list[RankStep], time: StepTime) -> dict[str, Any]:
    """The counts and the timeline are those of the fullest rank, which the rest of `report` describes too."""
    rank, speed = max(report.stages, key=lambda stage: stage["peak_bytes"])["stage"], job.speeds
    timed = 0 if job.device_map > 1 else rank  # The devices of a map share one process, and its time.
    work = time.ranks[timed]
    costs = (cost for segment in profile.segments for each in segment.costs.values() for cost in each)
    ticks, timeline = seconds_by_tick(speed, costs), {}
    for phase, peak in report.phase_peak_bytes.items():
        levels = levels_in_time(ranks[rank].moments(phase), ticks)
        # Where the report is from a full trace, its peak can differ a little from the composed one.
        levels = [level * peak // most for most in [max(*levels, 1)] for level in levels]
        timeline[phase] = {"seconds": time.phases[timed][phase] * speed.scale, "bytes": levels}
    return {
        **rates(job, profile, time),
        **({} if report.settings["seq_len"] else {"tokens_per_second": None}),
        **{name: round(work.counts[name]) for name in ("matmul_flops", "launches", "host_syncs")},
        "collective_bytes": {kind: round(nbytes) for kind, nbytes in sorted(work.sent.items())},
        "seconds": {part: work.seconds[part] * speed.scale for part in PARTS},
        "scale": speed.scale,
        "timeline": timeline,
    }

"""Reads a rank's memory from a trace that ran the whole step, with torch's own optimizers."""

import itertools

from hp_census._inputs.job import Job
from hp_census._schedule.events import Update
from hp_census._schedule.rank_memory import RankMemory
from hp_census._trace.memory import CallSite, Category
from hp_census._trace.step import StepTrace


def read_full_trace(step: StepTrace, job: Job, update: Update, depth: int) -> tuple[RankMemory, int]:
    """`update` is the part of the optimizer that was not traced. Also returns the peak under accumulation."""
    memory, rounded = step.memory, job.device.rounded
    state = sum(map(rounded, update.state))
    totals = [total + state for total in memory.totals(rounded)]
    timeline = {
        "forward": totals[step.forward_start : step.backward_start + 1],
        "backward": totals[step.backward_start + 1 : step.optimizer_start + 1],
    }
    if job.optimizer != "none":
        timeline["optimizer"] = [*totals[step.optimizer_start :], totals[step.optimizer_start] + update.scratch]
    peak = max(map(max, timeline.values()))
    scratch = update.scratch if peak > max(totals[step.forward_start :]) else 0
    tick = step.optimizer_start if scratch else totals.index(peak, step.forward_start)
    held = {**dict.fromkeys(Category, 0), Category.OPTIMIZER: state, Category.TEMPORARY: scratch}
    for each in memory.alive_at(tick):
        held[each.category] += rounded(each.nbytes)
    busiest = max(range(step.forward_start, step.optimizer_start + 1), key=totals.__getitem__)

    def total(category: Category) -> int:
        return sum(each.nbytes for each in memory.allocations if each.category is category)

    described = RankMemory(
        timeline,
        held,
        site=memory.call_site_at(tick) or CallSite("", "update" if scratch else ""),
        activations=list(memory.alive_at(busiest)),
        saved=step.saved,
        parameter_bytes=total(Category.PARAMETER),
        gradient_bytes=sum(each.nbytes for each in set(step.gradients.values())),
        optimizer_bytes=total(Category.OPTIMIZER) + sum(update.state),
        layers=[range(depth)],
    )
    return described, max(peak, _accumulating_peak(step, totals, job))


def _accumulating_peak(step: StepTrace, totals: list[int], job: Job) -> int:
    """The earlier micro-batches' gradients are alive from the start, and each new one is added to them and freed."""
    earlier = [0] * (step.optimizer_start + 2)
    for each in set(step.gradients.values()):
        earlier[0] += job.device.rounded(each.nbytes)
        earlier[step.finish_of(each)] -= job.device.rounded(each.nbytes)
    passes = slice(step.forward_start, step.optimizer_start + 1)
    return max(map(int.__add__, totals[passes], list(itertools.accumulate(earlier))[passes]))

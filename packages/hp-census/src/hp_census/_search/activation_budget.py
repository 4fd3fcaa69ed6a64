"""Gives a layout that recomputes an activation budget, where that is faster and can be launched."""

import dataclasses

from hp_census._errors import CensusError
from hp_census._inputs.job import Job
from hp_census._report import Report
from hp_census._schedule.activation_budget import budgets_of
from hp_census._search.layouts import PricedLayout, Search
from hp_census._search.profiles import Pricer

_LEAST_GAIN = 0.005  # A smaller share of the step is not worth a flag.


def without_budget(job: Job) -> Job:
    """Layouts are searched without one, since the least memory that a layout needs is what makes it fit."""
    return dataclasses.replace(job, activation_budget=None)


def with_budget(
    pricer: Pricer, search: Search, own: Job, layout: PricedLayout, *, is_launched: bool = False
) -> tuple[PricedLayout, Report | None]:
    """The layout with the job's own budget or else `auto`, and its report. Or the layout as it is, and None.

    A job that `is_launched` would take `auto` from its device and not from --memory, so it then gets a size.
    """
    job, budget = layout.job, own.activation_budget
    if job.recompute == "none":  # The budget does nothing here, so the job's own can stay.
        return layout._replace(job=dataclasses.replace(job, activation_budget=budget)), None
    if not (budget or (budget is None and job.suits_budget)) or search.interrupted:
        return layout, None
    if "recompute_layers" in search.space.free:
        job = dataclasses.replace(job, recompute_layers=None)
    if "recompute" in search.space.free:
        job = dataclasses.replace(job, recompute="full")
    for tried in dict.fromkeys([budget or "auto", "auto"]):
        budgeted = dataclasses.replace(job, activation_budget=tried)
        try:
            if tried == "auto" and is_launched and job.memory is not None:
                budgeted = dataclasses.replace(job, activation_budget=_spare(pricer, job))
            report = pricer.price(budgeted, "trying an activation budget")
        except CensusError:
            break
        except KeyboardInterrupt:
            search.interrupted = True
            break
        if report.cost is not None and report.peak_bytes + report.imbalance_bytes <= search.limit(job):
            found = PricedLayout(budgeted, report.peak_bytes, {key: report.cost[key] for key in layout.rates}, True)
            if found.seconds < layout.seconds * (1 + _LEAST_GAIN if budget else 1 - _LEAST_GAIN):
                return found, report
            break
    return layout, None


def _spare(pricer: Pricer, job: Job) -> int:
    """What `auto` comes to, in round figures."""
    profile = pricer.profile(job, "trying an activation budget")
    spare = min(budgets_of(dataclasses.replace(job, activation_budget="auto"), profile)[0])
    unit = 1 << (20 if spare >= 1 << 26 else 10)
    return spare // unit * unit

"""Answers what a census was asked about a job: its price, what fits, or its best layouts."""

import dataclasses
from collections.abc import Collection

from hp_census._errors import CensusError
from hp_census._inputs.job import STOCK, VENDOR, Job, Plan
from hp_census._inputs.request import Request
from hp_census._report import Report
from hp_census._run import Runner
from hp_census._search.activation_budget import without_budget
from hp_census._search.answers import fewer_devices, find_remedy, search_layouts
from hp_census._search.fit import find_fit


def answer(runner: Runner, job: Job, request: Request, given: Collection[str]) -> Report:
    """`given` names the settings that flags gave, which a search leaves as they are."""
    if request.measured_step is not None:
        job = _scaled(runner, job, request.measured_step)
    if request.search:
        found, report = search_layouts(runner, job, given)
    elif request.fit is not None:
        found, report = _fit(runner, job, request.fit, given)
    else:
        found, report = job, runner.price(job, _label(job.plan))
        if request.remedy and report.verdict in ("does_not_fit", "tight"):
            report = dataclasses.replace(report, remedy=find_remedy(runner, job, report))
    if report.verdict == "unknown":  # The job may need no remedy, or another one.
        report = dataclasses.replace(report, remedy=None)
    if not request.compare:
        return report

    def baseline(plan: Plan) -> Report:
        """Every column shows the job that was found for the plan. A baseline's own best job goes in its `fit`."""
        priced = runner.price(dataclasses.replace(without_budget(found), plan=plan), _label(plan))
        if request.fit is None:
            return priced
        _, best = _fit(runner, dataclasses.replace(without_budget(job), plan=plan), request.fit, given)
        return dataclasses.replace(priced, fit=best.fit)

    report = dataclasses.replace(report, stock=baseline(STOCK))
    if job.device.type != "npu" or job.plan == VENDOR:
        return report
    try:
        vendor = baseline(VENDOR)
    except CensusError as error:  # The patches go by names, so they may not suit a model that no trainer lists.
        return dataclasses.replace(report, notes=[*report.notes, f"the vendor plan is not shown: {error}"])
    return dataclasses.replace(report, vendor=vendor if vendor.replaced else None)


def _label(plan: Plan) -> str:
    return {STOCK: "stock", VENDOR: "vendor"}.get(plan, "fused")


def _scaled(runner: Runner, job: Job, measured: float) -> Job:
    """The job with all times scaled so that its own step takes as long as was measured."""
    cost = runner.price(job, "the measured job").cost
    if cost is None:
        raise CensusError("--measured-step scales the modelled time, and this job has none")
    scale = job.speeds.scale * measured / cost["step_seconds"]
    return dataclasses.replace(job, speed=tuple({**dict(job.speed), "scale": scale}.items()))


def _fit(runner: Runner, job: Job, what: str, given: Collection[str]) -> tuple[Job, Report]:
    experts = runner.outline(job).experts if what == "devices" else None
    # `auto` gives way to any batch that fits without it, so it has no say in what does.
    budget, least = job.activation_budget, without_budget(job) if job.activation_budget == "auto" else job
    found, report = find_fit(least, what, lambda trial, label: runner.price(trial, label, timed=False), experts)
    if what == "devices" and (better := fewer_devices(runner, job, given, report)):
        return better
    found = dataclasses.replace(found, activation_budget=budget)
    return found, dataclasses.replace(runner.price(found, "timing"), fit=report.fit)

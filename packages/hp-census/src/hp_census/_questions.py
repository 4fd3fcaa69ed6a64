"""Answers what a census was asked about a job: its price, what fits, or its best layouts."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Collection

from hp_census._errors import CensusError
from hp_census._inputs.job import STOCK, VENDOR, Job, Plan
from hp_census._inputs.request import Request
from hp_census._reading import Reading
from hp_census._report import Report
from hp_census._report.wording import size
from hp_census._run import Runner
from hp_census._search.activation_budget import without_budget
from hp_census._search.answers import fewer_devices, find_remedy, search_layouts
from hp_census._search.fit import find_fit
from hp_census._search.layouts import PricedLayout
from hp_census._search.offers import Offers
from hp_census._search.profiles import SharingPricer
from hp_census._search.trainers import Trainers
from hp_census._write.drafts import WRITERS, Drafts
from hp_census._write.saving import save


def answer(runner: Runner, reading: Reading, request: Request, given: Collection[str]) -> Report:
    """`given` names the options that flags gave, which a search leaves as they are."""
    job, pricer, remedy = reading.job, SharingPricer(runner), None
    if request.measured_step is not None:
        job = _scaled(runner, job, request.measured_step)
    offers = functools.cache(lambda: _offers(pricer, reading._replace(job=job), given))
    if request.search:
        found, report, remedy = search_layouts(pricer, offers())
    elif request.fit is not None:
        found, report = _fit(runner, job, request.fit, given)
    else:
        found, report = runner.price_for_any_images(job, _label(job.plan))
        if request.remedy and report.verdict in ("does_not_fit", "tight"):
            remedy = find_remedy(pricer, offers(), report)
    if report.verdict == "unknown":  # The job may need no remedy, or another one.
        remedy = None
    if remedy is not None and request.write:  # A search's figure may come from parts of two traces.
        remedy = remedy._replace(peak=runner.price_for_any_images(remedy.job, "the remedy")[1].peak_bytes)
    if remedy is not None:
        report = dataclasses.replace(report, remedy=offers().describe(remedy, is_remedy=True))
    if request.compare:
        report = _compared(runner, job, found, report, request, given)
    if request.write is None:
        return report
    found = dataclasses.replace(found, images=job.images, image_pixels=job.image_pixels)  # A worst case is no setting.
    return _written(offers(), found, report, remedy, request)


def _offers(pricer: SharingPricer, reading: Reading, given: Collection[str]) -> Offers:
    job, origin, drafts = reading.job, reading.origin, reading.drafts
    offers = Offers(job, given, max(pricer.outline(job).depth, 1), drafts, reading.finish, is_named=drafts is not None)
    if origin is not None and job.trainer is None:
        offers.trainers = Trainers(pricer, origin, job, reading.finish)
    elif origin is not None and drafts is None and job.trainer is not None and job.trainer.name in WRITERS:
        # A flag may ask for what the file cannot say. The job then has no other way than its own.
        with contextlib.suppress(CensusError):
            offers.drafts = Drafts(WRITERS[job.trainer.name], origin) if job.trainer.is_data_parallel else None
        if not offers.stands(dataclasses.replace(job, global_batch=origin.job.global_batch)):
            offers.drafts = None
    return offers


def _written(offers: Offers, found: Job, report: Report, remedy: PricedLayout | None, request: Request) -> Report:
    """Save the remedy if there is one, and else the job that the report describes."""
    assert offers.drafts is not None
    job, peak = (found, report.peak_bytes) if remedy is None else (remedy.job, remedy.peak)
    is_in_vain = report.search == [] or (report.fit is not None and report.fit["value"] is None)
    if remedy is None and (is_in_vain or (report.verdict == "does_not_fit" and request.remedy)):
        raise CensusError(f"--write: nothing was written, since nothing was found to fit in {size(job.capacity or 0)}")
    if report.verdict == "unknown" and peak >= (job.capacity or math.inf) and request.remedy:
        raise CensusError(
            f"--write: nothing was written, since what is priced needs {size(peak)}, and a job with unpriced settings "
            "gets no remedy. --search answers for what is priced, and --no-remedy writes the job as it is"
        )
    draft = offers.draft(job)
    if not offers.stands(job):
        raise CensusError(f"--write: {offers.drafts.writer.title} would not run this layout as it was priced")
    save(draft.files, request.overwrite, like=offers.drafts.source)
    notes = [*offers.drafts.differences(draft.job), *draft.notes]
    if job.ranks == 1:
        notes.append("the job is written for one rank (--world-size sets it)")
    if request.trust_remote_code and offers.drafts.is_new:
        notes.append(
            "the job does not trust the model's own code: add the trainer's trust_remote_code if it needs that"
        )
    if set(request.set or ()) - {"attn_implementation"}:
        notes.append("the trainer does not make the changes of --set, so the model's own config must have them")
    written = {"trainer": offers.drafts.writer.name, "files": list(map(str, draft.files)), "peak_bytes": peak}
    written |= {"fill_in": draft.blanks, "command": draft.command, "nodes": draft.nodes}
    return dataclasses.replace(report, written=written, notes=[*notes, *report.notes])


def _compared(runner: Runner, job: Job, found: Job, report: Report, request: Request, given: Collection[str]) -> Report:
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

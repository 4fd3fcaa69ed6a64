"""Takes one job through the stages after the inputs: set-up, trace, schedule, cost and report."""

import contextlib
import copy
import dataclasses
import functools
import gc
import logging
import math
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from hp_census import _internals
from hp_census._cost.step import StepTimer
from hp_census._errors import CensusError, LayoutError, UnknownCostError, UnknownValuesError, describe
from hp_census._inputs.job import STOCK, Job, Plan
from hp_census._inputs.layout import Layout
from hp_census._report import Report
from hp_census._report.cost import describe_cost
from hp_census._report.summary import summarize, verdict_of
from hp_census._schedule import activation_budget
from hp_census._schedule.compose import compose, needs_composing
from hp_census._schedule.full_trace import read_full_trace
from hp_census._schedule.profile import Profile, make_profile
from hp_census._schedule.update import price_update
from hp_census._setup import device_map, hp_packages, multi_token, preparing, training
from hp_census._setup.axes import traced_degrees
from hp_census._setup.axes.expert import routing_of
from hp_census._setup.device_kernels import kernels_of
from hp_census._setup.images import filled_with_images
from hp_census._setup.models import FromConfig, ModelSource, example_inputs, takes_tokens
from hp_census._setup.objectives import objective_of, rollout
from hp_census._setup.objectives.frozen import Models, teacher_dtype
from hp_census._setup.structure import Outline, outline_of
from hp_census._setup.weights import describe_weights
from hp_census._trace.apart import convert_uncounted, peak_of_calls
from hp_census._trace.costs import Cost
from hp_census._trace.layer_recorder import SharedStateError
from hp_census._trace.run import TracedRun
from hp_census._trace.shapes import ShapeCache
from hp_census._trace.step import convert_model, trace_step
from hp_census._trace.tracer import Tracer

_MOST_LAUNCHES = 100_000  # In hp-ops' loops, of one trace. Counting more would take minutes.


class Runner:
    """Prices jobs for one model. The jobs share inferred shapes, loaded plans, and whether layers can be replayed."""

    def __init__(
        self,
        source: ModelSource,
        progress: Callable[[str], None],
        *,
        teacher: ModelSource | None = None,
        replay_layers: bool = True,
    ) -> None:
        self._source, self._teacher, self.progress = source, teacher, progress
        self._replay_layers = replay_layers
        self._flops_of_sample: dict[Job, float | None] = {}
        self._shapes, self._load_plan = ShapeCache(), functools.cache(hp_packages.load_plan)
        self._outline: Outline | None = None
        self._planned: dict[tuple[str, Plan, str, int], tuple[nn.Module, hp_packages.PlanResult]] = {}
        self._last: tuple[Job, Profile] | None = None  # A search for a remedy starts from this one.

    def price(self, job: Job, label: str, *, timed: bool = True) -> Report:
        """`label` names the job in progress messages. Without `timed` the report has no `cost`, which is quicker."""
        job.check()
        job = self._with_budget_shared(job, label)
        composed = needs_composing(job)
        run = self.trace(job, label, whole_step=not composed, timed=timed)
        profile = ranks = None
        if composed:
            ranks = accumulating = compose(profile := _profile_of(run, job), job)
            if job.micro_batches == 1:
                accumulating = compose(profile, dataclasses.replace(job, global_batch=2 * job.batch_size * job.dp))
            described, accumulating_peak = [rank.describe() for rank in ranks], max(rank.peak for rank in accumulating)
        else:
            update = price_update([] if run.traced_update else run.updated_weights(), job)
            rank, accumulating_peak = read_full_trace(run.step, job, update, len(run.decoder))
            described = [rank]
        report = summarize(self._source, job, run, described, accumulating_peak)
        if not timed:
            return report
        if run.uncounted:
            return dataclasses.replace(report, notes=[*report.notes, f"no time is modelled, because {run.uncounted}"])
        profile = dataclasses.replace(profile or _profile_of(run, job), model_flops=self._model_flops(run, job, label))
        self._last = _as_traced(job), profile
        time = StepTimer(job.speeds).time(profile, job)
        return dataclasses.replace(
            report, cost=describe_cost(report, job, profile, ranks or compose(profile, job), time)
        )

    def price_for_any_images(self, job: Job, label: str, *, timed: bool = True) -> tuple[Job, Report]:
        """Where a file does not count its images: the worst case if that fits, and else the job as it is."""
        worst = filled_with_images(job, self._source.spec) if isinstance(self._source, FromConfig) else None
        if worst is not None and job.capacity is not None:
            with contextlib.suppress(CensusError):  # Images are not priced for every model and layout.
                report = self.price(worst, f"{label}, all images", timed=timed)
                if verdict_of(worst, report.peak_bytes, [], report.imbalance_bytes) == "fits":
                    return worst, report
        return job, self.price(job, label, timed=timed)

    def _with_budget_shared(self, job: Job, label: str) -> Job:
        """The job with what its activation budget decides for each layer."""
        if not job.activation_budget:
            return job
        run = self.trace(job, label, whole_step=False)
        sizes = run.layer_sizes()
        budgets, ranks = activation_budget.budgets_of(job, _profile_of(run, job))
        shared = activation_budget.decide(job, sizes, budgets, ranks)
        if job.activation_budget == "auto" and job.ep > 1:  # What is kept widens the margin for uneven routing.
            profile = _profile_of(self.trace(shared, label, whole_step=False), shared)
            spares = (activation_budget.spare_of(job, rank.describe()) for rank in compose(profile, shared))
            budgets = activation_budget.narrowed(shared, ranks, budgets, spares)
            shared = activation_budget.decide(job, sizes, budgets, ranks)
        return shared

    def profile(self, job: Job, label: str) -> Profile:
        """The profile with its costs, for a search."""
        if self._last is not None and self._last[0] == _as_traced(job):
            return self._last[1]
        run = self.trace(job, label, whole_step=False, timed=True)
        if run.uncounted:
            raise UnknownCostError(f"no time is modelled, because {run.uncounted}")
        return dataclasses.replace(_profile_of(run, job), model_flops=self._model_flops(run, job, label))

    def _model_flops(self, run: TracedRun, job: Job, label: str) -> float:
        """A split model repeats some work, and a mask makes attention visit more. So such a job is traced without."""
        is_split = max(traced_degrees(job)) > 1
        is_masked = job.dense_mask or (job.padded_from is not None and job.batch_size >= job.padded_from)
        plain = _one_sample(job)
        if not is_split and not is_masked:
            flops = _unrepeated_flops(run)
            if job.recompute == "none":
                self._flops_of_sample.setdefault(plain, flops / job.batch_size)
            return flops
        if plain not in self._flops_of_sample:
            self._flops_of_sample[plain] = None
            with contextlib.suppress(CensusError, UnknownCostError):  # The whole sequence may be too long to trace.
                whole = self._trace_replaying(plain, f"{label}, for its MFU", False, _MOST_LAUNCHES)
                self._flops_of_sample[plain] = _unrepeated_flops(whole)
        if (of_sample := self._flops_of_sample[plain]) is None:
            return _unrepeated_flops(run) * job.ranks / (job.dp * job.pp)
        return of_sample * job.batch_size

    def count(self, job: Job) -> list[Cost]:
        """The step's launches and waits, however many they are."""
        job = self._with_budget_shared(job, "counting")
        return self._trace_replaying(job, "counting", not job.uses_fsdp, math.inf).costs

    def outline(self, job: Job) -> Outline:
        if self._outline is None:
            with _isolated(), _libraries_quiet():
                self._outline = outline_of(self._source.build(job), takes_tokens(self._source))
        return self._outline

    def trace(self, job: Job, label: str, *, whole_step: bool, timed: bool = False) -> TracedRun:
        """Trace one micro-batch. The optimizer runs too if `whole_step`, and else the schedule adds it."""
        try:
            if timed and job.zero and {"optimizer", "parameters"} & set(job.offload):
                raise UnknownCostError("ZeRO's offload updates on the host, whose speed is not known")
            return self._trace_replaying(job, label, whole_step, _MOST_LAUNCHES * timed)
        except UnknownCostError as error:
            reason = str(error)
        return dataclasses.replace(self._trace_replaying(job, label, whole_step, 0), uncounted=reason)

    def _trace_replaying(self, job: Job, label: str, whole_step: bool, most_launches: float) -> TracedRun:
        with _isolated(), _libraries_quiet():
            try:
                return self._trace(job, label, whole_step, most_launches)
            except SharedStateError:
                self._replay_layers = False
            return self._trace(job, f"{label}, every layer", whole_step, most_launches)

    def _trace(self, job: Job, label: str, whole_step: bool, most_launches: float) -> TracedRun:
        source = self._source
        self.progress(f"{label}: building the model")
        # Under FSDP the layers see only the gathered weights, which are in the dtype that they compute with.
        built = dataclasses.replace(job, dtype=job.dtype if job.uses_fsdp else job.weight_dtype)
        model, outcome = self._planned_model(built)
        parameters = preparing.prepare_model(model, job, outcome)
        placement = device_map.place(source.build(job), job, outcome) if job.device_map > 1 else None
        objective = objective_of(job)
        examples = example_inputs(source, built) or ((), objective.batch(model))
        teacher = self._planned_teacher(job)
        models = Models(source, model, teacher, outcome.has_fused_loss)
        compute_loss = functools.partial(objective.forward, models)
        tracer = Tracer(job.device, self._shapes, most_launches=most_launches)

        def on_phase(phase: str) -> None:
            self.progress(f"{label}: {phase}")

        with contextlib.ExitStack() as stack:
            meshes = stack.enter_context(preparing.meshes_of(job))
            stack.enter_context(self._explaining_errors(tracer))
            kernels = stack.enter_context(kernels_of(job))
            if job.has_flash_attention:
                stack.enter_context(_internals.transformers_without_masks())
            backends = stack.enter_context(hp_packages.operators_as_on(job, tracer.counter))
            if tracer.counter is not None:
                stack.enter_context(tracer.counter.watching())
            stack.enter_context(tracer)
            convert_model(tracer, model)
            if teacher is not None:
                convert_uncounted(tracer, teacher)
            weights = stack.enter_context(preparing.distributed(model, job, meshes, outcome))
            traces_update = whole_step and training.has_torch_optimizer(job, weights)
            optimizers = training.make_optimizers(model, job) if traces_update else []
            replays = self._replay_layers and not training.caches_casts(job)
            step = trace_step(tracer, model, examples, compute_loss, optimizers, replays, on_phase)
            generation, scoring = 0, peak_of_calls(tracer, objective.scoring_calls(models), job.device.rounded)
            if job.generated_at_once:
                on_phase("generation")
                generation = peak_of_calls(tracer, rollout.fullest_calls(job, model), job.device.rounded)
        costs = [] if tracer.counter is None else tracer.counter.costs
        used, taught = {**kernels, **backends}, [] if teacher is None else describe_weights(teacher, job)
        run = TracedRun(model, step, weights, parameters, outcome, used, traces_update, costs, taught, generation)
        return dataclasses.replace(run, placement=placement, scoring_bytes=scoring)

    def _planned_teacher(self, job: Job) -> nn.Module | None:
        """A plan's file names the student's modules. Any other plan applies to each model that a trainer loads."""
        if self._teacher is None:
            return None
        teacher = self._teacher.build(dataclasses.replace(job, dtype=teacher_dtype(job)))
        if job.plan.path is None:
            self._load_plan(job.plan, job.backend)(teacher)
        return teacher.requires_grad_(False).eval()

    def _planned_model(self, job: Job) -> tuple[nn.Module, hp_packages.PlanResult]:
        """A new model with the plan applied. To copy a fused model takes a sixth of the time of fusing another."""
        key = job.dtype, job.plan, job.backend, job.mtp_layers and job.pp > 1
        apply_plan = self._load_plan(job.plan, job.backend)
        if key in self._planned:
            return copy.deepcopy(self._planned[key])
        model = self._source.build(job)
        self._outline = self._outline or outline_of(model, takes_tokens(self._source))
        predictors = multi_token.make_predictors(model, job)
        planned = model, apply_plan(model)
        for predictor in predictors:
            apply_plan(predictor.model)
        multi_token.attach_predictors(model, predictors)
        if job.plan != STOCK and isinstance(self._source, FromConfig):
            self._planned[key] = copy.deepcopy(planned)
        return planned

    @contextlib.contextmanager
    def _explaining_errors(self, tracer: Tracer) -> Iterator[None]:
        """Turn an error in the trace into a CensusError that names the module in which it happened."""
        try:
            yield
        except (SharedStateError, UnknownCostError, LayoutError):
            raise
        except Exception as error:
            if isinstance(error, UnknownValuesError):
                reason = f"{error}, and without weights those are not known"
            elif isinstance(error, CensusError) and not tracer.failed_in:
                raise
            else:
                reason = str(error) if isinstance(error, CensusError) else f"it fails with {describe(error)}"
            where = f" at {tracer.failed_in}" if tracer.failed_in else ""
            raise CensusError(f"cannot price {self._source.name}{where}: {reason}") from error


def _as_traced(job: Job) -> Job:
    """The job without two settings that a search for a remedy changes, and that no profile depends on."""
    rows = job.generated_at_once or None  # Only generation depends on the global batch.
    return dataclasses.replace(job, global_batch=None, optimizer_kernel="auto", rollout_batch=rows)


def _profile_of(run: TracedRun, job: Job) -> Profile:
    profile = make_profile(run.step, run.weights, run.decoder, job.device.rounded, run.costs)
    activation_budget.add_passing(profile, job)
    profile.teacher, profile.generation_bytes = run.teacher, run.generation_bytes
    profile.placement, profile.scoring_bytes = run.placement, run.scoring_bytes
    return dataclasses.replace(profile, unpriced=frozenset(run.outcome.unpriced), routing=routing_of(run.model))


def _one_sample(job: Job) -> Job:
    """The job's plainest form: one sample without a mask, on one device, with nothing recomputed."""
    plain: dict[str, Any] = dataclasses.asdict(Layout(dtype=job.dtype, precision="pure"))
    plain |= {"batch_size": 1, "global_batch": None, "dense_mask": False, "padded_from": None, "offload": ()}
    plain |= {"activation_budget": None, "kept": ()}
    return dataclasses.replace(job, recompute="none", recompute_layers=None, optimizer_kernel="auto", **plain)


def _unrepeated_flops(run: TracedRun) -> float:
    """Those of the forward and the backward. Muon's update has matmuls too."""
    passes = (cost for cost in run.costs if cost.tick <= run.step.optimizer_start)
    return sum(sum(cost.matmul_flops.values()) for cost in passes if not cost.is_recomputed)


@contextlib.contextmanager
def _isolated() -> Iterator[None]:
    """Trace a plain eager step whatever modes the caller has entered, and keep the caller's random-number state."""
    thresholds = gc.get_threshold()
    # Searching the model's many objects for garbage, again and again, would take a third of the time.
    gc.set_threshold(thresholds[0], 1 << 30)
    try:
        with (
            _internals.fake_tensor.unset_fake_temporarily(),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autograd.set_detect_anomaly(False),  # Anomaly detection reads every gradient's values.
            # A compiled module would compile the tracer too. This call also imports Dynamo, which torch would otherwise
            # do in mid-trace, where the tensors that it makes on import would be counted.
            torch.compiler.set_stance("force_eager"),
            torch.random.fork_rng(devices=[]),
            # The optimizers of torch 2.7 make their step counters on the default device, and then read them.
            contextlib.nullcontext() if torch.empty(0).is_cpu else torch.device("cpu"),
        ):
            yield
    finally:
        gc.set_threshold(*thresholds)


@contextlib.contextmanager
def _libraries_quiet() -> Iterator[None]:
    """Hide the advice of torch and Transformers, which is about running the model for real."""
    with contextlib.ExitStack() as stack, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"(torch|transformers|peft)\b")
        if sys.modules.get("transformers"):
            from transformers.utils import logging as log

            stack.callback(log.set_verbosity, log.get_verbosity())
            stack.callback(log.warning_once.cache_clear)  # A later real run must still get the warnings hidden here.
            log.set_verbosity(max(log.get_verbosity(), logging.ERROR))
        yield

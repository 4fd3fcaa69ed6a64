"""Takes one job through the stages after the inputs: set-up, trace, schedule and report."""

import contextlib
import dataclasses
import functools
import gc
import logging
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from hp_census import _internals
from hp_census._errors import CensusError, LayoutError, UnknownValuesError, describe
from hp_census._inputs.job import Job
from hp_census._report import Report
from hp_census._report.summary import summarize
from hp_census._schedule.compose import compose, needs_composing
from hp_census._schedule.full_trace import read_full_trace
from hp_census._schedule.profile import make_profile
from hp_census._schedule.update import price_update
from hp_census._setup import hp_packages, preparing, training
from hp_census._setup.device_kernels import kernels_of
from hp_census._setup.models import ModelSource, example_inputs, loss_of
from hp_census._setup.structure import count_experts
from hp_census._trace.costs import Cost
from hp_census._trace.layer_recorder import SharedStateError
from hp_census._trace.run import TracedRun
from hp_census._trace.shapes import ShapeCache
from hp_census._trace.step import convert_model, trace_step
from hp_census._trace.tracer import Tracer


class Runner:
    """Prices jobs for one model. The jobs share inferred shapes, loaded plans, and whether layers can be replayed."""

    def __init__(self, source: ModelSource, progress: Callable[[str], None], *, replay_layers: bool = True) -> None:
        self._source, self._progress, self._replay_layers = source, progress, replay_layers
        self._shapes, self._load_plan = ShapeCache(), functools.cache(hp_packages.load_plan)

    def price(self, job: Job, label: str, *, composed: bool | None = None) -> Report:
        """`label` names the job in progress messages. `composed` overrides `needs_composing`, to compare the two."""
        job.check()
        composed = needs_composing(job) if composed is None else composed
        run = self.trace(job, label, whole_step=not composed)
        if not composed:
            update = price_update([] if run.traced_update else run.updated_weights(), job)
            rank, accumulating_peak = read_full_trace(run.step, job, update, len(run.decoder))
            return summarize(self._source, job, run, [rank], accumulating_peak)
        profile = make_profile(run.step, run.weights, run.decoder, job.device.rounded)
        ranks = accumulating = compose(profile, job)
        if job.micro_batches == 1:
            accumulating = compose(profile, dataclasses.replace(job, global_batch=2 * job.batch_size * job.dp))
        described = [rank.describe() for rank in ranks]
        return summarize(self._source, job, run, described, max(rank.peak for rank in accumulating))

    def count(self, job: Job) -> list[Cost]:
        """The step's launches and waits. This is slower than `price`, as hp-ops then runs its loops in full."""
        return self.trace(job, "counting", whole_step=True, counts_costs=True).costs

    def count_experts(self, job: Job) -> int | None:
        with _isolated(), _libraries_quiet():
            return count_experts(self._source.build(job))

    def trace(self, job: Job, label: str, *, whole_step: bool, counts_costs: bool = False) -> TracedRun:
        """Trace one micro-batch. FSDP and the optimizer run too if `whole_step`; else the schedule adds them."""
        with _isolated(), _libraries_quiet():
            try:
                return self._trace(job, label, whole_step, counts_costs)
            except SharedStateError:
                self._replay_layers = False
            return self._trace(job, f"{label}, every layer", whole_step, counts_costs)

    def _trace(self, job: Job, label: str, whole_step: bool, counts_costs: bool) -> TracedRun:
        source, apply_plan = self._source, self._load_plan(job.plan, job.backend)
        self._progress(f"{label}: building the model")
        # Under FSDP the layers see only the gathered weights, which are in the dtype that they compute with.
        built = dataclasses.replace(job, dtype=job.dtype if job.uses_fsdp and not whole_step else job.weight_dtype)
        model = source.build(built)
        outcome = apply_plan(model)
        parameters = preparing.prepare_model(model, job, outcome.notes)
        examples = example_inputs(source, model, built)
        tracer = Tracer(job.device.type, self._shapes, counts_costs=counts_costs)
        autocasts = job.weight_dtype != job.dtype and not job.uses_fsdp
        # Autocast's cache holds each cast weight to the end of the forward. That shows only where autograd does not
        # save them anyway, and a replayed layer could not leave them behind.
        caches_casts = autocasts and job.recompute != "none"

        def compute_loss(inputs: Any) -> Tensor:
            with contextlib.ExitStack() as stack:
                if autocasts:
                    stack.enter_context(torch.autocast("cpu", getattr(torch, job.dtype), cache_enabled=caches_casts))
                return loss_of(source, model(*inputs[0], **inputs[1]))

        def on_phase(phase: str) -> None:
            self._progress(f"{label}: {phase}")

        with contextlib.ExitStack() as stack:
            meshes = stack.enter_context(preparing.meshes_of(job, with_fsdp=whole_step))
            stack.enter_context(self._explaining_errors(tracer))
            kernels = stack.enter_context(kernels_of(job))
            backends = stack.enter_context(hp_packages.operators_as_on(job, tracer.counter))
            if tracer.counter is not None:
                stack.enter_context(tracer.counter.watching())
            stack.enter_context(tracer)
            convert_model(tracer, model)
            weights = stack.enter_context(preparing.distributed(model, job, meshes, outcome))
            traces_update = whole_step and training.has_torch_optimizer(job, weights)
            optimizers = training.make_optimizers(model, job) if traces_update else []
            replays = self._replay_layers and not caches_casts
            step = trace_step(tracer, model, examples, compute_loss, optimizers, replays, on_phase)
        costs = [] if tracer.counter is None else tracer.counter.costs
        return TracedRun(model, step, weights, parameters, outcome, {**kernels, **backends}, traces_update, costs)

    @contextlib.contextmanager
    def _explaining_errors(self, tracer: Tracer) -> Iterator[None]:
        """Turn an error in the trace into a CensusError that names the module in which it happened."""
        try:
            yield
        except SharedStateError:
            raise
        except Exception as error:
            if isinstance(error, LayoutError):
                raise
            if isinstance(error, UnknownValuesError):
                reason = f"{error}, and without weights those are not known"
            elif isinstance(error, CensusError) and not tracer.failed_in:
                raise
            else:
                reason = str(error) if isinstance(error, CensusError) else f"it fails with {describe(error)}"
            where = f" at {tracer.failed_in}" if tracer.failed_in else ""
            raise CensusError(f"cannot price {self._source.name}{where}: {reason}") from error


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
        ):
            yield
    finally:
        gc.set_threshold(*thresholds)


@contextlib.contextmanager
def _libraries_quiet() -> Iterator[None]:
    """Hide the advice of torch and Transformers, which is about running the model for real."""
    with contextlib.ExitStack() as stack, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"(torch|transformers)\b")
        if sys.modules.get("transformers"):
            from transformers.utils import logging as log

            stack.callback(log.set_verbosity, log.get_verbosity())
            stack.callback(log.warning_once.cache_clear)  # A later real run must still get the warnings hidden here.
            log.set_verbosity(max(log.get_verbosity(), logging.ERROR))
        yield

"""Takes one job through the stages after the inputs: set-up, trace and report."""

import contextlib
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
from hp_census._errors import CensusError, UnknownValuesError, describe
from hp_census._inputs.job import Job
from hp_census._report import Report
from hp_census._report.summary import RunDetails, summarize
from hp_census._setup import hp_packages, training
from hp_census._setup.device_kernels import kernels_of
from hp_census._setup.lora import add_adapters
from hp_census._setup.models import ModelSource, example_inputs, loss_of
from hp_census._setup.structure import count_experts
from hp_census._trace.costs import Cost
from hp_census._trace.layer_recorder import SharedStateError
from hp_census._trace.shapes import ShapeCache
from hp_census._trace.step import convert_model, trace_step
from hp_census._trace.tracer import Tracer


class Runner:
    """Prices jobs for one model. The jobs share inferred shapes, loaded plans, and whether layers can be replayed."""

    def __init__(self, source: ModelSource, progress: Callable[[str], None], *, replay_layers: bool = True) -> None:
        self._source, self._progress, self._replay_layers = source, progress, replay_layers
        self._shapes, self._load_plan = ShapeCache(), functools.cache(hp_packages.load_plan)

    def price(self, job: Job, label: str) -> Report:
        """`label` names the job in progress messages."""
        return self._run(job, label, counts_costs=False)[0]

    def count(self, job: Job) -> list[Cost]:
        """The step's launches and waits. This is slower than `price`, as hp-ops then runs its loops in full."""
        return self._run(job, "counting", counts_costs=True)[1]

    def _run(self, job: Job, label: str, *, counts_costs: bool) -> tuple[Report, list[Cost]]:
        with _isolated(), _libraries_quiet():
            try:
                return self._trace(job, label, counts_costs)
            except SharedStateError:
                self._replay_layers = False
            return self._trace(job, f"{label}, every layer", counts_costs)

    def count_experts(self, job: Job) -> int | None:
        with _isolated(), _libraries_quiet():
            return count_experts(self._source.build(job))

    def _trace(self, job: Job, label: str, counts_costs: bool) -> tuple[Report, list[Cost]]:
        source, details, apply_plan = self._source, RunDetails(), self._load_plan(job.plan, job.backend)
        self._progress(f"{label}: building the model")
        model = source.build(job)
        details.replaced, details.left_alone, details.notes = apply_plan(model)
        if job.lora:
            add_adapters(model, job.lora, details.notes)
        if job.recompute != "none":
            training.enable_recompute(model, job.recompute)
        details.parameters = sum(parameter.numel() for parameter in model.parameters())
        examples = example_inputs(source, model, job)
        tracer = Tracer(job.device.type, self._shapes, counts_costs=counts_costs)

        def compute_loss(inputs: Any) -> Tensor:
            return loss_of(source, model(*inputs[0], **inputs[1]))

        def on_phase(phase: str) -> None:
            self._progress(f"{label}: {phase}")

        with contextlib.ExitStack() as stack:
            if job.fsdp * job.tp > 1:
                from hp_census._setup import parallel  # FSDP and DTensor are slow to import.

                meshes = stack.enter_context(parallel.fake_ranks(job))
            stack.enter_context(self._explaining_errors(tracer))
            details.kernels = stack.enter_context(kernels_of(job))
            details.backends = stack.enter_context(hp_packages.operators_as_on(job, tracer.counter))
            if tracer.counter is not None:
                stack.enter_context(tracer.counter.watching())
            stack.enter_context(tracer)
            convert_model(tracer, model)
            if job.fsdp * job.tp > 1:
                parallel.distribute(model, job, meshes, details.notes)
            optimizers = training.make_optimizers(model, job, details.notes)
            step = trace_step(tracer, model, examples, compute_loss, optimizers, self._replay_layers, on_phase)
        return summarize(source, job, model, step, details), [] if tracer.counter is None else tracer.counter.costs

    @contextlib.contextmanager
    def _explaining_errors(self, tracer: Tracer) -> Iterator[None]:
        """Turn an error in the trace into a CensusError that names the module in which it happened."""
        try:
            yield
        except SharedStateError:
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

"""Sets a job up, traces it and sums it up."""

import contextlib
import gc
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import unset_fake_temporarily

from hp_census._errors import CensusError, describe
from hp_census._inputs.job import Job
from hp_census._report import Report
from hp_census._report.summary import Findings, summarize
from hp_census._setup import hp_packages, training
from hp_census._setup.device_kernels import kernels_of
from hp_census._setup.lora import add_adapters
from hp_census._setup.models import Subject, example_inputs, loss_of
from hp_census._trace.layer_kinds import count_experts
from hp_census._trace.layer_recorder import SharedStateError
from hp_census._trace.shapes import Shapes
from hp_census._trace.step import hollow_out, trace_step
from hp_census._trace.tensor import UnknownValuesError
from hp_census._trace.tracer import Tracer


class Runner:
    """Prices jobs for one subject, and keeps what it learns from one to the next."""

    def __init__(self, subject: Subject, progress: Callable[[str], None], *, play_back: bool = True) -> None:
        self._subject, self._progress, self._play_back = subject, progress, play_back
        self._shapes = Shapes()

    def price(self, job: Job, label: str) -> Report:
        with _undisturbed():
            try:
                return self._trace(job, label)
            except SharedStateError:
                self._play_back = False
            return self._trace(job, f"{label}, every layer")

    def count_experts(self, job: Job) -> int | None:
        with _undisturbed():
            return count_experts(self._subject.build(job))

    def _trace(self, job: Job, label: str) -> Report:
        subject, findings = self._subject, Findings()
        self._progress(f"{label}: building the model")
        model = subject.build(job)
        findings.replaced, findings.left_alone, findings.notes = hp_packages.apply_plan(model, job)
        if job.lora:
            add_adapters(model, job.lora, findings.notes)
        if job.recompute != "none":
            training.enable_recompute(model, job.recompute)
        findings.parameters = sum(parameter.numel() for parameter in model.parameters())
        examples = example_inputs(subject, model, job)
        tracer = Tracer(job.device.type, self._shapes)

        def compute_loss(inputs: Any) -> Tensor:
            return loss_of(subject, model(*inputs[0], **inputs[1]))

        with contextlib.ExitStack() as stack:
            if job.fsdp * job.tp > 1:
                from hp_census._setup import parallel  # torch.distributed's layers are slow to import

                meshes = stack.enter_context(parallel.fake_ranks(job))
            stack.enter_context(self._explained(tracer))
            findings.kernels = stack.enter_context(kernels_of(job))
            findings.backends = stack.enter_context(hp_packages.operators_as_on(job))
            stack.enter_context(tracer.tracing())
            hollow_out(tracer, model)
            if job.fsdp * job.tp > 1:
                parallel.distribute(model, job, meshes, findings.notes)
            step = trace_step(
                tracer,
                model,
                examples,
                compute_loss,
                training.make_optimizers(model, job, findings.notes),
                play_back=self._play_back,
                on_phase=lambda phase: self._progress(f"{label}: {phase}"),
            )
        return summarize(subject, job, model, step, findings)

    @contextlib.contextmanager
    def _explained(self, tracer: Tracer) -> Iterator[None]:
        """Turn whatever stops the trace into one line that says where."""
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
            raise CensusError(f"cannot price {self._subject.name}{where}: {reason}") from error


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    """Trace a plain eager step and leave the caller's random numbers alone, whatever the caller is doing."""
    thresholds = gc.get_threshold()
    # Looking through the model's many objects for garbage, again and again, would take a third of the time.
    gc.set_threshold(thresholds[0], 1 << 30)
    try:
        with (
            unset_fake_temporarily(),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autograd.set_detect_anomaly(False),  # it reads every gradient's values
            torch.compiler.set_stance("force_eager"),  # or a compiled module would have the tracer compiled
            torch.random.fork_rng(devices=[]),
        ):
            yield
    finally:
        gc.set_threshold(*thresholds)

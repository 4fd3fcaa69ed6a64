"""The public function `census`, which the command calls too."""

import dataclasses
import inspect
import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from hp_census._errors import CensusError
from hp_census._inputs import parsing
from hp_census._inputs.job import SETTINGS, STOCK, Job, read_setting
from hp_census._inputs.job_file import NO_FILES, Launch
from hp_census._inputs.locate import launch_settings, read_flags, read_job
from hp_census._inputs.options import flag_of, options_of
from hp_census._inputs.record import as_line, read_record
from hp_census._inputs.request import Request
from hp_census._inputs.unpriced import UNKNOWN_LENGTH, UNKNOWN_RANKS
from hp_census._reading import Reading, read_named
from hp_census._report import Report

if TYPE_CHECKING:
    import torch

    from hp_census._setup.models import ModelSource

OPTIONS = SETTINGS | options_of(Request)


def census(
    model: "str | os.PathLike[str] | torch.nn.Module",
    inputs: Any = None,
    *,
    loss: "Callable[[Any], torch.Tensor] | None" = None,
    progress: Callable[[str], None] | None = None,
    **options: Any,
) -> Report:
    """The memory of one rank in a steady training step, and its modelled time.

    The keywords are the flags of `hp-census`.
    `model` is a Hub id, a folder, a config.json, a Transformers model type, a job's file, or a module. A module is
    left unchanged, and is priced as it is unless `plan` or `dtype` is given. `inputs` are its example arguments: a
    tensor, a tuple or a dict; a Transformers language model needs none. `loss` turns its output into the loss, by
    default the output's `loss`, or else the sum of its first tensor. `progress` is called with each stage's name.

    Raises CensusError, a ValueError, for wrong input and for a job that cannot be priced.
    """
    if wrong := next((name for name in options if name not in OPTIONS), None):
        raise TypeError(f"census() got an unexpected keyword argument {wrong!r}{parsing.suggestion(wrong, OPTIONS)}")
    flags = {name: value for name, value in options.items() if value is not None}
    given = tuple(flags)
    record = read_record(os.fspath(model), flags) if isinstance(model, str | os.PathLike) else {}
    flags = record | flags
    if "set" in record and isinstance(flags["set"], Mapping):
        flags["set"] = {**record["set"], **flags["set"]}
    asked = {name: flags.pop(name) for name in OPTIONS if name in flags and name not in SETTINGS}
    request = Request(**{name: OPTIONS[name].kind.read(flag_of(name), value) for name, value in asked.items()})
    if request.search and request.fit:
        raise CensusError("--search and --fit ask different questions: give one of them")
    if request.overwrite and request.write is None:
        raise CensusError("--overwrite goes with --write FILE")
    global_batch, progress = None, progress or (lambda stage: None)
    if request.search and "global_batch" in flags:  # It has to divide in the layouts that are searched, not this one.
        global_batch = read_setting("global_batch", flags.pop("global_batch"))
    if isinstance(model, str | os.PathLike):
        if inputs is not None or loss is not None:
            raise CensusError("inputs and loss go with a module, not with a model's name")
        reading = read_named(os.fspath(model), flags, request, progress)
    else:
        if request.set or request.config:
            raise CensusError("set and config apply before the model is built, so they cannot go with a module")
        if request.trainer or request.write:
            raise CensusError("a trainer loads its model by name, so trainer and write cannot go with a module")
        if inputs is not None and ({"seq_len", "batch_size"} & set(given) or request.fit in ("seq-len", "batch-size")):
            raise CensusError("the example inputs fix the sequence length and the batch size")
        reading = Reading(*from_module(model, inputs, loss, flags, Launch(request.deepspeed, request.accelerate)))

    job = reading.job
    if record:
        job = dataclasses.replace(job, notes=(f"the file records these flags: {as_line(record)}", *job.notes))
    if request.compare and job.plan == STOCK:
        raise CensusError("--compare sets a plan beside the stock model, but there is no plan: add --plan fused")
    job = dataclasses.replace(job, global_batch=global_batch or job.global_batch)
    if answered := {"devices": UNKNOWN_RANKS, "seq-len": UNKNOWN_LENGTH}.get(request.fit or ""):
        job = dataclasses.replace(job, unpriced=tuple(each for each in job.unpriced if answered not in each))

    from hp_census._questions import answer
    from hp_census._run import Runner

    teacher = None
    if job.teacher is not None:
        flags = {"plan": "none", "device": job.device.name}
        teacher, taught = from_config(job.teacher, flags, {}, request.trust_remote_code, progress)
        if taught.unpriced:
            job = dataclasses.replace(job, unpriced=(*job.unpriced, "the teacher's quantization"))
    return answer(Runner(reading.source, progress, teacher=teacher), reading._replace(job=job), request, given)


def _signature() -> inspect.Signature:
    """Shows the options in place of `**options`. A setting defaults to None, because a job's file may give it."""
    own = inspect.signature(census)
    model, inputs, loss, progress, _ = own.parameters.values()
    defaults = {name: None if name in SETTINGS else option.default for name, option in OPTIONS.items()}
    keywords = (inspect.Parameter(name, loss.kind, default=default) for name, default in defaults.items())
    return own.replace(parameters=[model, inputs, *keywords, loss, progress])


vars(census)["__signature__"] = _signature()


def from_config(
    model: str, flags: Mapping[str, object], set: Mapping[str, object], trusted: bool, progress: Callable[[str], None]
) -> "tuple[ModelSource, Job]":
    return read_named(model, flags, Request(set=set, trust_remote_code=trusted), progress)[:2]


def from_module(
    module: object, inputs: Any, loss: Any, flags: Mapping[str, object], launch: Launch = NO_FILES
) -> "tuple[ModelSource, Job]":
    from torch import nn

    from hp_census._setup.hp_packages import budget_of
    from hp_census._setup.models import FromModule

    if not isinstance(module, nn.Module):
        raise TypeError(f"model must be a name, a path or an nn.Module, not {type(module).__name__}")
    largest = max(module.parameters(), key=lambda parameter: parameter.numel(), default=None)
    dtype = "float32" if largest is None else str(largest.dtype).removeprefix("torch.")
    given = read_flags(flags)
    launched = launch_settings(launch, given)
    if dtype == "float32" and given.get("precision", "pure") != "pure":
        dtype = "bfloat16"  # The module's dtype is that of the fp32 weights, and not the one to compute in.
    job = read_job(given, {"plan": STOCK, "dtype": dtype, "precision": "pure", **launched})
    if "activation_budget" not in given and (budget := budget_of(module)):
        job = dataclasses.replace(job, activation_budget=budget)
    if inputs is not None and (job.cp > 1 or job.dense_mask or job.images or job.head is not None):
        raise CensusError(
            "cp, dense_mask, images, dpo and other objectives make their own batch, so they cannot go with inputs"
        )
    return FromModule(module, inputs, loss, cast="dtype" in given or job.precision != "pure"), job

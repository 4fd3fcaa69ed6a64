"""The public function `census`, which the command calls too."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from hp_census._errors import CensusError
from hp_census._inputs.job import STOCK, Job, read_setting
from hp_census._inputs.locate import locate, read_job
from hp_census._report import Report
from hp_census._search.fit import find_fit

if TYPE_CHECKING:
    import torch

    from hp_census._setup.models import ModelSource

IMPORTING = "importing torch and Transformers"  # The command treats this stage of progress apart.


def census(
    model: "str | os.PathLike[str] | torch.nn.Module",
    inputs: Any = None,
    *,
    seq_len: int | str | None = None,
    batch_size: int | str | None = None,
    dtype: "str | torch.dtype | None" = None,
    set: Mapping[str, object] | None = None,
    plan: str | os.PathLike[str] | None = None,
    compare: bool = False,
    backend: str | None = None,
    device: str | None = None,
    cann: str | None = None,
    memory: int | str | None = None,
    recompute: str | None = None,
    optimizer: str | None = None,
    lora: int | None = None,
    fsdp: int | None = None,
    tp: int | None = None,
    fit: str | None = None,
    trust_remote_code: bool = False,
    loss: "Callable[[Any], torch.Tensor] | None" = None,
    progress: Callable[[str], None] | None = None,
) -> Report:
    """The memory of one rank in a steady training step. The keywords are the flags of `hp-census`.

    `model` is a Hub id, a folder, a config.json, a Transformers model type, a train.yaml, or a module. A module is
    left unchanged, and is priced as it is unless `plan` or `dtype` is given. `inputs` are its example arguments: a
    tensor, a tuple or a dict; a Transformers language model needs none. `loss` turns its output into the loss, by
    default the output's `loss`, or else the sum of its first tensor. `progress` is called with each stage's name.

    Raises CensusError, a ValueError, for wrong input and for a job that cannot be priced.
    """
    flags = {"seq_len": seq_len, "batch_size": batch_size, "dtype": dtype, "plan": plan, "backend": backend}
    flags |= {"device": device, "cann": cann, "memory": memory, "recompute": recompute, "optimizer": optimizer}
    flags |= {"lora": lora, "fsdp": fsdp, "tp": tp}
    flags = {name: value for name, value in flags.items() if value is not None}
    fit = None if fit is None else read_setting("fit", fit)
    progress = progress or (lambda stage: None)
    if set is not None and not isinstance(set, Mapping):
        raise CensusError(f'set must be a dict, as in {{"num_hidden_layers": 4}}, not a {type(set).__name__}')
    if isinstance(model, str | os.PathLike):
        if inputs is not None or loss is not None:
            raise CensusError("inputs and loss go with a module, not with a model's name")
        source, job = from_config(os.fspath(model), flags, set or {}, trust_remote_code, progress)
    else:
        if set:
            raise CensusError("set changes a config before the model is built, so it cannot go with a module")
        if inputs is not None and (seq_len or batch_size or fit in ("seq-len", "batch-size")):
            raise CensusError("the example inputs fix the sequence length and the batch size")
        source, job = from_module(model, inputs, loss, flags)

    from hp_census._run import Runner

    runner = Runner(source, progress)

    def answer(job: Job) -> Report:
        if fit is None:
            return runner.price(job, "stock" if job.plan == STOCK else "fused")
        return find_fit(job, fit, runner.price, runner.count_experts(job) if fit == "devices" else None)

    if compare and job.plan == STOCK:
        raise CensusError("--compare sets a plan beside the stock model, but there is no plan: add --plan fused")
    report = answer(job)
    if not compare:
        return report
    stock = dataclasses.replace(job, plan=STOCK)
    if fit is None:
        return dataclasses.replace(report, stock=answer(stock))
    # Both columns show the job that the search found for the plan. The stock model's own best job goes in its `fit`.
    found = {name: report.settings[name] or getattr(job, name) for name in ("seq_len", "batch_size", "fsdp")}
    beside = runner.price(dataclasses.replace(stock, **found), "stock")
    return dataclasses.replace(report, stock=dataclasses.replace(beside, fit=answer(stock).fit))


def from_config(
    model: str, flags: Mapping[str, object], set: Mapping[str, object], trusted: bool, progress: Callable[[str], None]
) -> "tuple[ModelSource, Job]":
    """Read the files first, so that a mistake in one is reported before the slow imports."""
    progress("reading the config")
    try:
        config, job = locate(model, flags)
        progress(IMPORTING)
        from hp_census._inputs.config import load_model_spec
        from hp_census._setup.models import FromConfig

        return FromConfig(config.name, load_model_spec(config, set, trusted)), job
    except RecursionError:  # Python parses deeper documents than it can copy.
        raise CensusError(f"{model} is nested too deeply") from None


def from_module(module: object, inputs: Any, loss: Any, flags: Mapping[str, object]) -> "tuple[ModelSource, Job]":
    from torch import nn

    from hp_census._setup.models import FromModule

    if not isinstance(module, nn.Module):
        raise TypeError(f"model must be a name, a path or an nn.Module, not {type(module).__name__}")
    largest = max(module.parameters(), key=lambda parameter: parameter.numel(), default=None)
    dtype = "float32" if largest is None else str(largest.dtype).removeprefix("torch.")
    return FromModule(module, inputs, loss, cast="dtype" in flags), read_job(flags, {"plan": STOCK, "dtype": dtype})

"""The public function `census`, which the command calls too."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from hp_census._errors import CensusError
from hp_census._inputs import parsing
from hp_census._inputs.job import SETTINGS, STOCK, Job, read_setting
from hp_census._inputs.launch_files import UNKNOWN_RANKS
from hp_census._inputs.locate import launch_settings, locate, read_flags, read_job
from hp_census._inputs.trainer_yaml import NO_FILES, Launch
from hp_census._report import Report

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
    node_size: int | None = None,
    speed: Mapping[str, object] | str | Sequence[str] | None = None,
    recompute: str | None = None,
    optimizer: str | None = None,
    lora: int | None = None,
    fsdp: int | None = None,
    tp: int | None = None,
    precision: str | None = None,
    reduce_dtype: "str | torch.dtype | None" = None,
    global_batch: int | str | None = None,
    recompute_layers: int | str | Sequence[int] | None = None,
    optimizer_kernel: str | None = None,
    momentum: bool | None = None,
    amsgrad: bool | None = None,
    loss_chunk: int | str | None = None,
    offload: str | Sequence[str] | None = None,
    dense_mask: bool | None = None,
    vision: bool | None = None,
    world_size: int | str | None = None,
    fsdp_units: str | Sequence[str] | None = None,
    reshard_after_forward: bool | None = None,
    reshard_after_backward: bool | None = None,
    grad_sync: str | None = None,
    prefetch: int | None = None,
    sequence_parallel: bool | None = None,
    loss_parallel: bool | None = None,
    ep: int | None = None,
    expert_fsdp: int | None = None,
    ep_imbalance: float | None = None,
    cp: int | None = None,
    cp_scheme: str | None = None,
    ulysses_degree: int | None = None,
    pp: int | None = None,
    pp_schedule: str | None = None,
    pp_split: str | Sequence[int] | None = None,
    pp_chunks: int | None = None,
    pp_buffers: str | None = None,
    zero: int | None = None,
    fp32_frozen: bool | None = None,
    lora_targets: str | Sequence[str] | None = None,
    lora_dropout: float | None = None,
    dpo: bool | None = None,
    images: int | None = None,
    image_pixels: int | str | None = None,
    freeze: str | Sequence[str] | None = None,
    deepspeed: str | os.PathLike[str] | None = None,
    accelerate: str | os.PathLike[str] | None = None,
    config: str | os.PathLike[str] | None = None,
    comm_fusion: bool | None = None,
    fit: str | None = None,
    search: bool = False,
    remedy: bool = True,
    measured_step: float | str | None = None,
    trust_remote_code: bool = False,
    loss: "Callable[[Any], torch.Tensor] | None" = None,
    progress: Callable[[str], None] | None = None,
) -> Report:
    """The memory of one rank in a steady training step, and its modelled time.

    The keywords are the flags of `hp-census`.
    `model` is a Hub id, a folder, a config.json, a Transformers model type, a job's file, or a module. A module is
    left unchanged, and is priced as it is unless `plan` or `dtype` is given. `inputs` are its example arguments: a
    tensor, a tuple or a dict; a Transformers language model needs none. `loss` turns its output into the loss, by
    default the output's `loss`, or else the sum of its first tensor. `progress` is called with each stage's name.

    Raises CensusError, a ValueError, for wrong input and for a job that cannot be priced.
    """
    flags = {name: value for name, value in locals().items() if name in SETTINGS and value is not None}
    fit = None if fit is None else read_setting("fit", fit)
    progress = progress or (lambda stage: None)
    if search and fit:
        raise CensusError("--search and --fit ask different questions: give one of them")
    if measured_step is not None:
        measured_step = parsing.number("--measured-step", measured_step, least=0.000001, most=1_000_000)
    given = tuple(flags)
    # The global batch has to divide among the ranks of the layouts that are searched, and not of the one given.
    global_batch = (
        read_setting("global_batch", flags.pop("global_batch")) if search and "global_batch" in flags else None
    )
    if set is not None and not isinstance(set, Mapping):
        raise CensusError(f'set must be a dict, as in {{"num_hidden_layers": 4}}, not a {type(set).__name__}')
    launch = Launch(os.fspath(deepspeed) if deepspeed else None, os.fspath(accelerate) if accelerate else None)
    if isinstance(model, str | os.PathLike):
        if inputs is not None or loss is not None:
            raise CensusError("inputs and loss go with a module, not with a model's name")
        name = os.fspath(model)
        source, job = from_config(name, flags, set or {}, trust_remote_code, progress, config, launch, search)
    else:
        if set or config:
            raise CensusError("set and config apply before the model is built, so they cannot go with a module")
        if inputs is not None and (seq_len or batch_size or fit in ("seq-len", "batch-size")):
            raise CensusError("the example inputs fix the sequence length and the batch size")
        source, job = from_module(model, inputs, loss, flags, launch)

    if compare and job.plan == STOCK:
        raise CensusError("--compare sets a plan beside the stock model, but there is no plan: add --plan fused")
    job = dataclasses.replace(job, global_batch=global_batch or job.global_batch)
    if fit == "devices":  # The answer is what the job's files left out.
        job = dataclasses.replace(job, unpriced=tuple(each for each in job.unpriced if UNKNOWN_RANKS not in each))

    from hp_census._questions import Question, answer
    from hp_census._run import Runner

    return answer(Runner(source, progress), job, Question(given, fit, search, compare, remedy, measured_step))


def from_config(
    model: str,
    flags: Mapping[str, object],
    set: Mapping[str, object],
    trusted: bool,
    progress: Callable[[str], None],
    other_model: str | os.PathLike[str] | None = None,
    launch: Launch = NO_FILES,
    search: bool = False,
) -> "tuple[ModelSource, Job]":
    """Read the files first, so that a mistake in one is reported before the slow imports."""
    progress("reading the config")
    try:
        config, job = locate(model, flags, None if other_model is None else os.fspath(other_model), launch, search)
        progress(IMPORTING)
        from hp_census._inputs.config import load_model_spec
        from hp_census._setup.models import FromConfig

        return FromConfig(config.name, load_model_spec(config, set, trusted, with_encoders=job.vision)), job
    except RecursionError:  # Python parses deeper documents than it can copy.
        raise CensusError(f"{model} is nested too deeply") from None


def from_module(
    module: object, inputs: Any, loss: Any, flags: Mapping[str, object], launch: Launch = NO_FILES
) -> "tuple[ModelSource, Job]":
    from torch import nn

    from hp_census._setup.models import FromModule

    if not isinstance(module, nn.Module):
        raise TypeError(f"model must be a name, a path or an nn.Module, not {type(module).__name__}")
    largest = max(module.parameters(), key=lambda parameter: parameter.numel(), default=None)
    dtype = "float32" if largest is None else str(largest.dtype).removeprefix("torch.")
    given = read_flags(flags)
    launched = launch_settings(launch, given)
    if dtype == "float32" and given.get("precision", "pure") != "pure":
        dtype = "bfloat16"  # The module's dtype is that of the fp32 weights, and not the one to compute in.
    job = read_job(given, {"plan": STOCK, "dtype": dtype, **launched})
    if inputs is not None and (job.cp > 1 or job.dense_mask or job.dpo or job.images):
        raise CensusError("cp, dense_mask, dpo and images change the census's own batch, so they cannot go with inputs")
    return FromModule(module, inputs, loss, cast="dtype" in given or job.precision != "pure"), job

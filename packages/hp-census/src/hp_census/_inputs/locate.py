"""Finds the config that MODEL names, and gathers the job's settings, without importing torch or Transformers."""

import importlib.util
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from hp_census._errors import CensusError, LayoutError
from hp_census._inputs import parsing
from hp_census._inputs.config_keys import is_hybrid
from hp_census._inputs.files import is_file, read_mapping
from hp_census._inputs.job import STOCK, VENDOR, Job, read_setting
from hp_census._inputs.job_file import NO_FILES, Checkpoint, JobFile, Launch
from hp_census._inputs.layout import DTYPES
from hp_census._inputs.objective import with_objective
from hp_census._inputs.options import flag_of
from hp_census._inputs.readers import is_script, reader_of, reader_of_script
from hp_census._inputs.scripts.script import Script, Unknown, known
from hp_census._inputs.train_yaml import no_model_error
from hp_census._inputs.trainer_yaml import read_launch

_FILE_ENDINGS = (".json", ".yaml", ".yml")


@dataclass(frozen=True)
class RawConfig:
    """A model's config as plain keys and values. For a bare model type, the only key is `model_type`."""

    name: str
    keys: dict[str, Any]
    location: str | None = None  # The folder or Hub id that holds the code which `auto_map` names.
    changes: dict[str, Any] = field(default_factory=dict)  # What a job's file changes in the config, as --set does.
    script: Script | None = None  # The shell script that names the model.


def read_flags(flags: Mapping[str, object]) -> dict[str, Any]:
    return {name: read_setting(name, value) for name, value in flags.items()}


def read_job(given: Mapping[str, Any], defaults: Mapping[str, Any]) -> Job:
    """The job in which the settings from `read_flags` override `defaults`, which are a file's."""
    job = with_objective(_with_implied_settings(Job(**{**defaults, **given}), given), given)
    job.check()
    # A train.yaml does not state its world size, so its global batch is rounded up where it does not divide.
    if "global_batch" in given and given["global_batch"] % (job.batch_size * job.dp):
        raise LayoutError(
            f"--batch-size {job.batch_size} on {job.dp} data-parallel ranks makes {job.batch_size * job.dp} "
            f"sequences, which does not divide --global-batch, {job.global_batch}"
        )
    if given.get("recompute_layers") and job.recompute == "none":
        if "recompute" in given:
            raise CensusError("--recompute-layers chooses the layers for --recompute, which is none")
        job = replace(job, recompute="full")
    if job.activation_budget:
        job = _with_budget(job, given)
    if job.backend in ("ascendc", "ascendc_bundled", "omni") and job.device.type != "npu":
        raise CensusError(f"--backend {job.backend} runs on an NPU, not on --device {job.device.name}")
    if job.plan == VENDOR and job.device.type != "npu":
        if "plan" in given:
            raise CensusError(f"--plan vendor runs on an NPU, not on --device {job.device.name}")
        job = replace(job, plan=STOCK)  # A trainer applies its patches only there.
    if job.plan not in (STOCK, VENDOR) and importlib.util.find_spec("hp_modules") is None:
        raise CensusError(
            f"--plan {job.plan.name} needs hp-modules: from hp's repository, run `pip install packages/hp-eager "
            "packages/hp-ops packages/hp-modules`. Or price the stock model with --plan none"
        )
    return job


def _with_budget(job: Job, given: Mapping[str, Any]) -> Job:
    """A budget implies checkpointing, unless a trainer's file has it off. With such a file it implies `hp-fuse`."""
    if given.get("plan") in (STOCK, VENDOR):
        raise CensusError(f"--activation-budget is an option of fusing, so it cannot go with --plan {job.plan.name}")
    if importlib.util.find_spec("hp_modules") is None:
        raise CensusError("--activation-budget needs hp-modules, which is not installed")
    if job.trainer is not None:
        return replace(job, plan=Job.plan) if job.plan in (STOCK, VENDOR) else job
    return replace(job, recompute="full") if job.recompute == "none" and "recompute" not in given else job


def _with_implied_settings(job: Job, given: Mapping[str, Any]) -> Job:
    if (given.get("lora_targets") or given.get("lora_dropout")) and not job.lora:
        raise CensusError("--lora-targets and --lora-dropout need --lora RANK")
    if job.zero and given.get("precision", "master") != "master":
        raise CensusError(f"--zero always keeps an fp32 main copy, so it cannot go with --precision {job.precision}")
    if given.get("vision") is False and (given.get("images") or given.get("freeze")):
        raise CensusError("--images and --freeze need the encoders that --no-vision leaves out")
    if given.get("vision") is False:
        job = replace(job, images=0, freeze=())
    vision = job.vision or bool(job.images or job.freeze)
    if job.zero:
        job = replace(job, precision="master")
    elif job.precision == "mixed" and job.dtype == "float32" and "precision" not in given:
        job = replace(job, precision="pure")
    return replace(job, vision=vision)


def launch_settings(launch: Launch, given: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of `Job` that --deepspeed and --accelerate give, where no trainer's file goes with them."""
    if launch == NO_FILES:
        return {}
    read_launch(file := JobFile(Path(), {}, given, launch))
    return file.finish()


def locate(
    model: str,
    flags: Mapping[str, object],
    config: str | None = None,
    launch: Launch = NO_FILES,
    search: bool = False,
    loaded: RawConfig | None = None,
) -> tuple[RawConfig, Job]:
    """`model` is a Hub id, a folder, a config file, a model type, or a job's file that names one of those.

    `config` takes the place of the model that a job's file names. `loaded` saves reading that model again.
    """
    given, script = read_flags(flags), _read_script(model, flags)
    if script is None:
        document = _read_local(model)
        read = None if document is None else reader_of(model, document)
    else:
        document, read = script.document, reader_of_script(script)
        given, launch = _with_launchers(script, given, launch)
    if document is None or read is None:
        if config is not None:
            raise CensusError("--config replaces the model that a train.yaml names, but MODEL is no train.yaml")
        # Nearly every LoRA job loads its base in half precision.
        base = {"fp32_frozen": False} if given.get("lora") and "precision" not in given else {}
        job = read_job(given, base | launch_settings(launch, given))
        return _raw_config(model, document), job
    make_job = _read_searched_job if search else read_job
    # The file is read before the config, so that a mistake is reported before any download, and again with it.
    read(file := JobFile(Path(model).expanduser(), document, given, launch, script=script))
    if (name := config or file.model) is None:
        raise no_model_error(model, document)
    make_job(given, file.finish())
    raw = replace(loaded if loaded and loaded.name == name else _named_config(model, name, config), script=script)
    read(file := replace(file, checkpoint=_checkpoint(raw)))
    changes = {key: value for key, value in file.config_changes.items() if value is not None}
    job = make_job(given, file.finish())
    return replace(raw, changes=changes), job


def _read_script(model: str, flags: Mapping[str, object]) -> Script | None:
    path = os.path.expanduser(model)
    if not is_file(path) or not is_script(Path(path)):
        return None
    from hp_census._inputs.scripts.commands import read_script

    device = read_setting("device", flags["device"]) if "device" in flags else Job.device
    return read_script(Path(path), on_npu=device.type == "npu")


def _with_launchers(script: Script, given: Mapping[str, Any], launch: Launch) -> tuple[dict[str, Any], Launch]:
    """A script's launchers stand for flags, which those that are given override."""
    flags = {name: value for name, value in script.flags.items() if name not in given}
    if given.get("plan") in (STOCK, VENDOR):
        flags = {name: value for name, value in flags.items() if name in ("world_size", "device_map")}
    for name, value in flags.items():
        origin = f"{script.path}: {flag_of(name)}"
        flags[name] = read_setting(name, known(value, origin), origin)
    if launch.accelerate is None:
        launch = launch._replace(accelerate=script.accelerate, accelerate_keys=script.accelerate_keys or None)
    return {**flags, **given}, launch


def _read_searched_job(given: Mapping[str, Any], defaults: Mapping[str, Any]) -> Job:
    """A search replaces the degrees of a train.yaml, so only those of the flags have to divide --world-size."""
    try:
        return read_job(given, defaults)
    except LayoutError:
        Job(**given).check_degrees()
        job = read_job({name: value for name, value in given.items() if name != "world_size"}, defaults)
        return replace(job, world_size=given.get("world_size"))


def _checkpoint(raw: RawConfig) -> Checkpoint:
    if raw.location is None:
        from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

        model_type = raw.name.lower().replace("-", "_")
        return Checkpoint(has_vision=model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES, model_type=model_type)
    parts = [part for part in (raw.keys, raw.keys.get("text_config")) if isinstance(part, Mapping)]
    dtypes = (part.get(key) for part in parts for key in ("dtype", "torch_dtype"))
    dtype = next((each for each in dtypes if each in DTYPES), Checkpoint().dtype)
    vision, audio = (isinstance(raw.keys.get(key), Mapping) for key in ("vision_config", "audio_config"))

    def number(*keys: str) -> int:
        return next((part[key] for part in parts[::-1] for key in keys if type(part.get(key)) is int), 0)

    return Checkpoint(
        dtype=str(dtype),
        has_vision=vision,
        has_audio=audio,
        model_type=str(raw.keys.get("model_type")).strip().lower(),
        has_experts=number("num_experts", "num_local_experts", "n_routed_experts") > 0,
        layers=number("num_hidden_layers"),
        heads=number("num_attention_heads"),
        key_heads=number("num_key_value_heads"),
        vocabulary=number("vocab_size"),
        has_router_loss=any(part.get("router_aux_loss_coef") for part in parts),
        is_hybrid=any(map(is_hybrid, parts)),
    )


def _named_config(model: str, name: str, config: str | None) -> RawConfig:
    """The config of the model `name`, which is `config` or else what the job's file, `model`, names."""
    if isinstance(name, Unknown):
        raise CensusError(f"{model}: the model depends on {name.cause}, which only running gives. --config names it")
    try:
        return _raw_config(name, _read_local(name))
    except CensusError as error:  # A train.yaml often names a path that exists only on the cluster.
        if config is not None:
            raise
        raise CensusError(f"the model that {model} names cannot be read: {error}. --config gives another") from None


def _read_local(model: str) -> dict[str, Any] | None:
    """The contents of the file, or of the folder's config.json. None if `model` is not a local path."""
    path = os.path.expanduser(model)
    if os.path.isdir(path):
        if os.path.exists(os.path.join(path, "config.json")):
            return read_mapping(Path(path, "config.json"))
        if re.fullmatch(r"\w+", model):
            return None  # It may be a model type that a folder here happens to be named after.
        raise CensusError(f"the folder {model} has no config.json")
    if not os.path.exists(path) and not is_file(path):
        return None
    return read_mapping(Path(path))


def _raw_config(model: str, document: dict[str, Any] | None) -> RawConfig:
    if document is not None:
        path = Path(model).expanduser()
        return RawConfig(model, document, str(path if path.is_dir() else path.parent))
    model = model.strip().removeprefix("https://huggingface.co/")
    if not model.lower().endswith(_FILE_ENDINGS):
        if re.fullmatch(r"\w[\w.-]*", model):
            return RawConfig(model, {"model_type": model})
        if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*/?", model):
            return RawConfig(model, _download(model.rstrip("/")), model.rstrip("/"))
    raise CensusError(f"there is no file or folder {parsing.shown(model)}, and it is not a Hub id or a model type")


def _download(repository: str) -> dict[str, Any]:
    from huggingface_hub import errors, hf_hub_download

    try:
        return read_mapping(Path(hf_hub_download(repository, "config.json")))
    except CensusError:
        raise
    except errors.GatedRepoError:
        reason = "it is gated: accept its licence and run `hf auth login`"
    except errors.RepositoryNotFoundError:
        reason = "the Hub has no such model, or it is private"
    except errors.LocalEntryNotFoundError:
        reason = "it is not in the cache, and the Hub cannot be reached or refused it"
    except errors.EntryNotFoundError:
        reason = "the repository has no such file"
    except Exception as error:  # The Hub's client lets the errors of its HTTP library through.
        reason = f"the Hub cannot be reached or refused it ({type(error).__name__})"
    raise CensusError(f"cannot get the config.json of {repository}: {reason}. A local config.json or folder works too")

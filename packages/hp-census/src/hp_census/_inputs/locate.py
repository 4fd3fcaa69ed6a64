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
from hp_census._inputs.files import read_mapping
from hp_census._inputs.job import STOCK, Job, read_setting
from hp_census._inputs.train_yaml import no_model_error, read_train_yaml

_FILE_ENDINGS = (".json", ".yaml", ".yml")


@dataclass(frozen=True)
class RawConfig:
    """A model's config as plain keys and values. For a bare model type, the only key is `model_type`."""

    name: str
    keys: dict[str, Any]
    location: str | None = None  # The folder or Hub id that holds the code which `auto_map` names.
    changes: dict[str, Any] = field(default_factory=dict)  # What a job's file changes in the config, as --set does.


def read_flags(flags: Mapping[str, object]) -> dict[str, Any]:
    return {name: read_setting(name, value) for name, value in flags.items()}


def read_job(given: Mapping[str, Any], defaults: Mapping[str, Any]) -> Job:
    """The job in which the settings from `read_flags` override `defaults`, which are a file's."""
    job = Job(**{**defaults, **given})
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
    if job.backend in ("ascendc", "ascendc_bundled", "omni") and job.device.type != "npu":
        raise CensusError(f"--backend {job.backend} runs on an NPU, not on --device {job.device.name}")
    if job.plan != STOCK and importlib.util.find_spec("hp_modules") is None:
        raise CensusError(
            f"--plan {job.plan.name} needs hp-modules: from hp's repository, run `pip install packages/hp-eager "
            "packages/hp-ops packages/hp-modules`. Or price the stock model with --plan none"
        )
    return job


def locate(model: str, flags: Mapping[str, object], config: str | None = None) -> tuple[RawConfig, Job]:
    """`model` is a Hub id, a folder, a config file, a model type, or a train.yaml that names one of those.

    `config` takes the place of the model that a train.yaml names.
    """
    given, document = read_flags(flags), _read_local(model)
    if document is None or "model_type" in document or "auto_map" in document:
        if config is not None:
            raise CensusError("--config replaces the model that a train.yaml names, but MODEL is no train.yaml")
        job = read_job(given, {})
        return _raw_config(model, document), job
    name, changes, settings = read_train_yaml(Path(model).expanduser(), document, given)
    name = config or name
    if name is None:
        raise no_model_error(model, document)
    job = read_job(given, settings)
    try:
        return replace(_raw_config(name, _read_local(name)), changes=changes), job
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
    return read_mapping(Path(path)) if os.path.exists(path) else None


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

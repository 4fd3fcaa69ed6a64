"""Reads a job's settings from a HyperParallel train.yaml."""

import difflib
import os
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from hp_census._errors import CensusError
from hp_census._inputs import parsing
from hp_census._inputs.job import MOST_RANKS, STOCK, Plan, read_setting

_MODEL_KEYS = ("model.pretrained_model_name_or_path", "model.config_path")
# The keys that can give each setting. The first one that the file has is used.
_KEYS = {
    "seq_len": (
        "dataset.data_transform.max_seq_len",
        "dataset.data_config.seq_length",
        "dataset.data_transform.seq_len",
    ),
    "batch_size": ("training.micro_batch_size",),
    "dtype": ("model_init_dtype", "model.model_init_dtype", "model.torch_dtype", "model.dtype"),
    "gather_dtype": ("fsdp_config.mix_precision.param_dtype",),
    "reduce_dtype": ("fsdp_config.mix_precision.reduce_dtype",),
    "recompute": ("activation_checkpoint.mode",),
    "fsdp": ("fsdp_config.dp_shard_size",),
    "tp": ("accelerator.tp_size",),
}
_NOT_PRICED = {"ep_size": "expert", "cp_size": "context", "pp_size": "pipeline"}
_OFF = ("false", "off", "0", "{}", "[]")
# These keys change a job's memory, but the census prices only the listed values. Any other value gets a note.
_ASSUMED = {
    "accelerator.sequence_parallel": _OFF,
    "accelerator.loss_parallel": _OFF,
    "activation_checkpoint.swap_inputs": _OFF,
    "activation_checkpoint.selection.layer_count": _OFF,
    "activation_swap": _OFF,
    "compile.enabled": _OFF,
    "fsdp_config.enable_offload": _OFF,
    "fsdp_config.replicate_params": _OFF,
    "fsdp_config.requires_grad_sync": ("true",),
    "fsdp_config.reshard_after_forward": ("true",),
    "fsdp_config.reshard_after_backward": ("true",),
    "model.attn_implementation": ("sdpa",),
    "optimizer.fp32_main_params": _OFF,
    "optimizer.swap.enabled": _OFF,
    "peft": _OFF,
}


def read_train_yaml(path: Path, document: Mapping[str, Any], overridden: Collection[str]) -> tuple[str, dict[str, Any]]:
    """The name of the file's model, and its settings as fields of `Job`. Those in `overridden` are not read."""
    if isinstance(document.get("optimizer"), str):
        document = {**document, "optimizer": {"_target_": document["optimizer"]}}
    for key, kind in _NOT_PRICED.items():
        value = _find(path, document, f"accelerator.{key}")
        if value is not None and parsing.count(f"{path}: accelerator.{key}", value, most=MOST_RANKS) > 1:
            raise CensusError(f"{path}: accelerator.{key} is {value}, and {kind} parallelism is not priced yet")
    settings: dict[str, Any] = {}
    for setting, keys in _KEYS.items():
        # --dtype overrides all of the file's dtypes, FSDP's included.
        if setting in overridden or (setting.endswith("dtype") and "dtype" in overridden):
            continue
        for key in keys:
            value = _find(path, document, key)
            if value is not None and str(value).lower() != "auto":
                settings[setting] = read_setting(setting, value, f"{path}: {key}")
                break
    notes = [
        f"{key} of {path.name} is not priced"
        for key, priced in _ASSUMED.items()
        if str(_find(path, document, key)).lower() not in ("none", *priced)
    ]
    if "seq_len" not in settings and "seq_len" not in overridden:
        notes.append(f"{path.name} gives no sequence length, so the default is priced")
    if "optimizer" not in overridden:
        settings["optimizer"] = _optimizer(path, document, notes)
    # Anything but an empty plan goes to hp-modules to be judged, a misspelt key included.
    similar_keys = difflib.get_close_matches("plan_overrides", [str(key).lower() for key in document], 1, 0.8)
    settings["plan"] = STOCK if document.get("plan_overrides", similar_keys) in (None, []) else Plan(path.name, path)
    return _model(path, document), {**settings, "notes": tuple(notes)}


def _optimizer(path: Path, document: Mapping[str, Any], notes: list[str]) -> str:
    """Recognise the optimizer by its `_target_`. If that only combines others, go by the rest of its section."""
    target = _find(path, document, "optimizer._target_")
    for text in (str(target).rpartition(".")[2], " ".join(_in_use(_find(path, document, "optimizer")))):
        for word, name in (("muon", "muon"), ("sgd", "sgd"), ("adam", "adamw")):
            if word in text.lower():
                return name
    if target is not None:
        notes.append(f"the optimizer {parsing.shown(target)} of {path.name} is not known, so AdamW is priced")
    return "adamw"


def _in_use(section: Any) -> Iterator[str]:
    """The keys and strings in a section, leaving out whatever is switched off, as in `use_muon: false`."""
    if isinstance(section, Mapping):
        for key, value in section.items():
            if value:
                yield str(key)
                yield from _in_use(value)
    elif isinstance(section, str):
        yield section


def _model(path: Path, document: Mapping[str, Any]) -> str:
    """The model that the file names. A relative path is looked for beside the file first."""
    for key in _MODEL_KEYS:
        name = _find(path, document, key)
        if isinstance(name, str) and name.strip():
            beside = path.parent / os.path.expanduser(name.strip())
            return str(beside) if os.path.exists(beside) else name.strip()
    advice = "; to use it as a plan, name a model and add --plan FILE" if "plan_overrides" in document else ""
    raise CensusError(f"{path} has neither a config's model_type nor a train.yaml's {_MODEL_KEYS[0]}{advice}")


def _find(path: Path, document: Mapping[str, Any], key: str) -> Any:
    """The value of a dotted key, in any letter case. None if the key is missing."""
    value: Any = document
    parts = key.split(".")
    for depth, part in enumerate(parts):
        if value is None:
            return None
        if not isinstance(value, Mapping):
            section = ".".join(parts[:depth])
            raise CensusError(f"{path}: {section} must hold keys such as {part}, not {parsing.shown(value)}")
        value = value.get(part, next((item for name, item in value.items() if str(name).lower() == part), None))
    return value

"""Turns a config file's keys and `--set` into a Transformers config and the model class to build from it."""

import contextlib
import copy
import json
import os
import sys
import tempfile
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import transformers
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

from hp_census import _internals
from hp_census._errors import BuildError, CensusError, describe
from hp_census._inputs import parsing
from hp_census._inputs.config_keys import check_sizes, multi_token_layers
from hp_census._inputs.config_quantization import Quantized, find_quantization, with_checkpoint
from hp_census._inputs.files import parse_yaml
from hp_census._inputs.job import Job, read_setting
from hp_census._inputs.layout import MOST_LAYERS
from hp_census._inputs.locate import RawConfig

_LAYERS = "num_hidden_layers"
_ROPE, _OLD_ROPE = "rope_parameters", "rope_scaling"
_IMPLEMENTATIONS = ("attn_implementation", "experts_implementation")
_SET_ELSEWHERE = {"model_type": "give it as MODEL", "dtype": "use --dtype", "torch_dtype": "use --dtype"}


@dataclass(frozen=True)
class ModelSpec:
    """What is needed to build a model."""

    config: Any
    model_class: Any
    options: dict[str, Any]  # Keywords for the model's constructor, such as attn_implementation.
    notes: tuple[str, ...]
    unpriced: tuple[str, ...] = ()
    quantized: tuple[Quantized, ...] = ()  # `config` is that of the plain model.
    mtp_layers: int = 0  # The multi-token prediction layers that the config counts. Transformers builds none.
    asks_for_mtp: bool = False  # Whether --set or the job's file gives that count, and not the checkpoint alone.
    has_flash_attention: bool = False  # sdpa then stands in for it in `options`.


def load_model_spec(
    raw: RawConfig, overrides: Mapping[str, object], trust_remote_code: bool, *, with_encoders: bool = False
) -> ModelSpec:
    """`overrides` are those of --set. `with_encoders` asks for a multimodal model's whole class."""
    keys, notes = copy.deepcopy(raw.keys), []
    if "configuration_files" in keys:  # The model has a config file for each range of Transformers' versions.
        with _loading(raw):
            # Transformers 4.57 has only the second spelling.
            base: Any = getattr(transformers, "PreTrainedConfig", None) or transformers.PretrainedConfig
            keys = base.get_config_dict(os.path.expanduser(raw.name))[0]
    remote = keys["auto_map"] if isinstance(keys.get("auto_map"), dict) else {}
    own_config, model_class = (
        _remote_class(raw, remote[auto]) if trust_remote_code and auto in remote else None
        for auto in ("AutoConfig", "AutoModelForCausalLM")
    )
    if own_config is None:
        keys["model_type"] = _model_type(raw, keys.get("model_type"), bool(remote) and not trust_remote_code)
    if remote and model_class is None:
        notes.append("Transformers' own code is priced, not the code that the config's auto_map names")
    changes, overrides = (
        {str(key).strip(): _typed(key, each[key]) for key in each} for each in (raw.changes, overrides)
    )
    chosen = {key: each.pop(key) for each in (changes, overrides) for key in _IMPLEMENTATIONS if key in each}
    quantized, unpriced = find_quantization(raw, keys, changes, overrides), []
    config = _load(raw, keys, own_config)
    for key, value in changes.items():
        try:
            if key not in overrides:
                _override(config, keys, key, key.split("."), value)
        except CensusError:  # The trainer's own version of the model may have keys that Transformers' lacks.
            unpriced.append(f"the model's {key}: {parsing.shown(value)}")
    for key, value in overrides.items():
        _override(config, keys, key, key.split("."), value)
    if changes or overrides:
        config = _load(raw, keys, own_config)
        _check_taken(config, overrides)
    counts = multi_token_layers(keys) or multi_token_layers(config.to_dict())
    mtp_layers, asks = int(max(counts.values(), default=0)), bool(multi_token_layers({**changes, **overrides}))
    if model_class is None:
        config, model_class = _with_encoders(config) if with_encoders else _causal_lm(raw, config, notes)
    is_flash = (attention := str(chosen.get("attn_implementation"))).startswith("flash_attention")
    if is_flash and _internals.supports_sdpa(model_class):
        notes.append(f"{attention} is priced as sdpa without masks, whose fused kernel saves the same tensors")
        chosen["attn_implementation"] = "sdpa"
    elif is_flash:
        unpriced.append(f"fused attention in {model_class.__name__}, which has no sdpa; eager attention is priced")
        chosen["attn_implementation"], is_flash = "eager", False
    notes = list(dict.fromkeys(notes))
    return ModelSpec(config, model_class, chosen, tuple(notes), tuple(unpriced), quantized, mtp_layers, asks, is_flash)


def with_model(job: Job, spec: ModelSpec, given: Collection[str]) -> Job:
    """The job with what its model's config decides, where no flag in `given` does."""
    if spec.has_flash_attention:
        job = replace(job, has_flash_attention=True, padded_from=None)
    if "quantize" not in given:
        job = with_checkpoint(job, spec.quantized)
    if spec.mtp_layers and not job.mtp_layers and "mtp_layers" not in given:
        if spec.asks_for_mtp and (job.trainer is None or not job.trainer.is_data_parallel):
            job = replace(
                job, mtp_layers=read_setting("mtp_layers", spec.mtp_layers, "the config's count of MTP layers")
            )
            job.check()
        else:
            note = (
                "the model's multi-token prediction layers are left out, as Transformers leaves them out in training; "
                f"--mtp-layers {spec.mtp_layers} prices a job that trains them"
            )
            job = replace(job, notes=(*job.notes, note))
    return job


def _model_type(raw: RawConfig, model_type: object, has_own_code: bool) -> str:
    """Transformers' spelling of a model type that may differ from it in letter case, hyphens or underscores."""
    name = str(model_type).strip().lower()
    for spelling in (model_type, name, name.replace("-", "_"), name.replace("_", "-")):
        if isinstance(spelling, str) and spelling in CONFIG_MAPPING:
            return spelling
    if has_own_code:
        raise CensusError(
            f"{raw.name} is built by its own code (auto_map), which is not run by default: "
            "add --trust-remote-code if you trust it"
        )
    if model_type is None:
        raise CensusError(f"the config of {raw.name} has no model_type")
    what = "a model type" if raw.location else "a file, a folder, a Hub id (owner/name) or a model type"
    advice = parsing.suggestion(name, CONFIG_MAPPING.keys())
    raise CensusError(f"{parsing.shown(model_type)} is not {what} of Transformers {transformers.__version__}{advice}")


def _remote_class(raw: RawConfig, reference: str) -> Any:
    try:
        return get_class_from_dynamic_module(reference, str(raw.location))
    except Exception as error:
        raise CensusError(f"cannot load the code of {raw.name}: {describe(error)}") from error


def _load(raw: RawConfig, keys: dict[str, Any], own_config: Any) -> Any:
    """Have Transformers load a clean copy of the config, so that the census builds what `from_pretrained` would.

    The copy is a file because only Transformers' file loader picks the class and decodes values such as infinity.
    """
    check_sizes(keys)
    with _loading(raw), tempfile.TemporaryDirectory() as folder:
        keys = _unquoted(own_config or CONFIG_MAPPING[keys["model_type"]], copy.deepcopy(keys))
        text = json.dumps(keys, default=lambda value: value.to_dict() if hasattr(value, "to_dict") else str(value))
        Path(folder, "config.json").write_text(text, encoding="utf-8")
        if own_config is None:
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        else:
            config = own_config.from_pretrained(folder)
    config.name_or_path = raw.location or ""
    return config


@contextlib.contextmanager
def _loading(raw: RawConfig) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise BuildError(f"Transformers refuses the config of {raw.name}: {describe(error)}") from error


def _unquoted(config_class: Any, keys: dict[str, Any]) -> dict[str, Any]:
    """Convert numbers to the type that the config class expects: "32" and 32.0 become 32 for an int field."""
    for key, value in keys.items():
        default = getattr(config_class, key, None)
        if isinstance(value, dict) and key in getattr(config_class, "sub_configs", {}):
            _unquoted(config_class.sub_configs[key], value)
        elif isinstance(value, str) and (default is None or isinstance(default, int | float)):
            number = parsing.literal(value)
            keys[key] = value if number is None else number
        value = keys[key]
        if isinstance(value, float) and value.is_integer() and type(default) is int:
            keys[key] = int(value)
        elif type(value) is int and isinstance(default, float):
            keys[key] = float(value)
    return keys


def _typed(key: str, value: object) -> Any:
    """Parse the text of a `--set` value as a number, or else as YAML."""
    if not isinstance(value, str):
        return value
    if parsing.literal(value) is not None:
        return parsing.literal(value)
    with contextlib.suppress(CensusError):  # Counts are written as in the other flags: 16k, or 16,384.
        return parsing.count(key, value, most=sys.maxsize)
    try:
        return None if value.strip() == "None" else parse_yaml(value)
    except ValueError as error:
        raise CensusError(f"--set {key}: {error}") from None


def _override(config: Any, keys: dict[str, Any], flag: str, path: list[str], value: Any) -> None:
    """Write one `--set` into `keys`, from which `config` was loaded. `path` is the rest of the dotted key `flag`."""
    key = getattr(config, "attribute_map", {}).get(path[0], path[0])
    if flag in _SET_ELSEWHERE:
        raise CensusError(f"--set {flag} has no effect: {_SET_ELSEWHERE[flag]}")
    present = config if isinstance(config, dict) else config.to_dict()
    if key in (_ROPE, _OLD_ROPE) and _ROPE in present:
        key = _ROPE
        if keys.pop(_OLD_ROPE, None):  # Transformers would prefer the old key to the one that is being set.
            keys[_ROPE] = present[_ROPE]
    if key not in present and key not in getattr(config, "__dataclass_fields__", ()):
        if key in (present.get(_ROPE) or ()):
            return _override(config, keys, flag, [_ROPE, *path], value)
        if "text_config" in present:
            return _override(config, keys, flag, ["text_config", *path], value)
        if key not in keys:  # A key that only the file has is one that Transformers converts as it loads.
            advice = parsing.suggestion(key, [*present, *getattr(config, "attribute_map", ()), *_IMPLEMENTATIONS])
            raise CensusError(f"--set {flag}: the config has no key {parsing.shown(key)}{advice}")
    if len(path) > 1:
        if not isinstance(present.get(key), dict):
            raise CensusError(f"--set {flag}: {key} has no keys of its own")
        inner = config[key] if isinstance(config, dict) else getattr(config, key)
        if not isinstance(keys.get(key), dict):
            keys[key] = present[key]
        return _override(inner, keys[key], flag, path[1:], value)
    depth = getattr(config, _LAYERS, None)
    if key == getattr(config, "attribute_map", {}).get(_LAYERS, _LAYERS) and depth:
        value = parsing.count(f"--set {flag}", value, most=MOST_LAYERS)
        for name, items in keys.items():  # A list with an entry for each layer is cut or repeated to the new depth.
            if isinstance(items, list) and len(items) == depth and ("layer" in name or "ratios" in name):
                keys[name] = (items * -(-value // depth))[:value]
    for alias, target in getattr(config, "attribute_map", {}).items():
        if target == key:
            keys.pop(alias, None)
    keys[key] = value
    return None


def _check_taken(config: Any, overrides: Mapping[str, Any]) -> None:
    """Refuse a `--set` that the config has overwritten with a value derived from other keys."""
    for key, value in overrides.items():
        result = getattr(config, key, value)
        if type(value) is int and isinstance(result, int) and result != value:
            raise CensusError(f"--set {key} has no effect: the config works it out from other keys, as {result}")


def _with_encoders(config: Any) -> tuple[Any, Any]:
    model_class = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), None)
    if model_class is None:
        raise CensusError(
            f"--vision needs a vision-language model, as --images and --freeze do, and {config.model_type} is none"
        )
    return config, model_class


def _causal_lm(raw: RawConfig, config: Any, notes: list[str]) -> tuple[Any, Any]:
    """The config and the class of the language model. For a multimodal model, that may be its `text_config`."""
    mapping: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    text: Any = getattr(config, "text_config", None)
    try:
        model_class = mapping.get(type(config), None) or mapping.get(type(text), None)
    except Exception as error:
        raise BuildError(f"Transformers cannot load the model of {raw.name}: {describe(error)}") from error
    if model_class is None and text is not None:
        model_class = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), None)
    if model_class is None:
        raise CensusError(
            f"{config.model_type} is not a causal language model; give hp_census.census the module and example inputs"
        )
    if text is None:
        return config, model_class
    if type(text) is model_class.config_class:
        notes.append("only the language model (text_config) is priced, without the vision or audio encoders")
        return text, model_class
    notes.append(
        "the input is text alone, so the vision or audio encoders have weights but no activations or gradients"
    )
    return config, model_class

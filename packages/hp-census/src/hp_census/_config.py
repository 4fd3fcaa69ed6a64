"""From a config's keys and `--set` to a Transformers config and the class to build from it."""

import copy
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import transformers
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

from hp_census import _spelling
from hp_census._errors import CensusError, describe
from hp_census._files import parse_yaml
from hp_census._source import Source

_MOST_LAYERS = 4096
_DEPTH_KEY = re.compile(r"(n|num)_(\w+_)?(layers?|blocks)|(en|de)coder_layers|depth")
_LAYERS = "num_hidden_layers"
_IMPLEMENTATIONS = ("attn_implementation", "experts_implementation")
_SET_ELSEWHERE = {"model_type": "give it as MODEL", "dtype": "use --dtype", "torch_dtype": "use --dtype"}


class BuildError(CensusError):
    """Transformers itself cannot make this config or model."""


@dataclass(frozen=True)
class Blueprint:
    config: Any
    model_class: Any
    options: dict[str, Any]  # for the model's constructor
    notes: tuple[str, ...]


def read_blueprint(source: Source, overrides: Mapping[str, object], trust_remote_code: bool) -> Blueprint:
    keys, notes = copy.deepcopy(source.config), []
    for part in (keys, keys.get("text_config")):
        if isinstance(part, dict) and part.pop("quantization_config", None):
            notes.append("the checkpoint is quantized, and training is priced on its weights unquantized")
    remote = keys.get("auto_map") if isinstance(keys.get("auto_map"), dict) else None
    if remote and trust_remote_code:
        config_class, model_class = (
            _remote_class(source, remote, auto) for auto in ("AutoConfig", "AutoModelForCausalLM")
        )
    else:
        config_class, model_class = _config_class(source, keys.get("model_type"), bool(remote)), None
        if remote:
            notes.append("Transformers' own code is priced, not the code that the config's auto_map names")
    keys.pop("model_type", None)
    overrides = {str(key).strip(): _typed(key, value) for key, value in overrides.items()}
    options = {key: overrides.pop(key) for key in _IMPLEMENTATIONS if key in overrides}
    config = _make_config(source, config_class, keys)
    if overrides:
        for key, value in overrides.items():
            _override(config, keys, key, key.split("."), value)
        config = _make_config(source, config_class, keys)
        _check_taken(config, overrides)
    if model_class is None:
        config, model_class = _causal_lm(source, config, notes)
    return Blueprint(config, model_class, options, tuple(dict.fromkeys(notes)))


def _config_class(source: Source, model_type: object, has_own_code: bool) -> Any:
    name = str(model_type).strip().lower()
    for spelling in (model_type, name, name.replace("-", "_"), name.replace("_", "-")):
        if isinstance(spelling, str) and spelling in CONFIG_MAPPING:
            return CONFIG_MAPPING[spelling]
    if has_own_code:
        raise CensusError(
            f"{source.name} is built by its own code (auto_map), which is never run unasked: "
            "add --trust-remote-code if you trust it"
        )
    if model_type is None:
        raise CensusError(f"the config of {source.name} has no model_type")
    what = "a model type" if source.location else "a file, a folder, a Hub id (owner/name) or a model type"
    advice = _spelling.suggestion(name, CONFIG_MAPPING.keys())
    raise CensusError(f"{_spelling.shown(model_type)} is not {what} of Transformers {transformers.__version__}{advice}")


def _remote_class(source: Source, auto_map: Mapping[str, str], auto: str) -> Any:
    if auto not in auto_map:
        raise CensusError(f"the auto_map of {source.name} has no {auto}")
    try:
        return get_class_from_dynamic_module(auto_map[auto], str(source.location))
    except Exception as error:
        raise CensusError(f"cannot load the code of {source.name}: {describe(error)}") from error


def _make_config(source: Source, config_class: Any, keys: dict[str, Any]) -> Any:
    _check_depths(keys)
    keys = _unquoted(config_class, copy.deepcopy(keys))
    try:
        return config_class(**keys)
    except Exception as error:
        raise BuildError(f"Transformers refuses the config of {source.name}: {describe(error)}") from error


def _check_depths(keys: Mapping[str, Any]) -> None:
    """Stop at a depth that no model has, in any tower: building it would not end."""
    for key, value in keys.items():
        if isinstance(value, dict):
            _check_depths(value)
        elif _DEPTH_KEY.fullmatch(str(key)):
            depth = _number(value) if isinstance(value, str) else value
            if isinstance(depth, int | float) and (depth > _MOST_LAYERS or (depth < 1 and key == _LAYERS)):
                raise CensusError(f"{key} must be from 1 to {_MOST_LAYERS:,}, not {_spelling.shown(value)}")


def _unquoted(config_class: Any, keys: dict[str, Any]) -> dict[str, Any]:
    """Read "32" and 32.0 as 32 where the config expects that."""
    for key, value in keys.items():
        default = getattr(config_class, key, None)
        if isinstance(value, dict) and key in getattr(config_class, "sub_configs", {}):
            _unquoted(config_class.sub_configs[key], value)
        elif isinstance(value, str) and (default is None or isinstance(default, int | float)):
            number = _number(value)
            keys[key] = value if number is None else number
        value = keys[key]
        if isinstance(value, float) and value.is_integer() and type(default) is int:
            keys[key] = int(value)
        elif type(value) is int and isinstance(default, float):
            keys[key] = float(value)
    return keys


def _number(text: str) -> bool | int | float | None:
    if text.strip().lower() in ("true", "false"):
        return text.strip().lower() == "true"
    for kind in (int, float):
        try:
            return kind(text) if math.isfinite(kind(text)) else None
        except (ValueError, OverflowError):
            continue
    return None


def _typed(key: str, value: object) -> Any:
    if not isinstance(value, str):
        return value
    if _number(value) is not None:
        return _number(value)
    try:
        return None if value.strip() == "None" else parse_yaml(value)
    except ValueError as error:
        raise CensusError(f"--set {key}: {error}") from None


def _override(config: Any, keys: dict[str, Any], flag: str, path: list[str], value: Any) -> None:
    """Write one `--set` into `keys`, from which `config` was made."""
    key = getattr(config, "attribute_map", {}).get(path[0], path[0])
    if flag in _SET_ELSEWHERE:
        raise CensusError(f"--set {flag} has no effect: {_SET_ELSEWHERE[flag]}")
    present = config if isinstance(config, dict) else config.to_dict()
    if key not in present and key not in getattr(config, "__dataclass_fields__", ()):
        if "text_config" in present:
            return _override(config, keys, flag, ["text_config", *path], value)
        advice = _spelling.suggestion(key, [*present, *getattr(config, "attribute_map", ()), *_IMPLEMENTATIONS])
        raise CensusError(f"--set {flag}: the config has no key {_spelling.shown(key)}{advice}")
    if len(path) > 1:
        if not isinstance(present.get(key), dict):
            raise CensusError(f"--set {flag}: {key} has no keys of its own")
        inner = config[key] if isinstance(config, dict) else getattr(config, key)
        if not isinstance(keys.get(key), dict):
            keys[key] = present[key]
        return _override(inner, keys[key], flag, path[1:], value)
    depth = getattr(config, _LAYERS, None)
    if key == getattr(config, "attribute_map", {}).get(_LAYERS, _LAYERS) and depth:
        value = _spelling.count(f"--set {flag}", value, most=_MOST_LAYERS)
        for name, items in keys.items():  # lists with an entry for each layer are cut, or repeated
            if isinstance(items, list) and len(items) == depth and ("layer" in name or "ratios" in name):
                keys[name] = (items * -(-value // depth))[:value]
    for alias, target in getattr(config, "attribute_map", {}).items():
        if target == key:
            keys.pop(alias, None)
    keys[key] = value
    return None


def _check_taken(config: Any, overrides: Mapping[str, Any]) -> None:
    for key, value in overrides.items():
        result = getattr(config, key, value)
        if type(value) is int and isinstance(result, int) and result != value:
            raise CensusError(f"--set {key} has no effect: the config works it out from other keys, as {result}")


def _causal_lm(source: Source, config: Any, notes: list[str]) -> tuple[Any, Any]:
    mapping: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    text: Any = getattr(config, "text_config", None)
    try:
        model_class = mapping.get(type(config), None) or mapping.get(type(text), None)
    except Exception as error:
        raise BuildError(f"Transformers cannot load the model of {source.name}: {describe(error)}") from error
    if model_class is None and text is not None:
        model_class = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), None)
    if model_class is None:
        raise CensusError(
            f"{config.model_type} is not a causal language model; give hp_census.census the module and example inputs"
        )
    if text is None:
        return config, model_class
    if type(text) is model_class.config_class:
        notes.append("only the language model (text_config) is priced, without the other towers")
        return text, model_class
    notes.append("the input is text alone, so the other towers have weights but no activations or gradients")
    return config, model_class

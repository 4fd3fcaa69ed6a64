"""Turns a model type's default config into a tiny one whose caps, scales and windows all take effect."""

import copy
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers

from tools.fusion_sweep.overrides import OVERRIDES
from tools.fusion_sweep.settings import ALWAYS, HEAD_DIM, LAYER_COUNTS, REQUIRED, SETTINGS, VISION, VOCABULARY

# Text is drawn from below this id, and the special tokens are renumbered from it upwards.
FIRST_SPECIAL_TOKEN = 96
_SWITCHED_OFF = re.compile(r"dropout|pdrop|layerdrop|drop_path|drop_rate|jitter")
_TOKEN_ID = re.compile(r"token_(id|index)$")

Settings = dict[str, Any]


def tiny_config(model_type: str) -> Any:
    default = transformers.AutoConfig.for_model(model_type)
    return type(default)(**_changes(default, {}, is_vision=False))


def _changes(config: Any, token_ids: dict[int, int], is_vision: bool) -> Settings:
    """The constructor's arguments. What is left out keeps its default, or is derived again from the new sizes."""
    values = config.to_dict()
    changes = _by_name(values, is_vision) | _one_layer_of_each_kind(values, is_vision)
    for name, value in values.items():
        child = vars(config).get(name)
        if isinstance(child, transformers.PretrainedConfig):
            sees = is_vision or bool(re.search("vision|visual", name))
            changes[name] = _set_by_parent(child) | _changes(child, token_ids, sees)
        elif name == "image_token_id" and value is None:
            changes[name] = VOCABULARY - 1
        elif _TOKEN_ID.search(name) and value is not None:
            changes[name] = _renumbered(name, value, token_ids)
    if "use_sliding_window" in values:
        changes |= {"use_sliding_window": True, "sliding_window": SETTINGS["sliding_window"]}
        if values.get("layer_types") and "max_window_layers" in values:
            changes |= {"num_hidden_layers": 2, "layer_types": ["full_attention", "sliding_attention"]}
    if "vocab_size" in values and not is_vision and _has_multimodal_rope(config):
        changes |= _multimodal_rope(values)
    return changes | copy.deepcopy(OVERRIDES.get(config.model_type, {}))


def _present(values: Settings, /, **settings: Any) -> Settings:
    """Releases differ in the settings that a config has."""
    return {name: value for name, value in settings.items() if name in values}


def _by_name(values: Settings, is_vision: bool) -> Settings:
    table = SETTINGS | VISION if is_vision else SETTINGS
    changes = _present(values, **ALWAYS)
    for name, value in values.items():
        if name in table and _is_number(value) and value:
            changes[name] = table[name]
        elif name in table and isinstance(value, list | tuple) and all(map(_is_number, value)):
            changes[name] = [table[name]] * len(value)
        elif name in REQUIRED and value is None:
            changes[name] = table[name]
        elif _SWITCHED_OFF.search(name) and _is_number(value):
            changes[name] = type(value)(0)
    return changes | (_latent_attention(values) if "kv_lora_rank" in values else {})


def _latent_attention(values: Settings) -> Settings:
    """Each head has its own key. `head_dim` means the whole head in some configs, and its rotated part in others."""
    rotated = SETTINGS["qk_rope_head_dim"]
    is_whole = values.get("head_dim") != values.get("qk_rope_head_dim") and values.get("head_dim") is not None
    return _present(values, num_key_value_heads=4, head_dim=rotated + is_whole * SETTINGS["qk_nope_head_dim"])


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _set_by_parent(child: Any) -> Settings:
    """Where a sub-config differs from its own class's defaults."""
    values, defaults = child.to_dict(), type(child)().to_dict()
    differing = {name: value for name, value in values.items() if name not in defaults or defaults[name] != value}
    return differing | ({"model_type": child.model_type} if child.model_type else {})


def _renumbered(name: str, value: Any, token_ids: dict[int, int]) -> int:
    if name.startswith(("pad_", "_pad_")):
        return 0
    token = value[0] if isinstance(value, list | tuple) else value
    if 0 <= token < 4 and name.startswith(("bos", "eos", "decoder_start")):
        return int(token)
    return token_ids.setdefault(token, min(FIRST_SPECIAL_TOKEN + len(token_ids), VOCABULARY - 2))


def _one_layer_of_each_kind(values: Settings, is_vision: bool) -> Settings:
    """A layer's kind is its entry in each of the config's lists that have one entry for every layer."""
    counts = {name: values[name] for name in LAYER_COUNTS if _is_number(values.get(name)) and values[name]}
    if not counts:
        return {}
    depth = next(iter(counts.values()))
    lists = {name: value for name, value in values.items() if isinstance(value, list) and len(value) == depth > 4}
    kinds = [column for column in ([str(entry) for entry in value] for value in lists.values()) if len(set(column)) < 5]
    kept = list(_first_of_each(list(zip(*kinds, strict=True)))) or [0]
    if len(kept) == 1:
        kept.append(depth - 1)
    changes: Settings = dict.fromkeys(counts, len(kept))
    for name, value in lists.items():
        if name not in SETTINGS:
            changes[name] = [value[layer] for layer in kept] if len(set(map(str, value))) < 5 else [*range(len(kept))]
        else:
            changes[name] = [SETTINGS[name]] * len(kept)
    if values.get("per_layer_config"):
        special = {int(layer): settings for layer, settings in values["per_layer_config"].items()}
        changes["per_layer_config"] = {
            new: special[old] | _present(special[old], **_by_name(values | special[old], is_vision))
            for new, old in enumerate(kept)
            if old in special
        }
    return changes


def _first_of_each(kinds: list[tuple[str, ...]]) -> Iterator[int]:
    return (layer for layer, kind in enumerate(kinds) if kind not in kinds[:layer])


def _has_multimodal_rope(config: Any) -> bool:
    """A default config does not show it: the sections' default is in the modeling code."""
    folder = Path(inspect.getfile(type(config))).parent
    return any("mrope_section" in path.read_text(encoding="utf-8") for path in folder.glob("modeling_*.py"))


def _multimodal_rope(values: Settings) -> Settings:
    """The three axes' sections must add up to the number of rotated pairs."""
    name = "rope_parameters" if "rope_parameters" in values else "rope_scaling"
    rope = dict(values.get(name) or {"rope_type": "default"})
    if "rope_type" not in rope:  # Each kind of layer has its own parameters.
        return {name: {kind: own and _multimodal_rope(values | {name: own})[name] for kind, own in rope.items()}}
    is_partial = rope.get("partial_rotary_factor", values.get("partial_rotary_factor", 1)) != 1
    pairs = HEAD_DIM // (4 if is_partial or "qk_rope_head_dim" in values else 2)
    side = (pairs + 1) // 3
    rope["mrope_section"] = [side, side, pairs - 2 * side]
    partial = {"partial_rotary_factor": 0.5} if is_partial else {}
    return {name: rope | partial} | _present(values, **partial)

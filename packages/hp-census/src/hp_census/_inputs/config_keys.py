"""Looks through a config's keys for sizes that no model has, for quantization, and for layers that are not built."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from hp_census._errors import CensusError
from hp_census._inputs import parsing
from hp_census._inputs.layout import MOST_LAYERS

# The first pattern that a key matches gives its limit. Each is far above any published model's value.
_LIMITS = (
    (r"(^|_)(n|num)_(\w+_)?(layers?|blocks)$|^(en|de)coder_layers$|^depth$|_(iters|loops|passes|cycles)$", MOST_LAYERS),
    (r"vocab|positions?(_embeddings)?$|window(_size)?$|chunk_size$|^n_ctx$|^index_topk$", 1 << 32),
    (r"experts?(_per_tok(en)?|_num)?$|heads?$|groups?$|^moe_(top_?)?k$", 1 << 16),
    (r"_mult$|expand$|kernel(_size|_dim)?$|(^|_)d_conv$|^conv_L_cache$|^conv1d_width$", 1 << 16),
    (r"(hidden|intermediate|head|embed|embedding|state|ffn)_size|dim$|rank$|channels$", 1 << 20),
    (r"(^|_)d_\w+$|^n_(embd|inner)$|^dff$|^dim_ff$", 1 << 20),
)
_NEVER_ZERO = ("num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads", "vocab_size")
_NEVER_UNSET = re.compile(r"intermediate_size$|head_dim$|experts(_per_tok)?$")  # Others may be -1, for no value.
_QUANTIZATION = re.compile(r"quant(ization|ize)?(_(config|bits?|method|type))?|compression_config|load_in_[48]bit")
_MTP = re.compile(r"(^|[_.])(mtp|next_?n|multi_token)([_.]|$)")
_MTP_COUNT = re.compile(r"(layers|modules|depth|heads|num|^n(um)?_mtp)$")
_MTP_SWITCH = re.compile(r"((use|enable)_)?mtp|(mtp_)?enabled?")


def check_sizes(keys: Mapping[str, Any]) -> None:
    """Building a model of an absurd size would overflow, exhaust this computer's memory or never finish."""
    for path, key, size in _numbers(keys):
        most = next((most for pattern, most in _LIMITS if re.search(pattern, key)), None)
        least = -1
        if path.removeprefix("text_config.") == key:
            least = 1 if key in _NEVER_ZERO else 0 if _NEVER_UNSET.search(key) else -1
        if most is not None and not least <= size <= most:
            raise CensusError(f"{path} must be from 1 to {most:,}, not {parsing.shown(size)}")


def take_quantization(keys: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Remove the keys that describe quantized weights, in nested configs too. Returns them by their dotted paths."""
    found = {}
    for key, value in list(keys.items()):
        if _QUANTIZATION.fullmatch(str(key).rpartition(".")[2]):
            found[f"{prefix}{key}"] = keys.pop(key)
        elif isinstance(value, dict):
            found |= take_quantization(value, f"{prefix}{key}.")
    return found


def multi_token_layers(keys: Mapping[str, Any]) -> dict[str, Any]:
    """The keys that ask for multi-token prediction layers, which each family spells in its own way."""
    found = [(path, key, size) for path, key, size in _numbers(keys) if _MTP.search(path)]
    switches = {path: size for path, key, size in found if _MTP_SWITCH.fullmatch(key)}
    if not all(switches.values()):
        return {}
    counts = {path: size for path, key, size in found if _MTP_COUNT.search(key) and not isinstance(size, bool)}
    return {path: size for path, size in (counts or switches).items() if size > 0}


def _numbers(keys: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str, Any]]:
    """The dotted path, the last key and the value of each number, in nested configs and in lists too."""
    for key, value in keys.items():
        if isinstance(value, Mapping):
            yield from _numbers(value, f"{prefix}{key}.")
        for item in value if isinstance(value, list) else [value]:
            number = parsing.literal(item) if isinstance(item, str) else item
            if isinstance(number, int | float):
                yield f"{prefix}{key}", str(key), number


def is_hybrid(section: Mapping[str, Any]) -> bool:
    """Whether a config, or its `text_config`, has layers of another kind than full or sliding attention."""
    kinds = section["layer_types"] if isinstance(section.get("layer_types"), list) else []
    has_others = any(kind not in ("full_attention", "sliding_attention") for kind in kinds)
    return has_others or "linear_conv_kernel_dim" in section

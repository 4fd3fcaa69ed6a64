"""Looks through a config's keys for sizes that no model has, and for layers that Transformers does not build."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from hp_census._errors import CensusError
from hp_census._inputs import parsing
from hp_census._inputs.layout import MOST_LAYERS

# The first pattern that a key matches gives its limit. Each is far above any published model's value.
_LIMITS = (
    (r"^(n|num)_(\w+_)?(layers?|blocks)$|^(en|de)coder_layers$|^depth$|_iters$", MOST_LAYERS),
    (r"vocab|positions?(_embeddings)?$", 1 << 32),
    (r"experts?(_per_tok|_num)?$|heads?$|groups?$|_mult$|kernel(_size|_dim)?$", 1 << 16),
    (r"(hidden|intermediate|head|embed|embedding|state|ffn)_size$|dim$|_rank$|^d_\w+$|^n_(embd|inner)$", 1 << 20),
)
_NEVER_ZERO = ("num_hidden_layers", "hidden_size", "num_attention_heads", "vocab_size")
_MTP = re.compile(r"(^|[_.])(mtp|next_?n|multi_token)([_.]|$)")
_COUNTS_OR_ENABLES = re.compile(r"(layers|modules|depth|heads|num|^n(um)?_mtp|^(use|enable)_mtp|enabled?)$")


def check_sizes(keys: Mapping[str, Any]) -> None:
    """Building a model of an absurd size would overflow, exhaust this computer's memory or never finish."""
    for path, key, size in _numbers(keys):
        most = next((most for pattern, most in _LIMITS if re.search(pattern, key)), None)
        is_main = path.removeprefix("text_config.") == key
        if most is not None and (size > most or (size < 1 and is_main and key in _NEVER_ZERO)):
            raise CensusError(f"{path} must be from 1 to {most:,}, not {parsing.shown(size)}")


def multi_token_layers(keys: Mapping[str, Any]) -> dict[str, Any]:
    """The keys that ask for multi-token prediction layers, which each family spells in its own way."""
    found = {path: size for path, key, size in _numbers(keys) if _MTP.search(path) and _COUNTS_OR_ENABLES.search(key)}
    if any(size is False for size in found.values()):
        return {}
    counts = {path: size for path, size in found.items() if size is not True}
    return {path: size for path, size in (counts or found).items() if size > 0}


def _numbers(keys: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str, Any]]:
    """The dotted path, the last key and the value of each number, in nested configs and in lists too."""
    for key, value in keys.items():
        if isinstance(value, Mapping):
            yield from _numbers(value, f"{prefix}{key}.")
        for item in value if isinstance(value, list) else [value]:
            number = parsing.literal(item) if isinstance(item, str) else item
            if isinstance(number, int | float):
                yield f"{prefix}{key}", str(key), number

"""Why an attention layer's main work runs stock although its forward is fused, in the words of the report."""

import functools
from dataclasses import dataclass
from typing import Any

from hp_modules._layers.packing.implementations import is_stock_sdpa
from hp_modules._recognition.attention import Option

# Our operator has none of these options, so a call with one goes to Transformers' function.
UNSERVED = {"dropout": "dropout", "softcap": "a soft cap", "position_bias": "a position bias"}
ADDITIVE_MASK = "it is given an additive mask"


@dataclass(frozen=True)
class StockWork:
    """What the factory found out about a layer. Its implementation and its attributes may change later."""

    has_rope: bool = False  # that is fused
    serves_eager: bool = False
    options: tuple[Option, ...] = ()

    def reason(self, layer: Any, of_call: str | None = None) -> str | None:
        """`of_call` is why this one call goes to the stock function, if it does."""
        implementation = getattr(getattr(layer, "config", None), "_attn_implementation", None)
        rest = "; only its RoPE is fused" if self.has_rope else ""
        if "flash" in str(implementation):
            return f"{implementation} stays, since it builds no square scores" + "; its RoPE is fused" * self.has_rope
        if not is_stock_sdpa(implementation) and not (self.serves_eager and implementation == "eager"):
            return f"attention keeps the {implementation} implementation{rest}"
        if cause := self._unserved_option(layer) or of_call:
            return f"attention runs Transformers' function, because {cause}{rest}"
        if layer._modules.get("indexer") is not None:
            return "attention keeps its own indexer, and a mask of one sequence by another"
        return None

    def _unserved_option(self, layer: Any) -> str | None:
        for keyword, paths in self.options:
            values = (functools.reduce(_attribute, path.split("."), layer) for path in paths)
            if keyword == "position_bias" or any(isinstance(value, int | float) and value for value in values):
                return f"it has {UNSERVED[keyword]}"
        return None


def _attribute(owner: object, name: str) -> object:
    return getattr(owner, name, None)

"""Which parts of a language model are fused: what the report says, confirmed by what runs."""

import re
from dataclasses import dataclass
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode

from tools.fusion_sweep.batches import Inputs
from tools.fusion_sweep.results import Coverage


@dataclass(frozen=True)
class _Part:
    factories: tuple[str, ...]
    classes: str  # A pattern for the class names of the part's modules.
    operators: str  # A pattern for the names of the hp operators that compute it.


_PARTS = {
    "norms": _Part(("RMSNorm",), r"Norm(?!ed)", r"rms_norm"),
    "mlp": _Part(
        ("SwiGLUMLP", "GroupedExperts"),
        r"(?i)MLP$|Experts$|Moe(Block)?$|FeedForward$",
        r"glu|[a-z]lu_\w*mul|experts|grouped_matmul",
    ),
    "attention": _Part(
        ("GQAAttention", "SparseAttention", "GatedDeltaNet"),
        r"Attention$|MLA$|DeltaNet$",
        r"^attention_forward|sparse_attention|rotary|delta_rule",
    ),
    "loss": _Part(("CausalLMLoss",), r"ForCausalLM$|ForConditionalGeneration$|LMHeadModel$", r"cross_entropy"),
}


class _Operators(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.names: set[str] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "hp":
            self.names.add(func.__name__)
        return func(*args, **(kwargs or {}))


def coverage(fused: Any, report: Any, inputs: Inputs) -> dict[str, Coverage]:
    """`inputs` should hold no image, or the vision tower's operators would count for the language model."""
    with _Operators() as operators:
        has_logits = getattr(fused.train()(**inputs), "logits", None) is not None
    decoder = _language_model(fused)
    classes = {name: type(module).__name__ for name, module in fused.named_modules()}
    inside = {name: kind for name, kind in classes.items() if _within(name, decoder) or _within(decoder, name)}
    parts = {}
    for label, part in _PARTS.items():
        replaced = [name for name in inside if report.replaced.get(name) in part.factories]
        reasons = _left_alone(part, replaced, inside, report)
        ran = any(re.search(part.operators, name) for name in operators.names)
        if replaced and not ran:
            parts[label] = Coverage("not", ["reported as replaced, but none of its operators ran", *reasons])
        elif replaced and label == "loss":
            parts[label] = Coverage("not", ["the logits are still built"]) if has_logits else Coverage("wholly", [])
        else:
            parts[label] = Coverage("not" if not replaced else "partly" if reasons else "wholly", reasons)
    return parts


def _left_alone(part: _Part, replaced: list[str], classes: dict[str, str], report: Any) -> list[str]:
    """A module that the report does not name counts as fused only if one around it or inside it was replaced."""
    reasons = []
    for name, kind in classes.items():
        if name in report.replaced or not re.search(part.classes, kind):
            continue
        if name in report.skipped:
            reasons.append(report.skipped[name])
        elif not any(_within(name, other) or _within(other, name) for other in replaced):
            reasons.append(f"the report does not mention {kind}")
    if not replaced and not reasons:
        reasons.append("no such module was found")
    return list(dict.fromkeys(reasons))


def _language_model(model: Any) -> str:
    """The name of the outermost module that is built from the text config. The model itself is ""."""
    text = model.config.get_text_config()
    return next((name for name, module in model.named_modules() if getattr(module, "config", None) is text), "")


def _within(name: str, outer: str) -> bool:
    return not outer or f"{name}.".startswith(f"{outer}.")

"""Which parts of a language model are fused: what the report says, confirmed by what runs."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from hp_ops.backends import record_backends
from tools.fusion_sweep.batches import Inputs
from tools.fusion_sweep.results import UNTRUE, Coverage


@dataclass(frozen=True)
class _Part:
    classes: str  # A pattern for the class names of the part's modules.
    operators: str  # A pattern for the names of the hp operators that do its main work.
    factories: tuple[str, ...] = ()  # What these replace belongs to the part, whatever its class.
    # Otherwise the whole model's operators count. A hook on such a module would make its parent run stock.
    is_watched: bool = True


# "KimiLinear" and "RobertaPreLayerNorm" are the names of models, and say nothing of a module.
_RECURRENT = (
    r"DeltaNet$|(Delta|(?<!Kimi)Linear|Lightning|RwkvSelf)Attention$|(Mamba2?|Bamba|H1)Mixer$|MambaLayer$"
    r"|RecurrentBlock$|LSTMLayer$"
)
PARTS = {
    "norms": _Part(r"(?<!PreLayer)Norm(?!ed)", r"rms_norm", ("RMSNorm",), is_watched=False),
    "mlp": _Part(
        r"(?i)MLP$|Experts$|Moe(Block)?$|FeedForward$", r"glu|silu_mul|grouped_matmul", ("SwiGLUMLP", "GroupedExperts")
    ),
    "attention": _Part(rf"^(?!.*({_RECURRENT})).*(Attention|MLA)$", r"^attention$|sparse_attention"),
    "recurrent": _Part(_RECURRENT, r"delta_rule|delta_attention|mamba"),
    "loss": _Part(
        r"ForCausalLM$|ForConditionalGeneration$|LMHeadModel$", r"cross_entropy", ("CausalLMLoss",), is_watched=False
    ),
}


def coverage(fused: Any, report: Any, inputs: Inputs) -> dict[str, Coverage]:
    """A model has no entry for a part that it lacks.

    `inputs` should hold no image, or the vision tower's operators would count for the language model.
    """
    decoder, modules = _language_model(fused), dict(fused.named_modules())
    classes = {
        name: type(module).__name__
        for name, module in modules.items()
        if _within(name, decoder) or _within(decoder, name)
    }
    members = {
        label: {
            name: kind
            for name, kind in classes.items()
            if re.search(part.classes, kind) or report.replaced.get(name) in part.factories
        }
        for label, part in PARTS.items()
    }
    # A hook on the experts inside a replaced block would make that block run stock.
    watched = {
        name: modules[name]
        for label, part in PARTS.items()
        for name in members[label]
        if part.is_watched and name.rpartition(".")[0] not in members[label].keys() & report.replaced.keys()
    }
    with record_backends() as everywhere, _recording_in(watched) as inside:
        has_logits = getattr(fused.train()(**inputs), "logits", None) is not None
    parts = {}
    for label, part in PARTS.items():
        if not members[label] and label in ("attention", "recurrent"):
            continue
        replaced = [name for name in members[label] if name in report.replaced]
        ran = {name: inside.get(name) if part.is_watched else everywhere for name in replaced}
        idle = [
            name
            for name, operators in ran.items()
            if operators is not None and not any(re.search(part.operators, each) for each in operators)
        ]
        reasons = [f"{UNTRUE}: {kind}" for kind in dict.fromkeys(classes[name] for name in idle)]
        reasons += _left_alone(members[label], replaced, report)
        if len(idle) == len(replaced) and not members[label].keys() & report.partly:
            parts[label] = Coverage("not", reasons or ["no such module was found"])
        elif label == "loss" and has_logits:
            parts[label] = Coverage("not", reasons or [f"{UNTRUE}: the logits are still built"])
        else:
            parts[label] = Coverage("partly" if reasons else "wholly", reasons)
    return parts


@contextlib.contextmanager
def _recording_in(modules: Mapping[str, Any]) -> Iterator[dict[str, set[str]]]:
    """Yields, for each of the modules that is called, the operators that ran inside it."""
    inside: dict[str, set[str]] = {}

    def watch(name: str, module: Any, hooks: contextlib.ExitStack) -> None:
        call, recorded = contextlib.ExitStack(), []

        def enter(*_: object) -> None:
            recorded.append(call.enter_context(record_backends()))

        def leave(*_: object) -> None:
            call.close()
            inside.setdefault(name, set()).update(recorded.pop())

        hooks.enter_context(module.register_forward_pre_hook(enter))
        hooks.enter_context(module.register_forward_hook(leave, always_call=True))

    with contextlib.ExitStack() as hooks:
        for name, module in modules.items():
            watch(name, module, hooks)
        yield inside


def _left_alone(members: Mapping[str, str], replaced: list[str], report: Any) -> list[str]:
    """A module that the report does not name counts as fused only if one around it or inside it was replaced."""
    reasons = []
    for name, kind in members.items():
        if kind.endswith("Attention") and any(other != name and _within(other, name) for other in replaced):
            continue  # BERT's only holds the layer that attends.
        if name in report.partly or name in report.skipped:
            reasons.append(report.partly.get(name) or report.skipped[name])
        elif not any(_within(name, other) or _within(other, name) for other in replaced):
            reasons.append(f"the report does not mention {kind}")
    return list(dict.fromkeys(reasons))


def _language_model(model: Any) -> str:
    """The name of the outermost module that is built from the text config. The model itself is ""."""
    text = model.config.get_text_config()
    return next((name for name, module in model.named_modules() if getattr(module, "config", None) is text), "")


def _within(name: str, outer: str) -> bool:
    return not outer or f"{name}.".startswith(f"{outer}.")

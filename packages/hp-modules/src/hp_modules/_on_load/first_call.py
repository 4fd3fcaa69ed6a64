"""Trainers patch a model after they load it. So its first call looks again, gives way to the patches, and says so."""

import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from hp_modules._core.forwards import holds_fused_forward
from hp_modules._core.function_copy import used_globals
from hp_modules._core.fusion import find_fusion, fusion_of, uninstall
from hp_modules._layers.loss.factory import why_not_fused
from hp_modules._layers.loss.lazy import has_fused_loss_trained
from hp_modules._on_load.journal import Journal
from hp_modules._recognition.attention import may_be_decoder
from hp_modules._recognition.source import is_transformers_code


def watch_first_calls(model: nn.Module, journal: Journal) -> None:
    kinds = {type(module) for module in _fused_modules(model)}
    watch = _Watch(weakref.ref(model), journal, {kind: _code_of(kind) for kind in kinds})
    for module in _fused_modules(model):
        fusion_of(module).before_call = watch


def _fused_modules(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if (fusion := find_fusion(module)) and fusion.has_forward]


def _code_of(kind: Any) -> dict[str, object]:
    """The class's forward, and the functions that it calls by name."""
    return {"forward": kind.forward} | {
        name: each for name, each in used_globals(kind.forward).items() if callable(each)
    }


def _has_patched_attention(decoder: Any) -> bool:
    """Whether a trainer has replaced the decoder's attention function, as sequence parallelism does.

    The decoder then sees only a slice of each sequence, from which it cannot tell where packed samples begin.
    """
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    implementation = decoder.config._attn_implementation
    if implementation not in ("sdpa", "flash_attention_2", "flash_attention_3"):
        return False
    function = ALL_ATTENTION_FUNCTIONS[implementation]
    return not is_transformers_code(function) or not is_transformers_code(
        used_globals(function).get("_flash_attention_forward", function)
    )


@dataclass
class _Watch:
    """Runs before each fused forward of one model and of its copies, until their first step of training."""

    model: "weakref.ref[nn.Module]"
    journal: Journal
    code: dict[type, dict[str, object]]  # each fused class's code, as it was while fusing
    reviewed: "weakref.WeakSet[nn.Module]" = field(default_factory=weakref.WeakSet)

    def __call__(self, module: nn.Module) -> None:
        trains = module.training and torch.is_grad_enabled()
        if module in self.reviewed and not trains:
            return
        model = self.model()
        if model is None or not any(part is module for part in model.modules()):
            model = module  # The call is to a copy, whose outermost fused module comes first.
        if module not in self.reviewed:
            self.reviewed.update(model.modules())
            self._give_way(model)
        fusion = find_fusion(module)
        # Once the model's own forward has called its decoder, it is known who computes the loss.
        if trains and fusion is not None and fusion.factory != "CausalLMLoss":
            for each in _fused_modules(model):
                fusion_of(each).before_call = None
            self._report_loss(model)

    def _give_way(self, model: nn.Module) -> None:
        for module in _fused_modules(model):
            kind = type(module)
            # FSDP2 gives a module a subclass of its class.
            before = next((self.code[base] for base in kind.__mro__ if base in self.code), {})
            now = _code_of(kind)
            patched = [name for name, value in before.items() if now.get(name) is not value]
            if not patched and may_be_decoder(module) and _has_patched_attention(module):
                patched = ["attention function"]
            what = kind.__name__.removeprefix("FSDP")
            if patched:
                self.journal.note(f"{what} is not fused after all: its {patched[0]} was patched after loading")
                uninstall(module)
            elif not holds_fused_forward(module):
                self.journal.note(f"{what} is not fused after all: it was given another forward after loading")

    def _report_loss(self, model: nn.Module) -> None:
        fusion = find_fusion(model)
        if fusion is not None and fusion.factory == "CausalLMLoss" and not has_fused_loss_trained(model):
            reason = (
                why_not_fused(model) or "the trainer computes the loss itself, with its own head or from the logits"
            )
            self.journal.note(f"the fused loss is not in effect: {reason}")

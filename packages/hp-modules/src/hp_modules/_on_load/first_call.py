"""Trainers change a model after they load it. The journal says which of its modules then no longer run fused."""

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import nn

from hp_modules._core.forwards import holds_fused_forward
from hp_modules._core.fusion import find_fusion, fusion_of
from hp_modules._layers.loss.factory import why_not_fused
from hp_modules._layers.loss.lazy import NO_LOGITS, has_fused_loss_trained
from hp_modules._on_load.journal import Journal
from hp_modules._trainers.replacing import is_trainer_loaded
from hp_modules._trainers.service import service_of


def watch_first_calls(model: nn.Module, journal: Journal) -> None:
    watch = _Watch(weakref.ref(model), journal)
    for fusion in filter(None, map(find_fusion, model.modules())):
        fusion.before_call = watch
        fusion.listeners += (functools.partial(_note, journal),)


def _note(journal: Journal, module: nn.Module, reason: str | None) -> None:
    if reason is not None:  # FSDP2 gives a module a subclass of its class.
        journal.note(f"{type(module).__name__.removeprefix('FSDP')} is not fused after all: {reason}")
        return
    fusion = fusion_of(module)
    for note in fusion.notes:
        if note != NO_LOGITS:  # The report has said what becomes of the logits here.
            journal.note(note)
    if fusion.partly is not None and fusion.factory != "CausalLMLoss":  # A trainer's own head may yet be replaced.
        journal.note(fusion.partly)


def _fused_modules(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if (fusion := find_fusion(module)) and fusion.has_forward]


@dataclass
class _Watch:
    """Runs before each fused forward of one model and of its copies, until their first step of training."""

    model: "weakref.ref[nn.Module]"
    journal: Journal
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
            for each in _fused_modules(model):
                if not holds_fused_forward(each):
                    _note(self.journal, each, "it was given another forward after loading")
        fusion = find_fusion(module)
        # Once the model's own forward has called its decoder, it is known who computes the loss.
        if trains and fusion is not None and fusion.factory != "CausalLMLoss":
            for each in _fused_modules(model):
                fusion_of(each).before_call = None
            if is_trainer_loaded():  # A trainer's own head comes after the decoder, so the next pass will know.
                fusion.before_call = self._report_loss_of(weakref.ref(model))
            else:
                self._report_loss(model)

    def _report_loss_of(self, model: "weakref.ref[nn.Module]") -> Callable[[nn.Module], None]:
        def report(module: nn.Module) -> None:
            if module.training and torch.is_grad_enabled() and (alive := model()) is not None:
                fusion_of(module).before_call, service = None, service_of(alive)
                if service is None or not service.has_run:
                    self._report_loss(alive)

        return report

    def _report_loss(self, model: nn.Module) -> None:
        fusion = find_fusion(model)
        if fusion is not None and fusion.factory == "CausalLMLoss" and not has_fused_loss_trained(model):
            reason = (
                why_not_fused(model) or "the trainer computes the loss itself, with its own head or from the logits"
            )
            self.journal.note(f"the fused loss is not in effect: {reason}")

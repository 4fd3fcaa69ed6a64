"""Switching one model between its stock form and its fused forms."""

import contextlib
import dataclasses
import re
from collections.abc import Collection

from torch import nn

from hp_modules._core.backend_text import overlaid
from hp_modules._core.errors import LeftAlone
from hp_modules._core.factory import builtins
from hp_modules._core.fusion import OnlyFused, apply_again, find_fusion, fusion_of, uninstall
from hp_modules._core.swap import replaced_by, snapshot
from hp_modules._fuse import children_first, fuse
from hp_modules._layers.loss.lazy import forget_demand
from hp_modules._unfuse import unfuse

_RANDOM_SETTING = re.compile(r"drop|jitter")


class Variants:
    """A fused model is taken as it is, with its plan and its back ends. The caller puts the model back afterwards."""

    def __init__(self, model: nn.Module, backend: str) -> None:
        self._model = model
        model.train()
        if any(find_fusion(module) or replaced_by(module) for module in model.modules()):
            _forget_watchers(model)
            _without_dropout(model)
            self._switch(backend)
            self._as_fused = snapshot(model)
            unfuse(model)
            _without_dropout(model)
            self.make_stock = snapshot(model)
        else:
            _without_dropout(model)
            self.make_stock = snapshot(model)
            fuse(model, backend, quiet=True)
            _forget_watchers(model)
            self._as_fused = snapshot(model)
        self._as_fused()
        self.fusions = [fusion for fusion in map(find_fusion, model.modules()) if fusion]
        self.own_modules = [module for module in model.modules() if replaced_by(module)]  # from the user's factories

    def make_fused(self, changes: str = "auto", without: Collection[str] = ()) -> None:
        """`changes` is a text of back ends, and `without` names the factories to take out."""
        self._as_fused()
        self._switch(changes)
        for module in self._model.modules():
            if (fusion := find_fusion(module)) and fusion.factory in without:
                uninstall(module)

    def _switch(self, changes: str) -> None:
        if changes == "auto":
            return
        for _, module in children_first(self._model):
            if fusion := find_fusion(module):
                text = overlaid(fusion.request["backend"], changes)
                request = fusion.request | {"backend": text, "context": {"skips": OnlyFused()}}
                with contextlib.suppress(LeftAlone):
                    apply_again(module, builtins()[fusion.factory].factory, request)


def _forget_watchers(model: nn.Module) -> None:
    """The steps of a check are not the model's first, and say nothing of what its trainer reads."""
    for module in model.modules():
        forget_demand(module)
        if find_fusion(module):
            vars(module)["_hp_fusion"] = dataclasses.replace(
                fusion_of(module), before_call=None, first_step=None, listeners=()
            )


def _without_dropout(model: nn.Module) -> None:
    """The same seed would not do, because a device draws other masks for another dtype or another kernel."""
    for module in model.modules():
        if isinstance(module, nn.modules.dropout._DropoutNd):
            module.p = 0.0
        for name, value in vars(module).items():
            if isinstance(value, float) and 0 < value < 1 and _RANDOM_SETTING.search(name):
                vars(module)[name] = 0.0

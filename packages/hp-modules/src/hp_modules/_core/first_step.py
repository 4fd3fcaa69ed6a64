"""Finding out which back end each operator gets, by watching a model's first step."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from hp_modules._core.fusion import find_fusion, fusion_of
from hp_modules._report import Report
from hp_ops.backends import record_backends


def watch_first_step(model: nn.Module, report: Report) -> None:
    """Fill `report.backends` as the model runs, and the reports of earlier calls of `fuse` that are still waiting."""
    modules = [module for module in model.modules() if find_fusion(module)]
    watch = FirstStep(modules, report)
    for earlier in {fusion_of(module).first_step for module in modules} - {None}:
        watch.reports += earlier.reports
        watch.listeners += earlier.listeners
    for module in modules:
        fusion_of(module).first_step = watch


def after_first_step(model: nn.Module, listener: Callable[[], None]) -> None:
    for watch in {fusion.first_step for fusion in map(find_fusion, model.modules()) if fusion} - {None}:
        watch.listeners.append(listener)


class FirstStep:
    """Runs the fused forwards of one model until its first forward pass of training is over, and then removes itself.

    Evaluation and generation may come first. They run other operators than training, so they do not end the watch.
    """

    def __init__(self, modules: list[nn.Module], report: Report) -> None:
        self.reports = [report]
        self.listeners: list[Callable[[], None]] = []
        self._modules = weakref.WeakSet(modules)
        self._unseen, self._untrained = weakref.WeakSet(modules), weakref.WeakSet(modules)
        self.is_recording = False

    def wants(self, module: nn.Module) -> bool:
        """Whether to `run` this call. One inside another is recorded already."""
        return not self.is_recording and (module in self._unseen or (_trains(module) and module in self._modules))

    def run(self, module: nn.Module, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        trains = _trains(module)
        if trains and module not in self._untrained:  # The next step begins, though some modules never ran.
            self._finish()
            return forward(module, *args, **kwargs)
        self.is_recording = True
        try:
            with record_backends() as ran:
                result = forward(module, *args, **kwargs)
        finally:
            self.is_recording = False
        for report in self.reports:
            known = report.backends
            report.backends = {op: sorted({*known.get(op, ()), *ran.get(op, ())}) for op in sorted({*known, *ran})}
        self._unseen.difference_update(module.modules())
        if trains:
            self._untrained.difference_update(module.modules())
            # A trainer with a head of its own calls the decoder, and never the model around it.
            if all(module in each.modules() for each in self._untrained):
                self._finish()
        return result

    def _finish(self) -> None:
        for fusion in map(find_fusion, self._modules):
            if fusion is not None and fusion.first_step is self:
                fusion.first_step = None
        self._modules.clear()
        self._unseen.clear()
        for listener in self.listeners:
            listener()


def _trains(module: nn.Module) -> bool:
    return module.training and torch.is_grad_enabled()

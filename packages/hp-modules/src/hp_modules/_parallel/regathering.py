"""Gathered keys are as large as one rank's, so a layer saves only its own and gathers them again in backward."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from hp_modules._core import saved_tensors
from hp_modules._core.guards import are_plain
from hp_modules._core.saved_tensors import Load


class Regathering:
    """For one call of a layer: `fetch` inside `with regathering.saving()`, and pass the result through `result`."""

    def __init__(self, layer: nn.Module) -> None:
        # A checkpoint keeps one layer's tensors at a time anyway.
        self._is_on = (
            torch.is_grad_enabled()
            and not torch.compiler.is_compiling()
            and saved_tensors.can_add_hooks()
            and not saved_tensors.is_checkpointed(layer)
        )
        self._gathers: list[tuple[Tensor, _Gathered]] = []
        self._by_storage: dict[Any, _Gathered] = {}

    def fetch(self, exchange: Callable[[Tensor], Tensor], own: Tensor) -> Tensor:
        """`exchange(own)`, whose result has storage of its own."""
        whole = exchange(own)
        if self._is_on and whole.grad_fn is not None:
            gathered = _Gathered(exchange)
            whole.grad_fn.register_prehook(gathered.release)
            self._gathers.append((own, gathered))
            self._by_storage[whole.untyped_storage()] = gathered
        return whole

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        if not self._is_on:
            yield
            return
        outer = saved_tensors.active_hooks()

        def pack(tensor: Tensor) -> Load:
            has_storage = self._by_storage and are_plain(tensor) and tensor.layout is torch.strided
            gathered = self._by_storage.get(tensor.untyped_storage()) if has_storage else None
            return saved_tensors.save(tensor, outer, (pack, _unpack)) if gathered is None else gathered.view_as(tensor)

        try:
            with torch.autograd.graph.saved_tensors_hooks(pack, _unpack):
                yield
        finally:  # Autograd keeps the hooks, and so this object.
            self._by_storage.clear()

    def result(self, out: Tensor) -> Tensor:
        """`out`, whose backward begins with the gathers. So every rank makes them, whatever its kernels have saved."""
        gathers, self._gathers = self._gathers, []
        if not gathers:
            return out
        owns, gathered = zip(*gathers, strict=True)
        result: Tensor = _GatherAgain.apply(out, gathered, *(own.detach() for own in owns))  # type: ignore[no-untyped-call]
        return result


class _Gathered:
    """A gathered tensor, which exists from the start of its readers' backward to their end."""

    def __init__(self, exchange: Callable[[Tensor], Tensor]) -> None:
        self._exchange = exchange
        self._whole: Tensor | None = None

    def fill(self, own: Tensor) -> None:
        self._whole = self._exchange(own)

    def release(self, gradients: object) -> None:
        self._whole = None

    def view_as(self, tensor: Tensor) -> Load:
        layout = tensor.shape, tensor.stride(), tensor.storage_offset()

        def load() -> Tensor:
            assert self._whole is not None
            return self._whole.as_strided(*layout)

        return load


class _GatherAgain(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, out: Tensor, gathered: tuple[_Gathered, ...], *owns: Tensor) -> Tensor:
        ctx.gathered = gathered
        ctx.save_for_backward(*owns)
        return out.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        for gathered, own in zip(ctx.gathered, ctx.saved_tensors, strict=True):
            gathered.fill(own)
        return gradient, None, *[None] * len(ctx.gathered)


def _unpack(load: Load) -> Tensor:
    return load()

"""The module that reads the streams. Of their size it saves only the streams themselves."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import hp_ops
from hp_modules._core.factory import Context
from hp_modules._core.forwards import call_stock
from hp_modules._core.fusion import fusion_of, replacement, settings_of
from hp_modules._core.guards import are_plain, can_skip_call
from hp_modules._core.recompute import note_result, recomputing
from hp_modules._recognition.gated_residuals import GatedResidualForm, recognise_gated_residual


def replace_gates(module: nn.Module, context: Context) -> nn.Module:
    return replacement(module, context, _forward, settings=recognise_gated_residual(module))


def _forward(module: nn.Module, streams: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    form = settings_of(module, GatedResidualForm)
    if args or kwargs or not are_plain(streams) or streams.shape[-1:] != (form.width,):
        return call_stock(module, streams, *args, **kwargs)
    with recomputing(module, streams):
        normed = getattr(module, form.norm)(streams)
        narrowed, write_logits = _project_down(module, form, normed)
        logits = _project_up(getattr(module, form.up), form.bottleneck(narrowed))
        backend = fusion_of(module).backends["gated_mean"] if are_plain(normed, logits) else "eager"
        mixed = form.read(normed, logits, functools.partial(hp_ops.gated_mean, backend=backend))
    return mixed if write_logits is None else (mixed, streams, form.write_gates(write_logits))


def _is_plain_product(layer: Any) -> bool:
    return can_skip_call(layer, nn.Linear) and layer.bias is None and are_plain(layer.weight)


def _project_down(module: nn.Module, form: GatedResidualForm, normed: Tensor) -> tuple[Tensor, Tensor | None]:
    """The results of `down` and `inject`. As one product they read the streams once, and give them one gradient."""
    down = getattr(module, form.down)
    if form.inject is None:
        return down(normed), None
    inject = getattr(module, form.inject)
    if not (_is_plain_product(down) and _is_plain_product(inject) and down.weight.dtype == inject.weight.dtype):
        return down(normed), inject(normed)
    weight = _joined(down.weight, inject.weight)
    note_result(weight, _joined, down.weight, inject.weight)
    both, rank = functional.linear(normed, weight), down.weight.shape[0]
    return both[..., :rank], both[..., rank:]


def _joined(first: Tensor, second: Tensor) -> Tensor:
    return torch.cat([first, second])


def _project_up(up: Any, bottleneck: Tensor) -> Tensor:
    """The result is as large as the streams, and a product of low rank makes it again in backward."""
    logits: Tensor = up(bottleneck)
    if _is_plain_product(up):
        note_result(logits, functools.partial(_product, logits.dtype), bottleneck, up.weight)
    return logits


def _product(dtype: torch.dtype, x: Tensor, weight: Tensor) -> Tensor:
    """`dtype` is what autocast chose in the forward."""
    return functional.linear(x.to(dtype), weight.to(dtype))

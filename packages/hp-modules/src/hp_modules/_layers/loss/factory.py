import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from hp_modules._core.errors import LeftAlone
from hp_modules._core.factory import Context, builtin
from hp_modules._core.forwards import call_stock
from hp_modules._core.fusion import fusion_of, replacement, settings_of
from hp_modules._core.guards import can_skip_children
from hp_modules._layers.loss.call import FusedCall, accuracy_of
from hp_modules._layers.loss.heads import can_hold_loss
from hp_modules._layers.loss.lazy import NO_LOGITS, Need, demand_on
from hp_modules._layers.loss.outputs import define_outputs_with_accuracy, logits_in, with_accuracy, without_logits
from hp_modules._layers.loss.rewrite import KEYWORD, rewritten
from hp_modules._layers.loss.settings import LossSettings
from hp_modules._recognition.losses import may_be_language_model, recognise_head, require_causal_loss
from hp_modules._recognition.source import undecorated

_OPERATOR = "linear_cross_entropy"
_OPTIONS = ("skip_logits", "return_token_accuracy")


@builtin(claims=may_be_language_model, named="ForCausalLM$", operators=[_OPERATOR])
def CausalLMLoss(*, module: nn.Module, module_fqn: str = "", context: Context = None) -> nn.Module:
    """A language model that, in training mode and given labels, returns the loss and never holds the logits."""
    settings, notes = _settings_for(module), [NO_LOGITS]
    assert context is not None
    if not _can_fuse_head(module, settings, context["backends"][_OPERATOR]):
        notes.append(_needs_logits(settings))
    define_outputs_with_accuracy(type(module).forward)
    return replacement(module, context, _forward, notes=notes, settings=settings, fallback=_stock_forward)


def _settings_for(model: Any) -> LossSettings:
    require_causal_loss(model.loss_function)
    form, forward = recognise_head(model), type(model).forward
    code, parameters = undecorated(forward).__code__, inspect.signature(undecorated(forward)).parameters
    for option in _OPTIONS:
        if option in parameters or option in code.co_consts:
            raise LeftAlone(f"its forward has a `{option}` of its own")
    path, passed_through, inner_forward = [form.child], list(form.caps), None
    if form.inner is not None:
        path, passed_through = [form.child, form.inner.child], [form.child, *form.caps]
        inner_forward = rewritten(type(getattr(model, form.child)).forward, form.inner.tree, form.inner.sites)
    positional = code.co_varnames[1 : code.co_argcount]
    default = getattr(parameters.get("return_dict"), "default", None)
    return LossSettings(
        loss=model.loss_function,
        path=tuple(path),
        passed_through=tuple((name, type(getattr(model, name))) for name in passed_through),
        positions=tuple((name, positional.index(name)) for name in ("labels", "return_dict") if name in positional),
        return_dict=default if isinstance(default, bool) else None,
        builds_tuple=bool(form.sites.in_tuples),
        forward=rewritten(forward, form.tree, form.sites),
        inner_forward=inner_forward,
    )


def _needs_logits(settings: LossSettings) -> str:
    return f"the loss needs the whole logits while {settings.path[-1]} is adapted, hooked or wrapped"


def why_not_fused(model: nn.Module) -> str | None:
    """What keeps this fused model from running the fused loss now, if anything does."""
    fusion, settings = fusion_of(model), settings_of(model, LossSettings)
    if fusion.refusal is not None:
        return fusion.refusal.reason
    if model.loss_function is not settings.loss:
        return "the model has been given a loss function of its own"
    return None if _can_fuse_head(model, settings, fusion.backends[_OPERATOR]) else _needs_logits(settings)


def _can_fuse_head(model: nn.Module, settings: LossSettings, backend: str) -> bool:
    """Whether the head's matrix product can move into the loss."""
    if not can_skip_children(model, settings.passed_through):
        return False
    return can_hold_loss(functools.reduce(getattr, settings.path, model), backend)


def _argument(name: str, settings: LossSettings, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    for each, position in settings.positions:
        if each == name and position < len(args):
            return args[position]
    return kwargs.get(name)


def _wants_named_outputs(model: Any, settings: LossSettings, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    for wish in (_argument("return_dict", settings, args, kwargs), settings.return_dict):
        if wish is not None:
            return bool(wish)
    return bool(getattr(getattr(model, "config", None), "return_dict", True))


def _forward(
    model: Any, /, *args: Any, skip_logits: bool | None = None, return_token_accuracy: bool = False, **kwargs: Any
) -> Any:
    settings = settings_of(model, LossSettings)
    labels = _argument("labels", settings, args, kwargs)
    demand = demand_on(model) if skip_logits is None else None
    fuses = labels is not None and (skip_logits is None or skip_logits is True) and why_not_fused(model) is None
    if fuses:
        is_named = _wants_named_outputs(model, settings, args, kwargs)
        if settings.builds_tuple and not is_named:
            fuses = False
        elif demand is not None:  # The caller knows nothing of fusing, and lazy logits cannot be compiled.
            is_eager = not torch.compiler.is_compiling()
            fuses = is_eager and demand.needs.setdefault(model.training, Need.NOTHING) < Need.LOGITS
        elif skip_logits is None:  # A tuple without the logits would move everything after them.
            fuses = model.training and is_named
    if not fuses:
        options = {"skip_logits": skip_logits, "return_token_accuracy": return_token_accuracy}
        return _stock_forward(model, *args, **options, **kwargs)  # type: ignore[arg-type]
    call = FusedCall(model, settings, fusion_of(model).backends[_OPERATOR], return_token_accuracy, demand)
    output = settings.forward(model, *args, **kwargs, **{KEYWORD: call})
    drops_logits = bool(skip_logits) and not call.left_out_logits
    return _with_options(output, {**kwargs, "labels": labels}, drops_logits, return_token_accuracy, call.accuracy)


def _stock_forward(
    model: Any, /, *args: Any, skip_logits: bool | None = None, return_token_accuracy: bool = False, **kwargs: Any
) -> Any:
    if skip_logits is not None and not isinstance(skip_logits, bool):
        raise TypeError(f"skip_logits must be True, False or None, not {skip_logits!r}")
    output = call_stock(model, *args, **kwargs)
    if not skip_logits and not return_token_accuracy:
        return output
    labels = _argument("labels", settings_of(model, LossSettings), args, kwargs)
    if labels is None:
        return output
    return _with_options(output, {**kwargs, "labels": labels}, bool(skip_logits), return_token_accuracy)


def _with_options(
    output: Any, arguments: Mapping[str, Any], drops_logits: bool, wants_accuracy: bool, accuracy: Tensor | None = None
) -> Any:
    """`accuracy` is what the fused loss found, if it ran."""
    if wants_accuracy and accuracy is None and (logits := logits_in(output)) is not None:
        accuracy = accuracy_of(logits.argmax(-1), arguments)
    output = without_logits(output) if drops_logits else output
    return with_accuracy(output, accuracy) if wants_accuracy else output

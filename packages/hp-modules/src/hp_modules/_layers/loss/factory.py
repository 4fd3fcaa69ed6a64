import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from hp_modules._core.errors import LeftAlone
from hp_modules._core.factory import Context, builtin
from hp_modules._core.forwards import call_stock
from hp_modules._core.fusion import fusion_of, is_training_call, replacement, set_partly, settings_of
from hp_modules._core.guards import can_skip_children
from hp_modules._layers.loss.call import LOG_PROBS, LOSS, FusedCall, Wishes
from hp_modules._layers.loss.heads import can_hold_loss
from hp_modules._layers.loss.lazy import NO_LOGITS, Need, demand_on
from hp_modules._layers.loss.outputs import define_extended_outputs, logits_in, with_fields, without_logits
from hp_modules._layers.loss.rewrite import KEYWORD, rewritten
from hp_modules._layers.loss.settings import LossSettings
from hp_modules._layers.loss.split import call_model
from hp_modules._layers.loss.targets import accuracy_of, log_probs_of
from hp_modules._recognition.losses import may_be_language_model, recognise_head, require_causal_loss
from hp_modules._recognition.source import undecorated

_OPTIONS = ("skip_logits", "return_token_accuracy", "return_log_probs")
_NO_LABELS = "the language model is called without labels, so it builds the whole logits"


@builtin(claims=may_be_language_model, named="ForCausalLM$", operators=[LOSS, LOG_PROBS])
def CausalLMLoss(*, module: nn.Module, module_fqn: str = "", context: Context = None) -> nn.Module:
    """A language model that, in training mode and given labels, returns the loss and never holds the logits."""
    settings = _settings_for(module)
    assert context is not None
    partly = None if _can_fuse_head(module, settings, context["backends"][LOSS]) else _needs_logits(settings)
    define_extended_outputs(type(module).forward)
    return replacement(
        module, context, _forward, notes=[NO_LOGITS], partly=partly, settings=settings, fallback=_stock_forward
    )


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
    return None if _can_fuse_head(model, settings, fusion.backends[LOSS]) else _needs_logits(settings)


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


def _options(*values: bool | None) -> dict[str, Any]:
    return dict(zip(_OPTIONS, values, strict=True))


def _forward(
    model: Any, /, *args: Any, skip_logits: bool | None = None, return_token_accuracy: bool = False,
    return_log_probs: bool = False, **kwargs: Any,
) -> Any:  # fmt: skip
    settings = settings_of(model, LossSettings)
    labels = _argument("labels", settings, args, kwargs)
    if return_log_probs and skip_logits is None:
        skip_logits = True
    options = _options(skip_logits, return_token_accuracy, return_log_probs)
    demand = demand_on(model) if skip_logits is None else None
    # The caller knows nothing of fusing where there is a demand, and lazy logits cannot be compiled.
    can_be_lazy = demand is not None and not torch.compiler.is_compiling()
    request = demand.request if demand is not None and can_be_lazy and labels is None else None
    has_work = labels is not None or request is not None
    fuses = has_work and (skip_logits is None or skip_logits is True)
    if fuses:
        obstacle = why_not_fused(model)
        fuses = obstacle is None
        if is_training_call(model):
            set_partly(model, obstacle)
    elif not has_work and is_training_call(model):
        set_partly(model, _NO_LABELS)
    if fuses:
        is_named = _wants_named_outputs(model, settings, args, kwargs)
        if not is_named and (settings.builds_tuple or request is not None):
            fuses = False
        elif demand is not None:
            fuses = can_be_lazy and demand.needs.setdefault(model.training, Need.NOTHING) < Need.LOGITS
        elif skip_logits is None:  # A tuple without the logits would move everything after them.
            fuses = model.training and is_named
    if not fuses:
        return _stock_forward(model, *args, **options, **kwargs)
    if request is None:
        wishes = Wishes(return_token_accuracy, return_log_probs)
    else:
        wishes = Wishes(request=request, logits_to_keep=kwargs.get("logits_to_keep", 0))
    call = FusedCall(model, settings, fusion_of(model).backends, wishes, demand)
    output = call_model(settings.forward, model, args, {**kwargs, KEYWORD: call}, options, is_fused=True)
    drops_logits = bool(skip_logits) and not call.left_out_logits
    return _with_options(output, {**kwargs, "labels": labels}, drops_logits, wishes, call.found)


def _stock_forward(
    model: Any, /, *args: Any, skip_logits: bool | None = None, return_token_accuracy: bool = False,
    return_log_probs: bool = False, **kwargs: Any,
) -> Any:  # fmt: skip
    if skip_logits is not None and not isinstance(skip_logits, bool):
        raise TypeError(f"skip_logits must be True, False or None, not {skip_logits!r}")
    options = _options(skip_logits, return_token_accuracy, return_log_probs)
    if not any(options.values()):
        return call_model(call_stock, model, args, kwargs, options, is_fused=False)
    labels = _argument("labels", settings_of(model, LossSettings), args, kwargs)
    if labels is None and return_log_probs:
        raise ValueError("return_log_probs needs labels: the tokens whose log-probabilities you want")
    output = call_model(call_stock, model, args, kwargs, options, is_fused=False)
    if labels is None:
        return output
    drops_logits = return_log_probs if skip_logits is None else skip_logits
    wishes = Wishes(return_token_accuracy, return_log_probs)
    return _with_options(output, {**kwargs, "labels": labels}, drops_logits, wishes, {})


def _with_options(
    output: Any, arguments: Mapping[str, Any], drops_logits: bool, wishes: Wishes, found: dict[str, Any]
) -> Any:
    """`found` is what the fused head has computed, if it ran. The rest comes from the logits."""
    logits = logits_in(output)
    if logits is not None and wishes.accuracy and "token_accuracy" not in found:
        found["token_accuracy"] = accuracy_of(logits.argmax(-1), arguments)
    if logits is not None and wishes.log_probs and "log_probs" not in found:
        found.update(log_probs_of(logits, arguments))
    has_fields = isinstance(output, dict) or type(output) is tuple
    for name, is_wanted in (("token_accuracy", wishes.accuracy), ("log_probs", wishes.log_probs)):
        if is_wanted and not (has_fields and name in found):
            raise TypeError(f"return_{name} needs a forward that returns its logits in a ModelOutput, dict or tuple")
    output = without_logits(output) if drops_logits else output
    return with_fields(output, found) if found and has_fields else output

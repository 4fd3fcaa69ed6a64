import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from hp_modules._core.factory import Context, builtin
from hp_modules._core.forwards import call_stock
from hp_modules._core.function_copy import used_globals
from hp_modules._core.fusion import fusion_of, replacement
from hp_modules._core.guards import can_skip_children
from hp_modules._layers.loss.deferred import WithoutLogits, accuracy_of
from hp_modules._layers.loss.heads import can_hold_loss
from hp_modules._layers.loss.lazy import NO_LOGITS, Need, demand_on
from hp_modules._recognition.losses import HeadForm, may_be_language_model, recognise_head, require_causal_loss

_WITH_ACCURACY: dict[type, type] = {}  # a class of output -> its subclass that also has `token_accuracy`


@builtin(claims=may_be_language_model, named="ForCausalLM$", operators=["linear_cross_entropy"])
def CausalLMLoss(*, module: nn.Module, module_fqn: str = "", context: Context = None) -> nn.Module:
    """A language model that, in training mode and given labels, returns the loss and never holds the logits."""
    require_causal_loss(module.loss_function)
    form, notes = recognise_head(module), [NO_LOGITS]
    assert context is not None
    if not _can_fuse_head(module, form, context["backends"]["linear_cross_entropy"]):
        notes.append(_needs_logits(form))
    labels_at = list(inspect.signature(type(module).forward).parameters).index("labels") - 1
    _define_outputs_with_accuracy(type(module).forward)
    return replacement(
        module, context, _forward, notes=notes, form=form, loss=module.loss_function, labels_at=labels_at
    )


def _needs_logits(form: HeadForm) -> str:
    return f"the loss needs the whole logits while {form.path[-1]} is adapted, hooked or wrapped"


def why_not_fused(model: nn.Module) -> str | None:
    """What keeps this fused model from running the fused loss now, if anything does."""
    fusion = fusion_of(model)
    if model.loss_function is not fusion.settings["loss"]:
        return "the model has been given a loss function of its own"
    form = fusion.settings["form"]
    return None if _can_fuse_head(model, form, fusion.backends["linear_cross_entropy"]) else _needs_logits(form)


def _can_fuse_head(model: nn.Module, form: HeadForm, backend: str) -> bool:
    """Whether the head's matrix product can move into the loss."""
    head = functools.reduce(getattr, form.path, model)
    return can_hold_loss(head, backend) and can_skip_children(model, form.passed_through)


def _define_outputs_with_accuracy(forward: Callable[..., Any]) -> None:
    """DDP and FSDP rebuild an output from its fields, so `token_accuracy` must be one.

    The classes are made while fusing, because torch.compile cannot trace the making of a class.
    """
    from transformers.utils.generic import ModelOutput

    for kind in used_globals(forward).values():
        if isinstance(kind, type) and issubclass(kind, ModelOutput) and kind not in _WITH_ACCURACY:
            field = ("token_accuracy", Tensor | None, dataclasses.field(default=None))
            _WITH_ACCURACY[kind] = dataclasses.make_dataclass(kind.__name__, [field], bases=(kind,))


def _forward(
    model: Any, /, *args: Any, skip_logits: bool | None = None, return_token_accuracy: bool = False, **kwargs: Any
) -> Any:
    if skip_logits is not None and not isinstance(skip_logits, bool):
        raise TypeError(f"skip_logits must be True, False or None, not {skip_logits!r}")
    settings = fusion_of(model).settings
    labels = args[settings["labels_at"]] if len(args) > settings["labels_at"] else kwargs.get("labels")
    if labels is None:
        return call_stock(model, *args, **kwargs)
    named_outputs = model.config.return_dict if kwargs.get("return_dict") is None else kwargs["return_dict"]
    can_fuse, demand = why_not_fused(model) is None, demand_on(model) if skip_logits is None else None
    if demand is not None:  # The caller knows nothing of fusing, and lazy logits cannot be compiled.
        can_defer = can_fuse and not torch.compiler.is_compiling()
        skip_logits = can_defer and demand.needs.setdefault(model.training, Need.NOTHING) < Need.LOGITS
    elif skip_logits is None:  # A tuple without the logits would move everything after them.
        skip_logits = model.training and named_outputs and can_fuse
    if not skip_logits and not return_token_accuracy:
        return call_stock(model, *args, **kwargs)

    kwargs["return_dict"] = True
    if skip_logits and can_fuse:
        without_logits = WithoutLogits(model, settings["form"].path, return_token_accuracy, demand)
        output = type(model).forward(without_logits, *args, **kwargs)
        accuracy, logits = without_logits.accuracy, without_logits.logits
    else:
        output = call_stock(model, *args, **kwargs)
        accuracy = accuracy_of(output.logits.argmax(-1), labels, kwargs) if return_token_accuracy else None
        logits = None if skip_logits else output.logits
    fields = dict(output.items(), logits=logits)
    if return_token_accuracy:
        output = _WITH_ACCURACY[type(output)](**fields, token_accuracy=accuracy)
    else:
        output = type(output)(**fields)
    return output if named_outputs else output.to_tuple()

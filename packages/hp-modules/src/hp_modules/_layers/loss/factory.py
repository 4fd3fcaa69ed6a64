import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from hp_modules._core.factory import Context, builtin
from hp_modules._core.forwards import call_stock
from hp_modules._core.function_copy import used_globals
from hp_modules._core.fusion import fusion_of, replacement
from hp_modules._core.guards import can_skip_call, can_skip_children, is_linear_with_placement_hooks
from hp_modules._layers.loss.deferred import WithoutLogits, accuracy_of
from hp_modules._recognition.losses import HeadForm, may_be_language_model, recognise_head, require_causal_loss

_NO_LOGITS = (
    "in training, a call with labels returns no logits: pass skip_logits=False to get them, or "
    "return_token_accuracy=True for the accuracy alone"
)
_WITH_ACCURACY: dict[type, type] = {}  # a class of output -> its subclass that also has `token_accuracy`


@builtin(claims=may_be_language_model, named="ForCausalLM$", operators=["linear_cross_entropy"])
def CausalLMLoss(*, module: nn.Module, module_fqn: str = "", context: Context = None) -> nn.Module:
    """A language model that, in training mode and given labels, returns the loss and never holds the logits."""
    require_causal_loss(module.loss_function)
    form, notes = recognise_head(module), [_NO_LOGITS]
    if not _can_fuse_head(module, form):
        notes.append(
            f"the loss needs the whole logits while {form.path[-1]} is adapted, hooked, wrapped or tensor-parallel"
        )
    labels_at = list(inspect.signature(type(module).forward).parameters).index("labels") - 1
    _define_outputs_with_accuracy(type(module).forward)
    return replacement(
        module, context, _forward, notes=notes, form=form, loss=module.loss_function, labels_at=labels_at
    )


def _can_fuse_head(model: nn.Module, form: HeadForm) -> bool:
    """Whether the head's matrix product can move into the loss."""
    head = functools.reduce(getattr, form.path, model)
    is_linear = can_skip_call(head, nn.Linear) or is_linear_with_placement_hooks(head)
    return is_linear and can_skip_children(model, form.passed_through)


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
    can_fuse = model.loss_function is settings["loss"] and _can_fuse_head(model, settings["form"])
    if skip_logits is None:  # A tuple without the logits would move everything after them.
        skip_logits = model.training and named_outputs and can_fuse
    if not skip_logits and not return_token_accuracy:
        return call_stock(model, *args, **kwargs)

    kwargs["return_dict"] = True
    if skip_logits and can_fuse:
        without_logits = WithoutLogits(model, settings["form"].path, return_token_accuracy)
        output, accuracy = type(model).forward(without_logits, *args, **kwargs), without_logits.accuracy
    else:
        output = call_stock(model, *args, **kwargs)
        accuracy = accuracy_of(output.logits, labels, kwargs) if return_token_accuracy else None
    fields = {name: value for name, value in output.items() if name != "logits" or not skip_logits}
    if return_token_accuracy:
        output = _WITH_ACCURACY[type(output)](**fields, token_accuracy=accuracy)
    else:
        output = type(output)(**fields)
    return output if named_outputs else output.to_tuple()

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

import hp_ops
from hp_eager.precision import compute_dtype
from hp_modules._core.errors import LeftAlone
from hp_modules._core.factory import Context, builtin
from hp_modules._core.forwards import call_stock
from hp_modules._core.function_copy import used_globals
from hp_modules._core.fusion import fusion_of, replacement
from hp_modules._core.guards import are_plain, can_skip_call, is_linear_with_placement_hooks
from hp_modules._recognition.classes import is_stock_code, qualified_name, require_known, transformers_classes

# Each hands what its lm_head returns straight to its loss function, and uses it for nothing else.
_CLASSES = [
    *transformers_classes("ForCausalLM", "llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "mixtral"),
    *transformers_classes("ForCausalLM", "qwen3_next", "qwen3_5", "qwen3_5_moe", "deepseek_v3", "deepseek_v4"),
    *transformers_classes("ForConditionalGeneration", "qwen3_5", "qwen3_5_moe"),
]
_NO_LOGITS = (
    "in training, a call with labels returns no logits: pass skip_logits=False to get them, or "
    "return_token_accuracy=True for the accuracy alone"
)
_WITH_ACCURACY: dict[type, type] = {}  # a class of output -> its subclass that also has `token_accuracy`
_STOCK_LOSS = "transformers.loss.loss_utils.ForCausalLMLoss"


@builtin(classes=_CLASSES, operators=["linear_cross_entropy"])
def CausalLMLoss(*, module: nn.Module, module_fqn: str = "", context: Context = None) -> nn.Module:
    """A language model that, in training mode and given labels, returns the loss and never holds the logits."""
    require_known(module, _CLASSES)
    loss = module.loss_function
    if not inspect.isfunction(loss) or qualified_name(loss) != _STOCK_LOSS or not is_stock_code(loss):
        raise LeftAlone("it has a loss function of its own")
    notes = [_NO_LOGITS]
    if not _can_fuse_head(module.get_submodule("lm_head")):
        notes.append("the loss needs the whole logits while lm_head is adapted, hooked, wrapped or tensor-parallel")
    labels_at = list(inspect.signature(type(module).forward).parameters).index("labels") - 1
    _define_outputs_with_accuracy(type(module).forward)
    return replacement(module, context, _forward, notes=notes, loss=loss, labels_at=labels_at)


def _can_fuse_head(head: nn.Module) -> bool:
    """Whether the head's matrix product can move into the loss."""
    return can_skip_call(head, nn.Linear) or is_linear_with_placement_hooks(head)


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
    can_fuse = model.loss_function is settings["loss"] and _can_fuse_head(model.lm_head)
    if skip_logits is None:  # A tuple without the logits would move everything after them.
        skip_logits = model.training and named_outputs and can_fuse
    if not skip_logits and not return_token_accuracy:
        return call_stock(model, *args, **kwargs)

    kwargs["return_dict"] = True
    if skip_logits and can_fuse:
        without_logits = _WithoutLogits(model, return_token_accuracy)
        output, accuracy = type(model).forward(without_logits, *args, **kwargs), without_logits.accuracy
    else:
        output = call_stock(model, *args, **kwargs)
        accuracy = _accuracy(output.logits, labels, kwargs) if return_token_accuracy else None
    fields = {name: value for name, value in output.items() if name != "logits" or not skip_logits}
    if return_token_accuracy:
        output = _WITH_ACCURACY[type(output)](**fields, token_accuracy=accuracy)
    else:
        output = type(output)(**fields)
    return output if named_outputs else output.to_tuple()


def _targets(labels: Tensor, options: Mapping[str, Any]) -> tuple[Tensor, int]:
    """The token that each position should predict, flattened, and the value that marks an ignored position."""
    targets, ignore_index = options.get("shift_labels"), options.get("ignore_index", -100)
    if targets is None:
        targets = nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
    return targets.flatten(), ignore_index


def _accuracy(logits: Tensor, labels: Tensor, options: Mapping[str, Any]) -> Tensor:
    targets, ignore_index = _targets(labels.to(logits.device), options)
    counted = targets != ignore_index
    return ((logits.argmax(-1).flatten() == targets) & counted).sum() / counted.sum().clamp_min(1)


class _WithoutLogits:
    """The model as its own forward sees it for one call, with the head moved into the loss function.

    So all else that the forward does, such as adding a router's auxiliary loss, stays Transformers' own.
    """

    def __init__(self, model: nn.Module, wants_accuracy: bool) -> None:
        self._model: Any = model
        self._wants_accuracy = wants_accuracy
        self.accuracy: Tensor | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def lm_head(self, hidden: Tensor) -> Tensor:
        return hidden

    def loss_function(self, logits: Tensor, labels: Tensor, vocab_size: int, **options: Any) -> Tensor:
        hidden, head = logits, self._model.lm_head
        loss_of = functools.partial(self._loss, labels, vocab_size, options)
        if can_skip_call(head, nn.Linear):
            return loss_of(hidden, head.weight, head.bias)
        # torch.compile stops at FSDP's hooks in any case.
        return torch.compiler.disable(_LossForLinear(loss_of).call)(head, hidden)  # type: ignore[no-any-return]

    def _loss(
        self,
        labels: Tensor,
        vocab_size: int,
        options: Mapping[str, Any],
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
    ) -> Tensor:
        """What the model's loss function gives for `linear(hidden, weight, bias)`."""
        if bias is not None or not are_plain(hidden, weight, labels, options.get("shift_labels")):
            logits = nn.functional.linear(hidden, weight, bias)
            self.accuracy = _accuracy(logits, labels, options) if self._wants_accuracy else None
            stock: Tensor = self._model.loss_function(logits, labels, vocab_size, **options)
            return stock
        (targets, ignore_index), count = _targets(labels, options), options.get("num_items_in_batch")
        result: Any = hp_ops.linear_cross_entropy(
            hidden.flatten(0, -2),
            weight,
            targets.to(hidden.device),
            ignore_index=ignore_index,
            reduction="mean" if count is None else "sum",
            return_accuracy=self._wants_accuracy,
            backend=fusion_of(self._model).backends["linear_cross_entropy"],
        )
        loss: Tensor
        loss, self.accuracy = result if self._wants_accuracy else (result, None)
        return loss if count is None else torch.div(loss, count.to(loss.device) if isinstance(count, Tensor) else count)


class _LossForLinear(TorchFunctionMode):
    """Makes a Linear return the loss, for a head whose weight is whole and on the device only during its own call."""

    def __init__(self, loss_of: Callable[..., Tensor]) -> None:
        super().__init__()
        self._loss_of = loss_of

    def call(self, head: nn.Module, hidden: Tensor) -> Tensor:
        with self:
            loss: Tensor = head(hidden)
        return loss.to(compute_dtype(loss))  # FSDP may have cast the loss, as it would the logits.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._loss_of if func is nn.functional.linear else func)(*args, **(kwargs or {}))

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

import hp_ops
from hp_eager._precision import compute_dtype
from hp_modules._factory import Context, builtin
from hp_modules._fusion import fusion_of, replacement
from hp_modules._guards import are_plain, can_skip_call, is_linear_in_transit
from hp_modules._stock import LeftAlone, call_stock, is_stock_code, qualified_name, require_known, transformers_classes

# Each hands what its lm_head returns straight to its loss function, and uses it for nothing else.
_CLASSES = [
    *transformers_classes("ForCausalLM", "llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "mixtral"),
    *transformers_classes("ForCausalLM", "qwen3_next", "qwen3_5", "qwen3_5_moe", "deepseek_v3", "deepseek_v4"),
    *transformers_classes("ForConditionalGeneration", "qwen3_5", "qwen3_5_moe"),
]
_STOCK_LOSS = "transformers.loss.loss_utils.ForCausalLMLoss"


@builtin(classes=_CLASSES, operators=["linear_cross_entropy"])
def CausalLMLoss(*, module: nn.Module, module_fqn: str = "", context: Context = None) -> nn.Module:
    """A language model that, in training mode and given labels, returns the loss and never holds the logits."""
    require_known(module, _CLASSES)
    loss = module.loss_function
    if not inspect.isfunction(loss) or qualified_name(loss) != _STOCK_LOSS or not is_stock_code(loss):
        raise LeftAlone("it has a loss function of its own")
    notes = []
    if not _can_fold(module.get_submodule("lm_head")):
        notes.append("the loss needs the whole logits while lm_head is adapted, hooked, wrapped or tensor-parallel")
    labels_at = list(inspect.signature(type(module).forward).parameters).index("labels") - 1
    return replacement(module, context, _forward, notes=notes, loss=loss, labels_at=labels_at)


def _can_fold(head: nn.Module) -> bool:
    """The head's matrix product can move into the loss."""
    return can_skip_call(head, nn.Linear) or is_linear_in_transit(head)


def _forward(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    settings = fusion_of(model).settings
    labels = args[settings["labels_at"]] if len(args) > settings["labels_at"] else kwargs.get("labels")
    named_outputs = model.config.return_dict if kwargs.get("return_dict") is None else kwargs["return_dict"]
    fusable = (
        model.training
        and labels is not None
        and named_outputs  # a tuple without the logits would move everything after them
        and model.loss_function is settings["loss"]
        and _can_fold(model.lm_head)
    )
    if not fusable:
        return call_stock(model, *args, **kwargs)
    output = type(model).forward(_WithoutLogits(model), *args, **kwargs)
    return type(output)(**{name: value for name, value in output.items() if name != "logits"})


class _WithoutLogits:
    """The model as its own forward sees it for one call, with the head moved into the loss function.

    So all else that the forward does, such as adding a router's auxiliary loss, stays Transformers' own.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model: Any = model

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def lm_head(self, hidden: Tensor) -> Tensor:
        return hidden

    def loss_function(self, logits: Tensor, labels: Tensor, vocab_size: int, **options: Any) -> Tensor:
        hidden, head = logits, self._model.lm_head
        loss_of = functools.partial(_loss, self._model, labels, vocab_size, options)
        if can_skip_call(head, nn.Linear):
            return loss_of(hidden, head.weight, head.bias)
        # torch.compile stops at FSDP's hooks in any case.
        return torch.compiler.disable(_LossForLinear(loss_of).call)(head, hidden)  # type: ignore[no-any-return]


class _LossForLinear(TorchFunctionMode):
    """Has a Linear return the loss. Its weight is whole and on the device only inside its own call."""

    def __init__(self, loss_of: Callable[..., Tensor]) -> None:
        super().__init__()
        self._loss_of = loss_of

    def call(self, head: nn.Module, hidden: Tensor) -> Tensor:
        with self:
            loss: Tensor = head(hidden)
        return loss.to(compute_dtype(loss))  # FSDP may have cast it, as it would the logits

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._loss_of if func is nn.functional.linear else func)(*args, **(kwargs or {}))


def _loss(
    model: Any,
    labels: Tensor,
    vocab_size: int,
    options: Mapping[str, Any],
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
) -> Tensor:
    """What the model's loss function gives for `linear(hidden, weight, bias)`."""
    targets, ignore_index = options.get("shift_labels"), options.get("ignore_index", -100)
    if bias is not None or not are_plain(hidden, weight, labels, targets):
        stock: Tensor = model.loss_function(nn.functional.linear(hidden, weight, bias), labels, vocab_size, **options)
        return stock
    if targets is None:
        targets = nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
    count = options.get("num_items_in_batch")
    loss = hp_ops.linear_cross_entropy(
        hidden.flatten(0, -2),
        weight,
        targets.flatten().to(hidden.device),
        ignore_index=ignore_index,
        reduction="mean" if count is None else "sum",
        backend=fusion_of(model).backends["linear_cross_entropy"],
    )
    return loss if count is None else loss / (count.to(loss.device) if isinstance(count, Tensor) else count)

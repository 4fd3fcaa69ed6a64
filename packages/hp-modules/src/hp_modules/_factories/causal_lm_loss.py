import inspect
from typing import Any

from torch import Tensor, nn

import hp_ops
from hp_modules._factory import Context, builtin
from hp_modules._fusion import fusion_of, replacement
from hp_modules._guards import are_plain, is_plain_linear
from hp_modules._stock import LeftAlone, call_stock, qualified_name, require_known, transformers_classes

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
    if not inspect.isfunction(loss) or qualified_name(loss) != _STOCK_LOSS:
        raise LeftAlone("it has a loss function of its own")
    notes = []
    if not is_plain_linear(module.get_submodule("lm_head")):
        notes.append("the loss needs the whole logits while lm_head is adapted, hooked, wrapped or sharded")
    labels_at = list(inspect.signature(type(module).forward).parameters).index("labels") - 1
    return replacement(module, context, _forward, notes=notes, loss=loss, labels_at=labels_at)


def _forward(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    settings = fusion_of(model).settings
    labels = args[settings["labels_at"]] if len(args) > settings["labels_at"] else kwargs.get("labels")
    named_outputs = model.config.return_dict if kwargs.get("return_dict") is None else kwargs["return_dict"]
    fusable = (
        model.training
        and labels is not None
        and named_outputs  # a tuple without the logits would move everything after them
        and model.loss_function is settings["loss"]
        and is_plain_linear(model.lm_head)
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

    def loss_function(
        self,
        logits: Tensor,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Tensor | int | None = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **unused: Any,
    ) -> Any:
        hidden, model = logits, self._model
        head = model.lm_head
        if head.bias is not None or not are_plain(hidden, labels, shift_labels):
            return model.loss_function(head(hidden), labels, vocab_size, num_items_in_batch, ignore_index, shift_labels)
        if shift_labels is None:
            shift_labels = nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
        loss = hp_ops.linear_cross_entropy(
            hidden.flatten(0, -2),
            head.weight,
            shift_labels.flatten().to(hidden.device),
            ignore_index=ignore_index,
            reduction="mean" if num_items_in_batch is None else "sum",
            backend=fusion_of(model).backends["linear_cross_entropy"],
        )
        if num_items_in_batch is None:
            return loss
        return loss / (
            num_items_in_batch.to(loss.device) if isinstance(num_items_in_batch, Tensor) else num_items_in_batch
        )

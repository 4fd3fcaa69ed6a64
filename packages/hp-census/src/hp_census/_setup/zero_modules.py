"""What DeepSpeed's ZeRO-3 changes in a model's calls. The schedule prices its weights and buffers."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from hp_census._setup.structure import embedding_and_head


class _FrozenLinear(torch.autograd.Function):
    """ZeRO-3's own linear function saves its input even where the weight needs no gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return nn.functional.linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient @ ctx.saved_tensors[1], None, None


def _frozen_forward(module: nn.Linear, x: Tensor) -> Tensor:
    result: Tensor = _FrozenLinear.apply(x, module.weight, module.bias)  # type: ignore[no-untyped-call]
    return result


def hook_as_zero_3(model: nn.Module) -> None:
    """ZeRO-3 gathers a weight in its module's hook, so a fused module has to call what it would otherwise go around.

    The head is left out, because the fused loss recognises DeepSpeed's hooks and runs between them.
    """
    head = embedding_and_head(model)[1]
    for module in model.modules():
        if module is not head and module is not model and next(module.parameters(), None) is not None:
            module.register_forward_pre_hook(lambda module, arguments: None)
            if type(module) is nn.Linear and not any(each.requires_grad for each in module.parameters()):
                vars(module)["forward"] = functools.partial(_frozen_forward, module)

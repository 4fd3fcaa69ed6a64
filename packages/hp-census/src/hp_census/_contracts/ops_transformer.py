"""`cann_ops_transformer`: block attention residuals."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from hp_census._contracts.catalog import Catalog, alike, fp32, like, require, tensors
from hp_census._contracts.derivative import Derivative

_CATALOG = Catalog("hp_contract", "cann_ops_transformer")
_KERNEL = "block_attention_residuals"
_INPUTS = ("partial_block", "block_res", "proj_weight", "norm_weight")
_DECLARED = ", ".join(f"Tensor {name}" for name in _INPUTS)


def _gradients(call: Any) -> Any:
    inputs = (getattr(call, name) for name in _INPUTS)
    return _CATALOG.block_attention_residuals_backward(*inputs, call.grad0, call.result1, call.result2)


@_CATALOG.add(
    f"{_KERNEL}({_DECLARED}, int valid_block_num=-1, float norm_eps=1e-6) -> {tensors(3)}",
    Derivative((*_INPUTS, "result1", "result2"), _INPUTS, _gradients),
)
def _forward(partial_block: Tensor, block_res: Tensor, **_: Any) -> tuple[Tensor, ...]:
    """Returns the output, and each block's inverse norm and softmax weight, which only the backward sees."""
    what = f"partial_block [T,H] and block_res [T,N,H], not {list(partial_block.shape)} and {list(block_res.shape)}"
    require(block_res.dim() == 3 and block_res.shape[::2] == partial_block.shape, _KERNEL, what)
    tokens, blocks, _width = block_res.shape
    return like(partial_block), fp32(block_res, tokens, blocks + 1), fp32(block_res, tokens, blocks + 1)


@_CATALOG.add(
    f"{_KERNEL}_backward({_DECLARED}, Tensor grad_hidden_states, Tensor inv_norm, Tensor probs, *,"
    f" int valid_block_num=-1) -> {tensors(4)}"
)
def _backward(**given: Any) -> Any:
    require(given["proj_weight"].dim() == 2, f"{_KERNEL}_backward", "proj_weight [1,H], though the forward takes [H]")
    return alike(*(given[name] for name in _INPUTS))


KERNELS: dict[str, Callable[..., Any]] = {
    _KERNEL: lambda *args, **kwargs: _CATALOG.block_attention_residuals(*args, **kwargs)[0],
    f"{_KERNEL}_backward": lambda *args, **kwargs: _CATALOG.block_attention_residuals_backward(*args, **kwargs),
}

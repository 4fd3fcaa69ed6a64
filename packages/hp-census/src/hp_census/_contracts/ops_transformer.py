"""`cann_ops_transformer`: its catalog, its Python functions, and block attention residuals."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from hp_census._contracts.catalog import Catalog, alike, fp32, like, require, tensors
from hp_census._contracts.compressed_attention import add_compressed_attention
from hp_census._contracts.derivative import Derivative
from hp_census._contracts.mhc import add_ops_transformer_mhc

CATALOG = Catalog("hp_contract", "cann_ops_transformer")
add_compressed_attention(CATALOG)
add_ops_transformer_mhc(CATALOG)
# From this release on, CANN installs the library with these kernels. The others must be built from its source.
SHIPPED_SINCE, SHIPPED = (9, 1), frozenset(CATALOG.contracts)

_KERNEL = "block_attention_residuals"
_INPUTS = ("partial_block", "block_res", "proj_weight", "norm_weight")
_DECLARED = ", ".join(f"Tensor {name}" for name in _INPUTS)


def _gradients(call: Any) -> Any:
    inputs = (getattr(call, name) for name in _INPUTS)
    return CATALOG.block_attention_residuals_backward(*inputs, call.grad0, call.result1, call.result2)


@CATALOG.add(
    f"{_KERNEL}({_DECLARED}, int valid_block_num=-1, float norm_eps=1e-6) -> {tensors(3)}",
    Derivative((*_INPUTS, "result1", "result2"), _INPUTS, _gradients),
)
def _forward(partial_block: Tensor, block_res: Tensor, **_: Any) -> tuple[Tensor, ...]:
    """Returns the output, and each block's inverse norm and softmax weight, which only the backward sees."""
    what = f"partial_block [T,H] and block_res [T,N,H], not {list(partial_block.shape)} and {list(block_res.shape)}"
    require(block_res.dim() == 3 and block_res.shape[::2] == partial_block.shape, _KERNEL, what)
    tokens, blocks, _width = block_res.shape
    return like(partial_block), fp32(block_res, tokens, blocks + 1), fp32(block_res, tokens, blocks + 1)


@CATALOG.add(
    f"{_KERNEL}_backward({_DECLARED}, Tensor grad_hidden_states, Tensor inv_norm, Tensor probs, *,"
    f" int valid_block_num=-1) -> {tensors(4)}"
)
def _backward(**given: Any) -> Any:
    require(given["proj_weight"].dim() == 2, f"{_KERNEL}_backward", "proj_weight [1,H], though the forward takes [H]")
    return alike(*(given[name] for name in _INPUTS))


def _mhc_pre_sinkhorn(
    x: Tensor, phi: Tensor, alpha: Tensor, bias: Tensor, hc_mult: int, num_iters: int, hc_eps: float = 1e-6,
    norm_eps: float = 1e-6,
) -> Any:  # fmt: skip
    keeps = any(tensor.requires_grad for tensor in (x, phi, alpha, bias))  # The library ignores the grad mode.
    return CATALOG.mhc_pre_sinkhorn(x, phi, alpha, bias, hc_mult, num_iters, hc_eps, norm_eps, keeps)[:3]


# The library's Python functions that differ from its operators of the same names.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    _KERNEL: lambda *args, **kwargs: CATALOG.block_attention_residuals(*args, **kwargs)[0],
    "mhc_pre_sinkhorn": _mhc_pre_sinkhorn,
    "mhc_post": lambda x, h_res, h_out, h_post: CATALOG.mhc_post(x, h_res, h_out, h_post),
}

"""The matrix-product FLOPs of torch's and the vendors' kernels, from their arguments. A multiply-add is two FLOPs.

Attention counts the pairs of a query and a key that the kernel is told to visit: by a causal flag, a window or the
boundaries of packed sequences. A mask of single positions saves nothing, since the kernel computes what it hides.
"""

import functools
import math
import re
from collections.abc import Callable, Sequence
from itertools import pairwise
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from hp_census import _internals
from hp_census._contracts.work import WORK
from hp_census._errors import UnknownCostError, UnknownValuesError
from hp_census._trace.tensor import TraceTensor, to_real

# A formula gets the kernel's arguments as attributes, and its result as `result`. It returns the operands' dtype too.
Formula = Callable[[Any], tuple[torch.dtype, int]]

# One of torch's operators needs a formula if its name matches this. A vendor's needs one unless it is listed below.
_SOUNDS_LIKE_A_PRODUCT = re.compile(
    r"mm(_|$)|matmul|mv_?$|dot$|conv(?!ert)|attention|(^|[_i])linear(?!\dd)|solve|inverse|rnn|lstm|gru|cdist|linalg_(?!vec)"
)
_VENDORS_WITHOUT_PRODUCTS = re.compile(r"rms_norm|swiglu|rotary_mul|moe_token|sinkhorn|aggregate_hidden|_post")


def matmul_flops(func: Any, args: Any, kwargs: Any, result: Any) -> dict[str, int]:
    """The FLOPs of one call, by the name of the operands' dtype. Raises UnknownCostError if they are not known."""
    formula = _formula_of(func)
    if formula is None:
        return {}
    dtype, flops = formula(_call(func, args, kwargs, result))
    return {str(dtype).removeprefix("torch."): flops} if flops else {}


def gathered_bytes(func: Any, args: Any, kwargs: Any) -> int:
    """What a sparse kernel moves row by row, beyond reading each operand once."""
    work = WORK.get(func.overloadpacket.__name__)
    return 0 if work is None else work(_call(func, args, kwargs, None)).gathered_bytes


def _call(func: Any, args: Any, kwargs: Any, result: Any) -> SimpleNamespace:
    named = {parameter.name: parameter.default_value for parameter in _internals.schema_of(func).arguments}
    named |= dict(zip(named, args, strict=False)) | kwargs
    return SimpleNamespace(**named, result=result)


def is_attention(func: Any) -> bool:
    """Whether the kernel does other arithmetic between its products, as attention does."""
    dense = (_sdpa, _flash, _memory_efficient, _npu_attention)
    return func.overloadpacket.__name__ in WORK or _formula_of(func) in (*dense, _omni_sparse_attention)


@functools.cache
def _formula_of(func: Any) -> Formula | None:
    name = func.overloadpacket.__name__.strip("_")
    if name in _FORMULAS:
        return _FORMULAS[name]
    if name in WORK:
        return lambda call: WORK[name](call)[:2]
    if func.namespace == "aten" and not _SOUNDS_LIKE_A_PRODUCT.search(name):
        return None
    if func.namespace.startswith("hp_contract") and _VENDORS_WITHOUT_PRODUCTS.search(name):
        return None
    raise UnknownCostError(f"the cost of {func.name()} is not known")


def _product(left: Tensor, right: Tensor) -> tuple[torch.dtype, int]:
    """`[..., M, K] @ [..., K, N]`. A grouped product costs the same if every row belongs to a group."""
    return left.dtype, 2 * left.numel() * (right.shape[-1] if right.dim() > 1 else 1)


def _grouped_mm(call: Any) -> tuple[torch.dtype, int]:
    splits_columns = call.self.dim() == 3 and call.mat2.dim() == 2
    return _product(call.self[0] if splits_columns else call.self, call.mat2)


def _npu_grouped_matmul(call: Any) -> tuple[torch.dtype, int]:
    weights = call.weight * len(call.x) if len(call.weight) == 1 else call.weight
    return call.x[0].dtype, sum(_product(x, weight)[1] for x, weight in zip(call.x, weights, strict=False))


def _convolution(call: Any, output: Tensor, passes: int) -> tuple[torch.dtype, int]:
    positions = call.input if call.transposed else output
    return call.input.dtype, passes * 2 * positions.numel() * math.prod(call.weight.shape[1:])


def _triangular_solve(call: Any) -> tuple[torch.dtype, int]:
    """Substitution takes half the work of a product with the same matrix."""
    return call.self.dtype, call.result.numel() * call.self.shape[-1]


def visible_pairs(queries: int, keys: int, before: int | None, after: int | None, bottom_right: bool = True) -> int:
    """How many pairs lie in a band that reaches `before` and `after` a query's own place. None sets no limit."""

    def up_to(reach: int) -> int:
        first = (keys - queries if bottom_right else 0) + reach + 1  # The keys that the first query has up to there.
        return first_queries(first + queries) - first_queries(first)

    def first_queries(count: int) -> int:
        """The sum of 0, 1, ... `count - 1`, with no term above `keys`."""
        rising = min(max(count, 0), keys)
        return rising * (rising - 1) // 2 + max(count - keys, 0) * keys

    return (queries * keys if after is None else up_to(after)) - (0 if before is None else up_to(-before - 1))


def _attention(call: Any, heads: int, pairs: int, widths: Sequence[int] | None = None) -> tuple[torch.dtype, int]:
    """The forward has two products. The backward computes the scores again, and so has five."""
    width, value_width = widths or (call.query.shape[-1], call.value.shape[-1])
    backward = any(hasattr(call, name) for name in ("grad_out", "grad_out_", "dy", "d_out"))
    return call.query.dtype, 2 * heads * pairs * (3 * width + 2 * value_width if backward else width + value_width)


def _sdpa(call: Any) -> tuple[torch.dtype, int]:
    """The kernels behind `scaled_dot_product_attention`, on `[B, N, S, D]`."""
    batch, heads, queries, _ = call.query.shape
    pairs = visible_pairs(queries, call.key.shape[2], None, 0 if call.is_causal else None, bottom_right=False)
    return _attention(call, heads, batch * pairs)


def _lengths(operand: Tensor, boundaries: Any) -> list[int]:
    """The sequences' lengths in `[B, S, N, D]`. Packed sequences with unknown boundaries are taken to be equal."""
    if boundaries is None:
        return [operand.shape[1]] * operand.shape[0]
    try:
        ends = to_real(boundaries).tolist() if type(boundaries) is TraceTensor else boundaries.tolist()
    except UnknownValuesError:
        ends = [operand.shape[-3] * index // (len(boundaries) - 1) for index in range(len(boundaries))]
    return [end - start for start, end in pairwise(ends)]


def _flash(call: Any) -> tuple[torch.dtype, int]:
    before, after = (None if (size or 0) < 0 else size for size in (call.window_size_left, call.window_size_right))
    lengths = zip(_lengths(call.query, call.cum_seq_q), _lengths(call.key, call.cum_seq_k), strict=True)
    pairs = sum(visible_pairs(queries, keys, before, 0 if call.is_causal else after) for queries, keys in lengths)
    return _attention(call, call.query.shape[-2], pairs)


def _memory_efficient(call: Any) -> tuple[torch.dtype, int]:
    """`custom_mask_type` is 0 for no mask, 1 for a causal one from the top left and 2 from the bottom right."""
    lengths = zip(_lengths(call.query, call.cu_seqlens_q), _lengths(call.key, call.cu_seqlens_k), strict=True)
    after, bottom_right = 0 if call.custom_mask_type else None, call.custom_mask_type == 2
    pairs = sum(visible_pairs(queries, keys, None, after, bottom_right) for queries, keys in lengths)
    return _attention(call, call.query.shape[-2], pairs)


def _npu_attention(call: Any) -> tuple[torch.dtype, int]:
    layout = call.input_layout.upper()
    query, key, value = (dict(zip(layout, each.shape, strict=True)) for each in (call.query, call.key, call.value))
    if layout == "TND":
        ends = pairwise([(0, 0), *zip(call.actual_seq_qlen, call.actual_seq_kvlen, strict=True)])
        lengths = [(end[0] - start[0], end[1] - start[1]) for start, end in ends]
    else:
        lengths = [(query["S"], key["S"])] * query["B"]
    # Each sparse_mode's band, and whether it is measured from the bottom right. Without a mask the mode is ignored.
    limits, everything = (call.pre_tockens, call.next_tockens), (None, None, False)
    bands = {0: (*limits, False), 1: everything, 2: (None, 0, False), 3: (None, 0, True), 4: (*limits, True)}
    band = everything if call.atten_mask is None else bands.get(call.sparse_mode)
    if band is None:
        raise UnknownCostError(f"the cost of npu_fusion_attention with sparse_mode {call.sparse_mode} is not known")
    width = query.get("D") or query["H"] // call.head_num
    widths = width, value.get("D") or width * value["H"] // key["H"]
    return _attention(call, call.head_num, sum(visible_pairs(*sizes, *band) for sizes in lengths), widths)


def _omni_sparse_attention(call: Any) -> tuple[torch.dtype, int]:
    """Every query is taken to fill its list of keys."""
    pairs = math.prod(call.query.shape[:-2]) * call.sparse_indices.shape[-1] * call.sparse_block_size
    width = call.query.shape[-1] + (0 if call.query_rope is None else call.query_rope.shape[-1])
    return _attention(call, call.query.shape[-2], pairs, (width, call.value.shape[-1]))


def _mhc_pre(call: Any, products: int) -> tuple[torch.dtype, int]:
    return call.phi.dtype, products * 2 * call.x.numel() * call.phi.shape[0]


# The keys are operators' names without leading or trailing underscores.
_FORMULAS: dict[str, Formula] = {
    "mm": lambda call: _product(call.self, call.mat2),
    "bmm": lambda call: _product(call.self, call.mat2),
    "addmm": lambda call: _product(call.mat1, call.mat2),
    "baddbmm": lambda call: _product(call.batch1, call.batch2),
    "mv": lambda call: _product(call.self, call.vec),
    "addmv": lambda call: _product(call.mat, call.vec),
    "dot": lambda call: _product(call.self, call.tensor),
    "grouped_mm": _grouped_mm,
    # Transformers' experts call these two where torch has no grouped product.
    "grouped_mm_fallback": lambda call: _product(call.input, call.weight),
    "grouped_mm_fallback_backward": lambda call: (call.input.dtype, 2 * _product(call.input, call.weight)[1]),
    "convolution": lambda call: _convolution(call, call.result, 1),
    "convolution_backward": lambda call: _convolution(call, call.grad_output, sum(call.output_mask[:2])),
    "linalg_solve_triangular": _triangular_solve,
    **{
        f"scaled_dot_product_{kernel}{direction}": _sdpa
        for kernel in ("flash_attention", "efficient_attention", "flash_attention_for_cpu")
        for direction in ("", "_backward")
    },
    "flash_attention_forward": _flash,
    "flash_attention_backward": _flash,
    "efficient_attention_forward": _memory_efficient,
    "efficient_attention_backward": _memory_efficient,
    "npu_fusion_attention": _npu_attention,
    "npu_fusion_attention_grad": _npu_attention,
    "npu_grouped_matmul": _npu_grouped_matmul,
    "npu_grouped_matmul_add": lambda call: _product(call.x, call.weight),
    "npu_mhc_pre": lambda call: _mhc_pre(call, 1),
    "npu_mhc_pre_backward": lambda call: _mhc_pre(call, 2),
    "npu_manifold_constrained_hyper_connection_pre": lambda call: _mhc_pre(call, 1),
    "npu_manifold_constrained_hyper_connection_pre_grad": lambda call: _mhc_pre(call, 2),
    "npu_sparse_flash_attention_enhance": _omni_sparse_attention,
    "npu_sparse_flash_attention_grad_enhance": _omni_sparse_attention,
}

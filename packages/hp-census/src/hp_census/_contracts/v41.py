"""DeepSeek-V4.1's attention in HyperParallel.

Its earlier revisions run that on Omni's sparse kernel, from one module. The later ones have an adapter for each of
`cann_ops_transformer`'s kernels, which refuses tensors that are not on an NPU.
"""

import contextlib
import importlib
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from hp_census import _internals
from hp_census._contracts.block import standing_in
from hp_census._contracts.catalog import Catalog, fp32, require, tensors
from hp_census._contracts.derivative import Derivative
from hp_census._contracts.device_checks import HYPER_PARALLEL, passing_npu_checks
from hp_census._contracts.omni import OMNI
from hp_census._contracts.registry import OPS_TRANSFORMER
from hp_census._contracts.stand_ins import originals

_MODULE = "hyper_parallel.components.modules.shared_compressed_dsa_attention"
_KERNEL, _REFERENCE = "npu_sparse_attention_with_scalar_sink", "_reference_sparse_attention"
_MENDS_UNDERFLOW = "_stable_prediction_log"
_SELECTIONS = (
    "compressed_causal_topk",
    "compressed_causal_candidates",
    "compressed_causal_topk_and_candidates",
    "compressed_candidate_topk",
)
_RESULTS = tuple(f"result{position}" for position in range(8))
_CATALOG = Catalog("hp_contract", "HyperParallel")


def npu_sparse_attention_with_scalar_sink(
    query: Tensor, key_value: Tensor, sparse_indices: Tensor, sinks: Tensor, rope_head_dim: int, scale: float
) -> Tensor:
    """The contract of sparse attention with one sink logit for each head. It needs no `npu_contracts` block.

    query is `[B,N,S,D]`, key_value `[B,1,L,D]`, sparse_indices `[B,S,K]` and sinks `[N]`. Returns `[B,S,N,D]`.
    With P = max(L+1, K+2) and R = rope_head_dim it saves nine tensors: queries `[B*S,N,D]`, keys `[B*P,1,D]`, rope
    inputs `[B*S,N,R]` and `[B*P,1,R]`, int32 indices `[B*S,1,K+1]`, two fp32 statistics `[B*S,N,1]`, the output, and
    the sink's fp32 share `[B,S,N]`.
    """
    shapes = [list(tensor.shape) for tensor in (query, key_value, sparse_indices, sinks)]
    fits = [len(shape) for shape in shapes] == [4, 4, 3, 1]
    if fits:
        batch, heads, length, width = query.shape
        fits = shapes[1:] == [[batch, 1, shapes[1][2], width], [batch, length, shapes[2][2]], [heads]]
    require(fits, _KERNEL, f"query [B,N,S,D], key_value [B,1,L,D], sparse_indices [B,S,K] and sinks [N], not {shapes}")
    _check_rope(rope_head_dim)
    queries = query.transpose(1, 2).contiguous().flatten(0, 1)
    out: Tensor = getattr(_CATALOG, _KERNEL)(queries, key_value, sparse_indices, sinks, rope_head_dim, scale)[0]
    return out


def _check_rope(rope_head_dim: int) -> None:
    valid = isinstance(rope_head_dim, int) and rope_head_dim > 0
    require(valid, _KERNEL, f"a rope_head_dim that is a positive integer, not {rope_head_dim!r}")


def _gradients(call: Any) -> tuple[Tensor, ...]:
    batch, _, length, width = call.operands["key_value"].shape
    out, keys, query_rope, key_rope, indices, maximum, total, share = (getattr(call, name) for name in _RESULTS)
    d_queries, d_keys, d_values, _, _ = OMNI.npu_sparse_flash_attention_grad_enhance(
        call.queries, keys, keys, indices, call.grad0, out, maximum, total, call.scale, 1, query_rope, key_rope
    )
    d_keys, d_values = (gradient.view(batch, 1, -1, width)[:, :, :length] for gradient in (d_keys, d_values))
    return d_queries, d_keys + d_values, share.sum((0, 1))


@_CATALOG.add(
    f"{_KERNEL}(Tensor queries, Tensor key_value, Tensor sparse_indices, Tensor sinks, int rope_head_dim, float scale)"
    f" -> {tensors(len(_RESULTS))}",
    Derivative(("queries", *_RESULTS[1:7], "result0", "result7"), ("queries", "key_value", "sinks"), _gradients),
    attention=True,
)
def _forward(queries: Tensor, key_value: Tensor, sparse_indices: Tensor, rope_head_dim: int, **_: Any) -> Any:
    (tokens, heads, width), (batch, length, listed) = queries.shape, sparse_indices.shape
    # A row of zeros follows the keys, and one more index points at it. The kernel needs more rows than indices.
    rows = batch * max(key_value.shape[2] + 1, listed + 2)
    return (
        queries.new_zeros(batch, length, heads, width),
        key_value.new_zeros(rows, 1, width),
        queries.new_zeros(tokens, heads, rope_head_dim),
        key_value.new_zeros(rows, 1, rope_head_dim),
        queries.new_zeros(tokens, 1, listed + 1, dtype=torch.int32),
        fp32(queries, tokens, heads, 1),
        fp32(queries, tokens, heads, 1),
        fp32(queries, batch, length, heads),
    )


@contextlib.contextmanager
def v41_attention_contract(rope_head_dim: int, module: ModuleType | str = _MODULE) -> Iterator[bool]:
    """Bind a module's NPU attention and its reference to the contract, if it has both. Yields whether it has.

    Without an NPU the module would call its reference, which saves dense logits that a run on an NPU never holds.
    In a later revision of HyperParallel, this lets the attention of `use_fused_ops` reach its kernel's contract.
    """
    _check_rope(rope_head_dim)

    def reference(query: Tensor, key_value: Tensor, sparse_indices: Tensor, sinks: Tensor, scale: float) -> Tensor:
        return npu_sparse_attention_with_scalar_sink(query, key_value, sparse_indices, sinks, rope_head_dim, scale)

    target = _imported(module)
    applies = hasattr(target, _KERNEL) and hasattr(target, _REFERENCE)
    functions = {_KERNEL: npu_sparse_attention_with_scalar_sink, _REFERENCE: reference}
    with _internals.replacing(target, functions if applies else {}), _adapter(module, "sparse_flash_mla") as is_later:
        yield applies or is_later


@contextlib.contextmanager
def v41_indexer_contract(module: ModuleType | str = _MODULE) -> Iterator[bool]:
    """Run a module's top-k selection functions under `no_grad`, as on an NPU. Yields whether it has any of them.

    In a later revision of HyperParallel, this lets the indexer of `use_fused_ops` reach its kernels' contracts.
    """
    target = _imported(module)
    functions = {name: torch.no_grad()(getattr(target, name)) for name in _SELECTIONS if hasattr(target, name)}
    with _internals.replacing(target, functions), _adapter(module, "lightning_indexer") as is_later:
        yield bool(functions) or is_later


@contextlib.contextmanager
def _adapter(module: ModuleType | str, kernel: str) -> Iterator[bool]:
    """If `module` is the default and HyperParallel has an adapter for this kernel, let it run. Yields whether so."""
    if module != _MODULE or _imported(f"{HYPER_PARALLEL}.functional.{kernel}") is None:
        yield False
        return
    with standing_in(None, [OPS_TRANSFORMER]) if OPS_TRANSFORMER not in originals else contextlib.nullcontext():
        _imported(f"{HYPER_PARALLEL}.modules.attention.compressed_sparse_attention2")  # It has checks of its own.
        with hyper_parallel_as_on_npu():
            yield True


@contextlib.contextmanager
def hyper_parallel_as_on_npu() -> Iterator[None]:
    """Make the loaded part of HyperParallel take the paths that it takes on an NPU."""

    def logarithm(prediction: Tensor, query: Tensor, key: Tensor, weights: Tensor, indices: Tensor, *_: Any) -> Tensor:
        return torch.where(indices < 0, 1, prediction).log()

    # The loss reads the kernel's result on the host, to mend the rare rows that underflow. A contract has no values.
    adapter = sys.modules.get(f"{HYPER_PARALLEL}.functional.sparse_lightning_indexer_kl_loss_grad")
    functions = {_MENDS_UNDERFLOW: logarithm} if hasattr(adapter, _MENDS_UNDERFLOW) else {}
    with _internals.replacing(adapter, functions), passing_npu_checks():
        yield


def _imported(module: ModuleType | str) -> ModuleType | None:
    """The module, or None if it is not installed. A module that is installed but fails to import is an error."""
    if not isinstance(module, str):
        return module
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if f"{module}.".startswith(f"{error.name}."):
            return None
        raise

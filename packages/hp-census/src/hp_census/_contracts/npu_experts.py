"""torch_npu's token routing and grouped matrix product."""

import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from hp_census._contracts.catalog import Catalog, alike, like, require, tensors
from hp_census._contracts.derivative import Derivative
from hp_census._contracts.releases import Release

_MATMUL = "npu_grouped_matmul"
_UNSPLIT, _SPLIT_ROWS, _SPLIT_REDUCED_AXIS = -1, 0, 2  # The values of group_type.
_DTYPE_NUMBERS = {torch.float16: 5, torch.float32: 6, torch.bfloat16: 15}
_QUANTIZATION = ("scale", "offset", "antiquant_scale", "antiquant_offset", "per_token_scale")


def add_permute(npu: Catalog, release: Release) -> None:
    npu.add(
        "npu_moe_token_permute_grad(Tensor tokens, Tensor grad_permuted_tokens, Tensor indices, Tensor sorted_indices,"
        " bool padded_mode=False) -> Tensor"
    )(lambda tokens, **_: like(tokens))
    derivative = Derivative(
        ("tokens", "indices", "result1"),
        ("tokens",),
        lambda call: npu.npu_moe_token_permute_grad(call.tokens, call.grad0, call.indices, call.result1),
    )
    if release >= (9, 1):
        size = "SymInt" if release >= (9, 2) else "int"
        npu.add(
            f"npu_moe_token_permute_grad_v2(Tensor grad_permuted_tokens, Tensor sorted_indices, {size} tokens_size_0,"
            f" ScalarType tokens_dtype, {size} num_topK, bool padded_mode=False) -> Tensor"
        )(lambda **given: _rows(given["grad_permuted_tokens"], given["tokens_size_0"], given["tokens_dtype"]))

        def backward(call: Any) -> Any:
            tokens, routes = call.operands["tokens"], call.operands["indices"].shape[1:].numel()
            return npu.npu_moe_token_permute_grad_v2(call.grad0, call.result1, tokens.shape[0], tokens.dtype, routes)

        derivative = Derivative(("result1",), ("tokens",), backward)
    npu.add(
        "npu_moe_token_permute(Tensor tokens, Tensor indices, int? num_out_tokens=None, bool padded_mode=False)"
        f" -> {tensors(2)}",
        derivative,
    )(_permute)


def add_unpermute(npu: Catalog, release: Release) -> None:
    options = "Tensor? probs=None, bool padded_mode=False, int[]? restore_shape=None"
    npu.add(
        "npu_moe_token_unpermute_grad(Tensor permuted_tokens, Tensor grad_unpermuted_tokens, Tensor sorted_indices,"
        f" {options}) -> {tensors(2)}"
    )(lambda permuted_tokens, probs, **_: alike(permuted_tokens, probs))
    if release >= (9, 2):
        npu.add(
            "npu_moe_token_unpermute_grad_v2(Tensor grad_unpermuted_tokens, Tensor sorted_indices,"
            f" SymInt permuted_tokens_size_0, ScalarType permuted_tokens_dtype, {options},"
            f" Tensor? permuted_tokens=None) -> {tensors(2)}"
        )(_unpermute_backward)

    def saves(arguments: Mapping[str, Any]) -> tuple[str, ...]:
        rows_are_kept = release < (9, 2) or arguments["probs"] is not None  # The gradient of probs needs the rows.
        return "sorted_indices", "probs", *(["permuted_tokens"] if rows_are_kept else [])

    def backward(call: Any) -> Any:
        if release < (9, 2):
            return npu.npu_moe_token_unpermute_grad(call.permuted_tokens, call.grad0, call.sorted_indices, call.probs)
        rows, kept = call.operands["permuted_tokens"], getattr(call, "permuted_tokens", None)
        return npu.npu_moe_token_unpermute_grad_v2(
            call.grad0, call.sorted_indices, rows.shape[0], rows.dtype, call.probs, permuted_tokens=kept
        )

    npu.add(
        f"npu_moe_token_unpermute(Tensor permuted_tokens, Tensor sorted_indices, {options}) -> Tensor",
        Derivative(saves, ("permuted_tokens", "probs"), backward),
    )(_unpermute)


def _rows(source: Tensor, count: int, dtype: torch.dtype | None = None) -> Tensor:
    return source.new_zeros(count, source.shape[1], dtype=dtype)


def _permute(tokens: Tensor, indices: Tensor, num_out_tokens: int | None, padded_mode: bool) -> tuple[Tensor, Tensor]:
    kernel, routes, limit = "npu_moe_token_permute", indices.numel(), num_out_tokens or 0
    require(not padded_mode, kernel, "padded_mode=False")
    fits = tokens.dim() == 2 and indices.dim() in (1, 2) and indices.shape[0] == tokens.shape[0]
    require(fits, kernel, f"tokens [T,H] and indices [T,K] or [T], not {list(tokens.shape)} and {list(indices.shape)}")
    kept = min(limit, routes) if limit > 0 else max(routes + limit, 0)
    return _rows(tokens, kept), tokens.new_zeros(routes, dtype=torch.int32)


def _unpermute(
    permuted_tokens: Tensor, sorted_indices: Tensor, probs: Tensor | None, padded_mode: bool, **_: Any
) -> Tensor:
    kernel, routes = "npu_moe_token_unpermute", sorted_indices.numel()
    require(not padded_mode, kernel, "padded_mode=False")
    require(permuted_tokens.dim() == 2, kernel, f"permuted_tokens [M,H], not {list(permuted_tokens.shape)}")
    if probs is None:
        return _rows(permuted_tokens, routes)
    require(probs.dim() == 2 and probs.numel() == routes, kernel, f"probs [T,K] of {routes}, not {list(probs.shape)}")
    return _rows(permuted_tokens, probs.shape[0])


def _unpermute_backward(grad_unpermuted_tokens: Tensor, probs: Tensor | None, **rest: Any) -> Any:
    return _rows(grad_unpermuted_tokens, rest["permuted_tokens_size_0"], rest["permuted_tokens_dtype"]), *alike(probs)


def add_grouped_matmul(npu: Catalog, release: Release) -> None:
    def optional_lists(*names: str) -> str:
        return ", ".join(f"Tensor[]? {name}=None" for name in names)

    def arguments(group_list: str) -> str:
        activation = optional_lists("activation_input", "activation_quant_scale", "activation_quant_offset")
        return (
            f"Tensor[] x, Tensor[] weight, *, {optional_lists('bias', *_QUANTIZATION)}, {group_list}? group_list=None,"
            f" {activation}, int? split_item=0, int? group_type=None, int? group_list_type=0, int? act_type=0"
        )

    dtypes = scalar_type = "ScalarType? output_dtype=None"
    if release >= (9, 0):
        dtypes = ", ".join(f"int? {of}_dtype=None" for of in ("output", "x", "weight", "scale", "per_token_scale"))
    npu.add(f"{_MATMUL}({arguments('Tensor')}, int[]? tuning_config=None, {dtypes}) -> Tensor[]")(_matmul)
    npu.add(f"{_MATMUL}.List({arguments('int[]')}, {scalar_type}) -> Tensor[]")(_matmul)

    rest = "Tensor x, Tensor weight, Tensor group_list, *, bool transpose_x=True, bool transpose_weight=False"
    rest += ", int group_type=2" + (", int? group_list_type=0" if release >= (9, 0) else "")
    if release >= (8, 5):
        npu.add(f"{_MATMUL}_add(Tensor self, {rest}) -> Tensor")(lambda self, **_: like(self))
    npu.add(f"{_MATMUL}_add_(Tensor(a!) self, {rest}) -> Tensor(a!)")(lambda self, **_: self)


def _matmul(
    x: list[Tensor], weight: list[Tensor], group_list: Any, split_item: int | None, group_type: int | None, **rest: Any
) -> list[Tensor]:
    require(
        group_type in (_UNSPLIT, _SPLIT_ROWS, _SPLIT_REDUCED_AXIS), _MATMUL, f"group_type -1, 0 or 2, not {group_type}"
    )
    require(bool(x and weight), _MATMUL, "at least one x and one weight")
    # Where the schema says `int?`, a dtype arrives as the number of its ScalarType.
    converts = rest["output_dtype"] not in (None, x[0].dtype, _DTYPE_NUMBERS.get(x[0].dtype))
    if converts or any(rest[name] for name in _QUANTIZATION) or x[0].dtype not in _DTYPE_NUMBERS:
        raise NotImplementedError(f"the contract of {_MATMUL} covers fp16, bf16 and fp32, without quantization")
    require(x[0].dtype == weight[0].dtype, _MATMUL, f"x and weight in one dtype, not {x[0].dtype}, {weight[0].dtype}")
    what = f"x [M,K] and a weight that ends in [K,N], not {list(x[0].shape)} and {list(weight[0].shape)}"
    require(weight[0].dim() >= 2 and x[0].shape[-1] == weight[0].shape[-2], _MATMUL, what)
    new, joined = x[0].new_zeros, split_item in (2, 3)
    widths = [part.shape[-1] for part in weight]
    if group_type == _SPLIT_REDUCED_AXIS:
        if not joined:
            return [new(x[0].shape[0], width) for width in widths]
        require(group_list is not None, _MATMUL, "a group_list for group_type 2")
        return [new(len(group_list), x[0].shape[0], widths[0])]
    if joined:
        return [new(sum(part.shape[0] for part in x), widths[0])]
    if len(x) > 1 or group_type == _UNSPLIT:
        return [new(*part.shape[:-1], width) for part, width in zip(x, itertools.cycle(widths))]
    if not isinstance(group_list, list):
        raise NotImplementedError(f"the sizes that {_MATMUL} returns for split_item {split_item} depend on group_list")
    counts = group_list if rest["group_list_type"] else [b - a for a, b in itertools.pairwise([0, *group_list])]
    return [new(count, width) for count, width in zip(counts, itertools.cycle(widths))]

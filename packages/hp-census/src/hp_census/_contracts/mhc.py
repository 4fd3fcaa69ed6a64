"""Manifold-constrained hyper-connections (mHC). Three libraries have kernels for them."""

from typing import Any

import torch
from torch import Tensor

from hp_census._contracts.catalog import Catalog, alike, fp32, like, require, require_half, tensors
from hp_census._contracts.derivative import Derivative
from hp_census._contracts.releases import Release

_LANES = 8  # torch_npu pads each row of Sinkhorn's saved steps to 32 bytes.
_PRE_INPUTS = "Tensor x, Tensor phi, Tensor alpha"
_PRE_OPTIONS = "Tensor? gamma=None, float hc_eps=1e-6, Tensor? grad_x_post=None"
_POST_INPUTS = "Tensor x, Tensor h_res, Tensor h_out, Tensor h_post"


def add_npu_mhc(npu: Catalog, release: Release) -> None:
    if release < (9, 0):
        return
    trains = release >= (9, 1)
    precise = ", int inner_precise=0" if release >= (9, 2) else ""
    post_inputs = _POST_INPUTS.replace("Tensor h_res", "Tensor? h_res") if release >= (9, 2) else _POST_INPUTS
    npu.add(
        f"npu_mhc_pre({_PRE_INPUTS}, Tensor bias, *, Tensor? gamma=None, float norm_eps=1e-6, float hc_eps=1e-6,"
        f" int out_flag=0{precise}) -> {tensors(6)}",
        _pre_derivative(npu, "npu_mhc_pre_backward") if trains else None,
    )(_pre)
    npu.add(
        f"npu_mhc_sinkhorn(Tensor x, *, float eps=1e-6, SymInt num_iters=20, int out_flag=0) -> {tensors(3)}",
        _sinkhorn_derivative(npu, "npu_mhc_sinkhorn_backward") if trains else None,
    )(_npu_sinkhorn)
    npu.add(
        f"npu_mhc_post({post_inputs}) -> Tensor", _post_derivative(npu, "npu_mhc_post_backward") if trains else None
    )(lambda x, **_: like(x))
    if not trains:
        return
    npu.add(
        f"npu_mhc_pre_backward({_PRE_INPUTS}, Tensor grad_h_in, Tensor grad_h_post, Tensor grad_h_res, Tensor inv_rms,"
        f" Tensor h_mix, Tensor h_pre, Tensor h_post, {_PRE_OPTIONS}{precise}) -> {tensors(5)}"
    )(_pre_backward)
    npu.add("npu_mhc_sinkhorn_backward(Tensor grad_y, Tensor norm, Tensor sum) -> Tensor")(
        lambda grad_y, **_: like(grad_y)
    )
    gradient = "grad_y" if release >= (9, 2) else "grad_output"
    npu.add(f"npu_mhc_post_backward(Tensor {gradient}, {post_inputs}) -> {tensors(4)}")(_post_backward)


def add_omni_mhc(omni: Catalog) -> None:
    pre = "npu_manifold_constrained_hyper_connection_pre"
    omni.add(
        f"{pre}({_PRE_INPUTS}, Tensor bias, *, Tensor? gamma=None, int out_flag=0, float norm_eps=1e-6,"
        f" float hc_eps=1e-6) -> {tensors(6)}",
        _pre_derivative(omni, f"{pre}_grad"),
    )(_pre)
    omni.add(
        f"{pre}_grad({_PRE_INPUTS}, Tensor h_in_grad, Tensor h_post_grad, Tensor h_comb_before_grad, Tensor inv_rms,"
        f" Tensor mm_res, Tensor h_pre, Tensor h_post, {_PRE_OPTIONS}) -> {tensors(5)}"
    )(_pre_backward)
    omni.add(
        f"npu_sinkhorn(Tensor x, *, int out_flag=0, float eps=1e-6, int num_iters=20) -> {tensors(3)}",
        _sinkhorn_derivative(omni, "npu_sinkhorn_grad"),
    )(_omni_sinkhorn)
    omni.add("npu_sinkhorn_grad(Tensor grad_output, Tensor norm_out, Tensor sum_out) -> Tensor")(
        lambda grad_output, **_: like(grad_output)
    )
    omni.add(
        f"npu_ai_infra_manifold_constrained_hyper_connection_post({_POST_INPUTS}) -> Tensor",
        _post_derivative(omni, "npu_ai_infra_mhc_post_grad"),
    )(lambda x, **_: like(x))
    omni.add(f"npu_ai_infra_mhc_post_grad(Tensor grad_output, {_POST_INPUTS}) -> {tensors(4)}")(_post_backward)


def add_ops_transformer_mhc(catalog: Catalog) -> None:
    """The library's operators have no derivative, but its Python functions of the same names have the ones here."""

    def pre_backward(call: Any) -> Any:
        kept = (getattr(call, name) for name in saves)
        return catalog.mhc_pre_sinkhorn_backward(call.grad0, call.grad1, call.grad2, *kept, call.hcEps)

    def post_backward(call: Any) -> Any:
        return catalog.mhc_post_backward(call.grad0, call.x, call.hRes, call.hOut, call.hPost)

    saves = ("x", "phi", "alpha", "bias", *(f"result{position}" for position in range(3, 8)))
    catalog.add(
        f"mhc_pre_sinkhorn({_PRE_INPUTS}, Tensor bias, int hcMult, int numIters, float hcEps, float normEps,"
        f" bool outFlag) -> {tensors(8)}",
        Derivative(saves, saves[:4], pre_backward, differentiable=3),
    )(_pre_sinkhorn)
    catalog.add(
        f"mhc_pre_sinkhorn_backward(Tensor? gradHin, Tensor? gradHPost, Tensor? gradHRes, {_PRE_INPUTS}, Tensor bias,"
        f" Tensor hPre, Tensor hcBeforeNorm, Tensor invRms, Tensor sumOut, Tensor normOut, float hcEps) -> {tensors(4)}"
    )(lambda x, phi, alpha, bias, **_: alike(x, phi, alpha, bias))
    inputs = ("x", "hRes", "hOut", "hPost")
    declared = ", ".join(f"Tensor {name}" for name in inputs)
    catalog.add(f"mhc_post({declared}) -> Tensor", Derivative(inputs, inputs, post_backward))(lambda x, **_: like(x))
    catalog.add(f"mhc_post_backward(Tensor gradOutput, {declared}) -> {tensors(4)}")(
        lambda **given: alike(*(given[name] for name in inputs))
    )


def _pre_sinkhorn(x: Tensor, phi: Tensor, **given: Any) -> tuple[Tensor, ...]:
    """Returns h_in, h_post and a flat h_res, and five tensors for the backward, which are empty without `outFlag`."""
    kernel = "mhc_pre_sinkhorn"
    require(x.dim() == 4 and x.shape[2] == given["hcMult"] == 4, kernel, f"x [B,S,4,D], not {list(x.shape)}")
    require_half(kernel, x=x)
    require(phi.dtype == torch.float32, kernel, f"phi in fp32, not {phi.dtype}")
    require(given["numIters"] == 20, kernel, f"20 iterations, not {given['numIters']}")
    *tokens, n, width = x.shape
    steps = 2 * given["numIters"]
    kept = [(*tokens, n), (*tokens, n * (n + 2)), (*tokens, 1), (steps, *tokens, n), (steps, *tokens, n, n)]
    results = x.new_zeros(*tokens, width), fp32(x, *tokens, n), fp32(x, *tokens, n * n)
    return *results, *(fp32(x, *shape) if given["outFlag"] else fp32(x, 0) for shape in kept)


def _pre(x: Tensor, phi: Tensor, alpha: Tensor, **_: Any) -> tuple[Tensor, ...]:
    """Returns h_in, h_post and h_res, and three tensors for the backward, which exist even if `out_flag` is 0."""
    require(x.dim() in (3, 4), "mHC's pre", f"x [T,n,D] or [B,S,n,D], not {list(x.shape)}")
    *tokens, n, width = x.shape
    h_res = fp32(x, *tokens, n, n) if alpha.numel() == 3 else fp32(x, 1)
    kept = fp32(x, *tokens), fp32(x, *tokens, phi.shape[0]), fp32(x, *tokens, n)
    return x.new_zeros(*tokens, width), fp32(x, *tokens, n), h_res, *kept


def _pre_backward(x: Tensor, phi: Tensor, alpha: Tensor, gamma: Tensor | None, **_: Any) -> tuple[Tensor | None, ...]:
    return *alike(x, phi, alpha), fp32(phi, phi.shape[0]), *alike(gamma)


def _npu_sinkhorn(x: Tensor, num_iters: int, out_flag: int, **_: Any) -> tuple[Tensor | None, ...]:
    sums = 2 * num_iters * x.shape[:-2].numel() * _LANES
    return like(x), *((fp32(x, sums * x.shape[-1]), fp32(x, sums)) if out_flag else (None, None))


def _omni_sinkhorn(x: Tensor, num_iters: int, out_flag: int, **_: Any) -> tuple[Tensor | None, ...]:
    *tokens, n, _n = x.shape
    steps = 2 * num_iters
    return like(x), *((fp32(x, steps, n, n, *tokens), fp32(x, steps, n, *tokens)) if out_flag else (None, None))


def _post_backward(x: Tensor, h_res: Tensor | None, h_out: Tensor, h_post: Tensor, **_: Any) -> Any:
    return alike(x, h_res, h_out, h_post)


def _pre_derivative(catalog: Catalog, kernel: str) -> Derivative:
    def backward(call: Any) -> Any:
        _require_caches(kernel, call)
        incoming, kept = (call.grad0, call.grad1, call.grad2), (call.result3, call.result4, call.result5, call.result1)
        return getattr(catalog, kernel)(call.x, call.phi, call.alpha, *incoming, *kept, gamma=call.gamma)

    saves = ("x", "phi", "alpha", "gamma", "result1", "result3", "result4", "result5")
    return Derivative(saves, ("x", "phi", "alpha", "bias", "gamma"), backward, differentiable=3)


def _sinkhorn_derivative(catalog: Catalog, kernel: str) -> Derivative:
    def backward(call: Any) -> Any:
        _require_caches(kernel, call)
        return getattr(catalog, kernel)(call.grad0, call.result1, call.result2)

    return Derivative(("result1", "result2"), ("x",), backward)


def _post_derivative(catalog: Catalog, kernel: str) -> Derivative:
    inputs = ("x", "h_res", "h_out", "h_post")
    return Derivative(
        inputs, inputs, lambda call: getattr(catalog, kernel)(call.grad0, call.x, call.h_res, call.h_out, call.h_post)
    )


def _require_caches(kernel: str, call: Any) -> None:
    if not call.out_flag:
        raise RuntimeError(f"{kernel} needs tensors that the forward keeps only with out_flag=1")

from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from hp_eager._checks import check_flag, check_floating, check_has_heads, check_number, check_same_device, check_shape
from hp_eager._packing import check_cu_seqlens
from hp_eager._values import check_boundaries
from hp_eager.precision import compute_dtype, without_autocast

L2_EPS = 1e-6


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The gated delta rule, token by token: decay the state, correct what it recalls for the key, then query it.

    q and k are `[B, T, H, K]`; v is `[B, T, Hv, V]`, where each of the H heads serves `Hv / H` consecutive value
    heads; g, the logarithm of the decay, and beta are `[B, T, Hv]`. scale defaults to `K ** -0.5`. States are
    `[N, Hv, K, V]`, one for each row of the batch or for each sequence of `cu_seqlens`.
    Returns v's shape in q's dtype, and the final state in fp32 if it is asked for.
    """
    check_chunk_gated_delta_rule(
        q, k, v, g, beta, scale, initial_state, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens
    )
    return _delta_rule(
        q, k, v, g[..., None], beta, scale, initial_state, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens
    )


def chunk_kimi_delta_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Kimi delta attention: `chunk_gated_delta_rule` with a decay for each key feature, so g is `[B, T, Hv, K]`."""
    check_chunk_kimi_delta_attention(
        q, k, v, g, beta, scale, initial_state, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens
    )
    return _delta_rule(q, k, v, g, beta, scale, initial_state, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens)


def _delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, scale: float | None, initial_state: Tensor | None,
    output_final_state: bool, use_qk_l2norm_in_kernel: bool, cu_seqlens: Tensor | None,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    """g is `[B, T, Hv, K]`, or `[B, T, Hv, 1]` if all rows of a state decay alike."""
    dtype, out_dtype = compute_dtype(q, k, v, g, beta, initial_state), q.dtype
    q, k, v, g, beta = (tensor.to(dtype) for tensor in (q, k, v, g, beta))
    if use_qk_l2norm_in_kernel:
        q, k = (tensor * torch.rsqrt(tensor.square().sum(-1, keepdim=True) + L2_EPS) for tensor in (q, k))
    q = q * (q.shape[3] ** -0.5 if scale is None else scale)
    q, k = (tensor.repeat_interleave(v.shape[2] // q.shape[2], dim=2) for tensor in (q, k))
    state = v.new_zeros(state_shape(q, v, cu_seqlens)) if initial_state is None else initial_state.to(dtype, copy=True)
    with without_autocast(q):
        if cu_seqlens is None or q.shape[1] == 0:
            out, state = _recurrence(q, k, v, g, beta, state)
        else:
            lengths = _lengths(cu_seqlens, q.shape[1])
            sequences = zip(*(tensor.split(lengths, 1) for tensor in (q, k, v, g, beta)), state.split(1), strict=True)
            outs, states = zip(*(_recurrence(*sequence) for sequence in sequences), strict=True)
            out, state = torch.cat(outs, 1), torch.cat(states)
    return out.to(out_dtype), state if output_final_state else None


def _recurrence(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    if q.shape[1] == 0:  # an empty result that still depends on every input
        return v * ((q * k * g).sum(-1) * beta)[..., None], state
    outs = []
    for query, key, value, gate, rate in zip(*(tensor.unbind(1) for tensor in (q, k, v, g, beta)), strict=True):
        state = state * gate.exp()[..., None]
        correction = rate[..., None, None] * (value[..., None, :] - key[..., None, :] @ state)
        state = state + key[..., :, None] * correction
        outs.append((query[..., None, :] @ state).squeeze(-2))
    return torch.stack(outs, 1), state


def _lengths(cu_seqlens: Tensor, tokens: int) -> list[int]:
    boundaries = cu_seqlens.tolist()
    check_boundaries(boundaries, tokens)
    return [end - start for start, end in pairwise(boundaries)]


def state_shape(q: Tensor, v: Tensor, cu_seqlens: Tensor | None) -> tuple[int, int, int, int]:
    return q.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1, v.shape[2], q.shape[3], v.shape[3]


def _check_delta_rule(
    by_feature: bool,
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, scale: float | None, initial_state: Tensor | None,
    output_final_state: bool, use_qk_l2norm_in_kernel: bool, cu_seqlens: Tensor | None,
) -> None:  # fmt: skip
    check_floating(q=q, k=k, v=v, g=g, beta=beta)
    check_shape("q", q, ["B", "T", "H", "K"])
    check_shape("k", k, q.shape)
    check_shape("v", v, [*q.shape[:2], "Hv", "V"])
    check_has_heads("q", q)
    check_has_heads("v", v)
    if v.shape[2] % q.shape[2]:
        raise ValueError(f"v has {v.shape[2]} heads, which is not a multiple of the {q.shape[2]} of q and k")
    check_shape("g", g, [*v.shape[:3], q.shape[3]] if by_feature else v.shape[:3])
    check_shape("beta", beta, v.shape[:3])
    if scale is not None:
        check_number("scale", scale)
    check_cu_seqlens(cu_seqlens, "q", q)
    if initial_state is not None:
        check_floating(initial_state=initial_state)
        check_shape("initial_state", initial_state, state_shape(q, v, cu_seqlens))
    check_same_device(q=q, k=k, v=v, g=g, beta=beta, initial_state=initial_state)
    check_flag("output_final_state", output_final_state)
    check_flag("use_qk_l2norm_in_kernel", use_qk_l2norm_in_kernel)


check_chunk_gated_delta_rule = partial(_check_delta_rule, False)
check_chunk_kimi_delta_attention = partial(_check_delta_rule, True)

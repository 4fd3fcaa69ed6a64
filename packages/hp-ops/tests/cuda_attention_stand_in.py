"""torch's CUDA attention kernels for the host, under their own schemas and within the limits of their source.

The limits are those of flash_api.cpp, attention.cu and the memory-efficient kernel's headers. Like the kernels, each
backward takes its weights from the log-sum-exp and its row term from `out`.
"""

from contextlib import contextmanager
from itertools import pairwise
from unittest import mock

import torch
from torch.nn.functional import pad

from hp_ops._core.chips import CHIPS
from hp_ops._core.simulation import Simulation, simulate
from hp_ops._ops.attention import cuda

HALF = (torch.float16, torch.bfloat16)


def check_operands(*tensors, dtypes):
    for tensor in tensors:
        assert tensor.dtype == tensors[0].dtype
        assert tensor.dtype in dtypes
        assert tensor.shape[-1] % 8 == 0
        check_alignment(tensor)


def check_alignment(tensor):
    assert tensor.stride(-1) == 1
    assert tensor.storage_offset() % 8 == 0
    assert all(stride % 8 == 0 for stride, size in zip(tensor.stride()[:-1], tensor.shape, strict=False) if size > 1)


def band_bias(queries, keys, before, after, shift):
    ahead = torch.arange(keys) - torch.arange(queries)[:, None] - shift
    return torch.zeros(queries, keys).masked_fill((ahead < -before) | (ahead > after), -torch.inf)


def sequence_bias(cu_seqlens, longest, tokens):
    assert cu_seqlens.dtype == torch.int32
    assert cu_seqlens.is_contiguous()
    bounds = cu_seqlens.tolist()
    assert (bounds[0], bounds[-1]) == (0, tokens)
    assert all(0 <= end - start <= longest for start, end in pairwise(bounds))
    return torch.block_diag(*[torch.ones(size, size) for size in cu_seqlens.diff().tolist()]).log()


def scores_of(query, key, bias, scale):
    return scale * query.float() @ key.float().repeat_interleave(query.shape[1] // key.shape[1], 1).mT + bias


@torch.autocast("cpu", enabled=False)
def forward(query, key, value, bias, scale, blind_log_sum):
    """Takes `[B, N, S, D]`, and returns the result as `[B, S, N, D]`."""
    scores = scores_of(query, key, bias, scale)
    log_sums = scores.logsumexp(-1).nan_to_num(neginf=blind_log_sum)
    out = (scores - log_sums[..., None]).exp() @ value.float().repeat_interleave(query.shape[1] // key.shape[1], 1)
    return out.to(query.dtype).transpose(1, 2).contiguous(), log_sums


@torch.autocast("cpu", enabled=False)
def backward(d_out, query, key, value, out, log_sums, bias, scale):
    """Takes `[B, N, S, D]`, and returns gradients as `[B, S, N, D]`."""
    group, d_out = query.shape[1] // key.shape[1], d_out.float()
    weights = (scores_of(query, key, bias, scale) - log_sums[..., None]).exp()
    d_weights = d_out @ value.float().repeat_interleave(group, 1).mT
    d_scores = scale * weights * (d_weights - (d_out * out).sum(-1, keepdim=True))
    shared = [(x.mT @ y.float()).unflatten(1, (-1, group)).sum(2) for x, y in ((d_scores, query), (weights, d_out))]
    gradients = d_scores @ key.float().repeat_interleave(group, 1), *shared
    return [gradient.to(query.dtype).transpose(1, 2).contiguous() for gradient in gradients]


def flash_inputs(tensors, cu_q, cu_k, max_q, max_k, causal, window_size_left=None, window_size_right=None):
    check_operands(*tensors, dtypes=HALF)
    assert all(tensor.shape[-1] == tensors[0].shape[-1] <= 256 for tensor in tensors)
    assert all(tensor.dim() == (4 if cu_q is None else 3) for tensor in tensors)
    tensors = [(tensor if cu_q is None else tensor[None]).transpose(1, 2) for tensor in tensors]
    queries, keys = tensors[0].shape[2], tensors[1].shape[2]
    longest = keys if cu_q is None else max_k
    before, after = (
        longest if side is None or side >= longest else side for side in (window_size_left, window_size_right)
    )
    if window_size_left is None and window_size_right is None:
        before = after = queries + keys
    bias = band_bias(queries, keys, before, 0 if causal else after, keys - queries)
    if cu_q is not None:
        assert cu_q.equal(cu_k)
        assert max_q == max_k > 1
        bias = bias + sequence_bias(cu_q, max_q, queries)
    return tensors, bias


def flash_forward(query, key, value, cu_q, cu_k, max_q, max_k, dropout, causal, debug, *, scale, **window):
    tensors, bias = flash_inputs((query, key, value), cu_q, cu_k, max_q, max_k, causal, **window)
    out, log_sums = forward(*tensors, bias, scale, torch.inf)
    if cu_q is not None:
        out, log_sums = out[0], log_sums[0]
    states = torch.empty(2, dtype=torch.uint64), torch.empty((), dtype=torch.uint64)
    return torch.empty_like(query).copy_(out), log_sums, *states, query.new_empty(0)


def flash_backward(
    d_out, query, key, value, out, log_sums, cu_q, cu_k, max_q, max_k, dropout, causal, rng, unused, *, scale, **window
):
    given = query, key, value, out.contiguous(), d_out.contiguous()
    (*operands, out, d_out), bias = flash_inputs(given, cu_q, cu_k, max_q, max_k, causal, **window)
    assert log_sums.is_contiguous()
    gradients = backward(d_out, *operands, out, log_sums.view(out.shape[:3]), bias, scale)
    return tuple(torch.empty_like(x).copy_(d_x.view(x.shape)) for x, d_x in zip(given, gradients, strict=False))


def efficient_bias(query, key, value, bias, causal):
    check_operands(query, key, value, dtypes=(*HALF, torch.float32))
    assert query.shape[1] == key.shape[1] == value.shape[1], "it takes no grouped heads"
    queries, keys = query.shape[2], key.shape[2]
    band = band_bias(queries, keys, queries, 0 if causal else keys, 0)
    if bias is None:
        return band
    assert (bias.dtype, bias.shape) == (query.dtype, (*query.shape[:3], keys))
    check_alignment(bias)
    return bias + band


def efficient_forward(query, key, value, bias, with_log_sums, dropout=0.0, causal=False, *, scale):
    assert with_log_sums
    out, log_sums = forward(query, key, value, efficient_bias(query, key, value, bias, causal), scale, 0.0)
    log_sums = pad(log_sums, (0, -query.shape[2] % 32), value=torch.inf)
    return out.transpose(1, 2), log_sums, torch.tensor(0), torch.tensor(0)


def efficient_backward(
    d_out, query, key, value, bias, out, log_sums, seed, offset, dropout, wanted, causal=False, *, scale
):
    assert out.transpose(1, 2).is_contiguous(), "it computes the stride of out's tokens, and does not check it"
    assert log_sums.shape[2] % 32 == 0
    bias = efficient_bias(query, key, value, bias, causal)
    gradients = backward(d_out, query, key, value, out, log_sums[..., : query.shape[2]], bias, scale)
    return *(gradient.transpose(1, 2) for gradient in gradients), None


def efficient_packed(
    query, key, value, bias, cu_q, cu_k, max_q, max_k, dropout, mask_type, with_log_sums=False, *, scale
):
    """The op has torch's own autograd formula, so autograd through this one serves."""
    assert bias is None
    assert with_log_sums
    assert (len(query), max_q, cu_q.tolist()) == (1, max_k, cu_k.tolist())
    operands = [tensor.transpose(1, 2) for tensor in (query, key, value)]
    bias = efficient_bias(*operands, None, {0: False, 1: True}[mask_type]) + sequence_bias(cu_q, max_q, query.shape[1])
    return *forward(*operands, bias, scale, 0.0), torch.tensor(0), torch.tensor(0), max_q, max_k


KERNELS = {
    "_flash_attention_forward": (flash_forward, "CPU"),
    "_flash_attention_backward": (flash_backward, "CPU"),
    "_scaled_dot_product_efficient_attention": (efficient_forward, "CPU"),
    "_scaled_dot_product_efficient_attention_backward": (efficient_backward, "CPU"),
    "_efficient_attention_forward": (efficient_packed, "AutogradCPU"),
}


@contextmanager
def as_on_a_gpu(flash=True, memory_efficient=True):
    """CPU tensors take a GPU's routes."""
    with (
        torch.library._scoped_library("aten", "IMPL") as library,
        simulate(Simulation(CHIPS["cuda"])),
        mock.patch.object(cuda, "enabled_kernels", lambda device: (flash, memory_efficient)),
    ):
        for name, (kernel, dispatch_key) in KERNELS.items():
            library.impl(name, kernel, dispatch_key)
        yield

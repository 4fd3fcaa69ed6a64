"""Omni's operators from their documentation, one token at a time, sharing no code with hp.

Each asserts its documented limits. A backward has only what Omni's is given, and results not asked for are None.
"""

from itertools import pairwise

import torch

HALF = (torch.float16, torch.bfloat16)


def half(*tensors):
    assert tensors[0].dtype in HALF
    assert all(tensor.dtype == tensors[0].dtype for tensor in tensors)


def single(*tensors):
    assert all(tensor.dtype == torch.float32 for tensor in tensors)


def _filter_gate(input, weight, mask):
    length, batch, width = input.shape
    half(input, weight)
    assert weight.shape == (3, width)
    assert (1 <= batch <= 8, 1 <= length <= 32768, 384 <= width <= 24576) == (True, True, True)
    assert mask is None or (mask.dtype, mask.shape) == (torch.bool, (batch, length))
    return 1 if mask is None else mask.T[:, :, None]


def aggregate_hidden(input, weight, *, mask=None):
    gate, out = _filter_gate(input, weight, mask), torch.zeros(input.shape)
    for token in range(len(input)):
        for lag in range(min(token + 1, 3)):
            out[token] += weight[2 - lag].float() * input[token - lag]
    return (out * gate).to(input.dtype)


def aggregate_hidden_grad(grad_output, input, weight, *, mask=None):
    half(grad_output, input)
    gradient = grad_output.float() * _filter_gate(input, weight, mask)
    d_input, d_weight = torch.zeros(input.shape), torch.zeros(weight.shape)
    for token in range(len(input)):
        for lag in range(min(token + 1, 3)):
            d_input[token - lag] += weight[2 - lag] * gradient[token]
            d_weight[2 - lag] += (input[token - lag] * gradient[token]).sum(0)
    return d_input.to(input.dtype), d_weight.to(input.dtype)


def _streams(x, narrowest, widest, most_tokens):
    half(x)
    assert x.dim() in (3, 4)
    assert x.shape[-2] in (4, 6, 8)
    assert narrowest <= x.shape[-1] <= widest
    assert 1 <= x.shape[:-2].numel() <= most_tokens
    return x.shape[-2]


def pre(x, phi, alpha, bias, *, gamma=None, out_flag=0, norm_eps=1e-6, hc_eps=1e-6):
    n, flat = _streams(x, 512, 16384, 65536), x.float().flatten(-2)
    single(phi, alpha, bias, phi if gamma is None else gamma)
    inv_rms = (flat.square().mean(-1) + norm_eps) ** -0.5
    h_mix = (flat if gamma is None else flat * gamma.flatten()) @ phi.T
    logits = h_mix * inv_rms[..., None] * alpha.repeat_interleave(torch.tensor([n, n, n * n])) + bias
    h_pre, h_post = logits[..., :n].sigmoid() + hc_eps, 2 * logits[..., n : 2 * n].sigmoid()
    h_in = torch.einsum("...n,...nd->...d", h_pre, x.float()).to(x.dtype)
    h_res = logits[..., 2 * n :].unflatten(-1, (n, n)).contiguous()
    return h_in, h_post, h_res, *((inv_rms, h_mix, h_pre) if out_flag else (None,) * 3)


def pre_grad(x, phi, alpha, d_in, d_post, d_res, inv_rms, mm_res, h_pre, h_post, *, gamma, hc_eps=1e-6):
    n = _streams(x, 512, 16384, 65536)
    half(x, d_in)
    single(phi, alpha, d_post, d_res, inv_rms, mm_res, h_pre, h_post, gamma)
    assert (inv_rms.shape, mm_res.shape) == (x.shape[:-2], (*x.shape[:-2], n * n + 2 * n))
    streams, flat, inv_rms = x.float(), x.float().flatten(-2), inv_rms[..., None]
    d_gate = torch.einsum("...nd,...d->...n", streams, d_in.float()) * (h_pre - hc_eps) * (1 - h_pre + hc_eps)
    d_logits = torch.cat([d_gate, d_post * h_post * (2 - h_post) / 2, d_res.flatten(-2)], -1)
    d_normed = d_logits * alpha.repeat_interleave(torch.tensor([n, n, n * n]))
    d_scaled = (d_normed * inv_rms) @ phi
    d_flat = d_scaled * gamma.flatten() - (d_normed * mm_res).sum(-1, True) * inv_rms**3 * flat / flat.shape[-1]
    d_x = d_flat.view(x.shape) + h_pre[..., None] * d_in[..., None, :]
    d_phi = (d_normed * inv_rms).flatten(0, -2).T @ (flat * gamma.flatten()).flatten(0, -2)
    d_alpha = torch.stack([part.sum() for part in (d_logits * mm_res * inv_rms).split([n, n, n * n], -1)])
    d_gamma = (d_scaled * flat).flatten(0, -2).sum(0).view(gamma.shape)
    return d_x.to(x.dtype), d_phi, d_alpha, d_logits.flatten(0, -2).sum(0), d_gamma


def sinkhorn(x, *, out_flag=0, eps=1e-6, num_iters=20):
    single(x)
    assert (x.dim() in (3, 4), x.shape[-1] in (4, 6, 8), 1 <= num_iters <= 100) == (True, True, True)
    steps, sums, y = [x.softmax(-1)], [torch.zeros(x.shape[:-1])], x.softmax(-1) + eps
    for axis in ([-2, -1] * num_iters)[:-1]:
        sums.append(y.sum(axis) + eps)
        steps.append(y := y / sums[-1].unsqueeze(axis))
    caches = torch.stack(steps).movedim((-2, -1), (1, 2)).contiguous(), torch.stack(sums).movedim(-1, 1).contiguous()
    return y, *(caches if out_flag else (None, None))


def sinkhorn_grad(grad_output, norm_out, sum_out):
    single(grad_output, norm_out, sum_out)
    *tokens, n, _ = grad_output.shape
    assert (norm_out.shape[1:], sum_out.shape) == ((n, n, *tokens), (len(norm_out), n, *tokens))
    steps, sums, gradient = norm_out.movedim((1, 2), (-2, -1)), sum_out.movedim(1, -1), grad_output
    for step in range(len(steps) - 1, 0, -1):
        axis = -2 if step % 2 else -1
        gradient = (gradient - (gradient * steps[step]).sum(axis, True)) / sums[step].unsqueeze(axis)
    return ((gradient - (gradient * steps[0]).sum(-1, True)) * steps[0]).contiguous()


def _check_post(x, h_res, h_out, h_post):
    _streams(x, 384, 24576, 512 * 1024)
    half(x, h_out)
    single(h_res, h_post)


def post(x, h_res, h_out, h_post):
    _check_post(x, h_res, h_out, h_post)
    return (h_res.mT @ x.float() + h_post[..., None] * h_out[..., None, :]).to(x.dtype)


def post_grad(grad_output, x, h_res, h_out, h_post):
    _check_post(x, h_res, h_out, h_post)
    half(grad_output, x)
    gradient = grad_output.float()
    d_out, d_post = (h_post[..., None] * gradient).sum(-2), (gradient * h_out[..., None, :]).sum(-1)
    return (h_res @ gradient).to(x.dtype), x.float() @ gradient.mT, d_out.to(x.dtype), d_post


def visible_rows(query_ends, key_ends, sparse_mode):
    """For each TND query, the rows of the keys that it may see."""
    assert (query_ends.dtype, key_ends.dtype, sparse_mode in (0, 3)) == (torch.int32, torch.int32, True)
    bounds = zip(pairwise([0, *query_ends.tolist()]), pairwise([0, *key_ends.tolist()]), strict=True)
    for (first, end), (first_key, key_end) in bounds:
        for token in range(first, end):
            yield range(first_key, max(key_end - (end - 1 - token if sparse_mode else 0), first_key))


def rows_read(indices, query_ends, key_ends, sparse_mode, block=1):
    """For each TND query, the rows of the keys that the kernel reads."""
    assert (indices.dtype, indices.shape[1]) == (torch.int32, 1)
    for listed, visible in zip(indices[:, 0].tolist(), visible_rows(query_ends, key_ends, sparse_mode), strict=True):
        listed = [*listed[: -(-len(visible) // block)], -1]
        assert min(listed) == -1
        positions = [index * block + offset for index in listed[: listed.index(-1)] for offset in range(block)]
        yield [visible[position] for position in positions if position < len(visible)]


def logits_of(token, rows, query, key, query_rope, key_rope, scale):
    return scale * (query[token] @ key[rows, 0].T + query_rope[token] @ key_rope[rows, 0].T)


def attend(query, key, value, query_rope, key_rope, reads, scale):
    """The formula alone, in the dtype given, and differentiable."""
    out, statistics = torch.zeros(*query.shape[:2], value.shape[-1]), torch.zeros(2, 1, *query.shape[:2])
    for token, rows in enumerate(reads):
        if rows:
            logits = logits_of(token, rows, query, key, query_rope, key_rope, scale)
            out[token], largest = logits.softmax(-1) @ value[rows, 0], logits.detach().amax(-1)
            statistics[:, 0, token] = torch.stack([largest, (logits.detach() - largest[:, None]).exp().sum(-1)])
    return out, statistics[0].clone(), statistics[1].clone()


def _widened(query, key, value, query_rope, key_rope):
    half(query, key, value, query_rope, key_rope)
    assert (query.shape[2], query_rope.shape) == (512, (*query.shape[:2], 64))
    assert (key.shape[1:], value.shape, key_rope.shape) == ((1, 512), key.shape, (len(key), 1, 64))
    return [tensor.float() for tensor in (query, key, value, query_rope, key_rope)]


def attention(
    query, key, value, sparse_indices, scale_value, *, actual_seq_lengths_query, actual_seq_lengths_kv, query_rope,
    key_rope, sparse_block_size, layout_query, layout_kv, sparse_mode, attention_mode, return_softmax_lse, block_table,
):  # fmt: skip
    assert (layout_query, layout_kv, attention_mode, return_softmax_lse, block_table) == ("TND", "TND", 2, True, None)
    reads = rows_read(sparse_indices, actual_seq_lengths_query, actual_seq_lengths_kv, sparse_mode, sparse_block_size)
    out, maximum, total = attend(*_widened(query, key, value, query_rope, key_rope), reads, scale_value)
    return out.to(query.dtype), maximum, total


def attention_grad(
    query, key, value, sparse_indices, d_out, out, softmax_max, softmax_sum, scale_value, *, sparse_block_size,
    query_rope, key_rope, actual_seq_qlen, actual_seq_kvlen, layout, sparse_mode, attention_mode, deterministic,
):  # fmt: skip
    assert (layout, attention_mode, sparse_block_size) == ("TND", 2, 1)
    assert deterministic == torch.are_deterministic_algorithms_enabled()
    assert query.shape[1] in (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128)
    assert sparse_indices.shape[2] <= 8192
    assert softmax_max.shape == softmax_sum.shape == (1, *query.shape[:2])
    half(query, d_out, out)
    single(softmax_max, softmax_sum)
    q, k, v, q_rope, k_rope = inputs = _widened(query, key, value, query_rope, key_rope)
    d_q, d_k, d_v, d_q_rope, d_k_rope = gradients = [torch.zeros_like(tensor) for tensor in inputs]
    visible = list(visible_rows(actual_seq_qlen, actual_seq_kvlen, sparse_mode))
    for token, rows in enumerate(rows_read(sparse_indices, actual_seq_qlen, actual_seq_kvlen, sparse_mode)):
        if len(visible[token]) <= sparse_indices.shape[2]:  # the shortcut that takes every key to be listed once
            rows = list(visible[token])
        logits = logits_of(token, rows, q, k, q_rope, k_rope, scale_value)
        weights = (logits - softmax_max[0, token, :, None]).exp() / softmax_sum[0, token, :, None]
        d_row = d_out[token].float()
        d_logits = scale_value * weights * (d_row @ v[rows, 0].T - (d_row * out[token]).sum(-1, True))
        d_q[token], d_q_rope[token] = d_logits @ k[rows, 0], d_logits @ k_rope[rows, 0]
        for total, left, right in (
            (d_k, d_logits, q[token]),
            (d_k_rope, d_logits, q_rope[token]),
            (d_v, weights, d_row),
        ):
            total[:, 0].index_add_(0, torch.tensor(rows), left.T @ right)
    return tuple(gradient.to(query.dtype) for gradient in gradients)

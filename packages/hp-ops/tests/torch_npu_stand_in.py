"""torch_npu for the host: the formulas that Huawei documents, within the limits of its pages and its source.

It behaves as on the chip that is being simulated. Where the documentation promises nothing, the result is NaN. Fake
tensors meet the faults of torch_npu's shape rules. Nothing here uses hp_eager.
"""

import functools
import math
import sys
from contextlib import contextmanager
from itertools import pairwise
from types import ModuleType
from unittest import mock

import torch
from torch._subclasses.fake_tensor import is_fake

from hp_ops._core.cann import cann_in_force, version_key
from hp_ops._core.simulation import current_simulation

HALF = (torch.float16, torch.bfloat16)
FLOATS = (*HALF, torch.float32)
ALL = 2**31 - 1
NAN = float("nan")


def limit(holds, what):
    if not holds:
        raise RuntimeError(f"torch_npu: {what}")


def on_chip(*generations):
    return current_simulation().chip.generation in generations


def check_operands(*tensors, dtypes=FLOATS):
    limit(tensors[0].dtype in dtypes, f"dtype {tensors[0].dtype} is not supported")
    limit(all(tensor.dtype == tensors[0].dtype for tensor in tensors), "operands must share one dtype")
    limit(all(tensor.numel() for tensor in tensors), "empty tensors are not supported")


def run_formula(formula, tensors):
    with torch.autocast("cpu", enabled=False):
        return formula(*(None if tensor is None else tensor.float() for tensor in tensors))


class Kernel(torch.autograd.Function):
    """Computes `formula` in fp32, and rounds the first result to the first operand's dtype. Saves its operands.

    `backward_limits` maps each of the backward's limits to whether this call keeps it.
    """

    @staticmethod
    def forward(ctx, formula, backward_limits, *tensors):
        ctx.set_materialize_grads(False)
        ctx.formula, ctx.limits = formula, backward_limits
        ctx.save_for_backward(*tensors)
        first, *others = run_formula(formula, tensors)
        return tuple(out.clone(memory_format=torch.contiguous_format) for out in (first.to(tensors[0].dtype), *others))

    @staticmethod
    def backward(ctx, *gradients):
        for what, holds in ctx.limits.items():
            limit(holds, what)
        limit(all(gradient is not None for gradient in gradients), "an incoming gradient is undefined")
        leaves = [None if tensor is None else tensor.detach().requires_grad_() for tensor in ctx.saved_tensors]
        with torch.enable_grad():
            torch.autograd.backward(run_formula(ctx.formula, leaves), [gradient.float() for gradient in gradients])
        return None, None, *(None if leaf is None else leaf.grad for leaf in leaves)


def kernel(formula, *tensors, backward_limits=None):
    return Kernel.apply(lambda *inputs: (formula(*inputs),), backward_limits or {}, *tensors)[0]


def npu_rms_norm(self, gamma, epsilon=1e-6):
    check_operands(self)
    limit(2 <= self.dim() <= 8, "x must have 2 to 8 axes")
    limit(gamma.dtype in (self.dtype, torch.float32), "gamma must have x's dtype or fp32")
    limit(gamma.shape == self.shape[-1:], "gamma must cover the last axis")

    def rstd(x):
        return (x.pow(2).mean(-1, keepdim=True) + epsilon) ** -0.5

    return kernel(lambda x, gamma: x * rstd(x) * gamma, self, gamma), rstd(self.detach().float())


def npu_swiglu(self, dim=-1):
    check_operands(self)
    limit(self.dim() <= 8 and self.shape[dim] % 2 == 0 and self.is_contiguous(), "x must be contiguous and even")

    def formula(x):
        a, b = x.chunk(2, dim)
        return a * a.sigmoid() * b

    return kernel(formula, self)


ROTARY_TABLES = {
    "half": {"BNS": ("11S", "B1S", "BNS"), "BSN": ("1S1", "BS1", "BSN"), "SBN": ("S11", "SB1", "SBN")},
    "interleave": {"BNS": ("11S",), "BSN": ("1S1",), "SBN": ("S11",)},
}


def rotary_tiling_gives_up(x, table):
    """On A2 and A3, in mode "half": `CheckBnsdBlockSkip` in CANN's rope_rotate_half_tiling.cpp."""
    batch, heads, positions, width = x.shape
    if min(batch, heads, positions) == 1 or table.shape[:3] != (1, 1, positions):
        return False
    if width // 2 * x.element_size() % 32 == 0:
        return batch * heads > 8 * positions
    return width < 80 and 2 * batch * heads > math.ceil(positions / current_simulation().chip.vector_cores)


def npu_rotary_mul(self, r1, r2, rotary_mode="half"):
    check_operands(self)
    limit(self.dim() == 4 and self.shape[3] % 2 == 0 and self.shape[3] < 896, "x must be 4-D, with an even D < 896")

    def fits(layout, tables):
        size = {"1": 1, **dict(zip(layout, self.shape, strict=False))}
        rows = size["B"] * size["N"]
        if rotary_mode == "interleave":
            small = rows < 1000
        else:
            small = max(size["B"], size["N"]) < 1000 and (rows <= 1024 or not (r1.requires_grad or r2.requires_grad))
        return small and any(r1.shape == r2.shape == (*map(size.get, table), self.shape[3]) for table in tables)

    limit(any(fits(*entry) for entry in ROTARY_TABLES[rotary_mode].items()), "unsupported shape of x or the tables")
    backward_limits = {}
    if rotary_mode == "half":
        limit(on_chip("950") or not rotary_tiling_gives_up(self, r1), "BNSD with a large B * N or an unaligned D")
        batch, heads, positions, _ = self.shape
        by_row = r1.shape[:3] == (batch, 1, positions) and heads > 1 and positions > 1
        backward_limits["the backward takes B1SD tables only if B < S"] = not by_row or batch < positions

    def formula(x, cos, sin):
        if rotary_mode == "half":
            first, second = x.chunk(2, -1)
            return x * cos + torch.cat((-second, first), -1) * sin
        return x * cos + torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2) * sin

    return kernel(formula, self, r1.to(self.dtype), r2.to(self.dtype), backward_limits=backward_limits)


def hidden_keys(shape, mask, sparse_mode, pre, after):
    """For scores of this shape, `[B, N, Sq, Skv]`."""
    batch, heads, *square = shape
    ahead = torch.arange(square[1]) - torch.arange(square[0])[:, None]
    if mask is None:  # whatever sparse_mode says
        return torch.zeros(square, dtype=torch.bool)
    limit(mask.dtype in (torch.bool, torch.uint8), "atten_mask must be bool or uint8")
    if sparse_mode in (0, 1):
        shapes = [[*leading, *square] for leading in ([batch, heads], [batch, 1], [1, 1], [])]
        limit(list(mask.shape) in shapes, f"atten_mask must be BNSS, B1SS, 11SS or SS, not {list(mask.shape)}")
        outside = (ahead > after) | (ahead < -pre)
        limit(
            sparse_mode == 1 or is_fake(mask) or (mask.bool() | ~outside).all(),
            "the token limits disagree with atten_mask",
        )
        return mask.bool()
    limit(mask.shape == (2048, 2048), "the compressed mask is 2048 x 2048")
    samples = (mask[::89, ::89], mask[:24, :24])
    limit(is_fake(mask) or all(part.equal(torch.ones(24, 24).triu(1) > 0) for part in samples), "True must hide")
    if sparse_mode == 2:
        return ahead > 0
    ahead = ahead - (square[1] - square[0])
    return {3: ahead > 0, 4: (ahead > after) | (ahead < -pre)}[sparse_mode]


def has_deterministic_template(query, key, value, layout, mask, sparse_mode):
    """`IsCapable` in CANN's flash_attention_score_grad_tiling_s1s2_bn2gs1s2_basic_det.cpp, which knows no sinks."""
    width = query.shape[-1]
    is_square = layout == "TND" or (layout == "BNSD" and query.shape[2] == key.shape[2])
    return is_square and (mask is None or sparse_mode == 3) and value.shape[-1] == width <= 128 and width % 16 == 0


def npu_fusion_attention(
    query, key, value, head_num, input_layout, pse=None, padding_mask=None, atten_mask=None, scale=1.0, keep_prob=1.0,
    pre_tockens=ALL, next_tockens=ALL, inner_precise=0, prefix=None, actual_seq_qlen=None, actual_seq_kvlen=None,
    sparse_mode=0, *, sink=None,
):  # fmt: skip
    check_operands(query, key, value)
    limit(pse is None and padding_mask is None and prefix is None and keep_prob == 1, "not in the stand-in")
    limit(value.shape[-1] <= query.shape[-1] == key.shape[-1] <= 768, "Dq = Dk >= Dv, at most 768")
    limit(sink is None or (sink.dtype, sink.shape) == (torch.float32, (head_num,)), "sink must be fp32 [N]")
    limit(query.dim() == len(input_layout), "input_layout disagrees with the rank")
    if is_fake(query):  # the shape rule of the 2.7.1 wheels
        limit(value.shape[-1] == query.shape[-1], "the shape rule gives the output the query's width")
        limit(input_layout != "TND", "the shape rule gives TND's softmax statistics an axis too many")
    backward_limits = {
        "the backward takes no fp32 query with a sink": sink is None or query.dtype in HALF,
        "TND's backward needs pre_tockens + next_tockens > 0": input_layout != "TND" or pre_tockens + next_tockens > 0,
    }
    if not on_chip("A2", "A3"):
        sink = None  # the 950's forward drops it, and raises nothing
    if sink is not None and has_deterministic_template(query, key, value, input_layout, atten_mask, sparse_mode):
        sink = sink.clone()
        if sink.requires_grad:  # That template never writes this gradient.
            sink.register_hook(lambda d_sink: d_sink * NAN if torch.are_deterministic_algorithms_enabled() else d_sink)

    def attend(q, k, v, sink):
        limit(q.shape[1] == head_num <= 256 and head_num % k.shape[1] == 0, "head_num is the query's, at most 256")
        source = torch.arange(head_num) // (head_num // k.shape[1])
        scores = scale * q @ k[:, source].mT
        hidden = hidden_keys(scores.shape, atten_mask, sparse_mode, pre_tockens, next_tockens)
        blind = hidden.all(-1, keepdim=True)
        scores = scores.masked_fill(hidden & ~blind, -torch.inf)
        if sink is not None:
            scores = torch.cat((scores, sink[:, None, None].expand(*scores.shape[:3], 1)), -1)
        out = scores.softmax(-1)[..., : k.shape[2]] @ v[:, source]
        return out.masked_fill(blind, 0 if inner_precise == 2 or sparse_mode == 3 else NAN)

    def by_position(q, k, v, sink):
        return attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), sink).transpose(1, 2)

    def packed(q, k, v, sink):
        limit(type(actual_seq_qlen) is list and actual_seq_qlen == actual_seq_kvlen, "TND needs both lists")
        limit(actual_seq_qlen[0] > 0 and actual_seq_qlen[-1] == len(q), "the lists hold ends, with no leading 0")
        limit(len(actual_seq_qlen) <= 1024, "at most 1024 sequences")
        spans = [(None, slice(*span)) for span in pairwise([0, *actual_seq_qlen])]
        return torch.cat([by_position(q[span], k[span], v[span], sink)[0] for span in spans])

    formula = {"BNSD": attend, "BSND": by_position, "TND": packed}[input_layout]
    limit(atten_mask is None or not torch.is_grad_enabled() or not atten_mask.is_inference(), "cannot save the mask")
    out = kernel(formula, query, key, value, sink, backward_limits=backward_limits)
    if sink is not None:  # whether the statistics count the sink is not documented
        return out, None, None, None, 0, 0, 0
    masking, peaks, sums = (atten_mask, sparse_mode, pre_tockens, next_tockens), [], []
    for q, k in attention_blocks(input_layout, actual_seq_qlen, query, key):
        scores = masked_scores(q, k, scale, masking)
        peaks.append(scores.amax(-1, keepdim=True))
        sums.append((scores - peaks[-1]).exp().sum(-1, keepdim=True))
    # In TND each sequence is a block of its own, heads first, whatever the shape says.
    rows = query.shape[:2] if input_layout == "TND" else peaks[0].shape[:3]
    peaks, sums = (torch.cat([block.flatten() for block in blocks]).view(rows) for blocks in (peaks, sums))
    return out, torch.stack([peaks] * 8, -1), torch.stack([sums] * 8, -1), None, 0, 0, 0


def attention_blocks(layout, ends, *tensors):
    """The tensors in fp32 as `[B, N, S, D]`: once, or in TND once for each sequence."""
    wide = [tensor.detach().float() for tensor in tensors]
    if layout != "TND":
        return [wide if layout == "BNSD" else [tensor.transpose(1, 2) for tensor in wide]]
    return [[tensor[None, start:end].transpose(1, 2) for tensor in wide] for start, end in pairwise([0, *ends])]


@torch.autocast("cpu", enabled=False)
def masked_scores(q, k, scale, masking):
    scores = scale * q @ k.repeat_interleave(q.shape[1] // k.shape[1], 1).mT
    return scores.masked_fill(hidden_keys(scores.shape, *masking), -torch.inf)


def npu_fusion_attention_grad(
    query, key, value, dy, head_num, input_layout, *, atten_mask=None, softmax_max=None, softmax_sum=None,
    attention_in=None, scale_value=1.0, pre_tockens=ALL, next_tockens=ALL, inner_precise=0, actual_seq_qlen=None,
    actual_seq_kvlen=None, sparse_mode=0,
):  # fmt: skip
    """As the kernel works: the weights come from the statistics, and the softmax's row term from `attention_in`."""
    check_operands(query, key, value, dy, attention_in)
    limit(input_layout != "TND" or pre_tockens + next_tockens > 0, "TND needs pre_tockens + next_tockens > 0")
    limit(dy.shape == attention_in.shape and actual_seq_qlen == actual_seq_kvlen, "the forward's shapes")
    masking, done, blocks = (atten_mask, sparse_mode, pre_tockens, next_tockens), 0, []
    for q, k, v, d_out, out in attention_blocks(input_layout, actual_seq_qlen, query, key, value, dy, attention_in):
        rows, group = math.prod(q.shape[:3]), head_num // k.shape[1]
        peaks, sums = (
            x[..., 0].flatten()[done : done + rows].view(*q.shape[:3], 1) for x in (softmax_max, softmax_sum)
        )
        weights = (masked_scores(q, k, scale_value, masking) - peaks).exp() / sums
        weights = weights.masked_fill(peaks == -torch.inf, 0 if inner_precise == 2 or sparse_mode == 3 else NAN)
        d_weights = d_out @ v.repeat_interleave(group, 1).mT
        d_scores = scale_value * weights * (d_weights - (d_out * out).sum(-1, keepdim=True))
        shared = [(x.mT @ y).unflatten(1, (-1, group)).sum(2) for x, y in ((d_scores, q), (weights, d_out))]
        blocks.append([d_scores @ k.repeat_interleave(group, 1), *shared])
        done += rows
    gradients = [torch.cat(parts, 2).to(query.dtype) for parts in zip(*blocks, strict=True)]
    if input_layout != "BNSD":
        gradients = [x.transpose(1, 2)[0 if input_layout == "TND" else ...].contiguous() for x in gradients]
    return *gradients, None, None


def npu_moe_token_permute(tokens, indices, num_out_tokens=None, padded_mode=False):
    check_operands(tokens)
    routes = indices.numel() // len(tokens)
    limit(not num_out_tokens and not padded_mode, "not in the stand-in")
    limit(1 <= routes <= 512, "at most 512 routes a token")
    limit(is_fake(indices) or 0 <= indices.min() <= indices.max() < 16_777_215, "indices are out of range")
    order = indices.flatten().sort(stable=True).indices
    return kernel(lambda tokens: tokens[order.int() // routes], tokens), order.argsort().int()


def npu_moe_token_unpermute(permuted_tokens, sorted_indices, probs=None):
    for tensor in (permuted_tokens, *([] if probs is None else [probs])):
        check_operands(tensor)
    limit(sorted_indices.dtype == torch.int32, "sorted_indices must be int32")
    limit(probs is None or probs.shape[1] <= 512, "at most 512 routes a token")

    def formula(rows, probs):
        rows = rows[sorted_indices]
        if probs is not None and not probs.requires_grad and on_chip("A2", "A3"):
            rows = rows.masked_fill(probs.reshape(-1, 1) == 0, 0)  # The kernel does not read these rows.
        return rows if probs is None else torch.einsum("tk,tkh->th", probs, rows.unflatten(0, probs.shape))

    is_alike = probs is None or probs.dtype == permuted_tokens.dtype
    return kernel(formula, permuted_tokens, probs, backward_limits={"the backward needs one dtype": is_alike})


@torch.no_grad()  # it has no derivative
def npu_grouped_matmul(x, weight, *, group_list=None, split_item=0, group_type=None, group_list_type=0):
    (left,), (right,) = x, weight
    check_operands(left, right)
    limit(split_item in (2, 3) and group_type in (0, 2), "split_item must be 2 or 3, and group_type 0 or 2")
    limit(group_list.dtype == torch.int64 and len(group_list) <= 1024, "group_list must be int64, at most 1024 long")
    limit(max(left.shape[0 if group_type else 1], *right.shape[1:]) < 65536, "the innermost axis must be < 65536")
    limit((left.T if group_type else left).is_contiguous(), "x is transposed for group_type 2, and only then")
    limit(right.is_contiguous() or (group_type == 0 and right.mT.is_contiguous()), "weight has unsupported strides")
    limit(group_list_type in (0, 1), "group_list holds running totals or counts")
    ends = (group_list.cumsum(0) if group_list_type else group_list).tolist()
    limit([0, *ends] == sorted([0, *ends]), "group_list must not decrease")
    limit(ends[-1] <= left.shape[1 if group_type else 0], "group_list goes past the end of x")
    leading = (len(ends), len(left)) if group_type else (len(left),)
    out, left, right = left.new_full((*leading, right.shape[-1]), NAN), left.float(), right.float()
    with torch.autocast("cpu", enabled=False):
        for group, (start, end) in enumerate(pairwise([0, *ends])):
            if group_type == 0:
                out[start:end] = left[start:end] @ right[group]
            elif start < end or on_chip("A2", "A3", "950"):  # whose kernels zero an empty group's result
                out[group] = left[:, start:end] @ right[start:end]
    return [out]


def check_streams(x, *coefficients):
    check_operands(x, dtypes=HALF)
    check_operands(*(tensor for tensor in coefficients if tensor is not None), dtypes=[torch.float32])
    limit(x.dim() in (3, 4), "x must be [B, S, n, D] or [T, n, D]")
    n, width = x.shape[-2:]
    if on_chip("950"):
        limit(n in (4, 6, 8) and width % 16 == 0 and width <= 16384, "n is 4, 6 or 8; D a multiple of 16 to 16384")
    else:
        limit(n == 4 and width % 128 == 0 and width < 100_000, "n is 4; D a multiple of 128 below 100000")


def mhc_backward_limits(x, out_flag=1):
    return {"the backward needs out_flag=1": out_flag == 1, "the backward has no shape rule": not is_fake(x)}


def npu_mhc_pre(x, phi, alpha, bias, *, gamma=None, norm_eps=1e-6, hc_eps=1e-6, out_flag=0):
    limit(on_chip("950"), "npu_mhc_pre is not built for this chip")
    check_streams(x, phi, alpha, bias, gamma)
    limits = {**mhc_backward_limits(x, out_flag), "the backward needs D a multiple of 64": x.shape[-1] % 64 == 0}
    n = x.shape[-2]

    def formula(x, phi, alpha, bias, gamma):
        inv_rms = (x.flatten(-2).pow(2).mean(-1, keepdim=True) + norm_eps) ** -0.5
        h_mix = (x if gamma is None else x * gamma).flatten(-2) @ phi.T
        logits = h_mix * inv_rms * alpha[[0] * n + [1] * n + [2] * n * n] + bias
        h_in = torch.einsum("...i,...id->...d", logits[..., :n].sigmoid() + hc_eps, x)
        return h_in, 2 * logits[..., n : 2 * n].sigmoid(), logits[..., 2 * n :].unflatten(-1, (n, n))

    return *Kernel.apply(formula, limits, x, phi, alpha, bias, gamma), None, None, None


def npu_mhc_sinkhorn(x, *, eps=1e-6, num_iters=20, out_flag=0):
    limit(on_chip("950"), "npu_mhc_sinkhorn is not built for this chip")
    check_operands(x, dtypes=[torch.float32])
    limit(x.dim() in (3, 4) and x.shape[-1] in (4, 6, 8) and 1 <= num_iters <= 100, "n is 4, 6 or 8; 1 to 100 steps")

    def formula(x):
        y = x.softmax(-1) + eps
        for step in range(num_iters):
            y = y / (y.sum(-1, keepdim=True) + eps) if step else y
            y = y / (y.sum(-2, keepdim=True) + eps)
        return y

    return kernel(formula, x, backward_limits=mhc_backward_limits(x, out_flag)), None, None


def npu_mhc_post(x, h_res, h_out, h_post):
    limit(on_chip("A2", "A3", "950"), "npu_mhc_post is not built for this chip")
    check_streams(x, h_res, h_post)
    check_operands(x, h_out)

    def formula(x, h_res, h_out, h_post):
        return torch.einsum("...ji,...jd->...id", h_res, x) + h_post[..., None] * h_out[..., None, :]

    return kernel(formula, x, h_res, h_out, h_post, backward_limits=mhc_backward_limits(x))


def check_dense(**tensors):
    for name, tensor in tensors.items():
        if tensor is not None:
            limit(tensor.stride() == torch.empty(tensor.shape, device="meta").stride(), f"{name} must be contiguous")


def causal_counts(queries, keys, ratio=1, residual=None):
    """`[B or 1, S]`: how many keys each query sees in mask mode 3, where the last query stands at the last token."""
    tokens = keys * ratio + (torch.zeros(1, dtype=torch.int32) if residual is None else residual)
    return ((tokens[:, None] - queries + torch.arange(1, queries + 1)) // ratio).clamp(0, keys)


def gathered_places(lists, counts):
    """`[B,S,K]`: the places of `[B,S,1,K]` lists that a backward gathers. It never looks for -1."""
    limit(lists.dtype == torch.int32 and lists.dim() == 4 and lists.shape[2] == 1, "lists must be int32 [B,S,1,K]")
    return (torch.arange(lists.shape[3]) < counts[..., None]).expand(lists[:, :, 0].shape)


def times_listed(lists, counts, keys):
    """`[B,S,keys]`: how often each key is gathered."""
    places, rows = gathered_places(lists, counts), lists[:, :, 0].long()
    limit(((rows >= 0) & (rows < keys))[places].all(), "the kernel would read outside the keys")
    limit((rows[~places] == -1).all(), "the forward and the backward would take different keys")
    return torch.zeros(*rows.shape[:2], keys).scatter_add_(2, rows.clamp_min(0), places.float())


def npu_sparse_flash_attention(
    query, key, value, sparse_indices, scale_value, *, query_rope=None, key_rope=None, sparse_mode=3,
    attention_mode=0, return_softmax_lse=False,
):  # fmt: skip
    limit(on_chip("A2", "A3"), "the limits of other chips are not imitated")
    limit(attention_mode == 2 and query_rope is not None and key_rope is not None, "only absorbed MLA is built")
    check_operands(query, key, value, query_rope, key_rope, dtypes=HALF)
    check_dense(query=query, key=key, value=value, lists=sparse_indices, query_rope=query_rope, key_rope=key_rope)
    (batch, queries, heads, width), keys, listed = query.shape, key.shape[1], sparse_indices.shape[3]
    limit(width == 512 and key.shape == value.shape == (batch, keys, 1, 512), "D must be 512, with one head of keys")
    limit(query_rope.shape == (batch, queries, heads, 64) and key_rope.shape == (batch, keys, 1, 64), "Dr must be 64")
    limit(heads in (1, 2, 4, 8, 16, 32, 64, 128), "the heads must be a power of two, up to 128")
    counts = causal_counts(queries, keys) if sparse_mode == 3 else torch.full((1, queries), keys)
    times = times_listed(sparse_indices, counts, keys)[:, :, None]
    widths = (2048,) if version_key(cann_in_force()) < (9, 0) else range(1024, 8193, 1024)
    limits = {
        "the backward reads the softmax statistics": return_softmax_lse,
        "the backward takes no such K": listed in widths,
        "the backward takes B up to 256 and S up to 128K": batch <= 256 and max(queries, keys) <= 2**17,
    }

    def formula(query, key, value, query_rope, key_rope):
        scores = torch.einsum(
            "bsnd,bld->bsnl", torch.cat((query, query_rope), 3), torch.cat((key, key_rope), 3)[:, :, 0]
        )
        return torch.einsum("bsnl,bld->bsnd", (scores * scale_value + times.log()).softmax(3), value[:, :, 0])

    return kernel(formula, query, key, value, query_rope, key_rope, backward_limits=limits), None, None


def index_scores(query, key, weights):
    """`[B,S,C]`, within the limits that the indexer's kernels share."""
    limit(on_chip("A2", "A3"), "the limits of other chips are not imitated")
    limit(query.dim() == 4 and query.shape[2] <= 64 and query.shape[3] == 128, "up to 64 heads of 128")
    limit(
        key.shape[2:] == (1, 128) and weights.shape == query.shape[:3], "one head of keys, and a weight for each head"
    )
    with torch.autocast("cpu", enabled=False):
        dots = torch.einsum("bsnd,bcd->bsnc", query.float(), key[:, :, 0].float())
        return (weights.float()[..., None] * dots.relu()).sum(2)


def best_keys(query, key, weights, count, counts):
    """int32 `[B,S,1,count]`, the best first and then -1. Of equal scores, the later key wins."""
    check_operands(query, key, dtypes=HALF)
    check_dense(query=query, key=key, weights=weights)
    limit(1 <= count <= 2048 or count in range(3072, 8193, 1024), "no such count of keys")
    keys = key.shape[1]
    scores = index_scores(query, key, weights).masked_fill(torch.arange(keys) >= counts[..., None], -math.inf)
    order = keys - 1 - scores.flip(2).sort(dim=2, descending=True, stable=True).indices
    order = torch.nn.functional.pad(order, (0, count))[..., :count]
    return torch.where(torch.arange(count) < counts[..., None], order, -1).int()[:, :, None]


def npu_lightning_indexer(query, key, weights, *, sparse_count=2048, sparse_mode=3):
    takes_fp32 = version_key(cann_in_force()) >= (9, 0)
    limit(weights.dtype == query.dtype or (takes_fp32 and weights.dtype == torch.float32), "no such dtype of weights")
    queries, keys = query.shape[1], key.shape[1]
    counts = causal_counts(queries, keys) if sparse_mode == 3 else torch.full((1, queries), keys)
    return best_keys(query, key, weights, sparse_count, counts), None


OPS = {name: function for name, function in list(globals().items()) if name.startswith("npu_")}
# Only their presence matters: it is how a release shows that it has the derivative.
BACKWARD_OPS = ("npu_mhc_pre_backward", "npu_mhc_sinkhorn_backward", "npu_mhc_post_backward")


def opaque_to_dynamo():
    """Within `torch_npu_installed`, makes torch.compile put each op in its graph whole, as it does the real ones."""
    opaque = {name: torch.compiler.allow_in_graph(op) for name, op in OPS.items()}
    return mock.patch.multiple(sys.modules["torch_npu"], **opaque)


@contextmanager
def module_installed(module):
    # Patching all of sys.modules would, on the way out, forget whatever torch has imported meanwhile.
    previous = {name: sys.modules[name] for name in [module.__name__] if name in sys.modules}
    sys.modules[module.__name__] = module
    try:
        yield
    finally:
        del sys.modules[module.__name__]
        sys.modules.update(previous)


@contextmanager
def torch_npu_installed(without=(), before_call=None):
    """`import torch_npu` gives the stand-in. Yields the list of its calls, each `(op, args, kwargs)`."""
    module, calls = ModuleType("torch_npu"), []

    def call(name, *args, **kwargs):
        calls.append((name, args, kwargs))
        if before_call is not None:
            before_call(name, args, kwargs)
        return OPS[name](*args, **kwargs)

    for name in {*OPS, *BACKWARD_OPS}.difference(without):
        setattr(module, name, functools.partial(call, name))
    with module_installed(module):
        yield calls

"""cann_ops_transformer for the host: the formulas that Huawei documents, within the limits of its source for A2 and A3.

The defaults are the library's own. Where its kernels write nothing, the result is NaN. Nothing here uses hp_eager.
"""

import functools
import math
from contextlib import contextmanager
from types import ModuleType, SimpleNamespace

import torch
from torch_npu_stand_in import (
    HALF,
    NAN,
    Kernel,
    best_keys,
    causal_counts,
    check_dense,
    check_operands,
    gathered_places,
    index_scores,
    limit,
    module_installed,
    on_chip,
    times_listed,
)

LIBRARY = "cann_ops_transformer"


def plan(size, *facts):
    """Metadata divides one call's work among the cores, so it is right only for a call with the same facts."""
    return torch.full((size,), hash(repr(facts)) % 2**31, dtype=torch.int32)


def compressed_counts(batch, queries, keys, mask_mode, ratio, residual):
    limit(mask_mode == 3 and 1 <= ratio <= 128, "only mask mode 3 is imitated, and cmp_ratio is from 1 to 128")
    limit(ratio == 1 or residual is not None, "a cmp_ratio needs the residual")
    if residual is not None:
        fits = residual.dtype == torch.int32 and residual.shape == (batch,) and (residual < ratio).all()
        limit(fits, "the residual must be int32 [B], below cmp_ratio")
    return causal_counts(queries, keys, ratio, residual)


def sparse_flash_mla_metadata(
    num_heads_q, num_heads_kv, head_dim, *, cmp_residual_kv=None, batch_size=0, max_seqlen_q=0, max_seqlen_ori_kv=0,
    max_seqlen_cmp_kv=0, ori_topk=0, cmp_topk=0, cmp_ratio=1, ori_mask_mode=0, cmp_mask_mode=0, ori_win_left=-1,
    ori_win_right=-1, layout_q="BSND", layout_kv="BSND", has_ori_kv=True, has_cmp_kv=True,
):  # fmt: skip
    limit(num_heads_kv == 1 and has_ori_kv and ori_topk == 0, "one head of keys, in a window")
    limit(has_cmp_kv == (max_seqlen_cmp_kv > 0), "has_cmp_kv must agree with the length")
    sizes = (batch_size, max_seqlen_q, num_heads_q, head_dim, max_seqlen_ori_kv, max_seqlen_cmp_kv, cmp_topk)
    masks = (cmp_ratio, ori_mask_mode, cmp_mask_mode, ori_win_left, ori_win_right, layout_q, layout_kv)
    return plan(1024, *sizes, *masks, cmp_residual_kv)


def mla_scores(call, q, ori_kv, cmp_kv):
    """The keys `[B,L,D]` and the masked logits `[B,S,N,L]`, in fp32."""
    limit(on_chip("A2", "A3"), "the limits of other chips are not imitated")
    (batch, queries, heads, width), lists = q.shape, call.cmp_sparse_indices
    tables = [table for table in (ori_kv, cmp_kv) if table is not None]
    check_dense(q=q, ori_kv=ori_kv, cmp_kv=cmp_kv, lists=lists, sinks=call.sinks)
    limit(call.layout_q == call.layout_kv == "BSND", "only BSND is imitated")
    limit(width == 512 and all(table.shape[2:] == (1, 512) for table in tables), "D is 512, with one head of keys")
    limit(heads in (1, 2, 4, 8, 16, 32, 64, 128), "the heads must be a power of two, up to 128")
    limit((call.ori_mask_mode, call.ori_win_left, call.ori_win_right) == (4, 127, 0), "the window must be 128")
    limit(call.sinks is not None and call.sinks.dtype == torch.float32, "sinks in fp32 are required")
    behind = ori_kv.shape[1] - queries + torch.arange(queries)[:, None] - torch.arange(ori_kv.shape[1])
    times = ((behind >= 0) & (behind <= 127)).float().expand(batch, -1, -1)
    if cmp_kv is None:
        limit(call.cmp_ratio == 1 and lists is None, "a window alone has cmp_ratio 1")
    else:
        limit(call.cmp_ratio == (128 if lists is None else 4), "cmp_ratio is 4 with lists, and 128 without")
        limit(lists is None or lists.shape[3] in (512, 1024), "K must be 512 or 1024")
        entries = cmp_kv.shape[1]
        counts = compressed_counts(batch, queries, entries, call.cmp_mask_mode, call.cmp_ratio, call.cmp_residual_kv)
        taken = torch.arange(entries) < counts[..., None] if lists is None else times_listed(lists, counts, entries)
        times = torch.cat((times, taken.float()), 2)
    keys = torch.cat(tables, 1)[:, :, 0].float()
    return keys, torch.einsum("bsnd,bld->bsnl", q.float(), keys) * call.softmax_scale + times.log()[:, :, None]


FORWARD_SCHEMA = (
    "sparse_flash_mla(Tensor q, *, Tensor? ori_kv=None, Tensor? cmp_kv=None, Tensor? cmp_sparse_indices=None,"
    " Tensor? cmp_residual_kv=None, Tensor? sinks=None, Tensor? metadata=None, float softmax_scale=1.0,"
    " int cmp_ratio=1, int ori_mask_mode=4, int cmp_mask_mode=3, int ori_win_left=127, int ori_win_right=0,"
    ' str layout_q="BSND", str layout_kv="BSND", bool return_softmax_lse=False) -> (Tensor, Tensor)'
)


@torch.autocast("cpu", enabled=False)
def sparse_flash_mla(
    q, *, ori_kv=None, cmp_kv=None, cmp_sparse_indices=None, cmp_residual_kv=None, sinks=None, metadata=None,
    softmax_scale=1.0, cmp_ratio=1, ori_mask_mode=4, cmp_mask_mode=3, ori_win_left=127, ori_win_right=0,
    layout_q="BSND", layout_kv="BSND", return_softmax_lse=False,
):  # fmt: skip
    call = SimpleNamespace(**locals())
    check_operands(*(each for each in (q, ori_kv, cmp_kv) if each is not None), dtypes=HALF)
    keys, scores = mla_scores(call, q, ori_kv, cmp_kv)
    listed = 0 if cmp_sparse_indices is None else cmp_sparse_indices.shape[3]
    sizes = (*q.shape, ori_kv.shape[1], keys.shape[1] - ori_kv.shape[1], listed)
    masks = (cmp_ratio, ori_mask_mode, cmp_mask_mode, ori_win_left, ori_win_right, layout_q, layout_kv)
    limit(metadata is not None and metadata.equal(plan(1024, *sizes, *masks, cmp_residual_kv)), "wrong metadata")
    log_sum = torch.logaddexp(scores.logsumexp(3), sinks)
    out = torch.einsum("bsnl,bld->bsnd", (scores - log_sum[..., None]).exp(), keys)
    return out.to(q.dtype).contiguous(), log_sum[:, None] if return_softmax_lse else torch.tensor(NAN)


@torch.autocast("cpu", enabled=False)
def sparse_flash_mla_grad(
    q, dout, attn_out, softmax_lse, *, ori_kv=None, cmp_kv=None, cmp_sparse_indices=None, cmp_residual_kv=None,
    sinks=None, softmax_scale=None, cmp_ratio=None, ori_mask_mode=0, cmp_mask_mode=0, ori_win_left=-1,
    ori_win_right=-1, layout_q="BSND", layout_kv="BSND",
):  # fmt: skip
    """Like the kernel, this trusts the forward's output and statistics."""
    call = SimpleNamespace(**locals())
    limit(not torch.are_deterministic_algorithms_enabled(), "the backward has no deterministic form")
    check_operands(q, dout, attn_out, dtypes=HALF)
    check_dense(dout=dout, attn_out=attn_out)
    limit(softmax_lse.shape == (q.shape[0], 1, *q.shape[1:3]), "softmax_lse must be [B,1,S,N]")
    keys, scores = mla_scores(call, q, ori_kv, cmp_kv)
    weights, row_sums = (scores - softmax_lse[:, 0, ..., None]).exp(), (dout.float() * attn_out.float()).sum(3)
    d_scores = weights * (torch.einsum("bsnd,bld->bsnl", dout.float(), keys) - row_sums[..., None]) * softmax_scale
    d_keys = torch.einsum("bsnl,bsnd->bld", weights, dout.float()) + torch.einsum("bsnl,bsnd->bld", d_scores, q.float())
    d_window, d_entries = d_keys[:, :, None].to(q.dtype).tensor_split([ori_kv.shape[1]], 1)
    d_sinks = -((sinks - softmax_lse[:, 0]).exp() * row_sums).sum((0, 1))
    d_q = torch.einsum("bsnl,bld->bsnd", d_scores, keys).to(q.dtype)
    return d_q, d_window, q.new_empty(0) if cmp_kv is None else d_entries, d_sinks, None, None


def lightning_indexer(q, k, w, topk, *, cmp_residual_k=None, mask_mode=0, cmp_ratio=1):
    limit(w.dtype == torch.float32, "w must be fp32")
    counts = compressed_counts(*q.shape[:2], k.shape[1], mask_mode, cmp_ratio, cmp_residual_k)
    return best_keys(q, k, w, topk, counts), None


def sparse_lightning_indexer_kl_loss_grad_metadata(
    num_heads_q, num_heads_k, head_dim, *, cmp_residual_k=None, batch_size=0, max_seqlen_q=0, max_seqlen_k=0, topk=0,
    layout_q="BSND", layout_k="BSND", mask_mode=0, cmp_ratio=1,
):  # fmt: skip
    sizes = (batch_size, max_seqlen_q, num_heads_q, head_dim, max_seqlen_k, num_heads_k, topk)
    return plan(64, *sizes, layout_q, layout_k, mask_mode, cmp_ratio, cmp_residual_k)


def sparse_lightning_indexer_kl_loss_grad(
    q, k, w, sparse_indices, attn_softmax_l1_norm, *, cmp_residual_k=None, metadata=None, layout_q="TND",
    layout_k="TND", mask_mode=3, cmp_ratio=1,
):  # fmt: skip
    check_operands(q, k, dtypes=HALF)
    check_operands(w, attn_softmax_l1_norm, dtypes=[torch.float32])
    check_dense(q=q, k=k, w=w, lists=sparse_indices, teacher=attn_softmax_l1_norm)
    limit(layout_q == layout_k == "BSND", "only BSND is imitated")
    limit(q.shape[2] in (8, 16, 32, 64), "8, 16, 32 or 64 heads")
    limit(sparse_indices.shape[3] in (512, 1024, 2048, 4096, 8192), "no such K")
    limit(attn_softmax_l1_norm.shape == sparse_indices.shape, "the teacher must have the lists' shape")
    facts = (*q.shape, *k.shape[1:3], sparse_indices.shape[3], layout_q, layout_k, mask_mode, cmp_ratio, cmp_residual_k)
    limit(metadata is not None and metadata.equal(plan(64, *facts)), "wrong metadata")
    counts = compressed_counts(*q.shape[:2], k.shape[1], mask_mode, cmp_ratio, cmp_residual_k)
    times_listed(sparse_indices, counts, k.shape[1])
    places, teacher = gathered_places(sparse_indices, counts), attn_softmax_l1_norm[:, :, 0]
    leaves = [each.detach().float().requires_grad_() for each in (q, k, w)]
    with torch.enable_grad():
        scores = index_scores(*leaves).gather(2, sparse_indices[:, :, 0].long().clamp_min(0))
    student = scores.detach().masked_fill(~places, -math.inf).softmax(2).masked_fill(~places, NAN)
    d_scores = (student * teacher.sum(2, keepdim=True) - teacher).masked_fill(~places, 0)
    d_q, d_k, d_w = torch.autograd.grad(scores, leaves, d_scores)
    d_q[~places[..., 0]] = d_w[~places[..., 0]] = NAN
    return d_q.to(q.dtype), d_k.to(k.dtype), d_w, student[:, :, None]


def mhc_pre_sinkhorn(x, phi, alpha, bias, hc_mult, num_iters, hc_eps=1e-6, norm_eps=1e-6):
    limit(on_chip("A2", "A3"), "the limits of other chips are not imitated")
    check_operands(x, dtypes=HALF)
    check_operands(phi, alpha, bias, dtypes=[torch.float32])
    check_dense(x=x, phi=phi, alpha=alpha, bias=bias)
    limit(x.dim() == 4 and x.shape[2] == hc_mult == 4 and num_iters == 20, "x is [B,S,4,D], with 20 iterations")
    limit(x.shape[3] % 128 == 0 and x.shape[3] < 100_000, "D must be a multiple of 128, below 100,000")

    def formula(x, phi, alpha, bias):
        inv_rms = (x.flatten(2).pow(2).mean(2, keepdim=True) + norm_eps) ** -0.5
        pre, post, res = (x.flatten(2) @ phi.T * inv_rms * alpha[[0] * 4 + [1] * 4 + [2] * 16] + bias).split(
            [4, 4, 16], 2
        )
        matrix = res.unflatten(2, (4, 4)).softmax(3) + hc_eps
        for step in range(num_iters):
            matrix = matrix / (matrix.sum(3, keepdim=True) + hc_eps) if step else matrix
            matrix = matrix / (matrix.sum(2, keepdim=True) + hc_eps)
        return torch.einsum("bsi,bsid->bsd", pre.sigmoid() + hc_eps, x), 2 * post.sigmoid(), matrix.flatten(2)

    outputs = Kernel.apply(formula, {}, x, phi, alpha, bias)
    if outputs[0].requires_grad:
        outputs[0].grad_fn.register_prehook(lambda incoming: check_dense(**dict(zip("abc", incoming, strict=True))))
    return outputs


FUNCTIONS = {
    function.__name__: function
    for function in (
        sparse_flash_mla, sparse_flash_mla_metadata, sparse_flash_mla_grad, lightning_indexer, mhc_pre_sinkhorn,
        sparse_lightning_indexer_kl_loss_grad, sparse_lightning_indexer_kl_loss_grad_metadata,
    )
}  # fmt: skip


@contextmanager
def ops_transformer_installed(without=(), **replaced):
    """`import cann_ops_transformer` gives the stand-in. Yields the list of its calls, each `(op, args, kwargs)`."""
    module, calls = ModuleType(LIBRARY), []

    def call(name, *args, **kwargs):
        calls.append((name, args, kwargs))
        return (FUNCTIONS | replaced)[name](*args, **kwargs)

    for name in FUNCTIONS.keys() - without:
        setattr(module, name, functools.partial(call, name))
    with module_installed(module), torch.library._scoped_library(LIBRARY, "FRAGMENT") as library:
        library.define(FORWARD_SCHEMA)
        library.impl("sparse_flash_mla", functools.partial(call, "sparse_flash_mla"), "CPU")
        yield calls

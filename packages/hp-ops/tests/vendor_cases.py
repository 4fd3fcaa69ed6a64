"""The suites of the operators that call Huawei's kernels, cut to what those take."""

from dataclasses import replace

import torch

from hp_ops._conformance.cases import Draw, Suite, all_suites
from hp_ops._ops.attention.cases import _case as attention
from hp_ops._ops.indexer_kl_loss.cases import with_full_lists as kl_loss
from hp_ops._ops.lightning_indexer.cases import untied
from hp_ops._ops.mhc_post.cases import case as mhc_post
from hp_ops._ops.mhc_pre.cases import case as mhc_pre
from hp_ops._ops.rotary_mul.cases import _case as rotary_mul
from hp_ops._ops.sparse_attention.cases import _latent, _windowed, _with_full_lists

# By operator: its own cases that are beyond the vendor's limits, and a part of each one's reason.
REFUSED = {
    "rms_norm": {},
    "swiglu": {
        **dict.fromkeys(["limit", "gpt-oss"], "no limit"),
        **dict.fromkeys(["gelu", "interleaved, long rows", "interleaved, padded rows"], "only silu"),
    },
    "rotary_mul": {
        "partial": "all 80 features",
        "partial interleave": "all 81 features",
        "five axes": "cannot broadcast",
        "wider than the buffer": "at most 894",
        "wider, interleave": "at most 894",
    },
    "rotary_mul_qk": {"more keys, partial interleave": "all 32 features"},
    "attention": {"negative scale": "above 0"},
    "moe_token_permute": {},
    "moe_token_unpermute": {"fp32 probs": "needs probs in"},
    "grouped_matmul": {},
    "mhc_pre": {"typical": "multiple of 16", "one element": "4, 6 or 8"},
    "sinkhorn": {"one element": "4, 6 or 8", "no eps": "4, 6 or 8"},
    "mhc_post": {"typical": "multiple of 16", "one element": "4, 6 or 8"},
}
MHC = ("mhc_pre", "sinkhorn", "mhc_post")
SPARSE = ("sparse_attention_with_sink", "compressed_causal_topk", "indexer_kl_loss")  # in test_ascendc_deepseek.py
OWN_SUITES = {suite.operator: suite for suite in all_suites() if suite.operator in REFUSED}


class HalfSuite(Suite):
    def tolerance(self, dtype, device_type="cpu"):
        return super().tolerance(torch.bfloat16, device_type)


def changed(case, change, *names):
    return lambda draw: {name: change(value) if name in names else value for name, value in case(draw).items()}


def as_heads_view(tensor):
    return tensor.transpose(1, 2).contiguous().transpose(1, 2)


def in_half(tensor):
    return tensor.bfloat16() if tensor.dtype == torch.float32 else tensor


def left_padded(draw):
    """Its first queries see only padding."""
    return {**attention(6, 6, causal=True)(draw), "mask": torch.arange(6) >= torch.tensor([0, 4]).view(2, 1, 1, 1)}


_ADDED = {
    "rms_norm": {"heads view": lambda draw: {"x": as_heads_view(draw(2, 3, 5, 8)), "weight": draw(8)}},
    "rotary_mul": {
        "heads view": changed(rotary_mul((2, 3, 7, 24), (2, 1, 7, 24)), as_heads_view, "x"),
        "interleave, a table for each row": rotary_mul((2, 7, 3, 8), (2, 7, 1, 8), "interleave"),
        "many rows, few positions": rotary_mul((5, 4, 2, 32), (2, 32)),
        "a thousand positions": changed(rotary_mul((1, 2, 1000, 2), (1000, 2)), as_heads_view, "x"),
    },
    "rotary_mul_qk": {"heads view": changed(OWN_SUITES["rotary_mul_qk"].cases["typical"], as_heads_view, "query")},
    "attention": {
        "causal window": attention(9, 11, causal=True, window=3),
        "window of one": attention(5, 5, causal=True, window=1),
        "window over everything": attention(5, 5, causal=True, window=5),
        "window, more queries than keys": attention(9, 3, window=2, sinks=True),
        "causal window, more queries than keys": attention(9, 4, causal=True, window=2),
        "left padding": left_padded,
        "padding and a window": attention(8, 8, mask=(2, 1, 1, 8), causal=True, window=3),
        "one mask a head for the batch": attention(5, 7, mask=(4, 5, 7)),
        "a mask of keys alone": attention(5, 5, mask=(5,), window=2),
        "heads before positions": changed(attention(5, 5, causal=True), torch.Tensor.contiguous, "query", "key"),
        "packed, empty first, window": attention(9, 9, batch=1, ends=[0, 4, 9, 9], causal=True, window=2, sinks=True),
        "packed, window of one": attention(9, 9, batch=1, ends=[4, 9], causal=True, window=1),
        "packed, not causal": attention(9, 9, batch=1, ends=[4, 9]),
    },
}
_HALF_CASES = {
    "mhc_pre": {
        "typical": mhc_pre(2, 3, n=4, width=64, gamma=True),
        "one token, large epsilons": mhc_pre(n=6, width=64, norm_eps=0.3, hc_eps=0.2, parameters=torch.float32),
    },
    "mhc_post": {
        "typical": mhc_post(2, 3, n=4, width=128),
        "no matrix": changed(mhc_post(2, 3, n=4, width=128), lambda _: None, "h_res"),
        "one token": mhc_post(n=8, width=16, coefficients=torch.float32),
    },
}


def _within_limits(suite):
    name = suite.operator
    if name in _HALF_CASES:
        cases = {label: changed(case, in_half, "x", "residual") for label, case in _HALF_CASES[name].items()}
        return HalfSuite(name, cases, suite.empty, {})
    cases = {label: case for label, case in suite.cases.items() if label not in REFUSED[name]}
    cases |= _ADDED.get(name, {})
    return replace(suite, cases={label: changed(case, lambda _: None, "sinks") for label, case in cases.items()})


VENDOR_SUITES = {name: _within_limits(suite) for name, suite in OWN_SUITES.items()}
# The route that sinks take depends on the chip and the dtype. The suite above has these cases without them.
WITH_SINKS = {
    label: case
    for label, case in {**OWN_SUITES["attention"].cases, **_ADDED["attention"]}.items()
    if case(Draw(torch.float32, values=False))["sinks"] is not None
}


def deepseek_v4(length, ratio=0, listed=None, batch=1, heads=1, width=512, **options):
    case = _windowed(batch, heads, length, width, 128, ratio, listed, **options)
    return case if listed is None else _with_full_lists(case)


def glm(length, listed, batch=1):
    return _with_full_lists(_latent(batch, 2, length, 576, 512, listed))


def deepseek_topk(length, ratio, count=5, offset=0, heads=3, width=128):
    """The last key may be one that no query sees."""
    keys = -(-(offset + length) // ratio)
    return untied(lambda draw: {
        "query": draw(2, length, heads, width), "key": draw(2, keys, width), "merge_weight": draw(2, length, heads),
        "compress_ratio": ratio, "sparse_count": count, "query_offset": offset,
    })  # fmt: skip


# By kernel: its operator, and calls that it takes. The first is one that `auto` gives it.
DEEPSEEK = {
    "sparse_flash_mla": ("sparse_attention_with_sink", {
        "lists, past the window": deepseek_v4(134, 4, 40),
        "a batch of short lists": deepseek_v4(11, 4, 2, batch=2, heads=4),
        "every entry of ratio 4": deepseek_v4(13, 4, batch=2),
        "ratio 128": deepseek_v4(260, 128),
        "no entry in sight": changed(deepseek_v4(3, 4, 2), lambda keys: keys.repeat(1, 1, 2, 1), "key_value"),
        "a window alone, after cached tokens": deepseek_v4(3, batch=2, heads=2, cached=200),
        "int64 lists longer than the kernel's": changed(deepseek_v4(9, 4, 1100), torch.Tensor.long, "sparse_indices"),
        "narrower values": lambda draw: deepseek_v4(5)(draw) | {"value_width": 448},
    }),
    "npu_sparse_flash_attention": ("sparse_attention_with_sink", {
        "lists": glm(9, 9, batch=2),
        "one token": glm(1, 1),
        "every key": lambda draw: glm(5, 5)(draw) | {"sparse_indices": None},
        "keys that no query sees": changed(glm(5, 8), lambda keys: keys.repeat(1, 1, 2, 1), "key_value"),
    }),
    "lightning_indexer": ("compressed_causal_topk", {
        "ratio 4": deepseek_topk(50, 4),
        "a later shard of the sequence": deepseek_topk(7, 3, offset=40),
        "more places than keys": deepseek_topk(9, 2, count=3000),
        "ratio 128": deepseek_topk(130, 128, count=2, offset=400),
    }),
    "npu_lightning_indexer": ("compressed_causal_topk", {
        "ratio 1": deepseek_topk(20, 1),
        "one query": deepseek_topk(1, 1, offset=30, heads=64),
    }),
    "sparse_lightning_indexer_kl_loss_grad": ("indexer_kl_loss", {
        "ratio 4": kl_loss(2, 23, 4, 6),
        "ratio 1": kl_loss(1, 9, 1, 9, index_heads=16),
    }),
    "mhc_pre_sinkhorn": ("mhc_pre", {
        "gamma": mhc_pre(2, 3, n=4, width=128, gamma=True, sinkhorn_iters=20),
        "one token, large epsilons": mhc_pre(
            n=4, width=256, norm_eps=0.3, hc_eps=0.2, parameters=torch.float32, sinkhorn_iters=20
        ),
    }),
}  # fmt: skip

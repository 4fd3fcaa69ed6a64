"""What the tests of real training share: models, data, and a count of the fused operators that ran."""

from collections import Counter
from unittest import mock

import torch
from modules_support import VOCABULARY, kernel_calls

import hp_ops

_EVERYWHERE = {"rms_norm", "silu_mul", "linear_cross_entropy"}
_ATTENTION = {"rotary_mul_qk", "attention"}
_STREAMS = {"mhc_pre", "sinkhorn", "mhc_post"}
# A model of each kind, and the operators that it runs when it is wholly fused.
FAMILIES = {
    "qwen3": _EVERYWHERE | _ATTENTION,
    "qwen3_moe": _EVERYWHERE | _ATTENTION | {"experts"},
    "qwen3_next": _EVERYWHERE | _ATTENTION | {"experts", "causal_filter", "gated_delta_rule"},
    "deepseek_v4": _EVERYWHERE | _STREAMS | {"rotary_mul", "sparse_attention", "lightning_indexer", "experts"},
}
# The experts are one op in fp32 on a host, and these otherwise.
_EXPERT_PARTS = ("moe_", "grouped_matmul", "swiglu", "weighted_swiglu")
LENGTH = 20  # enough for compressed entries in both kinds of DeepSeek-V4's layers


def padded_batch(rows):
    """Rows of unequal length, so that every share of them has padding and a token count of its own."""
    tokens = torch.randint(1, VOCABULARY, (rows, LENGTH), generator=torch.Generator().manual_seed(1))
    real = torch.arange(LENGTH) < LENGTH - 1 - torch.arange(rows)[:, None] % 8
    return {"input_ids": tokens * real, "attention_mask": real.long(), "labels": tokens.masked_fill(~real, -100)}


def as_dataset(batch):
    return [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]


def with_operators(function, *args, **kwargs):
    """What the call returns, and how often it ran each of our custom ops, and our attention, which may need none."""
    result, attended, attention = [], [], hp_ops.attention

    def attend(*operands, **options):
        attended.append("attention")
        return attention(*operands, **options)

    with mock.patch.object(hp_ops, "attention", attend):
        calls = kernel_calls(lambda: result.append(function(*args, **kwargs)))
    return result[0], Counter([*attended, *(name for name, _ in calls)])


def fused_kinds(op_names):
    kinds = {name.removesuffix("_forward").removesuffix("_backward") for name in op_names}
    return {"experts" if kind.startswith(_EXPERT_PARTS) else kind for kind in kinds}

"""Packed samples give what they give alone in a stock model, however they are described, or the call is refused."""

import functools
from itertools import pairwise

import pytest
import torch
import transformers
from modules_support import FAMILIES, assert_same_results, batch, fused_copy, tiny_model
from torch.nn.functional import pad, scaled_dot_product_attention

import hp_modules

LENGTHS = [9, 1, 2, 14]
TOKENS = batch(rows=1, length=sum(LENGTHS))["input_ids"]
COLLATED = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)(
    [{"input_ids": sample.tolist()} for sample in TOKENS[0].split(LENGTHS)]
)
del COLLATED["labels"], COLLATED["input_ids"]
ONES = {"attention_mask": torch.ones_like(TOKENS)}
POSITIONS = {"position_ids": COLLATED["position_ids"]}
DESCRIPTIONS = {
    "collator": COLLATED,
    "collator and all-ones mask": {**COLLATED, **ONES},
    "positions": POSITIONS,
    "positions and all-ones mask": {**POSITIONS, **ONES},
    "positions, no cache": {**POSITIONS, "use_cache": False},
    "cu_seq_lens_q": {"cu_seq_lens_q": COLLATED["cu_seq_lens_q"]},
    "seq_idx": {"seq_idx": COLLATED["seq_idx"]},
}


def stock_model(family, **settings):
    # With 24 heads DeepSeek-V4's indexer has no ties to break.
    model = tiny_model(family, **settings | ({"index_n_heads": 24, "index_topk": 2} if family == "deepseek_v4" else {}))
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # As initialised, a delta net forgets too fast for a leak to show.
            torch.nn.init.constant_(parameter, -4.0)
    return model


def with_gradients(model, logits):
    model.zero_grad()
    logits.sin().sum().backward()
    gradients = {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}
    return {"logits": logits.detach(), **gradients}


@functools.cache
def alone(family):
    stock = stock_model(family)
    return with_gradients(
        stock, torch.cat([stock(part, use_cache=False).logits for part in TOKENS.split(LENGTHS, 1)], 1)
    )


def assert_apart(family, model, description, tolerance=2e-4):
    assert_same_results(with_gradients(model, model(TOKENS, **description).logits), alone(family), tolerance)


@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "inkling2"])
def test_every_description_in_every_family(family):
    fused = fused_copy(stock_model(family))
    for description in DESCRIPTIONS.values():
        assert_apart(family, fused, description)
    assert_apart(family, fused.eval(), DESCRIPTIONS["positions and all-ones mask"])
    fused.train().gradient_checkpointing_enable()
    assert_apart(family, fused, DESCRIPTIONS["seq_idx"])


@pytest.mark.parametrize("family", ["mistral", "qwen3_5", "deepseek_v4"])
@pytest.mark.parametrize("cause", ["eager", "hook"])
def test_where_the_layers_take_transformers_own_mask(family, cause):
    fused = fused_copy(stock_model(family))
    if cause == "eager":
        fused.set_attn_implementation("eager")
    else:
        fused.model.layers[1].register_forward_pre_hook(lambda *_: None, with_kwargs=True)
    for name in ("cu_seq_lens_q", "positions and all-ones mask"):
        assert_apart(family, fused, DESCRIPTIONS[name])


@pytest.mark.parametrize("family", ["mistral", "qwen3_next", "deepseek_v4"])
@pytest.mark.parametrize("described_by", ["position_ids", "seq_idx"])
def test_rows_that_are_packed_and_padded(family, described_by):
    """Padding stands before, between and after the samples. Its positions are 1, as `generate` writes them."""
    stock, tokens = stock_model(family), batch(length=24)["input_ids"]
    spans = [(0, 2, 11), (0, 13, 22), (1, 0, 5), (1, 5, 24)]
    mask, positions, numbers = torch.zeros_like(tokens), torch.ones_like(tokens), torch.zeros_like(tokens)
    for number, (row, start, end) in enumerate(spans):
        mask[row, start:end], positions[row, start:end], numbers[row, start:] = 1, torch.arange(end - start), number
    description = {described_by: positions if described_by == "position_ids" else numbers}
    logits = fused_copy(stock)(tokens, attention_mask=mask, **description).logits
    for row, start, end in spans:
        expected = stock(tokens[row : row + 1, start:end]).logits[0]
        torch.testing.assert_close(logits[row, start:end], expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", ["mistral", "deepseek_v4"])
@pytest.mark.parametrize("described_by", ["position_ids", "seq_idx"])
def test_a_masked_token_inside_a_packed_sample(family, described_by):
    stock, mask, positions = stock_model(family), torch.ones_like(TOKENS), POSITIONS["position_ids"].clone()
    mask[0, 17] = 0
    description = {"position_ids": positions}
    if described_by == "position_ids":  # These mark samples only if they count just the real tokens.
        positions[0, 18:] -= 1
    else:
        description["seq_idx"] = COLLATED["seq_idx"]
    logits = fused_copy(stock)(TOKENS, attention_mask=mask, **description).logits
    expected = stock(TOKENS[:, 12:], attention_mask=mask[:, 12:], position_ids=positions[:, 12:]).logits
    torch.testing.assert_close(logits[:, 18:], expected[:, 6:], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_positions_that_only_skip_ahead_or_cover_padding_are_no_samples(family):
    stock, tokens = stock_model(family), batch(length=8)["input_ids"]
    mask = torch.tensor([[0, 0, 1, 1, 1, 1, 1, 1], [1, 1, 1, 1, 1, 1, 0, 0]])
    for keywords in (
        {"position_ids": torch.tensor([[0, 1, 2, 3, 40, 41, 42, 43]]), "attention_mask": torch.ones_like(mask)},
        {"position_ids": (mask.cumsum(1) - 1).masked_fill(mask == 0, 1), "attention_mask": mask},
    ):
        logits = [model(tokens, **keywords).logits for model in (fused_copy(stock), stock)]
        torch.testing.assert_close(*logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("additive", [False, True])
def test_a_causal_mask_of_the_callers_own_is_cut_at_stated_boundaries(additive):
    causal = torch.ones(1, 1, sum(LENGTHS), sum(LENGTHS), dtype=torch.bool).tril()
    mask = torch.where(causal, 0.0, -1e30) if additive else causal
    assert_apart("qwen3_5", fused_copy(stock_model("qwen3_5")), {**COLLATED, "attention_mask": mask})


def varlen_attention(module, query, key, value, mask, *, scaling, cu_seq_lens_q, max_length_q, **_):
    """Takes its boundaries as flash attention does."""
    assert mask is None
    assert max_length_q == max(LENGTHS)
    options = {"is_causal": True, "scale": scaling, "enable_gqa": True}
    parts = [
        scaled_dot_product_attention(*(heads[:, :, start:end] for heads in (query, key, value)), **options)
        for start, end in pairwise(cu_seq_lens_q.tolist())
    ]
    return torch.cat(parts, 2).transpose(1, 2), None


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_an_implementation_that_takes_boundaries_in_place_of_a_mask_gets_them(family, monkeypatch):
    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "varlen", varlen_attention)
    fused = fused_copy(stock_model(family))
    fused.config._attn_implementation = "varlen"
    for name in ("collator", "seq_idx", "cu_seq_lens_q", "positions and all-ones mask"):
        assert_apart(family, fused, DESCRIPTIONS[name])


def test_a_plan_that_names_only_the_delta_nets_keeps_attention_apart_too():
    model = stock_model("qwen3_5")
    entry = {"match": "*.linear_attn", "replace_module": {"_target_": "hp_modules.TritonGDN", "backend": "torch"}}
    report = hp_modules.apply_plan(model, hp_modules.load_plan({"plan_overrides": [entry]}), quiet=True)
    assert report.notes == ["the decoder model tells every layer where packed samples begin"]
    for name in ("cu_seq_lens_q", "positions"):
        assert_apart("qwen3_5", model, DESCRIPTIONS[name])


@pytest.mark.parametrize("name", ["positions and all-ones mask", "cu_seq_lens_q"])
def test_packed_samples_compile_to_one_graph(name):
    fused = fused_copy(stock_model("qwen3_5"))
    torch.compiler.reset()
    fused.compile(backend="eager", fullgraph=True)
    assert_apart("qwen3_5", fused, {**DESCRIPTIONS[name], "use_cache": False})


def test_compiled_compressed_attention_refuses_packed_samples_and_takes_others():
    stock = stock_model("deepseek_v4", hc_sinkhorn_iters=1)
    fused, whole = fused_copy(stock), {"position_ids": torch.arange(sum(LENGTHS))[None], "use_cache": False}
    torch.compiler.reset()
    fused.compile(backend="eager")
    torch.testing.assert_close(fused(TOKENS, **whole).logits, stock(TOKENS, **whole).logits, rtol=1e-4, atol=1e-4)
    with pytest.raises(RuntimeError, match="cannot be kept apart"):
        fused(TOKENS, **whole | POSITIONS)


@pytest.mark.parametrize(
    ("family", "settings", "keywords", "cause"),
    [
        ("inkling2", {}, POSITIONS, "mixes tokens, and is not fused"),
        ("inkling2", {}, COLLATED, "can't keep packed sequences apart"),
        ("qwen3_5", {"hidden_act": "gelu"}, POSITIONS, "GatedDeltaNet mixes tokens, and is not fused"),
        ("deepseek_v4", {"attention_dropout": 0.1}, POSITIONS, "attention dropout"),
        ("deepseek_v4", {}, {**POSITIONS, "use_cache": True}, "pass use_cache=False"),
        ("llama", {}, {"cu_seq_lens_q": torch.tensor([0, 9, 20])}, "must end with the token count, 26"),
        ("llama", {}, {"seq_idx": pad(COLLATED["seq_idx"], (0, 1))}, r"seq_idx must be \[1, 26\]"),
    ],
)
def test_samples_that_cannot_be_kept_apart_are_refused(family, settings, keywords, cause):
    with pytest.raises(ValueError, match=cause):
        fused_copy(stock_model(family, **settings))(TOKENS, **keywords)


def test_packed_samples_are_refused_after_cached_tokens():
    fused = fused_copy(stock_model("llama"))
    cache = transformers.DynamicCache(config=fused.config)
    fused(TOKENS, None, None, cache)
    with pytest.raises(ValueError, match="the cache holds tokens"):
        fused(TOKENS, None, None, cache, seq_idx=COLLATED["seq_idx"])

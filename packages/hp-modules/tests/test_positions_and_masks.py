"""Whatever does not mark packed samples means what it means in stock. These also run on older Transformers."""

import copy
import functools
import random

import pytest
import torch
import transformers
from modules_support import VOCABULARY, batch, fused_copy, tiny_config, tiny_model
from torch.nn.attention.flex_attention import create_block_mask
from transformers import masking_utils
from transformers.integrations.sdpa_attention import sdpa_attention_forward

ROWS, LENGTH = 2, 14
TOKENS = batch(ROWS, LENGTH)["input_ids"].clamp(max=VOCABULARY - 8)
PLACES = torch.arange(LENGTH).expand(ROWS, -1)
LENGTHS = [5, 1, 8]
PACKED = torch.cat([torch.arange(length) for length in LENGTHS]).expand(ROWS, -1)
NUMBERS = (PACKED == 0).cumsum(1)
ONES = torch.ones_like(TOKENS)
CAUSAL = torch.ones(ROWS, 1, LENGTH, LENGTH, dtype=torch.bool).tril()
CACHE = "cache" if hasattr(transformers.modeling_outputs.BaseModelOutputWithPast, "cache") else "past_key_values"


def _vision_language(family):
    text = tiny_config("qwen3").to_dict()
    text = {name: text[name] for name in text if name.endswith(("size", "layers", "heads", "dim", "range", "token_id"))}
    if family == "gemma3":
        vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        text |= {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
        settings = {"vision_config": vision | {"image_size": 8, "patch_size": 4}, "mm_tokens_per_image": 4}
    else:
        vision = {"hidden_size": 8, "intermediate_size": 8, "depth": 1, "num_heads": 1, "out_hidden_size": 32}
        text |= {"rope_scaling": {"rope_type": "default", "mrope_section": [4, 2, 2]}}
        settings = {"vision_config": vision | {"deepstack_visual_indexes": [], "num_position_embeddings": 4}}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(family, text_config=text, **settings)
        return transformers.AutoModelForImageTextToText.from_config(config).train()


@functools.cache
def pair(family):
    """A stock model and a fused one, which no test may change."""
    stock = _vision_language(family) if family in ("gemma3", "qwen3_vl") else tiny_model(family)
    for name, parameter in stock.named_parameters():
        if name.endswith("A_log"):  # As initialised, a delta net forgets too fast for a leak to show.
            torch.nn.init.constant_(parameter, -4.0)
    return stock, fused_copy(stock)


@torch.no_grad()
def logits(model, **keywords):
    return model(**{"input_ids": TOKENS} | keywords).logits


def assert_as_stock(stock, fused, what="", **keywords):
    """Returns False where stock itself refuses the call."""
    try:
        expected = logits(stock, **copy.deepcopy(keywords))
    except Exception:
        return False
    actual = logits(fused, **keywords)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3, msg=lambda text: f"{what}: {text}")
    return True


def _padding(rng):
    mask = ONES.clone()
    for row in mask:
        start = rng.choice([0, rng.randrange(LENGTH - 3), LENGTH - 3])
        row[start : start + rng.randint(1, 3)] = 0
    return mask


def _visible(rng):
    noise = torch.rand(CAUSAL.shape, generator=torch.Generator().manual_seed(rng.getrandbits(32)))
    return (noise < 0.6) | torch.eye(LENGTH, dtype=torch.bool)


def _shuffled(rng):
    return torch.tensor([rng.sample(range(LENGTH), LENGTH) for _ in range(ROWS)])


POSITIONS = {
    "none": lambda rng: None,
    "offset": lambda rng: PLACES + torch.tensor([[rng.randrange(9)], [3]]),
    "repeated": lambda rng: PLACES[:1] // rng.randint(2, 4),
    "clamped": lambda rng: PLACES.clamp(max=rng.randint(1, 8)),
    "all zero": lambda rng: 0 * PLACES,
    "shuffled": _shuffled,
    "reversed": lambda rng: PLACES.flip(1),
    "skipping": lambda rng: PLACES + 20 * (rng.randint(1, 9) <= PLACES),
    "restarting above zero": lambda rng: PACKED + rng.randint(1, 2),
    "one row packed": lambda rng: torch.stack([PACKED[0], PLACES[0] // 2]),
    "three kinds": lambda rng: torch.stack([PLACES // 2, PLACES % 5, _shuffled(rng)]),
    "text and three kinds": lambda rng: torch.stack([PLACES, PLACES // 2, PLACES % 5, PACKED]),
}
PADDING_MASKS = {
    "none": lambda rng: None,
    "ones": lambda rng: ONES,
    "padding": _padding,
    "boolean padding": lambda rng: _padding(rng).bool(),
    "float padding": lambda rng: _padding(rng) * 0.5,
    "sample numbers": lambda rng: NUMBERS * _padding(rng),
}
OWN_MASKS = {
    "3-D": lambda rng: _visible(rng)[:, 0],
    "causal": lambda rng: CAUSAL,
    "boolean": _visible,
    "additive": lambda rng: torch.where(_visible(rng), -0.1 * PLACES[0], -1e30),
    "dict": lambda rng: {"full_attention": _visible(rng), "sliding_attention": CAUSAL, "linear_attention": None},
    "dict of none": lambda rng: dict.fromkeys(["full_attention", "sliding_attention", "linear_attention"]),
}
FAMILIES = ["llama", "qwen2", "qwen3_next", "gemma3", "qwen3_vl"]


@pytest.mark.parametrize("family", FAMILIES)
def test_any_other_positions_under_any_mask(family):
    rng, masks, compared = random.Random(family), PADDING_MASKS | OWN_MASKS, 0
    for positions in POSITIONS:
        if "kinds" in positions and family != "qwen3_vl":
            continue
        for mask in ["none", "ones", *rng.sample(sorted(masks), 3)]:
            keywords = {"position_ids": POSITIONS[positions](rng), "attention_mask": masks[mask](rng)}
            keywords["use_cache"] = rng.random() < 0.3
            compared += assert_as_stock(*pair(family), f"{positions} positions, {mask} mask", **keywords)
    assert compared >= 35


@pytest.mark.parametrize("family", FAMILIES)
def test_positions_that_restart_do_not_cut_a_mask_of_the_callers_own(family):
    rng = random.Random(family)
    compared = [
        assert_as_stock(*pair(family), name, position_ids=PACKED, attention_mask=make(rng), use_cache=False)
        for name, make in OWN_MASKS.items()
    ]
    assert sum(compared) >= 3


@pytest.mark.parametrize("family", FAMILIES)
def test_padding_inside_a_row_begins_no_sample(family):
    rng = random.Random(family)
    for filler in (0, 1, 0, 1):
        mask = _padding(rng)
        positions = (mask.cumsum(1) - 1).masked_fill(mask == 0, filler)
        assert assert_as_stock(*pair(family), position_ids=positions, attention_mask=mask)


@pytest.mark.parametrize("family", ["qwen2", "gemma3"])
def test_runs_from_zero_are_samples_around_any_padding(family):
    stock, fused = pair(family)
    mask = ONES.clone()
    mask[0, 2], mask[1, 11:] = 0, 0
    positions = torch.cat([part.cumsum(1) - 1 for part in mask.split(LENGTHS, 1)], 1).masked_fill(mask == 0, 1)
    parts = zip(*(each.split(LENGTHS, 1) for each in (TOKENS, mask, positions)), strict=True)
    alone = torch.cat(
        [logits(stock, input_ids=ids, attention_mask=real, position_ids=at) for ids, real, at in parts], 1
    )
    actual = logits(fused, attention_mask=mask, position_ids=positions)
    torch.testing.assert_close(actual[mask == 1], alone[mask == 1], rtol=1e-4, atol=1e-4)


@pytest.mark.skipif(transformers.__version__.startswith("4."), reason="Release 4 cannot tell delta nets of samples")
def test_delta_nets_follow_a_mask_that_keeps_samples_apart():
    stock, fused = pair("qwen3_next")
    mask = CAUSAL & (NUMBERS[:, None, :, None] == NUMBERS[:, None, None, :])
    alone = torch.cat([logits(stock, input_ids=part) for part in TOKENS.split(LENGTHS, 1)], 1)
    torch.testing.assert_close(logits(fused, attention_mask=mask, position_ids=PACKED), alone, rtol=1e-3, atol=1e-3)


def test_a_block_mask_reaches_the_layers_as_it_is(monkeypatch):
    fused, seen = copy.deepcopy(pair("llama")[1]), []
    fused.config._attn_implementation = "flex_attention"
    mask = create_block_mask(lambda row, head, query, key: query >= key, ROWS, None, LENGTH, LENGTH, device="cpu")

    def record(query, key, value, block_mask, return_lse=False, **_):  # The kernel would need a C++ compiler.
        seen.append(block_mask)
        return (query, query[..., 0]) if return_lse else query

    monkeypatch.setattr(transformers.integrations.flex_attention, "compile_friendly_flex_attention", record)
    logits(fused, attention_mask=mask, position_ids=PACKED, seq_idx=NUMBERS)
    assert [each is mask for each in seen] == [True, True]


@pytest.mark.parametrize("name", ["repeated", "restarting above zero"])
def test_other_positions_in_one_graph(name):
    stock = tiny_model("mistral", num_hidden_layers=1)
    fused, positions = fused_copy(stock), POSITIONS[name](random.Random(0))
    torch.compiler.reset()
    fused.compile(backend="eager", fullgraph=True)
    mask = ONES if name == "repeated" else None
    assert assert_as_stock(stock, fused, position_ids=positions, attention_mask=mask, use_cache=False)


def _sharper(module, query, key, value, mask, **options):
    return sdpa_attention_forward(module, query, key, value, mask, **options | {"scaling": 1.0})


def _short_sighted(**arguments):
    window = masking_utils.sliding_window_causal_mask_function(3)
    return masking_utils.sdpa_mask(**arguments | {"mask_function": window, "allow_is_causal_skip": False})


@pytest.mark.parametrize("family", ["qwen2", "qwen3_next"])
@pytest.mark.parametrize("fused_first", [True, False])
@pytest.mark.parametrize(
    ("name", "attend", "make_mask"),
    [
        ("mine", _sharper, None),
        ("mine", _sharper, masking_utils.sdpa_mask),
        ("mine", sdpa_attention_forward, _short_sighted),
        ("sdpa", _sharper, None),
        ("sdpa", None, _short_sighted),
        ("flash_attention_2", _sharper, masking_utils.sdpa_mask),
    ],
)
def test_a_users_own_attention_or_mask_function(monkeypatch, family, fused_first, name, attend, make_mask):
    stock, fused = map(copy.deepcopy, pair(family))
    if attend is not None:
        monkeypatch.setitem(transformers.AttentionInterface._global_mapping, name, attend)
    if make_mask is not None:
        monkeypatch.setitem(masking_utils.AttentionMaskInterface._global_mapping, name, make_mask)
    stock.config._attn_implementation = fused.config._attn_implementation = name
    fused = fused if fused_first else fused_copy(stock)
    for keywords in ({}, {"attention_mask": ONES}, {"attention_mask": (PLACES > 2).long()}):
        assert assert_as_stock(stock, fused, position_ids=PACKED, **keywords)


def test_a_static_cache_leaves_boundaries_unread():
    stock, fused = pair("llama")
    cache = transformers.StaticCache(config=stock.config, max_cache_len=LENGTH + 3)
    assert assert_as_stock(stock, fused, position_ids=PACKED, seq_idx=NUMBERS, **{CACHE: cache})


def test_boundaries_that_count_a_caches_tokens_are_left_unread():
    stock, fused = pair("llama")
    cache = transformers.DynamicCache(config=stock.config)
    logits(stock, **{CACHE: cache})
    boundaries = {"cu_seq_lens_q": torch.tensor([0, 5, 28]), "cu_seq_lens_k": torch.tensor([0, 19, 56])}
    assert assert_as_stock(stock, fused, **boundaries, **{CACHE: cache})


@pytest.mark.skipif(not hasattr(transformers, "ContinuousBatchingConfig"), reason="an older Transformers")
@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_continuous_batching(family):
    def generated(model):
        results = (
            copy.deepcopy(model)
            .eval()
            .generate_batch(
                [[5, 6, 7, 8, 9, 10, 11], [9, 10, 11], [4]],
                transformers.GenerationConfig(max_new_tokens=4, do_sample=False, eos_token_id=-1, pad_token_id=0),
                continuous_batching_config=transformers.ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=8),
                progress_bar=False,
            )
        )
        return [results[name].generated_tokens for name in sorted(results)]

    expected, actual = map(generated, pair(family))
    assert [len(tokens) for tokens in expected] == [4, 4, 4]
    assert actual == expected

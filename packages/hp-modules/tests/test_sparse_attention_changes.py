"""Patches, subclasses and changed settings count in sparse attention as they do in stock, before or after fusing."""

import copy
import functools
import itertools
import sys

import pytest
import torch
import transformers
from modules_support import assert_same_results, batch, fused_copy, kernel_calls, tiny_model, training_step
from torch.profiler import ProfilerActivity, profile
from transformers import masking_utils
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import hp_modules

V4, V32, GLM = "deepseek_v4", "deepseek_v32", "glm_moe_dsa"
INPUTS = batch(2, 24)


@functools.cache
def _model(family):
    # The stock indexer breaks ties as it likes. With 24 heads no score is exactly zero, so there are none.
    return tiny_model(family, index_n_heads=24, index_topk=3, **({"hc_sinkhorn_iters": 2} if family == V4 else {}))


def stock_model(family):
    return copy.deepcopy(_model(family))


def step(model, inputs=INPUTS):
    torch.manual_seed(0)
    return training_step(model, inputs)


def is_sparse(model):
    return any(name == "sparse_attention_forward" for name, _ in kernel_calls(model, **INPUTS))


def modules_named(model, suffix):
    return [module for name, module in model.named_modules() if name.endswith(suffix)]


def altered(function, change):
    @functools.wraps(function)
    def patch(*args, **kwargs):
        return change(function(*args, **kwargs))

    return patch


def _first_halved(results):
    return (results[0] / 2, *results[1:])


def _rows_swapped(tensor):
    return tensor.flip(0)


def _source(model):
    return sys.modules[type(model).__module__]


def _class_of(suffix):
    return lambda model: type(modules_named(model, suffix)[-1])


# Each has the family, what holds the function, its name, and what the patch does to its result.
PATCHES = [
    (V4, _source, "rotate_half", torch.neg),
    (V4, _source, "eager_attention_forward", _first_halved),
    (V4, _source, "select_topk_indices", _rows_swapped),
    (V4, _source, "compress_kv", lambda results: (results[0].flip(0), *results[1:])),
    (V4, _source, "create_sliding_window_causal_mask", lambda mask: mask.mT),
    (V4, lambda model: masking_utils, "sliding_window_overlay", lambda _: lambda b, h, query, key: key > query - 9),
    (V4, _class_of("self_attn"), "forward", _first_halved),
    (V4, _class_of("compressor"), "forward", _first_halved),
    (V4, _class_of("indexer"), "forward", _rows_swapped),
    (V4, _class_of("scorer"), "forward", torch.neg),
    (V4, _class_of("q_b_norm"), "forward", torch.tanh),
    (V32, _source, "select_topk_indices", _rows_swapped),
    (V32, _source, "apply_rotary_pos_emb", lambda pair: (-pair[0], pair[1])),
    (V32, _source, "build_attention_mask_from_topk", _rows_swapped),
    (V4, lambda model: masking_utils, "and_masks", lambda _: lambda b, h, query, key: key <= query),
    (GLM, _class_of("self_attn"), "expand_kv", _first_halved),
    (GLM, _class_of("indexer"), "forward", _rows_swapped),
]


@pytest.mark.parametrize(("family", "holder", "name", "change"), PATCHES)
def test_a_patch_counts_whenever_it_comes_until_it_goes(family, holder, name, change, monkeypatch):
    stock = stock_model(family)
    unpatched, fused_first = step(stock), fused_copy(stock)
    monkeypatch.setattr(holder(stock), name, altered(getattr(holder(stock), name), change))
    expected = step(stock)
    assert expected["loss"] != unpatched["loss"]
    for fused in (fused_first, fused_copy(stock)):
        assert_same_results(step(fused), expected)
    monkeypatch.undo()
    assert_same_results(step(fused_first), unpatched)
    assert is_sparse(fused_first)


def test_a_block_that_is_patched_after_fusing_gets_the_stock_mask(monkeypatch):
    stock = stock_model(V4)
    fused, kind = fused_copy(stock), type(stock.model.layers[0])
    forward = kind.forward

    @functools.wraps(forward)
    def transposing(block, *args, attention_mask, **kwargs):
        masks = attention_mask | {"sliding_attention": attention_mask["sliding_attention"].mT}
        return forward(block, *args, attention_mask=masks, **kwargs)

    monkeypatch.setattr(kind, "forward", transposing)
    assert_same_results(step(fused), step(stock))


def test_a_function_registered_for_eager_attention_is_called(monkeypatch):
    stock = stock_model(V4)
    fused, attend = fused_copy(stock), altered(_source(stock).eager_attention_forward, _first_halved)
    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._local_mapping, "eager", attend)
    assert_same_results(step(fused), step(stock))


SETTINGS = [
    (V4, "config", {"is_causal": False}),
    (V4, "config", {"sliding_window": 7}),
    (V4, "self_attn", {"scaling": 0.7, "sliding_window": 2, "is_causal": False}),
    (V4, "self_attn", {"attention_dropout": 0.3}),
    (V4, "indexer", {"index_topk": 1}),
    (V4, "scorer", {"weights_scaling": -1.0}),
    (V4, "q_b_norm", {"eps": 0.5}),
    (GLM, "config", {"is_causal": False}),
    (GLM, "self_attn", {"scaling": 0.7, "is_causal": False}),
    (GLM, "self_attn", {"attention_dropout": 0.3}),
    (GLM, "indexer", {"index_topk": 1, "softmax_scale": -0.5}),
]


@pytest.mark.parametrize(("family", "where", "values"), SETTINGS, ids=str)
def test_a_setting_changed_after_fusing_counts(family, where, values):
    stock = stock_model(family)
    fused = fused_copy(stock)
    for model, (name, value) in itertools.product((stock, fused), values.items()):
        for holder in [model.config] if where == "config" else modules_named(model, where):
            setattr(holder, name, value)
    assert_same_results(step(fused), step(stock))


@pytest.mark.parametrize("call", [{}, {"cu_seq_lens_q": torch.tensor([0, 9, 24])}], ids=["one sample", "two"])
def test_is_causal_counts_for_nothing_when_every_key_is_selected(call):
    stock, inputs = tiny_model(GLM, index_topk=32), batch(1, 24) | call
    fused = fused_copy(stock)
    for layer in (*modules_named(stock, "self_attn"), *modules_named(fused, "self_attn")):
        layer.is_causal = False
    assert_same_results(step(fused, inputs), step(stock, inputs))


@pytest.mark.parametrize("family", [V4, GLM])
@pytest.mark.parametrize("part", ["self_attn", "indexer"])
def test_a_subclass_runs_its_own_forward(family, part):
    stock = stock_model(family)
    fused, base = fused_copy(stock), type(modules_named(stock, part)[0])
    change = _first_halved if part == "self_attn" else _rows_swapped
    subclass = type("Subclass", (base,), {"forward": altered(base.forward, change)})
    for model in (stock, fused):
        modules_named(model, part)[0].__class__ = subclass
    for model in (fused, fused_copy(stock)):
        assert_same_results(step(model), step(stock))


def test_a_hook_that_lists_an_entry_twice_counts_it_once():
    stock = stock_model(V4)
    fused = fused_copy(stock)
    for model in (stock, fused):
        modules_named(model, "indexer")[0].register_forward_hook(lambda _, __, out: torch.cat((out, out * 0), 2))
    assert_same_results(step(fused), step(stock))


@pytest.mark.parametrize("family", [V4, GLM])
def test_packed_samples_are_refused_once_a_layer_has_gone_back_to_stock(family, monkeypatch):
    fused = fused_copy(stock_model(family))
    kind = _class_of("self_attn")(fused)
    monkeypatch.setattr(kind, "forward", altered(kind.forward, _first_halved))
    with pytest.raises(ValueError, match="cannot be kept apart"):
        fused(**batch(1, 24), position_ids=torch.arange(24)[None] % 12)


@pytest.mark.parametrize("family", [V4, V32, GLM])
@pytest.mark.parametrize("static", [False, True], ids=["dynamic", "static"])
@torch.no_grad()
def test_the_stock_model_decodes_from_the_cache_of_a_fused_prefill(family, static):
    stock, tokens = stock_model(family).eval(), batch(2, 40)["input_ids"]
    real = (torch.arange(40) >= torch.tensor([[0], [7]])).long()

    def decoded(prefills):
        cache = transformers.StaticCache(stock.config, 48) if static else transformers.DynamicCache(config=stock.config)
        prefills(tokens[:, :30], attention_mask=real[:, :30], cache=cache, use_cache=True)
        steps = [
            stock(tokens[:, end - 1 : end], attention_mask=real[:, :end], cache=cache, use_cache=True).logits
            for end in range(31, 41)
        ]
        return {"logits": torch.cat(steps, 1)}

    assert_same_results(decoded(sparse_copy(stock)), decoded(stock))


def sparse_copy(model):
    """With only the attention layers fused, no whole model decides that a short prefill should run as stock."""
    fused = copy.deepcopy(model)
    for block in fused.model.layers:
        block.self_attn = hp_modules.SparseAttention(module=block.self_attn)
    return fused


@pytest.mark.parametrize("family", [V4, V32, GLM])
def test_a_prefill_peaks_no_higher_than_stocks(family):
    def peak(model):
        with torch.no_grad(), profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
            model(batch(2, 300)["input_ids"], use_cache=True, logits_to_keep=1)
        events = [event for event in recorded.profiler.kineto_results.events() if event.name() == "[memory]"]
        return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda each: each.start_ns())))

    stock = stock_model(family).eval()
    assert peak(fused_copy(stock)) <= peak(stock)

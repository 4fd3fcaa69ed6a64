"""What stock attention and delta nets read at the call counts, whenever it is changed. Older Transformers run these."""

import copy
import functools
import sys

import pytest
import torch
import transformers
from modules_support import assert_same_results, batch, fused_copy, tiny_model
from torch import nn
from transformers import masking_utils
from transformers.integrations import sdpa_attention
from transformers.models.qwen2 import modeling_qwen2

import hp_modules

LENGTH = 11
TOKENS = batch(length=LENGTH)["input_ids"]
CALLS = [
    {},
    {"use_cache": False, "attention_mask": torch.ones_like(TOKENS)},
    {"attention_mask": (torch.arange(LENGTH) < torch.tensor([[8], [LENGTH]])).long()},
]


@functools.cache
def stock_model(family):
    if family != "gpt_oss":
        return tiny_model(family)
    sizes = {"hidden_size": 32, "intermediate_size": 16, "head_dim": 16, "num_attention_heads": 4, "vocab_size": 96}
    config = transformers.GptOssConfig(
        **sizes,
        num_hidden_layers=2,
        num_key_value_heads=2,
        num_local_experts=4,
        sliding_window=4,
        initializer_range=0.15,
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").train()


@torch.no_grad()
def results(model, calls=CALLS, **keywords):
    torch.manual_seed(0)
    return {index: model(TOKENS, **call | keywords).logits for index, call in enumerate(calls)}


def assert_counts(family, change, calls=CALLS):
    """The change has an effect in stock, and the same one on a fused model that has run before."""
    stock = copy.deepcopy(stock_model(family))
    fused = fused_copy(stock)
    before = results(fused, calls)
    change(stock)
    change(fused)
    expected = results(stock, calls)
    assert any((expected[index] - before[index]).abs().max() > 1e-2 for index in before)
    assert_same_results(results(fused, calls), expected)


def on_layers(child, **attributes):
    def change(model):
        for block in model.model.layers:
            for name, value in attributes.items() if hasattr(block, child) else ():
                setattr(getattr(block, child), name, value)

    return change


def on_config(**attributes):
    return lambda model: model.config.update(attributes)


def _one_layer_bidirectional(model):
    model.model.layers[1].self_attn.is_causal = False


def _swap_layer_types(model):
    model.config.layer_types = model.config.layer_types[::-1]
    for block, kind in zip(model.model.layers, model.config.layer_types, strict=True):
        block.attention_type = kind  # Release 4 reads this one.


@pytest.mark.parametrize(
    ("family", "change"),
    [
        pytest.param("llama", on_layers("self_attn", is_causal=False), id="every layer's is_causal"),
        pytest.param("llama", _one_layer_bidirectional, id="one layer's is_causal"),
        pytest.param("qwen2", on_layers("self_attn", is_causal=False), id="is_causal beside a window"),
        pytest.param("qwen3_next", on_layers("self_attn", is_causal=False), id="is_causal beside a delta net"),
        pytest.param("mistral", on_config(sliding_window=3), id="window"),
        pytest.param("mistral", on_config(sliding_window=None), id="no window"),
        pytest.param("qwen2", _swap_layer_types, id="layer types"),
        pytest.param("llama", on_layers("self_attn", scaling=1.0), id="scaling"),
        pytest.param("llama", on_layers("self_attn", attention_dropout=0.5), id="dropout"),
        pytest.param("gpt_oss", on_layers("self_attn", sinks=nn.Parameter(torch.arange(4.0))), id="sinks"),
        pytest.param("gpt_oss", on_layers("self_attn", attention_dropout=0.5), id="dropout beside sinks"),
        pytest.param("qwen3_next", on_layers("linear_attn", norm=nn.Bilinear(12, 12, 12)), id="gated norm"),
    ],
)
def test_a_setting_changed_after_fusing(family, change):
    assert_counts(family, change)


@pytest.mark.parametrize("how", ["layers", "config", "keyword"])
def test_a_bidirectional_model_reads_no_samples_in_its_positions(how):
    stock = copy.deepcopy(stock_model("llama"))
    with hp_modules.fuse_on_load():
        fused = type(stock)(copy.deepcopy(stock.config))
    fused.load_state_dict(stock.state_dict())
    for model in (stock, fused):
        if how == "layers":
            on_layers("self_attn", is_causal=False)(model)
        elif how == "config":
            model.config.is_causal = False
    keywords = {"is_causal": False} if how == "keyword" else {}
    assert_same_results(results(fused, **keywords), results(stock, **keywords))
    keywords["position_ids"] = torch.arange(LENGTH)[None] % 4
    assert_same_results(results(fused, **keywords), results(stock, **keywords))


def test_an_eager_function_registered_later(monkeypatch):
    def plain(module, query, key, value, mask, **options):
        return sdpa_attention.sdpa_attention_forward(module, query, key, value, mask, scaling=1.0)

    if not hasattr(transformers.AttentionInterface, "get_interface"):
        pytest.skip("older releases never look eager attention up")
    assert_counts(
        "gpt_oss", lambda _: monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "eager", plain)
    )


def _reversed_heads(states, times):
    return states.flip(1).repeat_interleave(times, 1)


@pytest.mark.parametrize(
    ("owner", "name", "patch"),
    [
        (masking_utils, "causal_mask_function", lambda row, head, query, key: key <= query + 1),
        (masking_utils, "sliding_window_overlay", lambda window: lambda row, head, query, key: key > query - 2),
        (modeling_qwen2, "create_causal_mask", masking_utils.create_sliding_window_causal_mask),
        (sdpa_attention, "repeat_kv", _reversed_heads),
    ],
    ids=["causal rule", "window", "another of its masks", "repeat_kv"],
)
def test_a_helper_of_transformers_attention_patched_later(monkeypatch, owner, name, patch):
    assert_counts("qwen2", lambda _: monkeypatch.setattr(owner, name, patch))
    stock = stock_model("qwen2")
    assert_same_results(results(fused_copy(stock)), results(stock))


@pytest.mark.parametrize("part", ["block", "layer"])
def test_a_forward_that_is_patched_later_to_read_its_mask_gets_a_tensor(monkeypatch, part):
    block = stock_model("llama").model.layers[0]
    kind = type(block if part == "block" else block.self_attn)
    forward = kind.forward

    @functools.wraps(forward)
    def reads_mask(self, *args, attention_mask, **kwargs):
        mask = None if attention_mask is None else attention_mask.triu(-2)
        return forward(self, *args, attention_mask=mask, **kwargs)

    assert_counts("llama", lambda _: monkeypatch.setattr(kind, "forward", reads_mask))


def _swap_helper(monkeypatch, name, wrap):
    """Up to 5.14 a delta net holds its helpers as attributes, and later they are globals."""
    layer = stock_model("qwen3_next").model.layers[0].linear_attn
    if name in vars(layer):
        return on_layers("linear_attn", **{name: wrap(getattr(layer, name))})
    scope = sys.modules[type(layer).__module__]
    name = name if name == "causal_conv1d_fn" else f"torch_{name}"
    patch = wrap(getattr(scope, name))
    return lambda _: monkeypatch.setattr(scope, name, patch)


def test_a_delta_rule_swapped_later(monkeypatch):
    def wrap(rule):
        return lambda query, key, value, **options: rule(query, key, value.tanh(), **options)

    assert_counts("qwen3_next", _swap_helper(monkeypatch, "chunk_gated_delta_rule", wrap))


def test_a_convolution_swapped_later(monkeypatch):
    assert_counts("qwen3_next", _swap_helper(monkeypatch, "causal_conv1d_fn", lambda _: lambda x, *a, **k: x.tanh()))


def test_a_delta_nets_activation_and_conv1d_changed_later():
    def change(model):
        layer = model.model.layers[0].linear_attn
        layer.activation = "gelu"  # Older releases ignore this, and newer ones the padding.
        layer.conv1d.padding = (2,)

    assert_counts("qwen3_next", change)


def test_a_gated_norms_settings_changed_later():
    def change(model):
        vars(model.model.layers[0].linear_attn.norm).update(activation="sigmoid", variance_epsilon=0.5)

    assert_counts("qwen3_next", change)


def test_packed_samples_are_refused_once_a_delta_net_runs_another_rule(monkeypatch):
    fused = fused_copy(stock_model("qwen3_next"))
    _swap_helper(monkeypatch, "chunk_gated_delta_rule", lambda _: lambda query, key, value, **_: (value, None))(fused)
    with pytest.raises(ValueError, match="cannot be kept apart"):
        fused(TOKENS, position_ids=torch.arange(LENGTH)[None] % 4)


@pytest.mark.parametrize("family", ["qwen2", "qwen3_next"])
def test_nothing_in_transformers_own_code_is_taken_for_a_patch(family):
    model = copy.deepcopy(stock_model(family))
    report = hp_modules.fuse(model, quiet=True)
    results(model)
    assert report.replaced["model"] == report.replaced["model.layers.1.self_attn"] == "GQAAttention"
    assert not [name for name in report.skipped if name.endswith(("model", "attn"))]

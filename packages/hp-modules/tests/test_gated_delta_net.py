import copy
import sys
from collections import Counter

import pytest
import torch
import transformers
from modules_support import (
    assert_same_results,
    assert_same_text,
    assert_same_training,
    batch,
    fused_copy,
    kernel_calls,
    tiny_model,
    training_step,
)

import hp_modules

pytestmark = pytest.mark.usefixtures("fused_prefill")

LAYER = "model.layers.0.linear_attn"
LENGTHS = [5, 1, 2, 66]


def slow_to_forget(family="qwen3_5", **settings):
    """As initialised, most heads forget within a token or two, which would hide a leak through the state."""
    model = tiny_model(family, **settings)
    torch.nn.init.constant_(model.get_submodule(LAYER).A_log, -4.0)
    return model


def replaced(model, factory, backend):
    model = copy.deepcopy(model)
    model.set_submodule(LAYER, factory(module=model.get_submodule(LAYER), backend=backend))
    return model


@pytest.mark.parametrize("family", ["qwen3_next", "qwen3_5", "qwen3_5_moe"])
def test_fuse_covers_the_whole_layer(family):
    stock = slow_to_forget(family)
    fused = copy.deepcopy(stock)
    report = hp_modules.fuse(fused, "torch", quiet=True)
    assert report.replaced[LAYER] == report.replaced[f"{LAYER}.norm"] == "GatedDeltaNet"
    calls = Counter(name for name, _ in kernel_calls(fused.model.layers[0].linear_attn, torch.randn(2, 5, 32)))
    assert calls == {"causal_filter_forward": 1, "gated_delta_rule_forward": 1, "rms_norm_forward": 1}
    assert_same_training(stock, fused, batch(length=70))
    assert_same_text(stock, fused)
    assert not hp_modules.fuse(fused, "torch", quiet=True).replaced


def test_qwen3_next_on_triton():
    stock = slow_to_forget("qwen3_next", linear_num_key_heads=1, linear_num_value_heads=2)
    fused = fused_copy(stock, "triton")
    assert {backend for _, backend in kernel_calls(fused.get_submodule(LAYER), torch.randn(1, 3, 32))} == {"triton"}
    assert_same_training(stock, fused, batch(rows=1, length=70))
    assert_same_text(stock, fused, batch(rows=1, length=7), new_tokens=3)


def samples():
    return [part.tolist() for part in batch(rows=1, length=sum(LENGTHS))["input_ids"][0].split(LENGTHS)]


def mean_over_samples(model):
    """What packing should give: each sample by itself, weighted by the tokens that it predicts."""
    total = Counter()
    for sample in samples():
        if len(sample) > 1:
            tokens = torch.tensor([sample])
            step = training_step(model, {"input_ids": tokens, "labels": tokens, "use_cache": False})
            for name, value in step.items():
                total[name] += value * (len(sample) - 1) / (sum(LENGTHS) - len(LENGTHS))
    return dict(total)


def packed(**options):
    collator = transformers.DataCollatorWithFlattening(**options)
    return {**collator([{"input_ids": sample} for sample in samples()]), "use_cache": False}


@pytest.mark.parametrize("options", [{}, {"return_flash_attn_kwargs": True}, {"return_seq_idx": True}], ids=str)
@pytest.mark.parametrize("family", ["qwen3_next", "qwen3_5"])
def test_packed_equals_separate(family, options):
    stock = slow_to_forget(family)
    assert_same_results(training_step(fused_copy(stock), packed(**options)), mean_over_samples(stock))


def test_packed_under_gradient_checkpointing():
    stock = slow_to_forget()
    fused = fused_copy(stock)
    fused.gradient_checkpointing_enable()
    assert_same_results(training_step(fused, packed()), mean_over_samples(stock))


@pytest.mark.parametrize(
    ("factory", "backend"),
    [("TritonGDN", "triton"), ("GatedDeltaNet", "triton"), ("GatedDeltaNet", "eager")],
)
def test_a_layer_replaced_by_itself_reads_cu_seq_lens(factory, backend):
    stock = slow_to_forget(linear_num_key_heads=1, linear_num_value_heads=1)
    fused = replaced(stock, getattr(hp_modules, factory), backend)
    with pytest.warns(UserWarning, match="its decoder is not fused"):
        assert_same_results(training_step(fused, packed(return_flash_attn_kwargs=True)), mean_over_samples(stock))


def test_rows_packed_differently_in_one_batch():
    stock, tokens = slow_to_forget(), batch(length=9)["input_ids"]
    positions = torch.tensor([[0, 1, 2, 3, 0, 1, 2, 3, 4], [0, 1, 2, 3, 4, 5, 6, 0, 1]])
    logits = fused_copy(stock)(tokens, position_ids=positions, use_cache=False).logits
    for row, cut in enumerate([4, 7]):
        parts = [stock(part[None]).logits[0] for part in tokens[row].tensor_split([cut])]
        torch.testing.assert_close(logits[row], torch.cat(parts), rtol=1e-4, atol=1e-4)


def test_a_packed_block_compiles_to_one_graph():
    block = fused_copy(slow_to_forget()).model.layers[0]
    arguments = {"position_embeddings": None, "position_ids": torch.tensor([[0, 1, 2, 0, 1]])}
    x = torch.randn(1, 5, 32)
    torch._dynamo.reset()
    compiled = torch.compile(block, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(x, **arguments)[:, 3:], block(x[:, 3:], position_embeddings=None))


@pytest.mark.parametrize("rows", [1, 2])
def test_left_padding_changes_no_real_token(rows):
    stock, tokens = slow_to_forget("qwen3_next").eval(), batch(rows, 10)["input_ids"]
    fused, mask = fused_copy(stock), torch.ones_like(tokens)
    mask[0, :4] = 0
    logits = fused(tokens, attention_mask=mask).logits
    torch.testing.assert_close(logits[:1, 4:], stock(tokens[:1, 4:]).logits, rtol=1e-4, atol=1e-4)
    assert_same_text(stock, fused, {"input_ids": tokens, "attention_mask": mask})


@torch.no_grad()
def test_a_prompt_fed_to_the_cache_in_pieces():
    stock, tokens = slow_to_forget().eval(), batch(length=14)["input_ids"]
    fused, cache = fused_copy(stock), transformers.DynamicCache(config=stock.config)
    pieces = [fused(piece, None, None, cache).logits for piece in tokens.split([2, 6, 1, 2, 3], 1)]
    torch.testing.assert_close(torch.cat(pieces, 1), stock(tokens).logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "options", [{"num_beams": 2}, {"prompt_lookup_num_tokens": 3}, {"cache_implementation": "static"}], ids=str
)
def test_other_ways_to_generate(options):
    stock = slow_to_forget()
    assert_same_text(stock, fused_copy(stock), {"input_ids": torch.tensor([[5, 6, 7, 8, 5, 6, 7, 5, 6]])}, **options)


def test_fuse_keeps_a_layer_that_has_triton_gdn_and_tells_it_the_samples():
    stock = slow_to_forget()
    fused = replaced(stock, hp_modules.TritonGDN, "torch")
    assert hp_modules.fuse(fused, quiet=True).unchanged[LAYER] == "TritonGDN"
    assert_same_results(training_step(fused, packed()), mean_over_samples(stock))


def test_hooks_and_adapters_on_the_children_still_run():
    stock = slow_to_forget()
    fused = fused_copy(stock)
    for model in (stock, fused):
        for name in ("in_proj_qkv", "in_proj_a", "norm", "out_proj"):
            model.get_submodule(f"{LAYER}.{name}").register_forward_hook(lambda _, __, output: 1.5 * output)
    assert_same_training(stock, fused)


def test_another_activation_is_left_alone():
    stock = slow_to_forget(hidden_act="gelu")
    fused = copy.deepcopy(stock)
    assert "gelu" in hp_modules.fuse(fused, quiet=True).skipped[LAYER]
    assert_same_training(stock, fused)


def test_a_rule_that_someone_has_patched_is_left_alone(monkeypatch):
    model = slow_to_forget()
    monkeypatch.setattr(sys.modules[type(model).__module__], "torch_chunk_gated_delta_rule", lambda: None)
    assert "torch_chunk_gated_delta_rule is not one" in hp_modules.fuse(model, quiet=True).skipped[LAYER]


def test_an_unknown_module_is_a_type_error():
    with pytest.raises(TypeError, match=r"blocks\.1"):
        hp_modules.GatedDeltaNet(module=torch.nn.Linear(2, 2), module_fqn="blocks.1")

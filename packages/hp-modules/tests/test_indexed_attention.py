"""The `SparseAttention` factory on DeepSeek-V3.2 and GLM-MoE-DSA, against Transformers' own layers."""

import copy
import pickle
import sys
from unittest import mock

import pytest
import torch
import transformers
from modules_support import (
    assert_same_results,
    assert_same_text,
    assert_same_training,
    batch,
    continued_logits,
    fused_copy,
    kernel_calls,
    saved_bytes,
    square_shapes,
    tiny_model,
    training_step,
)
from torch._subclasses.fake_tensor import FakeTensorMode

import hp_modules
import hp_ops

pytestmark = pytest.mark.usefixtures("fused_prefill")

families = pytest.mark.parametrize("family", ["deepseek_v32", "glm_moe_dsa"])
LENGTH = 24
TOP_K = {"absorbed": 4, "masked": 16, "causal": 32}  # Each gives its route at LENGTH tokens.
routes = pytest.mark.parametrize("route", TOP_K)


def models(family="glm_moe_dsa", route="absorbed", **settings):
    stock = tiny_model(family, index_topk=TOP_K[route], **settings)
    return stock, fused_copy(stock)


def operators(model, inputs=None):
    return {name for name, _ in kernel_calls(model, **(inputs or batch(length=LENGTH)))}


def padded(length=LENGTH):
    """Padding on the left, on the right and in the middle. Its labels count, so its outputs must be stock's too."""
    inputs, mask = batch(3, length), torch.ones(3, length, dtype=torch.long)
    mask[0, :3] = mask[1, -4:] = mask[2, 2:4] = 0
    return inputs | {"attention_mask": mask}


@families
@routes
def test_each_route_trains_as_stock(family, route):
    stock, fused = models(family, route)
    ran = operators(fused)
    assert ("sparse_attention_forward" in ran) == (route == "absorbed")
    assert any("indexer" in name for name in ran) == (route != "causal")
    for inputs in (batch(length=LENGTH), padded()):
        assert_same_training(stock, fused, inputs)


@pytest.mark.parametrize("kind", ["plain", "padded", "packed", "hooked"])
def test_full_lists_are_promised_only_for_a_plain_batch(kind):
    fused, inputs = models()[1], padded() if kind == "padded" else batch(length=LENGTH)
    if kind == "packed":
        inputs |= {"position_ids": torch.arange(LENGTH)[None] % 12, "use_cache": False}
    if kind == "hooked":
        _hook_that_shifts_the_selection(fused.model.layers[0].self_attn)
    with mock.patch.object(hp_ops, "sparse_attention_with_sink", wraps=hp_ops.sparse_attention_with_sink) as operator:
        fused(**inputs)
    assert [call.kwargs["full_lists"] for call in operator.call_args_list] == [kind == "plain"] * 2
    if kind == "plain":
        assert ((operator.call_args.args[2] >= 0) == (torch.arange(4) <= torch.arange(LENGTH)[:, None])).all()


@families
@pytest.mark.parametrize("options", [{}, {"cache_implementation": "static"}, {"num_beams": 2}], ids=str)
@pytest.mark.parametrize("route", ["absorbed", "causal"])
def test_greedy_text_is_stocks(family, route, options):
    inputs = batch(length=9) | {"attention_mask": (torch.arange(9) >= torch.tensor([[0], [3]])).long()}
    assert_same_text(*models(family, route), inputs, **options)


@routes
def test_a_cached_prompt_may_be_continued_by_several_tokens(route):
    stock, fused = models(route=route)
    actual, expected = (continued_logits(model, [15, 9]) for model in (fused, stock))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@families
def test_a_long_sequence_builds_nothing_square_and_saves_linearly(family):
    stock, fused = models(family)
    assert square_shapes(stock, padded(101))
    assert not square_shapes(fused, padded(101))
    assert saved_bytes(fused, batch(1, 200)) <= 2 * saved_bytes(fused, batch(1, 100))


@routes
def test_no_route_saves_more_than_stock(route):
    stock, fused = models(route=route)
    assert saved_bytes(fused, batch(length=LENGTH)) < saved_bytes(stock, batch(length=LENGTH))


def _layers_only(stock):
    fused = copy.deepcopy(stock)
    entry = {"match": "*.self_attn", "replace_module": {"_target_": "hp_modules.SparseAttention"}}
    hp_modules.apply_plan(fused, hp_modules.load_plan({"plan_overrides": [entry]}), quiet=True)
    return fused


@routes
@pytest.mark.parametrize("fuse", [fused_copy, _layers_only])
@pytest.mark.parametrize("told_by", ["position_ids", "cu_seq_lens_q", "seq_idx", "padded"])
def test_packed_samples_equal_separate_ones(route, fuse, told_by):
    stock, sizes = tiny_model("glm_moe_dsa", index_topk=TOP_K[route]), [9, 1, 14]
    tokens, positions = batch(1, LENGTH)["input_ids"], torch.cat([torch.arange(size) for size in sizes])[None]
    alone = torch.cat([stock(sample).logits for sample in tokens.split(sizes, 1)], 1)
    keywords = {
        "position_ids": {"position_ids": positions},
        "cu_seq_lens_q": {"cu_seq_lens_q": torch.tensor([0, 9, 10, 24], dtype=torch.int32)},
        "seq_idx": {"seq_idx": (positions == 0).cumsum(1)},
        "padded": {"position_ids": positions, "attention_mask": (torch.arange(LENGTH) < 21)[None]},
    }[told_by]
    real = slice(21 if told_by == "padded" else None)
    torch.testing.assert_close(fuse(stock)(tokens, **keywords).logits[:, real], alone[:, real], atol=1e-4, rtol=1e-4)


@routes
def test_boundaries_may_run_through_several_rows(route):
    (stock, fused), tokens, sizes = models(route=route), batch(2, LENGTH)["input_ids"], [9, 15, 20, 4]
    alone = torch.cat([stock(sample[None]).logits[0] for sample in tokens.flatten().split(sizes)])
    packed = fused(tokens, cu_seq_lens_q=torch.tensor([0, *sizes]).cumsum(0)).logits
    torch.testing.assert_close(packed.flatten(0, 1), alone, atol=1e-4, rtol=1e-4)


def test_packed_samples_are_refused_by_a_stock_indexer():
    _, fused = models()
    del fused.model.layers[0].self_attn.indexer.forward
    with pytest.raises(ValueError, match="cannot be kept apart: an indexer runs its stock forward"):
        fused(**batch(1, LENGTH), position_ids=torch.arange(LENGTH)[None] % 12)


def _hook_on_projection(layer):
    layer.kv_b_proj.register_forward_hook(lambda module, args, out: out.tanh())


def _own_expansion(layer):
    layer.expand_kv = lambda *latents: [2 * part for part in type(layer).expand_kv(layer, *latents)]


def _hook_that_adds_the_first_token(layer):
    layer.indexer.register_forward_hook(lambda module, args, out: torch.nn.functional.pad(out, (0, 1)))


def _hook_that_shifts_the_selection(layer):
    layer.indexer.register_forward_hook(lambda module, args, out: torch.where(out < 0, out, out + 1))


def _hook_in_the_indexer(layer):
    layer.indexer.weights_proj.register_forward_hook(lambda module, args, out: -out)


@pytest.mark.parametrize("route", ["absorbed", "causal"])
@pytest.mark.parametrize(
    "change",
    [
        _hook_on_projection,
        _own_expansion,
        _hook_that_adds_the_first_token,
        _hook_that_shifts_the_selection,
        _hook_in_the_indexer,
    ],
)
def test_changes_made_after_fusing_are_honoured(change, route):
    stock, fused = models(route=route)
    for model in (stock, fused):
        change(model.model.layers[0].self_attn)
    assert_same_training(stock, fused, batch(length=LENGTH))


def test_an_adapter_on_the_latents_projection_trains():
    peft = pytest.importorskip("peft")
    config, adapted = peft.LoraConfig(target_modules=["kv_b_proj", "wq_b"], init_lora_weights=False), []
    for model in models():
        torch.manual_seed(0)
        adapted.append(peft.get_peft_model(model, copy.deepcopy(config)))
    assert_same_training(*adapted, batch(length=LENGTH))


@routes
def test_dropout_is_stocks(route):
    results = []
    for model in models(route=route, attention_dropout=0.3):
        torch.manual_seed(0)
        results.append(training_step(model, batch(length=LENGTH)))
    assert_same_results(*results)


def test_eager_attention_gives_its_weights():
    stock, fused = models()
    weights = []
    for model in (stock, fused):
        model.set_attn_implementation("eager")
        weights.append(model(**padded(), output_attentions=True).attentions)
    assert len(weights[0]) == 2
    torch.testing.assert_close(weights[1], weights[0], atol=1e-5, rtol=1e-4)
    assert any("keeps the eager" in note for note in hp_modules.fuse(stock, quiet=True).notes)


@routes
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(route, reentrant):
    stock, fused = models(route=route)
    fused.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_training(stock, fused, batch(length=LENGTH))


def test_autocast_and_half_precision():
    stock, fused = models("deepseek_v32")
    expected = stock(**padded()).loss
    with torch.autocast("cpu", torch.bfloat16):
        mixed = fused(**padded()).loss
    mixed.backward()
    for loss in (mixed, training_step(fused.bfloat16(), padded())["loss"]):
        torch.testing.assert_close(loss.float(), expected, atol=0, rtol=0.02)


def test_a_pickle_is_fused_and_fusing_again_changes_nothing():
    stock, fused = models()
    loaded = pickle.loads(pickle.dumps(fused))
    assert operators(loaded) == operators(fused)
    assert_same_training(stock, loaded, padded())
    assert not hp_modules.fuse(loaded, quiet=True).replaced


def test_a_compiled_layer_makes_one_graph():
    stock, fused = models()
    fused.model.layers[0].self_attn.compile(fullgraph=True, backend="eager")
    assert_same_training(stock, fused, padded())


@routes
def test_the_meta_device_and_fake_tensors(route):
    config = tiny_model("glm_moe_dsa", index_topk=TOP_K[route], mlp_layer_types=["dense"] * 2).config
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    assert hp_modules.fuse(model, quiet=True).replaced["model.layers.1.self_attn"] == "SparseAttention"
    with FakeTensorMode(allow_non_fake_inputs=True):
        tokens = torch.ones(2, LENGTH, dtype=torch.long, device="meta")
        hidden = model.model(tokens, attention_mask=tokens, use_cache=False).last_hidden_state
    assert hidden.shape == (2, LENGTH, 32)


@pytest.mark.parametrize("helper", ["select_topk_indices", "build_attention_mask_from_topk"])
def test_a_patched_helper_is_still_called(helper, monkeypatch):
    stock = tiny_model("deepseek_v32")
    source = sys.modules[type(stock).__module__]
    select = source.select_topk_indices
    patches = {
        "select_topk_indices": lambda scores, budget: select(scores, budget - 1),
        "build_attention_mask_from_topk": lambda *args, **kwargs: None,
    }
    monkeypatch.setattr(source, helper, patches[helper])
    fused = copy.deepcopy(stock)
    assert "indexer" in hp_modules.fuse(fused, quiet=True).partly["model.layers.0.self_attn"]
    assert_same_training(stock, fused, batch(length=LENGTH))


def test_hyper_parallels_recipe():
    def entry(match, name):
        target = f"hyper_parallel.models.deepseek_v32.adapter.conversion.module_replacement.replace_deepseek_v32_{name}"
        return {"match": match, "replace": {"kind": "module", "implementation": {"_target_": target}}}

    entries = [
        entry(["*.input_layernorm", "*.post_attention_layernorm", "model.norm"], "rms_norm"),
        entry("*.self_attn", "dsa_attention"),
        entry("*.mlp.experts", "grouped_experts"),
    ]
    stock = tiny_model("deepseek_v32")
    fused = copy.deepcopy(stock)
    report = hp_modules.apply_plan(fused, hp_modules.load_plan({"plan_overrides": entries}), quiet=True)
    assert not report.skipped
    assert sorted(report.replaced.values()) == ["GroupedExperts", *["RMSNorm"] * 5, *["SparseAttention"] * 2]
    assert "sparse_attention_forward" in operators(fused)
    assert_same_training(stock, fused, padded())

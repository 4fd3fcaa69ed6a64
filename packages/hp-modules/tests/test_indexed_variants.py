"""Indexed attention with sinks (HY-V4), with pooled keys (GLM-5-next) and without a latent (Qwen4), against stock."""

import copy
import pickle
from unittest import mock

import pytest
import torch
from modules_support import (
    assert_same_results,
    assert_same_text,
    assert_same_training,
    batch,
    continued_logits,
    fused_copy,
    kernel_calls,
    saved_tensors,
    square_shapes,
    tiny_model,
    training_step,
)
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import hp_modules
import hp_ops

pytestmark = pytest.mark.usefixtures("fused_prefill")
exhaustive = pytest.mark.exhaustive

HY, GLM, QWEN = FAMILIES = ("hy_v4", "glm5_next", "qwen4_moe")
LENGTH = 26
# At LENGTH tokens the first is absorbed if there is a latent, the second is masked, and the third leaves out no key.
FEW, MANY, ALL = 3, 18, 27


def models(family, budget=FEW, **settings):
    """Groups hold three tokens. Qwen4 keeps its four indexer heads, so many of its scores tie at zero."""
    own = {
        HY: {"index_topk": budget},
        GLM: {"index_topk": budget, "index_kpool": 3},
        QWEN: {"indexer_budget": budget, "indexer_compress_ratio": 3},
    }
    stock = tiny_model(family, **own[family] | settings)
    with torch.no_grad():
        for name, weight in stock.named_parameters():
            if "kpool" in name:
                weight.normal_(std=0.2, generator=torch.Generator().manual_seed(0))
    if family == QWEN:  # A state that decays at once leaves its rate a gradient of mere rounding.
        slow_decays(stock)
    return stock, fused_copy(stock)


def slow_decays(model):
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            torch.nn.init.constant_(weight, -2)


def cases(*quick):
    """Every family and budget. Those that are not listed are exhaustive."""
    pairs = [(family, budget) for family in FAMILIES for budget in (FEW, MANY, ALL)]
    marked = [pytest.param(*pair, marks=() if pair in quick else exhaustive) for pair in pairs]
    return pytest.mark.parametrize(("family", "budget"), marked)


def scattered(length=LENGTH):
    real = torch.ones(3, length, dtype=torch.long)
    real[0, :4] = real[1, -5:] = real[2, 4:6] = 0
    return batch(3, length) | {"attention_mask": real}


def last_layer(model):
    return next(module for name, module in reversed([*model.named_modules()]) if name.endswith("self_attn"))


@cases((HY, FEW), (HY, MANY), (HY, ALL), (GLM, FEW), (QWEN, MANY))
def test_each_route_trains_as_stock(family, budget):
    stock, fused = models(family, budget)
    ran = {name for name, _ in kernel_calls(fused, **batch(length=LENGTH))}
    assert ("sparse_attention_forward" in ran) == (budget == FEW and family != QWEN)
    assert ("lightning_indexer" in ran) == (budget != ALL and family != QWEN)
    for inputs in (batch(length=LENGTH), scattered()):
        assert_same_training(stock, fused, inputs)
    assert not [name for name in training_step(fused) if "indexer" in name]


class Float64(TorchFunctionMode):
    """Models cast to fp32 in many places, whatever their dtype."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        def wide(value):
            return torch.float64 if value is torch.float32 else value

        func = torch.Tensor.double if func is torch.Tensor.float else func
        return func(*map(wide, args), **{name: wide(value) for name, value in (kwargs or {}).items()})


@cases((GLM, FEW))
def test_with_slow_decays_only_rounding_differs(family, budget):
    """In fp32 stock's own gradient of GLM's `attn_hc.scale`, a sum that nearly cancels, is then 1.4e-4 off."""
    stock = models(family, budget)[0].double()
    stock.set_experts_implementation("eager")
    slow_decays(stock)
    fused = fused_copy(stock)
    for inputs in (batch(length=LENGTH), scattered()):
        with Float64():
            assert_same_training(stock, fused, inputs, tolerance=1e-10)


@pytest.mark.parametrize("queries", [1, pytest.param(2048, marks=exhaustive)])
def test_equal_scores_are_chosen_among_as_stock_does(queries, monkeypatch):
    monkeypatch.setattr("hp_modules._layers.indexed_attention.unweighted._FEWEST_QUERIES", queries)
    stock, fused = models(QWEN, 33)
    for inputs in (batch(length=70), scattered(70)):
        assert_same_training(stock, fused, inputs)
    actual, expected = (continued_logits(model, [40, 30]) for model in (fused, stock))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)

    tokens, sizes = batch(2, 100)["input_ids"], [7, 93, 55, 45]
    alone = torch.cat([stock(sample[None], use_cache=False).logits[0] for sample in tokens.flatten().split(sizes)])
    positions = torch.cat([torch.arange(size) for size in sizes]).view(2, -1)
    packed = fused(tokens, position_ids=positions, use_cache=False).logits
    torch.testing.assert_close(packed.flatten(0, 1), alone, atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize(("family", "part", "has_graph"), [(QWEN, "index_qk_proj", True), (HY, "wq_b", False)])
def test_a_hook_inside_an_indexer_gets_a_graph_where_stock_records_one(family, part, has_graph):
    seen = []
    for model in models(family):
        (projection,) = (module for name, module in model.named_modules() if name.endswith(f"indexer.{part}"))
        projection.register_forward_hook(lambda module, args, out: seen.append(out.requires_grad))
        training_step(model, batch(length=LENGTH))
    assert seen == [has_graph, has_graph]


@exhaustive
@pytest.mark.usefixtures("quick_checks")
@pytest.mark.parametrize("budget", [FEW, ALL])
def test_a_check_takes_the_route_that_training_takes(budget):
    with mock.patch.object(hp_ops, "attention", wraps=hp_ops.attention) as operator:
        result = hp_modules.check(models(QWEN, budget)[0], batch(length=LENGTH))
    assert result.ok
    assert {call.kwargs.get("mask") is None for call in operator.call_args_list} == {budget == ALL}


@exhaustive
@pytest.mark.parametrize("budget", [FEW, MANY, ALL])
def test_a_layer_may_share_an_earlier_choice_of_groups(budget):
    layers = {"layer_types": ["indexed_attention"] * 2, "indexer_types": ["full", "shared"]}
    stock, fused = models(GLM, budget, **layers)
    assert last_layer(fused).indexer is None
    for inputs in (batch(length=LENGTH), scattered()):
        assert_same_training(stock, fused, inputs)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_report_names_the_layers_and_not_their_indexers(family):
    report = hp_modules.fuse(models(family)[0], quiet=True)
    assert sum(factory == "SparseAttention" for factory in report.replaced.values()) == (3 if family == HY else 2)
    assert not report.partly
    assert not [name for name in report.skipped if name.endswith("indexer")]


@pytest.mark.parametrize("length", [8, 9])
def test_causal_attention_is_taken_for_just_as_long_as_groups_and_tail_hold_every_token(length):
    stock, fused = models(QWEN, 6)
    with mock.patch.object(hp_ops, "attention", wraps=hp_ops.attention) as operator:
        assert_same_training(stock, fused, batch(length=length))
    assert (operator.call_args.kwargs.get("mask") is None) == (length == 8)


@exhaustive
@pytest.mark.parametrize("budget", [FEW, ALL])
def test_groups_without_a_tail(budget):
    stock, fused = models(GLM, budget, index_kpool_always_select_tail=False)
    for inputs in (batch(length=LENGTH), scattered()):
        assert_same_training(stock, fused, inputs)


@exhaustive
@pytest.mark.parametrize("budget", [2, 7])
def test_a_budget_that_is_no_multiple_of_a_group(budget):
    stock, fused = models(QWEN)
    for model in (stock, fused):
        last_layer(model).indexer.token_budget = budget
    for inputs in (batch(length=LENGTH), scattered()):
        assert_same_training(stock, fused, inputs)


@pytest.mark.parametrize("family", [HY, pytest.param(GLM, marks=exhaustive)])
def test_a_negative_scale_acts_on_its_own_side_of_the_relu(family):
    stock, fused = models(family)
    for module in (*stock.modules(), *fused.modules()):
        if hasattr(module, "softmax_scale"):
            module.softmax_scale = -0.5
    assert_same_training(stock, fused, batch(length=LENGTH))


@pytest.mark.parametrize("told_by", ["position_ids", "cu_seq_lens_q", "padded"])
@cases((HY, MANY), (GLM, FEW))
def test_packed_samples_equal_separate_ones(family, budget, told_by):
    (stock, fused), tokens, sizes = models(family, budget), batch(2, LENGTH)["input_ids"], [4, 1, 21, 11, 8, 7]
    real = torch.ones_like(tokens, dtype=torch.bool)
    if told_by == "padded":
        real[0, -2:] = real[1, :2] = False
    pieces = zip(tokens.flatten().split(sizes), real.flatten().split(sizes), strict=True)
    alone = torch.cat([stock(sample[kept][None], use_cache=False).logits[0] for sample, kept in pieces])
    keywords = {"cu_seq_lens_q": torch.tensor([0, *sizes]).cumsum(0).int()}
    if told_by == "position_ids":
        keywords = {"position_ids": torch.cat([torch.arange(size) for size in sizes]).view(2, -1)}
    packed = fused(tokens, attention_mask=real.long() if told_by == "padded" else None, **keywords).logits
    torch.testing.assert_close(packed[real], alone, atol=2e-4, rtol=2e-4)


def test_packed_samples_that_the_budget_covers_need_no_mask():
    fused, inputs = models(HY, 13)[1], batch(length=LENGTH) | {"position_ids": torch.arange(LENGTH)[None] % 13}
    with mock.patch.object(hp_ops, "attention", wraps=hp_ops.attention) as operator:
        fused(**inputs)
    assert [call.kwargs["cu_seqlens"].tolist() for call in operator.call_args_list] == [[0, 13, 26, 39, 52]] * 2


@pytest.mark.parametrize(
    "options",
    [{}, *(pytest.param(o, marks=exhaustive) for o in ({"cache_implementation": "static"}, {"num_beams": 2}))],
)
@cases((HY, FEW), (QWEN, FEW))
def test_greedy_text_is_stocks(family, budget, options):
    inputs = batch(length=11) | {"attention_mask": (torch.arange(11) >= torch.tensor([[0], [4]])).long()}
    assert_same_text(*models(family, budget), inputs, **options)


@cases((GLM, FEW))
def test_a_cached_prompt_may_end_inside_a_group(family, budget):
    stock, fused = models(family, budget)
    actual, expected = (continued_logits(model, [16, 10]) for model in (fused, stock))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", [HY, pytest.param(GLM, marks=exhaustive)])
def test_a_long_sequence_builds_nothing_square(family):
    stock, fused = models(family)
    assert square_shapes(stock, scattered(101))
    assert not square_shapes(fused, scattered(101))


def test_a_mask_larger_than_its_lists_is_built_again_and_the_kernel_is_not_run_again():
    class Kernels(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            ran.append(func.__name__)
            return func(*args, **(kwargs or {}))

    (stock, fused), inputs, ran = models(QWEN), batch(1, 53), []
    for model, saves_square in ((stock, True), (fused, False)):
        assert any(each.shape[-2:] == (53, 53) for each in saved_tensors(model, inputs)) == saves_square
    with Kernels():
        results = training_step(fused, inputs)
    assert ran.count("attention_forward.default") == 1
    assert_same_results(results, training_step(stock, inputs))

    fused.zero_grad()
    loss = fused(**inputs, skip_logits=False).loss
    loss.backward(retain_graph=True)
    loss.backward()
    twice = {name: weight.grad / 2 for name, weight in fused.named_parameters() if weight.grad is not None}
    assert_same_results(twice | {"loss": loss.detach()}, results)


def test_sinks_keep_their_eager_function_for_its_weights_and_for_dropout():
    stock, fused = models(HY)
    actual, expected = (model(**scattered(), output_attentions=True).attentions for model in (fused, stock))
    assert len(expected) == 2
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4)

    stock, fused = models(HY, attention_dropout=0.3)
    results = []
    for model in (stock, fused):
        torch.manual_seed(0)
        results.append(training_step(model, batch(length=LENGTH)))
    assert_same_results(*results)
    assert "dropout" in hp_modules.fuse(stock, quiet=True).partly["model.layers.0.self_attn"]


@exhaustive
@pytest.mark.parametrize("family", FAMILIES)
def test_a_hook_may_list_later_tokens(family):
    stock, fused = models(family, MANY)
    for name, module in (*stock.named_modules(), *fused.named_modules()):
        if name.endswith("indexer"):
            module.register_forward_hook(lambda module, args, out: torch.where(out < 0, out, out + 1))
    assert_same_training(stock, fused, batch(length=LENGTH))


@pytest.mark.parametrize("reentrant", [False, True])
@cases()
def test_checkpointing(family, budget, reentrant):
    stock, fused = models(family, budget)
    fused.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_training(stock, fused, batch(length=LENGTH))
    hp_modules.fuse(fused, quiet=True, activation_budget=2**15)
    for _ in range(2):
        assert_same_training(stock, fused, batch(length=LENGTH))


@cases()
def test_autocast_and_half_precision(family, budget):
    stock, fused = models(family, budget)
    expected = stock(**scattered()).loss
    with torch.autocast("cpu", torch.bfloat16):
        mixed = fused(**scattered()).loss
    mixed.backward()
    for loss in (mixed, training_step(fused.bfloat16(), scattered())["loss"]):
        torch.testing.assert_close(loss.float(), expected, atol=0, rtol=0.03)


@exhaustive
@pytest.mark.parametrize("family", FAMILIES)
def test_adapters_pickles_compiling_and_unfusing(family):
    peft = pytest.importorskip("peft")
    stock, fused = models(family)
    loaded = pickle.loads(pickle.dumps(fused))
    assert kernel_calls(loaded, **batch()) == kernel_calls(fused, **batch())
    last_layer(loaded).compile(fullgraph=True, backend="eager")
    assert_same_training(stock, loaded, scattered())
    assert hp_modules.check(copy.deepcopy(stock), batch(length=LENGTH)).ok

    targets = ["kv_b_proj", "wq_b", "v_proj", "index_qk_proj"]
    for model in (stock, fused):
        torch.manual_seed(0)
        peft.inject_adapter_in_model(peft.LoraConfig(target_modules=targets, init_lora_weights=False), model)
    assert_same_training(stock, fused, batch(length=LENGTH))
    hp_modules.unfuse(fused)
    assert not kernel_calls(fused, **batch())

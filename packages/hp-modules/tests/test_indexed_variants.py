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
    """Groups hold three tokens. With few heads many scores would tie at zero, where top-k chooses as it likes."""
    own = {
        HY: {"index_topk": budget},
        GLM: {"index_topk": budget, "index_kpool": 3},
        QWEN: {"indexer_budget": budget, "indexer_compress_ratio": 3, "indexer_n_heads": 24},
    }
    stock = tiny_model(family, **own[family] | settings)
    with torch.no_grad():
        for name, weight in stock.named_parameters():
            if "kpool" in name:
                weight.normal_(std=0.2, generator=torch.Generator().manual_seed(0))
            elif name.endswith(
                "linear_attn.A_log"
            ):  # A state that decays at once leaves this a gradient of mere rounding.
                weight.fill_(-2)
    return stock, fused_copy(stock)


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
    assert ("lightning_indexer" in ran) == (budget != ALL)
    for inputs in (batch(length=LENGTH), scattered()):
        assert_same_training(stock, fused, inputs)
    assert not [name for name in training_step(fused) if "indexer" in name]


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

"""`return_log_probs=True`."""

import pytest
import torch
from modules_support import (
    VOCABULARY,
    RecordShapes,
    assert_same_results,
    batch,
    capped_config,
    fused_copy,
    kernel_calls,
    tiny_config,
    tiny_model,
)
from transformers import AutoModelForCausalLM

TOKENS = batch(length=160)["input_ids"]
LABELS = TOKENS.masked_fill(TOKENS % 3 == 0, -100)
NEXT = torch.nn.functional.pad(LABELS[:, 1:], (0, 1), value=-100)
INPUTS = {"input_ids": TOKENS, "labels": LABELS, "use_cache": False}


def results(model, loss, log_probs, entropy):
    model.zero_grad()
    weights = torch.randn(2, *log_probs.shape, generator=torch.Generator().manual_seed(0)) / 100
    (loss + (weights[0] * log_probs + weights[1] * entropy).sum()).backward()
    values = {"loss": loss.detach(), "log_probs": log_probs.detach(), "entropy": entropy.detach()}
    return values | {name: each.grad for name, each in model.named_parameters() if each.grad is not None}


def assert_equals_stock(stock, fused, inputs=INPUTS, targets=NEXT, **options):
    theirs, ours = stock(**inputs), fused(**inputs, return_log_probs=True, **options)
    tokens, counted = torch.distributions.Categorical(logits=theirs.logits), targets != -100
    expected = results(stock, theirs.loss, tokens.log_prob(targets.clamp_min(0)) * counted, tokens.entropy() * counted)
    assert_same_results(results(fused, ours.loss, ours.log_probs, ours.entropy), expected)
    return ours


@pytest.mark.parametrize(
    "config",
    [tiny_config("llama"), capped_config(), tiny_config("qwen3_moe", output_router_logits=True)],
    ids=["plain", "soft cap", "auxiliary loss"],
)
def test_values_and_gradients_are_those_of_the_logits(config):
    torch.manual_seed(0)
    stock = AutoModelForCausalLM.from_config(config)
    assert assert_equals_stock(stock, fused_copy(stock)).logits is None


@pytest.fixture
def stock():
    return tiny_model()


@pytest.fixture
def fused(stock):
    return fused_copy(stock)


@pytest.mark.parametrize(
    ("arguments", "targets"),
    [
        ({"shift_labels": LABELS, "num_items_in_batch": 7}, LABELS),
        ({"logits_to_keep": 4, "labels": LABELS[:, -4:]}, NEXT[:, -4:]),
    ],
    ids=["shift_labels", "logits_to_keep"],
)
def test_the_losss_arguments_count(stock, fused, arguments, targets):
    assert_equals_stock(stock, fused, INPUTS | arguments, targets)


@pytest.mark.parametrize("training", [True, False])
def test_one_pass_gives_all_and_builds_no_logits(fused, training):
    options = {"return_log_probs": True, "return_token_accuracy": True}
    labels = torch.where(TOKENS % 2 == 0, fused(TOKENS).logits.argmax(-1).roll(1, 1), LABELS)
    with RecordShapes() as shapes:
        output = fused.train(training)(TOKENS, labels=labels, **options)
    assert not any(
        shape[-1:] == (VOCABULARY,) and shape.numel() >= TOKENS.numel() * VOCABULARY for shape in shapes.seen
    )
    assert 0 < output.token_accuracy == fused(TOKENS, labels=labels, return_token_accuracy=True).token_accuracy
    heads = [name for name, _ in kernel_calls(fused, **INPUTS, **options) if name.startswith("linear")]
    assert heads == ["linear_log_probs_forward"]


def test_a_hooked_head_and_a_wish_for_logits_give_the_same_fields(stock, fused):
    assert assert_equals_stock(stock, fused, skip_logits=False).logits is not None
    for model in (stock, fused):
        model.lm_head.register_forward_hook(lambda _, __, logits: -logits)
    assert assert_equals_stock(stock, fused).logits is None


def test_a_tuple_ends_with_them(fused):
    named = fused(**INPUTS, return_log_probs=True, return_token_accuracy=True)
    loss, *rest = fused(**INPUTS, return_log_probs=True, return_token_accuracy=True, return_dict=False)
    torch.testing.assert_close([loss, *rest], [named.loss, named.log_probs, named.entropy, named.token_accuracy])


def test_labels_are_needed(fused):
    with pytest.raises(ValueError, match="return_log_probs needs labels"):
        fused(TOKENS, return_log_probs=True)


@pytest.mark.exhaustive
def test_it_compiles_to_one_graph(stock, fused):
    assert_equals_stock(stock, fused)
    compiled = torch.compile(fused, backend="aot_eager", fullgraph=True)(**INPUTS, return_log_probs=True)
    torch.testing.assert_close(compiled.log_probs, fused(**INPUTS, return_log_probs=True).log_probs)

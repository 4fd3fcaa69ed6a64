"""Switching a trainer's function for ours, on stand-ins. tests-integration/trainers has the real trainers."""

import copy
import dataclasses
import gc
import sys
import types
import weakref

import pytest
import torch
from modules_support import assert_same_results, batch, capped_config, kernel_calls, tiny_config
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM

import hp_modules
from hp_modules._layers.loss.targets import next_tokens
from hp_modules._on_load import loaders
from hp_modules._trainers import verl
from hp_modules._trainers.entry import Call
from hp_modules._trainers.scored_logits import log_probs_in, token_means
from hp_modules._trainers.scoring import expecting, score_labels, scores_from

TOKENS = batch(rows=4, length=20)["input_ids"]
LABELS = next_tokens(TOKENS.masked_fill(TOKENS % 3 == 0, -100))


def load(is_capped=False, **options):
    """A stock model and its twin, fused on load."""
    torch.manual_seed(0)
    config = capped_config() if is_capped else tiny_config("qwen3")
    stock = AutoModelForCausalLM.from_config(config)
    with hp_modules.fuse_on_load(**options):
        fused = AutoModelForCausalLM.from_config(config)
    fused.load_state_dict(stock.state_dict())
    return stock, fused


def results(model, value):
    model.zero_grad()
    (value * torch.randn(value.shape, generator=torch.Generator().manual_seed(0))).sum().backward()
    return {"value": value.detach()} | {name: each.grad for name, each in model.named_parameters()}


def token_head(hidden, weight, labels, temperature=1.0, smoothing=0.0):
    tokens = torch.distributions.Categorical(logits=hidden @ weight.T / temperature)
    return (tokens.log_prob(labels) + smoothing * tokens.logits.mean(-1)).flatten(), tokens.entropy().flatten()


class Trainer:
    def __init__(self, model, module):
        self.model, self.module = model, module

    def step(self, **options):
        hidden = self.model.model(TOKENS).last_hidden_state
        return torch.stack(self.module.head(hidden, self.model.lm_head.weight, TOKENS, 0.8, **options))

    def heads(self, **options):
        return [call for call in kernel_calls(self.step, **options) if call[0].startswith("linear")]


@pytest.fixture
def release(monkeypatch):
    """Puts a trainer with this `head` function in the table, as one that takes verl's arguments."""

    def release(head=token_head):
        module = types.ModuleType("a_trainer")
        module.head = head
        entry = dataclasses.replace(
            verl.ENTRIES[1], title="its head", module="a_trainer", replacements={"head": verl._triton_head},
            case=lambda module, model: module.head(*verl._operands(model)), reference=None,
        )  # fmt: skip
        monkeypatch.setitem(sys.modules, "a_trainer", module)
        monkeypatch.setattr(loaders, "ENTRIES", [entry])
        return module

    return release


def test_only_models_that_were_fused_on_load_get_our_head(release, capsys):
    module = release()
    stock, fused = (Trainer(model, module) for model in load())
    state = torch.get_rng_state()
    for _ in range(2):
        assert_same_results(results(fused.model, fused.step()), results(stock.model, stock.step()))
    assert torch.equal(state, torch.get_rng_state())
    assert (
        fused.heads() == Trainer(copy.deepcopy(fused.model), module).heads() == [("linear_log_probs_forward", "torch")]
    )
    with hp_modules.fuse_on_load():
        assert not stock.heads()
    printed = capsys.readouterr().err
    assert printed.count("its head is replaced by linear_log_probs, on torch") == 1
    assert "not in effect" not in printed
    hp_modules.unfuse(fused.model)
    assert not fused.heads()


def test_the_small_case_is_untouched_by_the_modes_of_the_first_call(release):
    module = release()
    trainer, saved = Trainer(load()[1], module), []
    hooks = torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None)
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16), hooks:
        assert trainer.heads()
    assert not saved


def other_values(hidden, weight, labels, temperature):
    return token_head(hidden, weight, labels, temperature, smoothing=0.01)


def other_gradients(hidden, weight, labels, temperature):
    log_probs, entropy = token_head(hidden, weight, labels, temperature)
    return log_probs, entropy.detach()


def other_names(hidden, weight, targets, temperature):
    return token_head(hidden, weight, targets, temperature)


def other_needs(hidden, weight, labels, temperature):
    assert len(weight) % 8 == 0
    return token_head(hidden, weight, labels, temperature)


@pytest.mark.parametrize("head", [other_values, other_gradients, other_names, other_needs])
def test_a_release_that_changes_the_function_is_left_alone(release, head, capsys):
    module = release(head)
    stock, fused = (Trainer(model, module) for model in load())
    assert_same_results(results(fused.model, fused.step()), results(stock.model, stock.step()))
    assert not fused.heads()
    printed = capsys.readouterr().err
    assert printed.count("its head is left alone") == printed.count("the fused loss is not in effect") == 1


def test_a_call_with_an_option_that_we_lack_is_the_trainers(release, capsys):
    module = release()
    stock, fused = (Trainer(model, module) for model in load())
    assert_same_results(
        results(fused.model, fused.step(smoothing=0.1)), results(stock.model, stock.step(smoothing=0.1))
    )
    assert fused.heads(smoothing=0.0)
    assert capsys.readouterr().err.count("its head stays in calls with smoothing") == 1


@pytest.mark.parametrize("way", ["skip", "pattern", "plan", "backend", "variable"])
def test_the_users_choices_reach_the_head(release, way, tmp_path, monkeypatch):
    module, plan = release(), tmp_path / "plan.yaml"
    plan.write_text("plan_overrides:\n- match: '*.mlp'\n  replace_module: hp_modules.SwiGLUMLP\n")
    options = {
        "skip": {"skip": "CausalLMLoss"}, "pattern": {"skip": "*"}, "plan": {"plan": plan},
        "backend": {"backend": "linear_log_probs=eager"}, "variable": {},
    }  # fmt: skip
    if way == "variable":
        monkeypatch.setenv("HP_OPS_BACKEND", "linear_log_probs=eager")
    assert not Trainer(load(**options[way])[1], module).heads()


def scored_logits(model, labels=LABELS, **options):
    with expecting(Call(None, "", "auto"), model, labels, **options):
        output = model(TOKENS, use_cache=False)
    assert list(output) == ["logits"]
    return output.logits


SOME = torch.tensor([True, False, True, True])
WITHOUT_VALUES = {
    "mean": lambda logits: logits.float().mean(),
    "mean of a half": lambda logits: logits.split(2, dim=0)[1].mean(),
    "sum of some": lambda logits: logits[SOME][torch.tensor([2, 0])].nansum(),
}
WITH_VALUES = {
    "squares of some": lambda logits: logits[SOME].square().sum(-1),
    "mean of some positions": lambda logits: logits.split(5, 1)[1].mean(),
    "mean after an edit": lambda logits: logits.mul_(3).mean(),
}


@pytest.mark.parametrize("is_capped", [False, True])
def test_scored_logits_are_the_logits_whatever_is_read(is_capped):
    stock, fused = load(is_capped)
    for name, read in (WITHOUT_VALUES | WITH_VALUES).items():
        model = copy.deepcopy(fused)
        expected = results(stock, read(stock(TOKENS).logits))
        assert_same_results(results(model, read(scored_logits(model))), expected)
        assert (type(scored_logits(model)) is torch.Tensor) == (name in WITH_VALUES), name


def test_scored_logits_know_only_the_labels_that_were_expected():
    stock, fused = load()
    logits, real = scored_logits(fused, predicts=True), stock(TOKENS).logits
    assert log_probs_in(logits, LABELS.roll(1, 0)) is None
    assert log_probs_in(logits[SOME], LABELS) is None
    assert torch.equal(logits.argmax(-1), real.argmax(-1))
    torch.testing.assert_close(token_means(logits), real.mean(-1))
    expected = -torch.nn.functional.cross_entropy(real.mT, LABELS, reduction="none")
    assert_same_results(results(fused, log_probs_in(logits, LABELS)), results(stock, expected))
    logits.detach().zero_()
    assert log_probs_in(logits, LABELS) is None


@pytest.mark.parametrize("kept", [7, torch.arange(20) % 4 == 1], ids=["the last", "a mask"])
def test_the_expected_labels_follow_logits_to_keep(kept):
    stock, fused = load()
    labels = LABELS[:, -kept:] if isinstance(kept, int) else LABELS[:, kept]
    with expecting(Call(None, "", "auto"), fused, LABELS), torch.autocast("cpu", torch.bfloat16):
        log_probs = log_probs_in(fused(TOKENS, logits_to_keep=kept).logits.float(), labels)
    expected = -torch.nn.functional.cross_entropy(
        stock(TOKENS, logits_to_keep=kept).logits.mT, labels, reduction="none"
    )
    assert_same_results(results(fused, log_probs), results(stock, expected), tolerance=0.05)


def test_log_probs_pass_through_the_hooks_of_a_wrapper():
    """DeepSpeed divides the gradient of each output by the number of micro-batches."""
    stock, fused = load()

    def scale_gradients(model, arguments, output):
        for each in tree_leaves(output):
            each.register_hook(lambda gradient: gradient / 4)

    for model in (stock, fused):
        model.register_forward_hook(scale_gradients)
    expected = -torch.nn.functional.cross_entropy(stock(TOKENS, use_cache=False).logits.mT, LABELS, reduction="none")
    assert_same_results(results(fused, log_probs_in(scored_logits(fused), LABELS)), results(stock, expected))


@pytest.mark.parametrize("obstacle", ["other shape", "hooked head"])
def test_real_logits_come_back_where_the_head_cannot_score(obstacle):
    stock, fused = load()
    if obstacle == "hooked head":
        fused.lm_head.register_forward_hook(lambda *_: None)
    logits = scored_logits(fused, LABELS[:, 1:] if obstacle == "other shape" else LABELS)
    assert type(logits) is torch.Tensor
    assert_same_results(results(fused, logits), results(stock, stock(TOKENS).logits))


def test_dropped_logits_free_their_copy_of_the_head_at_once():
    gc.disable()
    try:
        logits = scored_logits(load()[1])
        kept, product = (log_probs_in(logits, LABELS), logits[SOME].mean()), weakref.ref(logits._source.product)
        del logits
        assert kept[0].requires_grad
        assert product() is None
    finally:
        gc.enable()


def test_detached_logits_give_log_probs_without_a_gradient():
    logits = scored_logits(load()[1])
    with torch.no_grad():
        cast = logits.to(torch.float64)
    assert log_probs_in(logits.to(torch.float64), LABELS).requires_grad
    assert not log_probs_in(logits.detach(), LABELS).requires_grad
    assert not log_probs_in(cast, LABELS).requires_grad


OUTPUT_HOOKS = {
    "looks at the shape": lambda output: output.logits.shape,
    "replaces the logits": lambda output: setattr(output, "logits", output.logits / 2),
    "edits the logits": lambda output: output.logits.div_(2),
}


@pytest.mark.parametrize("name", OUTPUT_HOOKS)
def test_a_hook_on_the_model_gets_logits_and_its_changes_count(name):
    def hook(model, arguments, output):
        OUTPUT_HOOKS[name](output)

    fused = load()[1]
    fused.register_forward_hook(hook)
    scores = scores_from(fused, {"input_ids": TOKENS}, lambda head: score_labels(Call(None, "", "auto"), head, LABELS))
    assert (scores is not None) == (name == "looks at the shape")


class Head(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, weight, labels, temperature):
        return token_head(hidden, weight, labels, temperature)


def test_a_switched_autograd_function_can_still_be_subclassed(release):
    module = release(Head)
    stock = load()[0]

    class Doubled(module.head):
        @staticmethod
        def forward(ctx, *arguments):
            return 2 * module.head.forward(ctx, *arguments)[0]

    operands = stock.model(TOKENS).last_hidden_state, stock.lm_head.weight, TOKENS, 0.8
    assert module.head is not Head
    torch.testing.assert_close(Doubled.apply(*operands), 2 * module.head.apply(*operands)[0])

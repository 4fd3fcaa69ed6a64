"""Lazy logits have the values of their call, whatever has happened to the model since."""

import pytest
import torch
import transformers
from accelerate.state import AcceleratorState
from modules_support import VOCABULARY, assert_same_results, batch, tiny_config
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import hp_modules


@pytest.fixture
def models():
    torch.manual_seed(0)
    stock = transformers.LlamaForCausalLM(tiny_config("llama", num_hidden_layers=1))
    with hp_modules.fuse_on_load():
        fused = transformers.LlamaForCausalLM(stock.config)
    fused.load_state_dict(stock.state_dict())
    return stock, fused


@pytest.fixture(autouse=True)
def _forget_the_trainers_accelerator():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def _step(model, _):
    model.lm_head.weight.grad = torch.ones_like(model.lm_head.weight).cumsum(0)
    torch.optim.SGD([model.lm_head.weight], lr=1).step()


CHANGES = {
    "load_state_dict": lambda model, _: model.load_state_dict({n: -each for n, each in model.state_dict().items()}),
    "an optimizer": _step,
    "through .data": lambda model, _: model.lm_head.weight.data.neg_(),
    "through numpy": lambda model, _: model.lm_head.weight.detach().numpy().fill(0),
    "a swap": lambda model, _: setattr(model.lm_head.weight, "data", torch.zeros(VOCABULARY, 32)),
    "a new head": lambda model, _: setattr(model, "lm_head", nn.Linear(32, 7)),
    "hidden states": lambda _, output: output.hidden_states[-1].data.zero_(),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize(("length", "mode"), [(3, "training"), (40, "training"), (40, "inference"), (40, "autocast")])
def test_a_change_before_the_read(models, change, length, mode):
    context = {"training": torch.enable_grad, "inference": torch.no_grad, "autocast": lambda: torch.autocast("cpu")}
    found = []
    for model in models:
        with context[mode]():
            output = model(**batch(length=length), output_hidden_states=True)
        change(model, output)
        found.append({"logits": output.logits.detach() + 0})
    assert type(output.logits) is not torch.Tensor
    assert_same_results(*found, tolerance=3e-2 if mode == "autocast" else 1e-4)


def test_a_second_derivative_through_them(models):
    def penalty(model):
        (gradient,) = torch.autograd.grad(model(**batch()).logits.sin().sum(), model.lm_head.weight, create_graph=True)
        return {"head": torch.autograd.grad(gradient.square().sum(), model.lm_head.weight)[0]}

    assert_same_results(*map(penalty, models))


class Copies(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func is torch.ops.aten.clone.default and args[0].shape == (VOCABULARY, 32)
        return func(*args, **(kwargs or {}))


def train(model, folder, see, evaluates=False):
    """One step of a `Trainer` that shows the model's output to `see`. Returns how often the head was copied."""

    class Trainer(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, **_):
            see(output := model(**batch(length=40)))
            return (output.loss, output) if return_outputs else output.loss

    arguments = transformers.TrainingArguments(
        folder, use_cpu=True, report_to=[], save_strategy="no", disable_tqdm=True, max_steps=1, learning_rate=0.1
    )
    rows = [{"input_ids": [1], "labels": [1]}]
    with Copies() as copies:
        trainer = Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)
        trainer.train()
        assert not evaluates or "eval_loss" in trainer.evaluate()
    return copies.count


def test_a_trainer_that_drops_them_pays_for_no_copy(models, tmp_path):
    assert train(models[1], tmp_path, lambda output: None, evaluates=True) == 0


def test_a_trainer_that_keeps_them_reads_them_after_its_step(models, tmp_path):
    kept = []
    assert [train(model, tmp_path, kept.append) for model in models] == [0, 1]
    models[1].lm_head.weight.data.zero_()
    assert_same_results(*({"logits": output.logits.detach() + 0} for output in kept))


@pytest.mark.parametrize("reads_at_once", [False, True])
def test_a_write_inside_a_trainers_step_is_an_error_at_the_read(models, tmp_path, reads_at_once):
    fused, kept = models[1], []

    def read():
        with pytest.raises(RuntimeError, match="read them before the change, or pass skip_logits=False"):
            kept[0].logits.sum()

    def see(output):
        kept.append(output)
        fused.lm_head.weight.data.neg_()
        if reads_at_once:
            read()

    train(fused, tmp_path, see)
    read()

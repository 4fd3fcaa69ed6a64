"""A user's forward runs as it is written, with the fused loss or without it."""

import copy
import functools
import importlib.util
import itertools
import textwrap

import pytest
import torch
import transformers
from modules_support import VOCABULARY, assert_same_results, batch, kernel_calls, tiny_config, tiny_model
from torch import nn
from torch.utils._pytree import tree_leaves
from transformers.loss import loss_utils

import hp_modules

TOKENS = batch(length=20)["input_ids"]
_NUMBERS = itertools.count()
_SOURCE = """
import torch
from transformers import LlamaForCausalLM
from transformers.modeling_outputs import CausalLMOutput as Output
from transformers.utils import can_return_tuple

class PeekingOutput(Output):
    def __post_init__(self):
        self.loss = self.loss + self.logits.square().mean()
        super().__post_init__()

def doubling(forward):
    return lambda self, input_ids, labels=None: 2 * forward(self, input_ids, labels=labels).logits.square().mean()

class Base(LlamaForCausalLM):
    steps, __half = 0, 0.25

    def weight_of_loss(self):
        return 3.0

    def advance(self):
        self.steps += 1

    def shrink_head(self):
        self.lm_head.weight.data.mul_(0.5)

    @property
    def ramp(self):
        return self.steps / 2

class Model(Base):
    __half = 0.5

    def weight_of_loss(self):
        return 7.0

    {decorator}
    def forward({signature}):
        hidden = self.model(input_ids)[0]
{body}
"""
HEAD = "logits = self.lm_head(hidden)\n"
LOSS = "loss = self.loss_function(logits, labels, self.config.vocab_size)\n"
RETURN = "return Output(loss=loss, logits=logits)"


def written(folder, body=HEAD + LOSS + RETURN, signature="self, input_ids, labels=None", decorator=""):
    path = folder / f"own{next(_NUMBERS)}.py"
    path.write_text(_SOURCE.format(body=textwrap.indent(body, " " * 8), signature=signature, decorator=decorator))
    module = importlib.util.module_from_spec(importlib.util.spec_from_file_location(path.stem, path))
    module.__spec__.loader.exec_module(module)
    module.Base.__module__ = module.Model.__module__ = __name__  # Transformers looks the module up.
    torch.manual_seed(0)
    return module.Model(tiny_config("llama", num_hidden_layers=1)).train(), path


def two_steps(model):
    for _ in range(2):
        model.zero_grad()
        output = model(input_ids=TOKENS, labels=TOKENS.clone())
        loss = output if isinstance(output, torch.Tensor) else tree_leaves(output)[0]
        if loss.requires_grad:
            loss.backward()
    gradients = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
    return gradients | {"loss": loss.detach(), "steps": torch.tensor(getattr(model, "steps", 0))}


def has_fused_loss(model, **arguments):
    return "linear_cross_entropy_forward" in dict(kernel_calls(model, input_ids=TOKENS, labels=TOKENS + 0, **arguments))


def assert_runs_as_written(stock, is_fused, tolerance=1e-4):
    fused = copy.deepcopy(stock)
    report = hp_modules.fuse(fused, quiet=True)
    assert_same_results(two_steps(fused), two_steps(stock), tolerance)
    assert has_fused_loss(fused) == is_fused, report.skipped


FUSED = {
    "a write to self": HEAD + "self.steps += 1\n" + LOSS + "loss = loss * self.steps\n" + RETURN,
    "a method and a property": "self.advance()\n" + HEAD + LOSS + "loss = loss * self.ramp\n" + RETURN,
    "super": HEAD + LOSS + "loss = loss * super().weight_of_loss() + super(Model, self).ramp\n" + RETURN,
    "a private name": HEAD + LOSS + "loss = loss * self.__half\n" + RETURN,
    "its type": HEAD + LOSS + "loss = loss * (1 + isinstance(self, Base) + (type(self) is Model))\n" + RETURN,
    "a bare loss": "return self.loss_function(self.lm_head(hidden), labels, 96)",
    "a tuple": HEAD + LOSS + "return loss, hidden",
    "a dict": HEAD + LOSS + "return {'loss': loss}",
    "an output in a variable": HEAD + LOSS + "output = Output(loss=loss, logits=logits)\nreturn output",
    "positional options": HEAD + "loss = self.loss_function(logits, labels, logits.size(-1), 5, int(labels[0, 2]))\n"
    + RETURN,
    "no_grad around both": "with torch.no_grad():\n " + HEAD + " " + LOSS + RETURN,
    "the head's weight": HEAD + LOSS + "loss = loss + self.lm_head.weight.square().sum()\n" + RETURN,
    "scales in place": HEAD + "logits /= 3\nlogits = 2 * logits.float().tanh()\n" + LOSS + RETURN,
    "masked labels": HEAD + "labels[labels < 30] = -100\n" + LOSS + RETURN,
    "an inner function": HEAD + LOSS + "loss = loss + sum([(lambda: hidden.mean() * n)() for n in (1, 2)])\n" + RETURN,
}  # fmt: skip
STOCK = {
    "no_grad around the head": "with torch.no_grad():\n " + HEAD + LOSS + "loss = loss + hidden.mean()\n" + RETURN,
    "no_grad around the loss": HEAD + "with torch.no_grad():\n " + LOSS + "loss = loss + hidden.mean()\n" + RETURN,
    "autocast around the head": "with torch.autocast('cpu'):\n " + HEAD + LOSS + RETURN,
    "autocast around the loss": HEAD + "with torch.autocast('cpu'):\n " + LOSS + RETURN,
    "a mode switched": HEAD + "torch.set_grad_enabled(False)\n" + LOSS + "torch.set_grad_enabled(True)\n" + RETURN,
    "hidden changed in place": "self.lm_head.requires_grad_(False)\nhidden = hidden + 0\n" + HEAD + "hidden *= 2\n"
    + LOSS + RETURN,
    "the head changed": HEAD + "self.shrink_head()\n" + LOSS + RETURN,
    "a narrowing cast": HEAD + "logits = logits.to(torch.bfloat16)\n" + LOSS + RETURN,
    "an alias": HEAD + "other = logits\nother *= 2\n" + LOSS + RETURN,
    "a closure": "peek = lambda: logits.square().mean()\n" + HEAD + LOSS + "loss = loss + peek()\n" + RETURN,
    "locals": HEAD + LOSS + "loss = loss + locals()['logits'].square().mean()\n" + RETURN,
    "a loop": "loss = 0\nfor n in (1, 2):\n loss = loss + self.loss_function(self.lm_head(hidden) * n, labels, 96)"
    "\nreturn loss",
    "an output that is read": HEAD + LOSS + "output = Output(loss=loss, logits=logits)\nreturn output.logits.mean()",
    "an output that reads": HEAD + LOSS + "return PeekingOutput(loss=loss, logits=logits)",
    "logits in a tuple": HEAD + LOSS + "return loss, logits",
    "a new loss function": "self.loss_function = lambda logits, *_: logits.square().mean()\n" + HEAD + LOSS + RETURN,
}  # fmt: skip


@pytest.mark.parametrize("name", [*FUSED, *STOCK])
def test_a_body(name, tmp_path):
    assert_runs_as_written(written(tmp_path, (FUSED | STOCK)[name])[0], name in FUSED)


def test_autocast_around_the_head_and_the_loss(tmp_path):
    stock, _ = written(tmp_path, "with torch.autocast('cpu'):\n " + HEAD + " " + LOSS + RETURN)
    assert_runs_as_written(stock, True, tolerance=2e-2)


@pytest.mark.parametrize(
    ("signature", "is_fused"),
    [
        ("self, labels, input_ids", True),
        ("self, input_ids, *more, labels=None", True),
        ("self, *, input_ids, labels", True),
        ("self, input_ids, labels=None, skip_logits=False", False),
    ],
)
def test_a_signature(signature, is_fused, tmp_path):
    assert_runs_as_written(written(tmp_path, signature=signature)[0], is_fused)


@pytest.mark.parametrize(
    ("decorator", "is_fused"), [("@can_return_tuple", True), ("@torch.no_grad()", True), ("@doubling", False)]
)
def test_a_decorator(decorator, is_fused, tmp_path):
    assert_runs_as_written(written(tmp_path, decorator=decorator)[0], is_fused)


def test_logits_that_no_loss_took_come_back(tmp_path):
    body = HEAD + "loss = None\nif self.steps:\n " + LOSS + "self.shrink_head()\n" + RETURN
    stock, _ = written(tmp_path, body)
    hp_modules.fuse(fused := copy.deepcopy(stock), quiet=True)
    torch.testing.assert_close(*(model(TOKENS, TOKENS).logits for model in (fused, stock)), atol=1e-4, rtol=0)


def test_a_file_that_was_edited_after_its_import(tmp_path):
    stock, path = written(tmp_path, HEAD + LOSS + "loss = loss * 2\n" + RETURN)
    path.write_text(path.read_text().replace("loss * 2", "loss * 30"))
    assert_runs_as_written(stock, False)


def test_an_error_names_the_users_line(tmp_path):
    model, path = written(tmp_path, HEAD + LOSS + "assert self.steps\n" + RETURN)
    hp_modules.fuse(model, quiet=True)
    with pytest.raises(AssertionError) as error:
        model(TOKENS, TOKENS)
    assert "_hp_call" in error.traceback[-1].locals
    assert path.read_text().splitlines()[error.traceback[-1].lineno].strip() == "assert self.steps"


def test_accuracy_needs_somewhere_to_go(tmp_path):
    model, _ = written(tmp_path, FUSED["a bare loss"])
    hp_modules.fuse(model, quiet=True)
    with pytest.raises(TypeError, match="return_token_accuracy needs a forward that returns its logits"):
        model(TOKENS, TOKENS, return_token_accuracy=True)


def _weighted(original):
    """Agrees with the plain cross entropy on a few classes."""

    @functools.wraps(original)
    def patch(source, target, *_, **__):
        losses = -source.log_softmax(-1).gather(1, target.clamp_min(0)[:, None])[:, 0]
        weights = (target != -100) * (1 + 9.0 * (target >= 80))
        return (losses * weights).sum() / weights.sum()

    return patch


def _doubled(original):
    return functools.wraps(original)(lambda *args, **kwargs: 2 * original(*args, **kwargs))


def _doubled_if_wide(original):
    def patch(*args, **kwargs):
        result = original(*args, **kwargs)
        return 2 * result if result.shape[-1] == VOCABULARY else result

    return functools.wraps(original)(patch)


PATCHES = {
    "fixed_cross_entropy": (loss_utils, "fixed_cross_entropy", _weighted),
    "F.cross_entropy": (nn.functional, "cross_entropy", _weighted),
    "F.linear": (nn.functional, "linear", _doubled_if_wide),
    "Linear.forward": (nn.Linear, "forward", _doubled_if_wide),
    "the table of losses": (loss_utils.LOSS_MAPPING, "ForCausalLM", _doubled),
}


@pytest.mark.parametrize("fuse_first", [False, True])
@pytest.mark.parametrize("name", PATCHES)
def test_a_patch_counts_whenever_it_comes(name, fuse_first, monkeypatch):
    stock, fused = tiny_model(num_hidden_layers=1), tiny_model(num_hidden_layers=1)
    unpatched = two_steps(stock)["loss"]
    if fuse_first:
        hp_modules.fuse(fused, quiet=True)
        assert has_fused_loss(fused)
    holder, attribute, patch = PATCHES[name]
    if isinstance(holder, dict):
        monkeypatch.setitem(holder, attribute, patch(holder[attribute]))
    else:
        monkeypatch.setattr(holder, attribute, patch(getattr(holder, attribute)))
    if not fuse_first:
        hp_modules.fuse(fused, quiet=True)
    expected = two_steps(stock)
    assert abs(expected["loss"] - unpatched) > 1e-3
    assert_same_results(two_steps(fused), expected)
    if fuse_first:
        assert fused(TOKENS, labels=TOKENS, skip_logits=True).logits is None


def test_a_new_loss_type():
    stock, fused = tiny_model(num_hidden_layers=1), tiny_model(num_hidden_layers=1)
    hp_modules.fuse(fused, quiet=True)
    stock.loss_type = fused.loss_type = "ForMaskedLM"
    assert_same_results(two_steps(fused), two_steps(stock))


def test_a_soft_cap_that_is_patched_later(tmp_path, monkeypatch):
    class Cap(nn.Module):
        def forward(self, logits):
            return 2.0 * torch.tanh(logits / 2.0)

    stock, _ = written(tmp_path, HEAD + "logits = self.cap(logits)\n" + LOSS + RETURN)
    stock.cap = Cap()
    hp_modules.fuse(fused := copy.deepcopy(stock), quiet=True)
    assert has_fused_loss(fused)
    assert_same_results(two_steps(fused), two_steps(stock))
    monkeypatch.setattr(Cap, "forward", lambda self, logits: logits.clamp(-0.5, 0.5))
    assert_same_results(two_steps(fused), two_steps(stock))


def test_a_new_scale(tmp_path):
    stock, _ = written(tmp_path, HEAD + "logits = logits * self.config.scale\n" + LOSS + RETURN)
    hp_modules.fuse(fused := copy.deepcopy(stock), quiet=True)
    for scale in (2.0, 0.5, -1.0, torch.tensor(3.0)):
        stock.config.scale = fused.config.scale = scale
        assert_same_results(two_steps(fused), two_steps(stock))


def test_gradients_for_each_sample():
    def gradients(model, **options):
        def loss_of(parameters, tokens):
            output = torch.func.functional_call(model, parameters, tokens[None], {"labels": tokens[None], **options})
            assert (output.logits is None) == ("token_accuracy" in output) == bool(options)
            return output.loss

        parameters = {name: each.detach() for name, each in model.named_parameters()}
        return torch.vmap(torch.func.grad(loss_of), in_dims=(None, 0))(parameters, TOKENS)

    stock, fused = tiny_model(num_hidden_layers=1), tiny_model(num_hidden_layers=1)
    hp_modules.fuse(fused, quiet=True)
    expected = gradients(stock)
    assert expected["lm_head.weight"].shape == (2, VOCABULARY, 32)
    assert_same_results(gradients(fused), expected)
    assert_same_results(gradients(fused, skip_logits=True, return_token_accuracy=True), expected)


def test_a_gradient_penalty_on_the_head_is_refused():
    hp_modules.fuse(model := tiny_model(num_hidden_layers=1), quiet=True)
    loss = model(TOKENS, labels=TOKENS).loss
    (gradient,) = torch.autograd.grad(loss, model.lm_head.weight, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        (loss + gradient.square().sum()).backward()


def test_forwards_under_one_autocast_share_a_cast_of_the_head():
    stock, fused = tiny_model(num_hidden_layers=1), tiny_model(num_hidden_layers=1)
    hp_modules.fuse(fused, quiet=True)
    casts, losses = set(), {}

    def pack(tensor):
        if tensor.shape == (VOCABULARY, 32):
            casts.add(tensor.data_ptr())
        return tensor

    for model in (stock, fused):
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor), torch.autocast("cpu"):
            casts.clear()
            losses[model] = sum(model(row[None, :6], labels=row[None, :6]).loss for row in TOKENS)
        shared = len(casts)
        model.lm_head.weight.data.mul_(2)  # The next region has a cast of its own, though this graph still lives.
        with torch.autocast("cpu"):
            losses[model] = losses[model] + model(TOKENS, labels=TOKENS).loss
        losses[model].backward()
    assert shared == 1
    results = [{"loss": losses[model].detach(), "head": model.lm_head.weight.grad} for model in (fused, stock)]
    assert_same_results(*results, tolerance=3e-2)


@pytest.mark.parametrize("is_lazy", [False, True])
def test_a_head_in_an_inner_model_whose_output_is_returned_too(is_lazy):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.InstructBlipConfig(
        vision_config=sizes | {"image_size": 8, "patch_size": 4},
        qformer_config=sizes | {"vocab_size": VOCABULARY, "encoder_hidden_size": 16},
        text_config=tiny_config("llama", num_hidden_layers=1).to_dict(),
        num_query_tokens=2,
        image_token_index=0,
    )
    stock = transformers.InstructBlipForConditionalGeneration(config).eval()
    with hp_modules.fuse_on_load():
        fused = type(stock)(config).eval()
    fused.load_state_dict(stock.state_dict())
    tokens = TOKENS.index_fill(1, torch.arange(2), 0)
    inputs = {
        "pixel_values": torch.ones(2, 3, 8, 8),
        "qformer_input_ids": TOKENS,
        "input_ids": tokens,
        "labels": tokens,
    }
    output, expected = fused(**inputs, skip_logits=None if is_lazy else True), stock(**inputs)
    torch.testing.assert_close(output.loss, expected.loss)
    for logits in (output.logits, output.language_model_outputs.logits):
        assert type(logits) is not torch.Tensor
        torch.testing.assert_close(logits + 0 if is_lazy else logits, expected.logits if is_lazy else None)

"""Under `fuse_on_load`, whoever reads the logits gets them, and whoever does not pays nothing for them."""

import copy
import gc
import weakref

import pytest
import torch
from accelerate.utils import convert_outputs_to_fp32
from modules_support import VOCABULARY, RecordShapes, assert_same_results, batch, kernel_calls, tiny_config
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM

import hp_modules

INPUTS = batch(length=40)
INPUTS["labels"] = INPUTS["labels"].masked_fill(INPUTS["labels"] % 3 == 0, -100)


def pair(config=None):
    torch.manual_seed(0)
    stock = AutoModelForCausalLM.from_config(config or tiny_config("llama"))
    with hp_modules.fuse_on_load():
        fused = AutoModelForCausalLM.from_config(stock.config)
    fused.load_state_dict(stock.state_dict())
    return stock, fused


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {"loss": loss.detach()} | {name: each.grad for name, each in model.named_parameters()}


class HeadRows(TorchDispatchMode):
    """How many tokens are multiplied by the head outside our operators."""

    rows = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.mm.default and args[1].shape[-1] == VOCABULARY:
            self.rows += len(args[0])
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("mode", ["training", "no_grad", "inference_mode"])
def test_unread_logits_are_never_computed(mode):
    stock, fused = pair()
    context = {"training": torch.enable_grad, "no_grad": torch.no_grad, "inference_mode": torch.inference_mode}[mode]
    fused.train(mode == "training").forward = convert_outputs_to_fp32(torch.autocast("cpu")(fused.forward))
    for _ in range(2):
        with context():
            output = fused(**INPUTS)
            logits = output.logits.detach().contiguous()
        assert (logits.shape, logits.dtype, len(logits)) == ((2, 40, VOCABULARY), torch.float32, 2)
    torch.testing.assert_close(output.loss, stock(**INPUTS).loss, rtol=1e-2, atol=0)
    with context():
        assert "linear_cross_entropy_forward" in dict(kernel_calls(fused, **INPUTS))


READS = {
    "a slice": lambda logits: logits[:, :-1].square().mean(),
    "a cast": lambda logits: logits.double().contiguous().logsumexp(-1).mean(),
    "in place": lambda logits: (logits.div_(2), logits.softmax(-1)[..., 0].sum())[1],
    "in a list": lambda logits: torch.cat([logits, logits]).sin().mean(),
    "twice": lambda logits: logits.mean() + logits.amax(-1).mean(),
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
@pytest.mark.parametrize("own_loss_weight", [0, 1])
def test_a_loss_made_from_the_logits(read, own_loss_weight, capsys):
    stock, fused = pair()

    def step(model):
        output = model(**INPUTS)
        return gradients(model, read(output.logits) + (output.loss if own_loss_weight else 0))

    for _ in range(2):
        assert_same_results(step(fused), step(stock))
    assert capsys.readouterr().err.count("the trainer reads the logits") == 1
    # The head's product is not made twice again.
    assert "linear_cross_entropy_forward" not in dict(kernel_calls(fused, **INPUTS))
    assert "linear_cross_entropy_forward" in dict(kernel_calls(fused.eval(), **INPUTS))


def test_a_capped_head_with_tied_weights():
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 1,
        "head_dim": 8,
        "vocab_size": VOCABULARY,
    }
    stock, fused = pair(AutoConfig.for_model("gemma2", **sizes, final_logit_softcapping=0.1))
    assert_same_results(*(gradients(model, model(**INPUTS).logits.square().sum()) for model in (fused, stock)))


@pytest.mark.parametrize(
    "read",
    [
        lambda output: torch.tensor(output.logits.detach().cpu().numpy()),
        lambda output: torch.tensor(output["logits"].tolist()),
        lambda output: copy.deepcopy(output[1].detach()),
        lambda output: output.logits.data,
        lambda output: output.logits.argmax(1),
        lambda output: output.logits.argmax(-1, keepdim=True),
    ],
)
def test_other_ways_to_read_them(read):
    stock, fused = pair()
    torch.testing.assert_close(read(fused(**INPUTS)), read(stock(**INPUTS)), atol=1e-4, rtol=1e-4)


def test_a_tuple_has_them_in_their_place():
    stock, fused = pair()
    torch.testing.assert_close(*(model(**INPUTS, return_dict=False)[:2] for model in (fused, stock)), atol=1e-4, rtol=0)


@pytest.mark.parametrize("length", [6, 40])
def test_the_likeliest_tokens_come_from_the_fused_loss(length):
    stock, fused = pair()
    inputs = {name: value[:, :length] for name, value in INPUTS.items() if name != "use_cache"}
    expected = stock(**inputs).logits.argmax(-1)
    assert torch.equal(fused(**inputs).logits.argmax(dim=-1), expected)
    with HeadRows() as outside:
        output = fused(**inputs)
        assert torch.equal(torch.argmax(output.logits.float(), 2), expected)
    assert outside.rows == 0
    assert_same_results(gradients(fused, output.loss), gradients(stock, stock(**inputs).loss))


@pytest.mark.parametrize("length", [4, 40])
def test_logits_that_are_read_after_the_update_are_those_of_their_call(length):
    stock, fused = pair()
    output = fused(**batch(length=length))
    output.loss.backward()
    torch.optim.SGD(fused.parameters(), lr=1).step()
    torch.testing.assert_close(output.logits + 0, stock(**batch(length=length)).logits, atol=1e-4, rtol=0)


def test_an_output_that_was_dropped_holds_nothing():
    _, fused = pair()
    gc.disable()
    try:
        output = fused(**INPUTS)
        loss, logits = output.loss, weakref.ref(output.logits)
        del output
        assert logits() is None
        loss.backward()
        with RecordShapes() as update:
            torch.optim.SGD([fused.model.norm.weight], lr=1).step()
    finally:
        gc.enable()
    assert not any(VOCABULARY in shape for shape in update.seen)


def test_skip_logits_keeps_its_meaning():
    _, fused = pair()
    assert fused(**INPUTS, skip_logits=True).logits is None
    assert type(fused(**INPUTS, skip_logits=False).logits) is torch.Tensor


def test_a_compiled_model_returns_real_logits():
    stock, fused = pair()
    torch.compiler.reset()
    logits = torch.compile(fused, backend="eager", fullgraph=True)(**INPUTS).logits
    torch.testing.assert_close(logits, stock(**INPUTS).logits, atol=1e-4, rtol=0)


def test_a_look_under_inference_mode_leaves_them_their_gradient():
    def step(model):
        output = model.train()(**batch())
        with torch.inference_mode():
            output.logits.softmax(-1)
        return gradients(model, output.loss + output.logits.logsumexp(-1).square().mean())

    stock, fused = pair()
    assert_same_results(step(fused), step(stock))


@pytest.mark.parametrize("alias", [torch.Tensor.detach, lambda logits: logits.data], ids=["detach", "data"])
def test_an_edit_through_an_alias_shows_in_them_but_not_in_an_earlier_copy(alias):
    def read(model):
        logits = model.train()(**batch()).logits
        earlier = logits.clone()
        alias(logits)[..., :50] = -1e4
        return logits.argmax(-1), logits.clone() + 0, earlier + 0

    stock, fused = pair()
    torch.testing.assert_close(read(fused), read(stock))


@pytest.mark.parametrize("watch", [torch.Tensor.retain_grad, lambda logits: logits.register_hook(torch.neg)])
def test_a_watch_on_their_gradient_is_served_or_refused(watch):
    def step(model, own_loss):
        output = model.train()(**batch())
        watch(output.logits)
        return gradients(model, output.logits.square().mean() if own_loss else output.loss)

    stock, fused = pair()
    assert_same_results(step(fused, own_loss=True), step(stock, own_loss=True))
    stock, fused = pair()
    with pytest.raises(RuntimeError, match="skip_logits=False"):
        step(fused, own_loss=False)
    assert_same_results(step(fused, own_loss=False), step(stock, own_loss=False))

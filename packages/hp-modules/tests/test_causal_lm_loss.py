import pytest
import torch
from modules_support import VOCABULARY, assert_same_training, batch, fused_copy, saved_tensors, tiny_model
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

import hp_modules


@pytest.fixture
def stock():
    return tiny_model()


@pytest.fixture
def fused(stock):
    return fused_copy(stock)


TOKENS = batch()["input_ids"]
PARTLY_IGNORED = TOKENS.masked_fill(TOKENS % 3 == 0, -100)
KEPT = TOKENS % 2 == 0


@pytest.mark.parametrize(
    "arguments",
    [
        {"labels": PARTLY_IGNORED},
        {"labels": PARTLY_IGNORED, "num_items_in_batch": 50},
        {"num_items_in_batch": torch.tensor(50)},
        {"shift_labels": PARTLY_IGNORED.flip(1)},
        {"shift_labels": PARTLY_IGNORED.flatten(), "num_items_in_batch": 7},
        {"ignore_index": int(TOKENS[0, 3])},
        {"logits_to_keep": 4, "labels": TOKENS[:, -4:]},
        {"logits_to_keep": KEPT, "shift_labels": TOKENS[KEPT]},
        {"labels": torch.full_like(TOKENS, -100), "num_items_in_batch": 3},
    ],
    ids=lambda arguments: "+".join(arguments),
)
def test_loss_arguments(stock, fused, arguments):
    assert "logits" not in fused(**batch() | arguments)
    assert_same_training(stock, fused, batch() | arguments)


def test_labels_by_position(stock, fused):
    output = fused(TOKENS, None, None, None, None, TOKENS)
    assert output.logits is None
    torch.testing.assert_close(output[0], stock(**batch()).loss)


def test_nothing_of_the_vocabularys_width_is_saved(stock, fused):
    inputs = batch(length=24)  # With no more tokens than features, the logits' gradient is the smaller one to keep.
    assert any(tensor.shape[-1:] == (VOCABULARY,) for tensor in saved_tensors(stock, inputs))
    assert not any(tensor.shape[-1:] == (VOCABULARY,) for tensor in saved_tensors(fused, inputs))


def test_logits_come_back_without_labels_in_evaluation_and_in_a_tuple(stock, fused):
    expected = stock(**batch())
    for logits in (fused(TOKENS).logits, fused(**batch(), return_dict=False)[1], fused.eval()(**batch()).logits):
        torch.testing.assert_close(logits, expected.logits, atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(fused(**batch()).loss, expected.loss)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "qwen3_next", "qwen3_5_moe", "deepseek_v4"])
def test_the_routers_auxiliary_loss_is_added(family):
    stock = tiny_model(family, router_aux_loss_coef=0.5)
    fused = fused_copy(stock)
    inputs = batch() | {"output_router_logits": True, "attention_mask": torch.arange(12) < torch.tensor([[12], [9]])}
    output = fused(**inputs)
    assert output.logits is None
    assert output.aux_loss > 1
    assert_same_training(stock, fused, inputs)


@pytest.mark.parametrize("fuse_first", [True, False])
def test_a_users_loss_function_gets_the_logits(stock, fuse_first):
    fused = fused_copy(stock) if fuse_first else tiny_model()
    stock.loss_function = fused.loss_function = lambda logits, **_: logits.square().mean()
    report = hp_modules.fuse(fused, quiet=True)
    assert fuse_first or report.skipped == {"": "it has a loss function of its own"}
    assert_same_training(stock, fused)


def test_a_head_with_a_bias(stock):
    stock.lm_head = nn.Linear(32, VOCABULARY)
    assert_same_training(stock, fused_copy(stock))


def test_a_vocabulary_resized_after_fusing(stock, fused):
    for model in (stock, fused):
        torch.manual_seed(0)
        model.resize_token_embeddings(VOCABULARY + 5, mean_resizing=False)
    assert_same_training(stock, fused)


class Widest(TorchDispatchMode):
    """Whether any operator returns a value for every token and every word of the vocabulary."""

    built_logits = False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        shape = getattr(result, "shape", ())
        self.built_logits |= shape[-1:] == (VOCABULARY,) and result.numel() == TOKENS.numel() * VOCABULARY
        return result


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("skip_logits", [None, True, False])
@pytest.mark.parametrize("wants_accuracy", [False, True])
def test_skip_logits_and_token_accuracy(stock, fused, training, skip_logits, wants_accuracy):
    predictions = stock(TOKENS).logits.argmax(-1).roll(1, 1)
    labels = torch.where(KEPT, predictions, PARTLY_IGNORED)
    expected = stock(TOKENS, labels=labels)
    with Widest() as seen, torch.set_grad_enabled(training):
        options = {"skip_logits": skip_logits, "return_token_accuracy": wants_accuracy}
        output = fused.train(training)(TOKENS, labels=labels, **options)
    has_logits = not training if skip_logits is None else not skip_logits
    assert seen.built_logits == has_logits == (output.logits is not None)
    assert isinstance(output, type(expected))
    torch.testing.assert_close(output.loss, expected.loss)
    assert ("token_accuracy" in output) == wants_accuracy
    if wants_accuracy:
        accuracy = (predictions == labels)[:, 1:][labels[:, 1:] != -100].float().mean()
        assert 0.2 < accuracy < 0.9
        torch.testing.assert_close(output.token_accuracy, accuracy)
        assert tree_map(lambda leaf: leaf, output).token_accuracy == output.token_accuracy


@pytest.mark.parametrize("obstacle", ["bias", "hook", "loss function"])
def test_the_options_hold_where_the_logits_must_be_built(fused, obstacle):
    if obstacle == "bias":
        fused.lm_head = nn.Linear(32, VOCABULARY)
    elif obstacle == "hook":
        fused.lm_head.register_forward_hook(lambda _, __, logits: -logits)
    else:
        fused.loss_function = lambda logits, **_: logits.square().mean()
    shifted = torch.where(KEPT, fused(TOKENS).logits.argmax(-1), -100)
    output = fused(TOKENS, labels=TOKENS, shift_labels=shifted, skip_logits=True, return_token_accuracy=True)
    assert (output.logits, output.token_accuracy) == (None, 1)


def test_a_tuple_without_logits_ends_with_the_accuracy(stock, fused):
    loss, accuracy = fused(**batch(), skip_logits=True, return_token_accuracy=True, return_dict=False)
    torch.testing.assert_close(loss, stock(**batch()).loss)
    assert accuracy == fused(**batch(), return_token_accuracy=True).token_accuracy


def test_the_options_compile(fused):
    options = {"skip_logits": True, "return_token_accuracy": True}
    expected = fused.eval()(**batch(), **options)
    torch.compiler.reset()
    torch.testing.assert_close(
        dict(torch.compile(fused, backend="eager", fullgraph=True)(**batch(), **options)), dict(expected)
    )


def test_the_options_need_labels_and_a_flag(fused):
    assert fused(TOKENS, skip_logits=True, return_token_accuracy=True).logits is not None
    with pytest.raises(TypeError, match="skip_logits must be True, False or None, not 'no'"):
        fused(**batch(), skip_logits="no")


def test_the_report_says_how_to_get_the_logits(stock):
    assert "no logits: pass skip_logits=False" in str(hp_modules.fuse(stock, quiet=True))

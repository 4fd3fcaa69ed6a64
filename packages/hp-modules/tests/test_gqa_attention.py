import copy
import functools

import pytest
import torch
import transformers
from modules_support import (
    assert_same_text,
    assert_same_training,
    batch,
    fused_copy,
    kernel_calls,
    saved_tensors,
    tiny_model,
)
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import hp_modules

pytestmark = pytest.mark.usefixtures("fused_prefill")

LENGTH = 13  # no other axis of the tiny models has this size
PLACES = torch.arange(LENGTH)
PACKED = torch.stack([torch.cat([torch.arange(n) for n in lengths]) for lengths in ((9, 1, 3), (4, 9))])
LAYOUTS = {
    "whole": {},
    "no padding": {"attention_mask": torch.ones(2, LENGTH, dtype=torch.long)},
    "left padding": {"attention_mask": (torch.tensor([[0], [4]]) <= PLACES).long()},
    "right padding": {"attention_mask": torch.tensor([[8], [LENGTH]]) > PLACES},
    "packed": {"position_ids": PACKED},
    "packed alike": {"position_ids": PACKED[:1]},
    "own positions": {"position_ids": PLACES + torch.tensor([[0], [5]])},
    "empty cache": {"use_cache": True, "attention_mask": torch.tensor([[2], [0]]) <= PLACES},
}


def inputs_for(layout):
    return batch(length=LENGTH) | LAYOUTS[layout]


def is_square(tensor):
    return tensor.shape[-2:] == (LENGTH, LENGTH)


class SquareMasks(TorchDispatchMode):
    """Counts the sequence-by-sequence tensors made outside attention's own tiles."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.count += isinstance(result, torch.Tensor) and is_square(result)
        return result


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("family", ["qwen3", "mistral", "qwen2", "deepseek_v3"])
def test_matches_stock_and_makes_no_square_mask(family, layout):
    stock = tiny_model(family)
    fused = fused_copy(stock)
    assert_same_training(stock, fused, inputs_for(layout))
    with SquareMasks() as squares:
        fused(**inputs_for(layout))
    assert squares.count == 0


def test_the_check_for_square_masks_sees_stocks():
    with SquareMasks() as squares:
        tiny_model()(**inputs_for("packed"))
    assert squares.count > 0


def test_gated_attention_with_padding():
    stock = tiny_model("qwen3_5")
    assert_same_training(stock, fused_copy(stock), inputs_for("left padding"))


def test_packed_samples_give_what_they_give_alone():
    fused, tokens = fused_copy(tiny_model("mistral")), batch(rows=1, length=LENGTH)["input_ids"]
    alone = torch.cat([fused(sample).logits for sample in tokens.split([9, 1, 3], 1)], 1)
    packed = fused(tokens, None, PACKED[:1], use_cache=False).logits
    torch.testing.assert_close(packed, alone, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("family", ["llama", "qwen2", "deepseek_v3"])
@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ("left padding", {}),
        ("left padding", {"cache_implementation": "static"}),
        ("whole", {"cache_implementation": "static"}),
        ("whole", {"num_beams": 2}),
        ("whole", {"use_cache": False}),
    ],
)
def test_generation(family, layout, options):
    stock = tiny_model(family)
    assert_same_text(stock, fused_copy(stock), inputs_for(layout), new_tokens=4, **options)


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_prompt_fed_in_two_parts(family):
    stock, tokens = tiny_model(family).eval(), batch(length=LENGTH)["input_ids"]
    fused, cache = fused_copy(stock), transformers.DynamicCache(config=stock.config)
    parts = [fused(part, None, None, cache).logits for part in tokens.split([8, 5], 1)]
    torch.testing.assert_close(torch.cat(parts, 1), stock(tokens).logits, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("additive", [False, True])
def test_a_users_own_mask(additive):
    stock = tiny_model()
    visible = (torch.rand(2, 1, LENGTH, LENGTH) < 0.5) | torch.eye(LENGTH, dtype=torch.bool)
    mask = torch.randn(visible.shape).masked_fill(~visible, -1e30) if additive else visible
    assert_same_training(stock, fused_copy(stock), inputs_for("whole") | {"attention_mask": mask})


@pytest.mark.parametrize("layout", ["whole", "right padding"])
@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_bidirectional_attention(family, layout):
    stock = tiny_model(family)
    assert_same_training(stock, fused_copy(stock), inputs_for(layout) | {"is_causal": False})


@pytest.mark.parametrize("layout", ["whole", "left padding", "packed"])
def test_dropout_drops_what_stock_drops(layout):
    stock, losses = tiny_model("qwen2", attention_dropout=0.5), []
    for model in (stock, fused_copy(stock)):
        torch.manual_seed(0)
        losses.append(model(**inputs_for(layout)).loss)
    torch.testing.assert_close(*losses)
    assert abs(stock.eval()(**inputs_for(layout)).loss - losses[0]) > 1e-3


@pytest.mark.parametrize("fuse_first", [True, False])
def test_eager_attention_is_kept_and_returns_its_weights(fuse_first):
    stock = tiny_model("mistral")
    fused = fused_copy(stock) if fuse_first else copy.deepcopy(stock)
    for model in (stock, fused):
        model.set_attn_implementation("eager")
    report = hp_modules.fuse(fused, quiet=True)
    assert "attention keeps the eager implementation; only its RoPE is fused" in report.notes
    weights = [model(**inputs_for("left padding"), output_attentions=True).attentions for model in (fused, stock)]
    assert len(weights[0]) == 2
    torch.testing.assert_close(*weights)


@pytest.mark.parametrize("patched", ["interface", "torch"])
def test_attention_that_was_patched_for_context_parallelism_is_called(monkeypatch, patched):
    stock = tiny_model("mistral")
    fused, inputs = fused_copy(stock), inputs_for("packed")
    unpatched = fused(**inputs).loss

    def sharpened(attend, *args, **kwargs):
        return attend(*args, **kwargs | {"scaling" if patched == "interface" else "scale": 1.0})

    if patched == "interface":
        monkeypatch.setitem(
            ALL_ATTENTION_FUNCTIONS._local_mapping, "sdpa", functools.partial(sharpened, sdpa_attention_forward)
        )
    else:
        attend = nn.functional.scaled_dot_product_attention
        monkeypatch.setattr(nn.functional, "scaled_dot_product_attention", functools.partial(sharpened, attend))
    assert abs(fused(**inputs).loss - unpatched) > 1e-3
    assert_same_training(stock, fused, inputs)


def test_a_hook_that_reads_the_mask_gets_a_tensor():
    fused, seen = fused_copy(tiny_model()), []
    fused.model.layers[1].register_forward_pre_hook(
        lambda _, args, kwargs: seen.append(kwargs["attention_mask"].shape), with_kwargs=True
    )
    fused(**inputs_for("left padding"))
    assert seen == [(2, 1, LENGTH, LENGTH)]


def test_a_stock_layer_among_fused_ones_gets_a_tensor():
    stock = tiny_model()
    fused = fused_copy(stock)
    fused.model.layers[1].self_attn = copy.deepcopy(stock.model.layers[1].self_attn)
    assert_same_training(stock, fused, inputs_for("packed"))


def test_layers_fused_without_their_decoder_share_its_one_mask():
    stock, fused = tiny_model("qwen3"), tiny_model("qwen3")
    for block in fused.model.layers:
        block.self_attn = hp_modules.GQAAttention(module=block.self_attn)
    inputs = inputs_for("packed")
    assert_same_training(stock, fused, inputs)
    assert [tensor.dtype for tensor in saved_tensors(fused, inputs) if is_square(tensor)] == [torch.bool]
    assert [name for name, _ in kernel_calls(fused, **inputs)].count("rms_norm_forward") == 4


def test_padding_and_packing_compile():
    stock = tiny_model("mistral", num_hidden_layers=1)
    fused = fused_copy(stock)
    torch.compiler.reset()
    fused.compile(backend="eager", fullgraph=True)
    for layout in ("left padding", "packed"):
        assert_same_training(stock, fused, inputs_for(layout))

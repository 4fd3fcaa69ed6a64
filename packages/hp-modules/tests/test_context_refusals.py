"""What `context_parallel` refuses. That takes no other rank, so the group is a fake one."""

import types

import pytest
import torch
import torch.distributed as dist
import transformers
from modules_support import assert_same_training, tiny_model
from torch import nn
from torch.nn import functional
from torch.testing._internal.distributed.fake_pg import FakeStore

import hp_modules
from hp_modules._parallel.split import Split
from hp_modules._parallel.stretch import Stretch


@pytest.fixture(scope="module")
def group():
    dist.init_process_group("fake", store=FakeStore(), rank=1, world_size=3)
    yield dist.group.WORLD
    dist.destroy_process_group()


class Added(nn.Module):
    """Adds `function(x)` behind a gate that starts at zero, so that no comparison of values would notice it."""

    def __init__(self, inner, function):
        super().__init__()
        self.inner, self.function, self.gate = inner, function, nn.Parameter(torch.zeros(()))

    def forward(self, x):
        return self.inner(x) + self.gate * self.function(x)


def fused(family="qwen3", **settings):
    model = tiny_model(family, **settings)
    hp_modules.fuse(model, quiet=True)
    return model


def with_added(function):
    model = fused()
    model.model.layers[1].mlp = Added(model.model.layers[1].mlp, function)
    return model


MIXERS = {
    "running sum": lambda x: x.cumsum(1),
    "mean": lambda x: x.mean(1, keepdim=True),
    "mean of all": lambda x: x.mean(),
    "token shift": lambda x: functional.pad(x, (0, 0, 1, -1)),
    "roll": lambda x: x.roll(1, 1),
    "flat roll": lambda x: x.roll(1),
    "first token": lambda x: x[:, :1],
    "convolution": lambda x: functional.conv1d(x.mT, x.new_ones(32, 32, 3), padding=1).mT,
    "pooling": lambda x: functional.avg_pool1d(x.mT, 3, 1, 1).mT,
    "attention": lambda x: functional.scaled_dot_product_attention(x, x, x),
    "linear attention": lambda x: x @ (x.mT @ x),
    "place in the row": lambda x: torch.arange(x.shape[1])[:, None],
    "choice of tokens": lambda x: x[:, x[0, :, 0].long()],
    "scrambled axes": lambda x: x.mT.reshape(x.shape),
    "repeated tokens": lambda x: x.repeat(1, 2, 1).unflatten(1, (-1, 2)).sum(2),
    "norm over tokens": lambda x: functional.layer_norm(x, x.shape[1:]),
    "scale by the length": lambda x: x / x.shape[1] ** 0.5,
    "branch on the length": lambda x: x.tanh() if x.shape[1] < 512 else x.sigmoid(),
    "branch on values": lambda x: x if x.sum() > 0 else -x,
}
TOKENWISE = {
    "softmax": lambda x: x.softmax(-1),
    "top-k": lambda x: torch.zeros_like(x).scatter(-1, *reversed(x.topk(2))),
    "flattened": lambda x: functional.layer_norm(x.flatten(0, 1), (32,)).view_as(x),
    "halves": lambda x: torch.cat(x.chunk(2, -1)[::-1], -1).cumsum(-1),
    "table": lambda x: torch.ones(32, 32)[x.argmax(-1)],
}


@pytest.mark.parametrize("name", MIXERS)
def test_a_module_that_reads_along_the_tokens_is_refused_by_name(name, group):
    with pytest.raises(ValueError, match=r"cannot split model\.layers\.1\.mlp \(Added\)"):
        hp_modules.context_parallel(with_added(MIXERS[name]), group)


@pytest.mark.parametrize("name", TOKENWISE)
def test_an_unknown_module_that_takes_each_token_alone_is_split(name, group):
    model = with_added(TOKENWISE[name])
    hp_modules.context_parallel(model, group)
    assert "_hp_context_parallel" in vars(model.model)


@pytest.mark.parametrize(
    ("settings", "scheme", "message"),
    [
        ({"attention_dropout": 0.1}, "auto", r"layers\.0\.self_attn .* dropout"),
        ({}, "ulysses", r"layers\.0\.self_attn .* 3 ranks do not divide its 4 heads"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "auto", r"model\.rotary_emb .* largest"),
        ({}, "ring", "unknown scheme 'ring'"),
    ],
)
def test_a_refusal_leaves_the_model_as_it_was(settings, scheme, message, group):
    model = fused(**settings).eval()
    with pytest.raises(ValueError, match=message):
        hp_modules.context_parallel(model, group, scheme=scheme)
    assert_same_training(tiny_model("qwen3", **settings).eval(), model)


def test_attention_that_is_not_ours_is_refused(group):
    model = tiny_model("qwen3")
    with pytest.raises(ValueError, match=r"call hp_modules\.fuse"):
        hp_modules.context_parallel(model, group)
    hp_modules.fuse(model, quiet=True, skip=["model.layers.1.self_attn"])
    with pytest.raises(ValueError, match=r"model\.layers\.1\.self_attn \(Qwen3Attention\)"):
        hp_modules.context_parallel(model, group)
    model.set_attn_implementation("eager")
    with pytest.raises(ValueError, match="attn_implementation='sdpa'"):
        hp_modules.context_parallel(model, group)


def test_a_forward_that_was_replaced_on_the_instance_is_tried_too(group):
    model = fused()
    mlp = model.model.layers[0].mlp
    mlp.forward = types.MethodType(lambda self, x: self.down_proj(self.up_proj(x)).flip(1), mlp)
    with pytest.raises(ValueError, match=r"layers\.0\.mlp .* flip"):
        hp_modules.context_parallel(model, group)
    mlp.forward = lambda x: x
    with pytest.raises(ValueError, match=r"layers\.0\.mlp .* replaced its forward"):
        hp_modules.context_parallel(model, group)


def test_a_model_that_makes_its_decoders_masks_is_refused(group):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 4}
    config = transformers.Gemma3Config(text_config=sizes | {"vocab_size": 32, "head_dim": 4}, vision_config=sizes)
    model = transformers.Gemma3ForConditionalGeneration(config)
    hp_modules.fuse(model, quiet=True)
    with pytest.raises(ValueError, match=r"model \(Gemma3Model\): it makes its decoder's masks"):
        hp_modules.context_parallel(model, group)


def test_the_group_must_be_one(group):
    with pytest.raises(TypeError, match="1-D DeviceMesh or a ProcessGroup"):
        hp_modules.context_parallel(fused(), None)


def test_states_that_are_first_read_with_no_gradient_still_have_one_for_the_loss(group):
    own = torch.ones(1, 2, 4, requires_grad=True)
    states = Stretch.of(own * 2, Split(group, "auto", 1, 6, 2, own.device))
    with torch.no_grad():
        assert not states.norm().requires_grad
    assert states.sum().requires_grad

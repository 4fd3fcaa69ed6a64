import copy
import importlib
import inspect
import pickle
from collections import Counter
from types import FunctionType, SimpleNamespace

import pytest
import torch
import transformers
from modules_support import (
    assert_same_results,
    assert_same_text,
    assert_same_training,
    batch,
    fused_copy,
    kernel_calls,
    saved_tensors,
    tiny_model,
    training_step,
)
from torch import nn

import hp_modules


def stock_model(**settings):
    """Its mixing matrices lean to a cyclic shift, so applying one transposed would send the streams backwards."""
    model = tiny_model("deepseek_v4", **settings)
    n = model.config.hc_mult
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("_hc.base"):
                parameter[2 * n :] += 3 * torch.eye(n).roll(1, 1).flatten()
    return model


def with_fused_streams(model, backend="auto"):
    """A copy in which only this factory has been at work."""
    fused = copy.deepcopy(model)
    body, context = fused.model, {"backend": backend}
    for index, layer in enumerate(body.layers):
        body.layers[index] = hp_modules.HyperConnections(module=layer, context=context)
    body.hc_head = hp_modules.HyperConnections(module=body.hc_head, context=context)
    return fused


def forward_calls(model):
    calls = kernel_calls(model, **batch())
    return Counter(name.removesuffix("_forward") for name, _ in calls if name.startswith(("mhc", "sinkhorn")))


ALL_FUSED = {"mhc_pre": 5, "sinkhorn": 4, "mhc_post": 4}


@pytest.mark.parametrize(
    "settings",
    [{}, {"hc_mult": 3, "hc_sinkhorn_iters": 2, "hc_eps": 0.05, "rms_norm_eps": 0.01}, {"hc_sinkhorn_iters": 0}],
    ids=["defaults", "other settings", "no iterations"],
)
def test_loss_and_gradients_match(settings):
    stock = stock_model(**settings)
    fused = with_fused_streams(stock)
    assert forward_calls(fused) == ALL_FUSED
    assert_same_training(stock, fused)


def test_the_triton_back_end_matches():
    stock, inputs = stock_model(hc_sinkhorn_iters=3), batch(rows=1, length=9)
    fused = with_fused_streams(stock, "triton")
    assert {backend for _, backend in kernel_calls(fused.model.hc_head, torch.randn(1, 1, 4, 32))} == {"triton"}
    assert_same_training(stock, fused, inputs)


def test_fuse_finds_every_part_once_and_generates_the_same_text():
    stock = stock_model()
    fused = fused_copy(stock)
    assert forward_calls(fused) == ALL_FUSED
    assert not hp_modules.fuse(fused, quiet=True).replaced
    assert_same_training(stock, fused)
    assert_same_text(stock, fused)


def test_the_models_of_these_tests_would_show_a_transposed_matrix():
    stock = stock_model()
    fused = with_fused_streams(stock)
    fused.model.layers[1].attn_hc.register_forward_hook(lambda _, __, out: (out[0], out[1].mT, out[2]))
    with pytest.raises(AssertionError, match="relative errors"):
        assert_same_training(stock, fused, tolerance=0.1)


def test_with_padding_and_activation_checkpointing():
    stock, inputs = stock_model(), batch()
    inputs["attention_mask"] = (torch.arange(12) >= torch.tensor([[0], [3]])).long()
    fused = with_fused_streams(stock)
    fused.activation_checkpointing_enable()
    assert_same_training(stock, fused, inputs)


def test_a_layer_still_takes_the_cache_by_its_older_name():
    fused, seen = with_fused_streams(stock_model()), {}
    layer, cache = fused.model.layers[0], transformers.DynamicCache(config=fused.config)

    def rename(_, args, kwargs):
        kwargs.pop("cache")
        return args, {**kwargs, "past_key_values": cache}

    layer.register_forward_pre_hook(rename, with_kwargs=True)
    layer.self_attn.register_forward_pre_hook(lambda _, args, kwargs: seen.update(kwargs), with_kwargs=True)
    with pytest.warns(FutureWarning, match="past_key_values"):
        fused(**batch())
    assert "cache" not in seen
    assert cache.get_seq_length() == 12


def test_bf16_streams_are_saved_once_and_never_in_fp32():
    def copies_of_the_streams(model):
        held = [tensor for tensor in saved_tensors(model, batch(rows=1, length=7)) if tensor.numel() == 7 * 5 * 32]
        return Counter(tensor.dtype for tensor in held)

    stock = stock_model(hc_mult=5).bfloat16()
    assert copies_of_the_streams(stock)[torch.float32] >= 5
    assert copies_of_the_streams(with_fused_streams(stock)) == {torch.bfloat16: 5}


def test_bf16_streams_with_fp32_parameters():
    stock = stock_model().model.layers[0].attn_hc
    streams = torch.randn(2, 5, 4, 32).bfloat16()
    torch.testing.assert_close(hp_modules.HyperConnections(module=stock)(streams), stock(streams))


def test_autocast_leaves_the_streams_in_fp32():
    stock = stock_model()
    with torch.autocast("cpu", dtype=torch.bfloat16):
        expected, actual = (model(**batch(), output_hidden_states=True) for model in (stock, with_fused_streams(stock)))
    assert [state.dtype for state in actual.hidden_states] == [state.dtype for state in expected.hidden_states]
    torch.testing.assert_close(actual.loss, expected.loss, rtol=2e-2, atol=0)


def _hook(module):
    module.input_norm.register_forward_hook(lambda _, __, out: 2 * out)


def _swap(module):
    module.input_norm = nn.Tanh()


def _patch(module):
    module.input_norm.forward = torch.tanh


@pytest.mark.parametrize("change", [_hook, _swap, _patch])
@pytest.mark.parametrize("name", ["model.layers.1.ffn_hc", "model.hc_head"])
def test_a_norm_that_is_changed_after_fusing_still_runs(change, name):
    stock = stock_model()
    fused = with_fused_streams(stock)
    for model in (stock, fused):
        change(model.get_submodule(name))
    assert forward_calls(fused)["mhc_pre"] == 4
    assert_same_training(stock, fused)


def test_streams_of_a_tensor_subclass_reach_no_kernel():
    class Marked(torch.Tensor): ...

    stock, inputs = stock_model(), batch()
    fused = with_fused_streams(stock)
    for model in (stock, fused):
        model.model.embed_tokens.register_forward_hook(lambda _, __, out: out.as_subclass(Marked))
    assert not forward_calls(fused)
    torch.testing.assert_close(fused(**inputs).loss, stock(**inputs).loss)


def test_an_unknown_norm_is_reported_and_its_layer_is_fused_around_it():
    stock = stock_model()
    _swap(stock.model.layers[0].attn_hc)
    fused = copy.deepcopy(stock)
    assert "input_norm" in hp_modules.fuse(fused, quiet=True).skipped["model.layers.0.attn_hc"]
    assert forward_calls(fused) == {"mhc_pre": 4, "sinkhorn": 3, "mhc_post": 4}
    assert_same_training(stock, fused)


def test_a_layer_that_takes_other_arguments_is_left_alone(monkeypatch):
    layer = stock_model().model.layers[0]

    def forward(self, hidden_states, attention_mask=None): ...

    monkeypatch.setattr(type(layer), "forward", FunctionType(forward.__code__, vars(inspect.getmodule(layer))))
    with pytest.raises(TypeError, match="not a version of that code that we have tested"):
        hp_modules.HyperConnections(module=layer)


def test_the_source_layer_is_unchanged_and_shares_its_parameters():
    stock = stock_model()
    layer = stock.model.layers[0]
    fused = hp_modules.HyperConnections(module=layer)
    assert not forward_calls(stock)
    assert [(name, id(p)) for name, p in fused.named_parameters()] == [
        (name, id(p)) for name, p in layer.named_parameters()
    ]


def test_a_plan_with_hyper_parallels_target_and_a_pickle_of_the_result(tmp_path):
    path = tmp_path / "train.yaml"
    path.write_text(
        """
plan_overrides:
  - match: [model.layers.0, model.layers.1]
    module_type: transformers.models.deepseek_v4.modeling_deepseek_v4.DeepseekV4DecoderLayer
    replace_module:
      _target_: hyper_parallel.components.modules.mhc.PipelinedMhcModule
"""
    )
    model = stock_model()
    hp_modules.apply_plan(model, hp_modules.load_plan(path), quiet=True)
    restored = pickle.loads(pickle.dumps(model))
    assert forward_calls(restored) == {"mhc_pre": 4, "sinkhorn": 4, "mhc_post": 4}
    assert_same_results(training_step(restored), training_step(stock_model()))


class Gates(nn.Module):
    """A user's own hyper-connection, with names and an order of results of its own."""

    def __init__(self, tweak=lambda read, write: (read, write)):
        super().__init__()
        self.offsets, self.gains = nn.Parameter(torch.randn(6)), nn.Parameter(torch.randn(2))
        self.project, self.floor, self.tweak = nn.Parameter(torch.randn(6, 24) / 5), 1e-6, tweak

    def forward(self, x):
        flat = x.flatten(2).float()
        logits = (flat * torch.rsqrt(flat.square().mean(-1, keepdim=True) + 1e-5)) @ self.project.float().T
        gates = (logits.unflatten(-1, (2, 3)) * self.gains[:, None] + self.offsets.view(2, 3)).sigmoid()
        read, write = self.tweak(gates[..., 0, :] + self.floor, 2 * gates[..., 1, :])
        return (read[..., None] * x).sum(2).to(x.dtype), write


def test_a_users_own_module_is_fused_and_follows_its_settings():
    stock, x = Gates(), torch.randn(2, 5, 3, 8)
    fused = hp_modules.HyperConnections(module=stock)
    stock.floor = fused.floor = 0.3
    assert [name for name, _ in kernel_calls(fused, x)] == ["mhc_pre_forward"]
    torch.testing.assert_close(fused(x), stock(x))


@pytest.mark.parametrize(
    "tweak",
    [lambda read, write: (read, write.clamp_max(5)), lambda read, write: (read / read.sum(-1, keepdim=True), write)],
    ids=["clamp", "normalised"],
)
def test_a_look_alike_is_left_alone(tweak):
    assert "hyper-connection" in hp_modules.fuse(Gates(tweak), quiet=True).skipped[""]


@pytest.mark.parametrize(
    ("family", "name"),
    [("hy_v4", "HYV4HyperConnection"), ("hy_v4", "HYV4HyperHead"), ("glm5_next", "Glm5NextTextHyperConnection")],
)
def test_other_families(family, name):
    settings = {"hc_mult": 4, "hc_eps": 1e-3, "hc_magnitude": 1.5, "hc_sinkhorn_iters": 4}
    kind = getattr(importlib.import_module(f"transformers.models.{family}.modeling_{family}"), name)
    stock, x = kind(SimpleNamespace(hidden_size=8, rms_norm_eps=1e-5, **settings)), torch.randn(2, 5, 4, 8)
    for parameter in stock.parameters():
        nn.init.normal_(parameter, std=0.4)
    fused = hp_modules.HyperConnections(module=stock)
    assert kernel_calls(fused, x)[0][0] == "mhc_pre_forward"
    torch.testing.assert_close(fused(x), stock(x))


@pytest.mark.parametrize("reentrant", [None, False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_hy_v4s_layers_add_to_their_streams_with_our_operator(reentrant):
    stock = tiny_model("hy_v4")
    fused = fused_copy(stock)
    assert Counter(name for name, _ in kernel_calls(fused, **batch()))["mhc_add_forward"] == 4
    if reentrant is not None:
        fused.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_training(stock, fused)

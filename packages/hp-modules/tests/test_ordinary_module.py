"""A fused module is copied, freed and transformed as any other is."""

import copy
import gc
import inspect
import pickle
import subprocess
import sys
import weakref
from unittest import mock

import pytest
import torch
from modules_support import tiny_model
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from transformers import AutoConfig, AutoModelForCausalLM

import hp_modules
import hp_ops
from hp_modules._core.function_copy import with_globals
from hp_ops.backends import record_backends

SIZES = {
    "vocab_size": 99, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2,
    "num_key_value_heads": 2, "head_dim": 16, "initializer_range": 0.2,
}  # fmt: skip
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
KINDS = {"llama": {}, "qwen3": {}, "qwen3_moe": EXPERTS}
IDS = torch.arange(3, 27).view(2, 12)
COPIES = {"shallow": copy.copy, "deep": copy.deepcopy, "pickled": lambda each: pickle.loads(pickle.dumps(each))}


def build(kind="llama", fused=True, dtype=torch.float32):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SIZES, **KINDS[kind])).to(dtype).train()
    if fused:
        hp_modules.fuse(model, quiet=True)
    return model


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("origin", ["fused", "trained", "on load", *COPIES])
@pytest.mark.parametrize("kind", ["qwen3", "qwen3_moe"])
def test_del_frees_the_weights_at_once(kind, origin, no_collector):
    if origin == "on load":
        with hp_modules.fuse_on_load():
            model = build(kind, fused=False)
    else:
        model = COPIES.get(origin, lambda each: each)(build(kind))
    if origin != "fused":
        model(IDS, labels=IDS).loss.backward()
    watched = [weakref.ref(each) for each in (*model.modules(), *model.parameters())]
    del model
    assert [type(each()).__name__ for each in watched if each() is not None] == []


def test_a_forward_outlives_the_name_of_its_model(no_collector):
    forward, expected = build().forward, build(fused=False)(IDS, labels=IDS).loss
    output = forward(IDS, labels=IDS)
    torch.testing.assert_close(output.loss, expected)
    assert output.logits is None
    weight = weakref.ref(forward.__self__.lm_head.weight)
    del forward, output
    assert weight() is None


@pytest.mark.parametrize("how", COPIES)
def test_a_copy_is_fused_and_runs_on_its_own_attributes(how):
    model, x = build(), torch.randn(3, 32)
    for source in (model.model.norm, model.model.layers[0].mlp):
        before, twin = source(x), COPIES[how](source)
        twin._parameters = {name: torch.nn.Parameter(2 * weight) for name, weight in source._parameters.items()}
        twin._modules = {
            **twin._modules,
            **{name: torch.nn.Linear(64, 32) for name in source._modules if "down" in name},
        }
        with record_backends() as ran:
            out = twin(x)
        assert ran
        torch.testing.assert_close(out, type(twin).forward(twin, x))
        assert not torch.allclose(out, before)
        torch.testing.assert_close(source(x), before)


def test_unfusing_a_shallow_copy_leaves_the_original_fused():
    norm = build().model.norm
    twin = copy.copy(norm)
    hp_modules.unfuse(twin)
    assert b"hp_modules" not in pickle.dumps(twin)
    with record_backends() as ran:
        norm(torch.ones(32))
    assert list(ran) == ["rms_norm"]


def test_derivatives_of_torch_func_and_of_forward_mode_are_stocks():
    def derivatives(model):
        model.set_attn_implementation("eager")
        weights = dict(model.named_parameters())

        def loss(weights):
            return torch.func.functional_call(model, weights, IDS, {"labels": IDS}).loss

        with forward_ad.dual_level():
            duals = {name: forward_ad.make_dual(each, torch.ones_like(each)) for name, each in weights.items()}
            tangent = forward_ad.unpack_dual(loss(duals)).tangent
        return torch.func.grad(loss)(weights), tangent

    torch.testing.assert_close(derivatives(build()), derivatives(build(fused=False)))


@pytest.mark.parametrize("kind", KINDS)
def test_decoding_runs_the_stock_forwards_and_prefill_the_fused(kind):
    model, stock = build(kind).eval(), build(kind, fused=False).eval()
    with torch.no_grad():
        with record_backends() as in_prefill:
            cache = model(IDS).past_key_values
        with record_backends() as in_decoding:
            logits = model(IDS[:, :1], past_key_values=cache).logits
        with record_backends() as afterwards:
            model(IDS)
        torch.testing.assert_close(logits, stock(IDS[:, :1], past_key_values=stock(IDS).past_key_values).logits)
    assert in_prefill == afterwards != in_decoding == {}


def test_generate_runs_our_operators_for_a_long_prompt_alone():
    model, prompt = build().eval(), IDS.repeat(1 + 512 // IDS.numel(), 1)
    with mock.patch.object(hp_ops, "rms_norm", side_effect=hp_ops.rms_norm) as norm:
        model.generate(prompt, max_new_tokens=1)
        in_prefill = norm.call_count
        model.generate(prompt, max_new_tokens=4, min_new_tokens=4)
        model.generate(IDS, max_new_tokens=2, min_new_tokens=2)
    assert norm.call_count == 2 * in_prefill > 0


@pytest.mark.parametrize("backend", ["auto", pytest.param("triton", marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("family", ["llama", "qwen3_next", "deepseek_v4", "deepseek_v32", "inkling2"])
def test_a_hook_may_edit_a_fused_modules_output_in_place_where_stock_allows_it(family, backend):
    def halve(module, args, output):
        (output[0] if isinstance(output, tuple) else output).mul_(0.5)

    def gradients(model, names):
        handles = [model.get_submodule(name).register_forward_hook(halve) for name in names]
        try:
            found = torch.autograd.grad(model(IDS, labels=IDS).loss, list(model.parameters()), allow_unused=True)
        finally:
            for handle in handles:
                handle.remove()
        return torch.cat([each.flatten() for each in found if each is not None])

    def is_allowed(name):
        try:
            return gradients(stock, [name]) is not None
        except RuntimeError:
            return False

    stock, model = tiny_model(family), tiny_model(family)
    names = [name for name in hp_modules.fuse(model, backend, quiet=True).replaced if "." in name and is_allowed(name)]
    assert len(names) > 5
    expected = gradients(stock, names)
    assert (gradients(model, names) - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_residual_added_in_place_raises_advice_that_works(checkpointed):
    def gradient(model):
        layer, x = model.model.layers[0], torch.randn(3, 32, dtype=torch.bfloat16, requires_grad=True)

        def block(x):
            x = x.clone()
            x += layer.mlp(layer.post_attention_layernorm(x))
            return x.square()

        out = checkpoint(block, x, use_reentrant=False) if checkpointed else block(x)
        return torch.autograd.grad(out.sum(), x)[0]

    with pytest.raises(RuntimeError, match=r"x = x \+ f\(norm\(x\)\).*skip=\['RMSNorm'\]"):
        gradient(build(dtype=torch.bfloat16))
    expected = gradient(build(fused=False, dtype=torch.bfloat16))
    model = build(fused=False, dtype=torch.bfloat16)
    hp_modules.fuse(model, skip=["RMSNorm"], quiet=True)
    assert (gradient(model) - expected).norm() < 2e-2 * expected.norm()


def test_a_checkpoint_still_frees_a_norms_input():
    norm, inputs = build().model.norm, []

    def block(x):
        hidden = 2 * x
        inputs.append(weakref.ref(hidden.untyped_storage()))
        return norm(hidden)

    out = checkpoint(block, torch.ones(3, 32, requires_grad=True), use_reentrant=False)
    assert out.requires_grad
    assert inputs[0]() is None


def test_the_signature_follows_a_later_patch_of_the_class():
    model, stock = build(), build(fused=False)
    assert inspect.signature(model.forward) == inspect.signature(stock.forward)
    with mock.patch.object(type(model), "forward", lambda self, input_ids, weight=None: None):
        assert list(inspect.signature(model.forward).parameters) == ["input_ids", "weight"]


def test_a_copy_of_a_scripts_forward_keeps_only_the_globals_that_it_names():
    script = {"model": torch.nn.Identity(), "scale": 2, "helper": None}
    exec("def forward(x): return helper(scale * x)", script)
    forward, model = with_globals(script["forward"], {"helper": abs}), weakref.ref(script.pop("model"))
    assert (forward(-3), model()) == (6, None)


def test_a_wrapper_around_a_block_need_not_take_our_keywords():
    class Wrapper(torch.nn.Module):
        def __init__(self, block):
            super().__init__()
            self.block = block

        def forward(self, hidden, position_embeddings, attention_mask, position_ids, cache, use_cache):
            return self.block(hidden, position_embeddings=position_embeddings, attention_mask=attention_mask)

    stock, model = tiny_model("qwen3_next"), tiny_model("qwen3_next")
    hp_modules.fuse(model, quiet=True)
    for each in (stock, model):
        each.model.layers[1] = Wrapper(each.model.layers[1])
    torch.testing.assert_close(*(each(IDS, labels=IDS, use_cache=False).loss for each in (model, stock)))


def test_experts_stay_fused_when_a_rank_keeps_only_one():
    experts = build("qwen3_moe").model.layers[0].mlp.experts
    experts.num_experts = 1
    for name, weight in list(experts.named_parameters()):
        setattr(experts, name, torch.nn.Parameter(weight[:1].detach()))
    inputs = torch.randn(5, 32), torch.zeros(5, 1, dtype=torch.int64), torch.rand(5, 1)
    with record_backends() as ran:
        out = experts(*inputs)
    assert "grouped_matmul" in ran
    torch.testing.assert_close(out, type(experts).forward(experts, *inputs))


LIVES_TO_THE_END = """
import os, sys, torch
from hp_modules._core import binding
sys.held = os, binding  # Python clears the globals of modules that are still held, the newest first.
os.model = torch.nn.Linear(2, 2)
binding.bind(os.model, {})
"""


@pytest.mark.exhaustive
def test_a_module_that_outlives_our_files_goes_silently():
    run = subprocess.run([sys.executable, "-c", LIVES_TO_THE_END], capture_output=True, text=True, check=True)
    assert "Exception ignored" not in run.stderr

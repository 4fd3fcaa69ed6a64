"""What fused code reads may change later. The module then computes what stock does, and is fused again if it can be."""

import copy
import functools
import gc
import pickle
import sys
import weakref
from types import SimpleNamespace

import pytest
import torch
from modules_support import assert_same_training, batch, fused_copy, kernel_calls, tiny_model, training_step
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from transformers.activations import ACT2FN
from transformers.models.llama import modeling_llama as llama

import hp_modules

HERE = sys.modules[__name__]
EPS = 1e-6
TABLE = {"power": 2}


def root(x):
    return torch.rsqrt(x)


def _make_norm(gain=1.0):
    def set_gain(value):
        nonlocal gain
        gain = value

    class Norm(nn.Module):
        offset = 0.0

        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.linspace(0.5, 1.5, 8))
            self.eps, self.config = 1e-5, SimpleNamespace(scale=1.0)

        @property
        def total_eps(self):
            return self.eps + EPS

        def variance(self, x):
            return x.pow(TABLE["power"]).mean(-1, keepdim=True)

        def forward(self, x):
            out = x * root(self.variance(x) + self.total_eps) * (self.weight + self.offset)
            if getattr(self, "mask", None) is not None:
                out = out * self.mask
            return out * self.config.scale * gain

    return Norm(), set_gain


X = torch.randn(3, 8, generator=torch.Generator().manual_seed(0))
# Each is a change, and whether the module is still a norm afterwards.
CHANGES = {
    "attribute": (lambda norm, patch: patch.setattr(norm, "eps", 0.5), True),
    "class attribute": (lambda norm, patch: patch.setattr(type(norm), "offset", 1.0), True),
    "attribute that hides the class's": (lambda norm, patch: patch.setitem(vars(norm), "offset", 3.0), False),
    "config": (lambda norm, patch: patch.setattr(norm.config, "scale", 2.0), False),
    "another config": (lambda norm, patch: patch.setattr(norm, "config", SimpleNamespace(scale=2.0)), False),
    "new buffer": (lambda norm, patch: patch.setitem(norm._buffers, "mask", torch.arange(8.0)), False),
    "global": (lambda norm, patch: patch.setattr(HERE, "EPS", 0.25), True),
    "item": (lambda norm, patch: patch.setitem(TABLE, "power", 4), False),
    "helper": (lambda norm, patch: patch.setattr(HERE, "root", lambda x: 1 / x), False),
    "equal helper": (lambda norm, patch: patch.setattr(HERE, "root", lambda x: x**-0.5), True),
    "method": (lambda norm, patch: patch.setattr(type(norm), "variance", lambda self, x: x * x), False),
    "instance's method": (lambda norm, patch: patch.setitem(vars(norm), "variance", lambda x: x * x), False),
    "forward": (lambda norm, patch: patch.setattr(type(norm), "forward", lambda self, y: y * self.weight), False),
    "torch's function": (lambda norm, patch: patch.setattr(torch, "rsqrt", torch.sqrt), False),
}
# torch.compile would not notice these in stock code either, once that is compiled.
BEFORE_COMPILING = {
    "code": (lambda norm, patch: patch.setattr(root, "__code__", (lambda x: 1 / x).__code__), False),
    "property": (lambda norm, patch: patch.setattr(type(norm), "total_eps", property(lambda self: 0.3)), True),
}


def is_fused(module, *args):
    return bool(kernel_calls(module, *args))


def stock_result(module, *args):
    return type(module).forward(module, *args)


@pytest.mark.parametrize("name", CHANGES | BEFORE_COMPILING)
def test_a_later_change_counts_and_can_be_undone(name):
    (norm, _), (change, stays_fused) = _make_norm(), (CHANGES | BEFORE_COMPILING)[name]
    report, before = hp_modules.fuse(norm, quiet=True), norm(X)
    with pytest.MonkeyPatch.context() as patch:
        change(norm, patch)
        torch.testing.assert_close(norm(X), stock_result(norm, X))
        assert is_fused(norm, X) == stays_fused == ("" in report.replaced) == ("" not in report.skipped)
        assert ("" in hp_modules.fuse(norm, quiet=True).skipped) != stays_fused
    assert torch.equal(norm(X), before)
    assert is_fused(norm, X)
    assert (report.replaced, report.skipped) == ({"": "RMSNorm"}, {})


def test_a_closure_variable_is_guarded():
    norm, set_gain = _make_norm()
    before = hp_modules.RMSNorm(module=norm)(X)
    hp_modules.fuse(norm, quiet=True)
    set_gain(3.0)
    torch.testing.assert_close(norm(X), 3 * before)


def compiled(module):
    """The module under torch.compile, and the names of the operators in each graph."""
    torch._dynamo.reset()
    graphs = []

    def backend(graph, inputs):
        graphs.append(" ".join(str(node.target) for node in graph.graph.nodes))
        return graph

    return torch.compile(module, backend=backend, fullgraph=True), graphs


def compiled_stock_notices(name):
    norm, _ = _make_norm()
    run, _ = compiled(norm)
    before = run(X)
    with pytest.MonkeyPatch.context() as patch:
        CHANGES[name][0](norm, patch)
        return not torch.equal(run(X), before)


@pytest.mark.parametrize("name", CHANGES | BEFORE_COMPILING)
def test_a_change_counts_under_compile(name, monkeypatch):
    if name == "instance's method" and not compiled_stock_notices(name):
        pytest.skip("this torch does not compile a stock module again when its instance is given a method")
    norm, _ = _make_norm()
    hp_modules.fuse(norm, quiet=True)
    run, graphs = compiled(norm)
    if name in CHANGES:
        torch.testing.assert_close(run(X), stock_result(norm, X))
        assert "pow" not in graphs[0]
    (CHANGES | BEFORE_COMPILING)[name][0](norm, monkeypatch)
    torch.testing.assert_close(run(X), stock_result(norm, X))


@pytest.mark.parametrize("activation", ["silu", "swish", "gelu", "gelu_new", "gelu_pytorch_tanh"])
def test_a_copy_of_an_mlp_compiles_fused_with_each_activation(activation):
    mlp = fused_copy(tiny_model(num_hidden_layers=1, hidden_act=activation)).model.layers[0].mlp
    (run, graphs), x = compiled(copy.deepcopy(mlp)), torch.randn(3, 32)
    torch.testing.assert_close(run(x), stock_result(mlp, x))
    assert "autograd_function_apply" in graphs[0]


def _scaled(forward):
    @functools.wraps(forward)
    def patched(self, *args, **kwargs):
        assert kwargs["attention_mask"] is None or isinstance(kwargs["attention_mask"], torch.Tensor)
        return forward(self, *args, **kwargs)[0] * 0.5, None

    return patched


def _shifted_mask(create):
    return lambda **arguments: create(**{**arguments, "attention_mask": arguments["attention_mask"].roll(1, 0)})


PATCHES = {
    "rotate_half": (llama, lambda old: lambda x: x.flip(-1)),
    "apply_rotary_pos_emb": (llama, lambda old: lambda q, k, cos, sin: (q, k)),
    "create_causal_mask": (llama, _shifted_mask),
    "forward": (llama.LlamaAttention, _scaled),
}
PADDED = batch() | {"attention_mask": torch.arange(12) >= torch.tensor([[0], [3]])}


@pytest.mark.parametrize("compiles", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("name", PATCHES)
def test_a_patch_to_a_models_code_counts(name, compiles):
    stock = tiny_model(num_hidden_layers=1)
    fused, (holder, patched) = fused_copy(stock), PATCHES[name]
    run = compiled(fused)[0] if compiles else fused
    before, calls = run(**PADDED).loss, kernel_calls(fused, **PADDED)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(holder, name, patched(getattr(holder, name)))
        expected = stock(**PADDED).loss
        assert not torch.allclose(expected, before)
        torch.testing.assert_close(run(**PADDED).loss, expected)
    assert kernel_calls(fused, **PADDED) == calls


def test_a_forward_that_assigns_a_global_is_not_copied(monkeypatch):
    scope = vars(llama) | {"calls": 0, "stock": llama.LlamaAttention.forward}
    exec("def forward(*a, **k):\n global calls; calls += 1; ALL_ATTENTION_FUNCTIONS; return stock(*a, **k)", scope)
    monkeypatch.setattr(llama.LlamaAttention, "forward", scope["forward"])
    model = tiny_model(num_hidden_layers=1)
    assert "assign a global" in hp_modules.fuse(model, quiet=True).skipped["model.layers.0.self_attn"]
    training_step(model)
    assert scope["calls"] == 1


def test_an_activation_that_is_looked_up_at_each_call(monkeypatch):
    class MLP(llama.LlamaMLP):
        def forward(self, x):
            return self.down_proj(ACT2FN[self.config.hidden_act](self.gate_proj(x)) * self.up_proj(x))

    mlp, x = MLP(tiny_model(num_hidden_layers=1).config), torch.randn(3, 32)
    hp_modules.fuse(mlp, quiet=True)
    for name, stays_fused in (("gelu", True), ("relu", False), ("silu", True)):
        mlp.config.hidden_act = name
        torch.testing.assert_close(mlp(x), stock_result(mlp, x))
        assert is_fused(mlp, x) == stays_fused


@pytest.mark.parametrize(("holder", "name"), [(nn.Linear, "forward"), (functional, "linear")])
def test_a_patch_to_every_linear_reaches_the_down_projection(holder, name, monkeypatch):
    mlp, x = fused_copy(tiny_model(num_hidden_layers=1)).model.layers[0].mlp, torch.randn(3, 32)
    linear = getattr(holder, name)
    monkeypatch.setattr(holder, name, lambda *args: 2 * linear(*args))
    torch.testing.assert_close(mlp(x), stock_result(mlp, x))


def test_a_change_is_met_inside_a_checkpoint_and_beneath_a_wrapper():
    norm, _ = _make_norm()
    hp_modules.fuse(norm, quiet=True)
    inner, x = norm.forward, X.clone().requires_grad_()
    norm.forward = lambda x: 2 * inner(x)
    norm.eps = 0.123
    state = torch.random.get_rng_state()
    (gradient,) = torch.autograd.grad(checkpoint(norm, x, use_reentrant=False).sum(), x)
    torch.testing.assert_close(gradient, torch.autograd.grad(2 * stock_result(norm, x).sum(), x)[0])
    assert is_fused(norm, x)
    assert torch.equal(torch.random.get_rng_state(), state)


def test_a_shallow_copy_changes_alone():
    norm, _ = _make_norm()
    report, twin = hp_modules.fuse(norm, quiet=True), copy.copy(norm)
    twin.offset = 3.0
    torch.testing.assert_close(twin(X), stock_result(twin, X))
    assert is_fused(norm, X)
    assert not report.skipped


def test_a_value_that_never_stops_changing_stops_costing_trials(monkeypatch):
    monkeypatch.setattr("hp_modules._core.fusion._MAX_CHANGES", 2)
    norm, _ = _make_norm()
    report = hp_modules.fuse(norm, quiet=True)
    for step in range(1, 5):
        norm.eps = step / 10
        torch.testing.assert_close(norm(X), stock_result(norm, X))
        assert is_fused(norm, X) == (step <= 2)
    assert "keeps changing" in report.skipped[""]


def test_a_skipped_child_stays_stock_when_its_parent_is_fused_again(monkeypatch):
    model = tiny_model("qwen3", num_hidden_layers=1)
    hp_modules.fuse(model, skip="RMSNorm", quiet=True)
    monkeypatch.setattr(sys.modules[type(model).__module__], "rotate_half", lambda x: llama.rotate_half(x))
    names = [name for name, _ in kernel_calls(model, **batch())]
    assert any("rotary" in name for name in names)
    assert not any("norm" in name for name in names)


@pytest.mark.parametrize("refused", [False, True])
def test_nothing_keeps_a_module_alive(refused):
    norm, _ = _make_norm()
    norm.eps = 0.0321
    report = hp_modules.fuse(norm, quiet=True)
    norm.offset = 5.0 if refused else 1.0
    norm(X)
    weight = weakref.ref(norm.weight)
    gc.disable()
    try:
        del norm
        assert weight() is None
    finally:
        gc.enable()
    assert bool(report.skipped) == refused


def _doubled(module, tokens, indices, weights):
    return 2 * tokens * module.config.factor


@pytest.mark.parametrize("wrapped", [False, True], ids=["plain", "wrapped before fusing"])
def test_experts_follow_their_models_config(wrapped, monkeypatch):
    interface = pytest.importorskip("transformers.integrations.moe").ALL_EXPERTS_FUNCTIONS
    stock, fused = tiny_model("qwen3_moe"), tiny_model("qwen3_moe")
    experts, first = fused.model.layers[1].mlp.experts, fused.config._experts_implementation
    if wrapped:
        experts.forward = functools.partial(type(experts).forward, experts)
    report = hp_modules.fuse(fused, quiet=True)

    def runs_ours(model=fused):
        return any(name in ("experts_forward", "grouped_matmul_forward") for name, _ in kernel_calls(model, **batch()))

    assert runs_ours()
    assert runs_ours(copy.deepcopy(fused))
    assert runs_ours(pickle.loads(pickle.dumps(fused)))
    fused.set_experts_implementation("eager")
    assert not runs_ours()
    assert "eager" in report.skipped["model.layers.1.mlp.experts"]
    monkeypatch.setitem(interface._local_mapping, "doubled", _doubled)
    for model in (stock, fused):
        model.config._experts_implementation, model.config.factor = "doubled", 0.3
    assert_same_training(stock, fused)
    fused.set_experts_implementation(first)
    assert runs_ours()
    monkeypatch.setitem(interface._local_mapping, first, _doubled)
    assert_same_training(stock, fused)

"""Only code that is shown to be pure is tried and fused, and a trial leaves no trace."""

import copy
import functools
from types import SimpleNamespace

import pytest
import torch
from modules_support import kernel_calls, tiny_model
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from transformers.models.llama import modeling_llama as llama
from transformers.models.t5.modeling_t5 import T5LayerNorm

import hp_modules

HALF, BRAIN, FULL = torch.float16, torch.bfloat16, torch.float32


class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(8, 12), nn.Linear(8, 12), nn.Linear(12, 8)
        self.act, self.config = nn.SiLU(), SimpleNamespace(scale=1.0, records=False, seen=[])
        self.seen, self.counts = [], [0]
        self.register_buffer("mask", torch.ones(12))

    def gated(self, x):
        return self.act(self.gate(x)) * self.up(x)

    def forward(self, x):
        return self.down(self.gated(x))


class Clipped(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: gradient.clamp(-1e6, 1e6))


def mlp_with(body, helpers=""):
    """An MLP whose forward runs `body` between `h = self.gated(x)` and `self.down(h)`. It has no source file."""
    scope = {"torch": torch, "F": functional, "MLP": MLP, "checkpoint": checkpoint, "Clipped": Clipped, "LOG": []}
    lines = ["h = self.gated(x)", *body.splitlines(), "return self.down(h)"]
    exec(f"{helpers}\nclass Edited(MLP):\n def forward(self, x):\n  " + "\n  ".join(lines), scope)
    return scope["Edited"](), scope


IMPURE = [
    ("self.seen.append(h)", "", "self.seen.append"),
    ("seen = self.seen\nseen += [h]", "", "self.seen, a list"),
    ("self.counts[0] += 1", "", "self.counts, a list"),
    ("LOG.append(1)", "", "LOG.append"),
    ("config = self.config\nconfig.seen.append(h)", "", "self.config.seen, a list"),
    ("note(self, h)", "def note(module, h): module.seen.append(h)", "self.seen, a list"),
    ("note(h)", "def note(h, seen=[]): seen.append(h)", "a default of note"),
    ("[self.seen.append(each) for each in (h,)]", "", "self.seen.append"),
    ("if x.dtype == torch.float8_e5m2: self.seen.append(h)", "", "self.seen.append"),
    ("self.config.last = h", "", "attribute last"),
    ("setattr(self, 'last', h)", "", "setattr"),
    ("self.__dict__['last'] = h", "", "__dict__"),
    ("global STEP\nSTEP = 1", "", "global STEP"),
    ("count()", "def make(n=0):\n def count():\n  nonlocal n; n += 1\n return count\ncount = make()", "variable n"),
    ("print(end='')", "", "print"),
    ("import os", "", "imports os"),
    ("if hasattr(self, 'mask'): h = h * self.mask", "", "self.mask, a Tensor"),
    ("h = h * getattr(self, 'ma' + 'sk'[: h.dim() * 9], 1)", "", "getattr"),
    ("if hasattr(self.down, 'lora_A'): h = h * 2", "", "self.down.lora_A"),
    ("if h.requires_grad: h.register_hook(abs)", "", "requires_grad"),
    ("h.retain_grad()", "", "retain_grad"),
    ("if x.device.type == 'npu': h = h * 2", "", ".type"),
    ("if torch.is_autocast_enabled(): h = h * 2", "", "is_autocast_enabled"),
    ("if not torch.is_grad_enabled(): h = h * 2", "", "is_grad_enabled"),
    ("with torch.autocast('cpu', enabled=False): h = h * 1", "", "with block"),
    ("h = same(h)", "@torch.autocast('cpu', enabled=False)\ndef same(h): return h * 1", "other effects"),
    ("h = checkpoint(torch.clone, h, use_reentrant=False)", "", "checkpoint"),
    ("h = Clipped.apply(h)", "", "Function.apply"),
    ("try: h = h * 1\nexcept RuntimeError: pass", "", "try block"),
    ("h = h * (1 + x.mean(-1, keepdim=True))", "", "does not compute"),
    ("if not self.training: h = h.detach()", "", "does not compute"),
    ("if x.dtype == torch.bfloat16: h = h * 2", "", "something else in torch.bfloat16"),
]


@pytest.mark.parametrize(("body", "helpers", "reason"), IMPURE)
def test_code_that_a_trial_cannot_vouch_for_is_left_alone_and_leaves_no_trace(body, helpers, reason):
    mlp, scope = mlp_with(body, helpers)
    config, names = copy.deepcopy(mlp.config), set(vars(mlp))
    assert reason in hp_modules.fuse(mlp, quiet=True).skipped[""]
    assert (mlp.seen, mlp.counts, scope["LOG"], mlp.config, set(vars(mlp))) == ([], [0], [], config, names)


@pytest.mark.parametrize(
    ("body", "helpers"),
    [
        ("h = h * self.config.scale", ""),
        ("if self.config.records: self.seen.append(h)", ""),
        ("if self.config.scale > 1: h = h @ self.down.weight", ""),
        ("if getattr(self, 'absent', None) is not None: h = h * self.absent", ""),
        ("h = scaled(self, h)", "def scaled(module, h): return h * module.config.scale"),
        ("parts = []\nfor part in h.chunk(2, -1): parts.append(part)\nh = torch.cat(parts, dim=-1)", ""),
        ("h = sum([self.config.scale * h / 2 for _ in range(2)])", ""),
        ("h = h.to(x.device)", ""),
    ],
)
def test_pure_code_with_no_source_file_is_fused(body, helpers):
    (mlp, _), x = mlp_with(body, helpers), torch.randn(3, 8)
    expected = mlp(x)
    assert hp_modules.fuse(mlp, quiet=True).replaced
    torch.testing.assert_close(mlp(x), expected)


def test_an_impure_activation_is_found():
    class Counting(nn.SiLU):
        def forward(self, x):
            self.calls += 1
            return super().forward(x)

    mlp = MLP()
    mlp.act = Counting()
    assert "attribute calls" in hp_modules.fuse(mlp, quiet=True).skipped[""]


def test_an_impure_rope_helper_keeps_running(monkeypatch):
    seen, stock = [], llama.rotate_half
    monkeypatch.setattr(llama, "rotate_half", lambda x: seen.append(x) or stock(x))
    model = tiny_model(num_hidden_layers=1)
    hp_modules.fuse(model, quiet=True)
    assert not seen
    model(torch.ones(1, 4, dtype=torch.long))
    assert len(seen) == 2


def test_a_trial_calls_no_other_method_of_the_class():
    calls = []

    class Norm(nn.RMSNorm):
        def _noted(name):
            return lambda self, *args: calls.append(name) or getattr(nn.RMSNorm, name)(self, *args)

        train, _apply, __call__ = _noted("train"), _noted("_apply"), _noted("__call__")

    assert hp_modules.fuse(Norm(8), quiet=True).replaced
    assert not calls


def test_a_verdict_is_shared_only_by_equal_modules():
    pair = nn.ModuleList([MLP(), MLP(), MLP()])
    pair[0].act = pair[2].act = nn.GELU()
    pair[1].act = nn.GELU("tanh")
    del pair[2].act
    pair[2].act = functools.partial(functional.softplus, beta=2.0)
    x = 3 * torch.randn(3, 8)
    expected = [mlp(x) for mlp in pair]
    assert list(hp_modules.fuse(pair, quiet=True).replaced) == ["0", "1"]
    torch.testing.assert_close([mlp(x) for mlp in pair], expected)


def test_a_module_with_one_huge_vector_is_not_tried():
    with torch.device("meta"):
        norm = nn.RMSNorm(2**31)
    assert "too large" in hp_modules.fuse(norm, quiet=True).skipped[""]


def test_experts_that_single_one_out_are_left_alone():
    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate_up, self.down = nn.Parameter(torch.randn(16, 24, 8)), nn.Parameter(torch.randn(16, 8, 12))
            self.silenced = 3

        def forward(self, x, indices, weights):
            gate, up = (self.gate_up[indices] * x[:, None, None]).sum(-1).chunk(2, -1)
            out = (self.down[indices] * (functional.silu(gate) * up)[:, :, None]).sum(-1)
            return (out * (weights * (indices != self.silenced))[..., None]).sum(1)

    assert "does not compute" in hp_modules.fuse(Experts(), quiet=True).skipped[""]


class DoublesInOneMix(llama.LlamaRMSNorm):
    def forward(self, x):
        out = super().forward(x)
        return 2 * out if x.dtype == FULL and self.weight.dtype == BRAIN else out


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
@pytest.mark.parametrize("kind", [T5LayerNorm, llama.LlamaRMSNorm, nn.RMSNorm, DoublesInOneMix])
@pytest.mark.parametrize("dtype", [HALF, BRAIN, FULL, torch.float64])
@pytest.mark.parametrize("weight_dtype", [HALF, BRAIN, FULL])
def test_a_norm_in_every_mix_of_dtypes(kind, dtype, weight_dtype):
    stock, x = kind(8).to(weight_dtype), torch.randn(3, 8).to(dtype)
    fused = hp_modules.RMSNorm(module=stock)
    torch.testing.assert_close(fused(x), stock(x), rtol=2e-2, atol=2e-2)
    if kind is T5LayerNorm and dtype == FULL:
        assert kernel_calls(fused, x)


def test_an_mlp_that_casts_back_runs_stock_under_autocast():
    class CastsBack(MLP):
        def forward(self, x):
            return super().forward(x).to(x.dtype)

    mlp, x = hp_modules.SwiGLUMLP(module=CastsBack()), torch.randn(3, 8)
    assert kernel_calls(mlp, x)
    with torch.autocast("cpu", BRAIN):
        assert mlp(x).dtype == FULL

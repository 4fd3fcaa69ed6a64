"""Back ends that are added from outside, with public names only. A subprocess keeps them out of other tests."""

import os
import subprocess
import sys

import pytest
import torch

import hp_eager
import hp_ops
from hp_ops.backends import Backend, Kernel, check_backend_name, has_backend, register, unregister

TOY = """
import torch
from hp_ops.backends import Backend, Kernel, register

def silu_mul(gate, up, limit):
    return torch.nn.functional.silu(gate) * up

def refuse(chip, limit, **others):
    return None if limit is None else f"no clamp on the {chip.name}"

def avoid(gate, **others):
    return "too small to pay" if gate.numel() < 4 else None

register(Backend("toy", {"silu_mul": Kernel(silu_mul, refuse, avoid)}, priority={"cpu": 1, "cuda": 5}))
"""

PROGRAM = """
import sys, pytest, torch, hp_eager, hp_ops
from hp_ops.backends import Backend, Kernel, has_backend, register
from hp_ops.simulation import simulate

assert "toy" not in sys.modules
x = torch.randn(8, requires_grad=True)
compiled = torch.compile(lambda x: hp_ops.silu_mul(x, x, backend="toy"), fullgraph=True, backend="eager")
torch.testing.assert_close(compiled(x), hp_eager.silu_mul(x, x))
with simulate("cpu") as record:
    hp_ops.silu_mul(x, x).sum().backward()
    hp_ops.rms_norm(x, None)
assert record.choices == {"silu_mul": {"toy"}, "rms_norm": {"torch"}}
assert has_backend("silu_mul", "toy") and not has_backend("rms_norm", "toy")
assert hp_ops.explain_backend(hp_ops.silu_mul, x, x, limit=1.0).passed_over["toy"] == "no clamp on the cpu"
assert "no option activation" in hp_ops.explain_backend(hp_ops.silu_mul, x, x, activation="gelu").passed_over["toy"]
assert hp_ops.explain_backend(hp_ops.silu_mul, x[:2], x[:2]).passed_over["toy"] == "too small to pay"
assert hp_ops.explain_backend(hp_ops.silu_mul, x[:2], x[:2], backend="toy").backend == "toy"
with simulate("cuda", dry_run=True):
    assert hp_ops.explain_backend(hp_ops.silu_mul, x, x).backend == "triton"
with pytest.raises(ImportError, match="'broken' could not be loaded from broken: no driver"):
    hp_ops.silu_mul(x, x, backend="broken")
with pytest.raises(ImportError, match="did not call hp_ops.backends.register"):
    has_backend("silu_mul", "idle")

hp_ops.silu_mul(x, x)
register(Backend("late", {"silu_mul": Kernel(hp_eager.silu_mul)}, priority={"cpu": 2}))
with hp_ops.backends.record_backends() as ran:
    hp_ops.silu_mul(x, x)
assert ran == {"silu_mul": {"late"}}
"""


def test_a_package_adds_a_back_end(tmp_path):
    (tmp_path / "toy.py").write_text(TOY)
    (tmp_path / "broken.py").write_text("raise OSError('no driver')")
    (record := tmp_path / "toy-1.dist-info").mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: toy\nVersion: 1\n")
    (record / "entry_points.txt").write_text("[hp_ops.backends]\ntoy = toy\nbroken = broken\nidle = json\n")
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])}
    subprocess.run([sys.executable, "-c", PROGRAM], env=environment, check=True)


def test_a_published_plug_in_that_is_absent_keeps_its_name_and_says_what_to_install():
    program = """
import importlib.metadata, pytest, torch, hp_ops.backends
importlib.metadata.entry_points = lambda **selection: []
hp_ops.backends.check_backend_name("omni")
with pytest.raises(ImportError, match="'omni' comes with hp-omni-compat"):
    hp_ops.sinkhorn(torch.ones(4, 4), backend="omni")
assert "hp-omni-compat" in hp_ops.explain_backend(hp_ops.sinkhorn, torch.ones(4, 4)).passed_over["omni"]
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(
    ("backend", "message"),
    [
        (Backend("torch"), "taken"),
        (Backend("auto"), "taken"),
        (Backend("new", {"rms": Kernel(print)}), "unknown.*rms"),
        (Backend("new", {"silu_mul": Kernel(lambda gate: gate)}), "must take up"),
    ],
)
def test_a_bad_record_is_refused(backend, message):
    with pytest.raises(ValueError, match=message):
        register(backend)
    with pytest.raises(ValueError, match="unknown backend"):
        check_backend_name("new")


def test_which_operators_have_a_back_end():
    assert [has_backend(name, "ascendc") for name in ("rms_norm", "silu_mul", "moe_experts")] == [True, False, True]
    assert has_backend("silu_mul", "auto")
    with pytest.raises(ValueError, match="unknown operator"):
        has_backend("silu", "torch")


@pytest.fixture
def older():
    """Kernels that know only the arguments of hp-ops 0.4, and take them in each way."""

    def ungrouped(x, weight, eps, offset):
        return hp_eager.rms_norm(x, weight, eps, offset=offset)

    def silu_gated(x, gate, **others):
        return hp_eager.gated_rms_norm(x, gate, others["weight"], others["eps"])

    def mixing(x, residual, h_post, h_res, num_stream):
        return hp_eager.mhc_post(x, residual, h_post, h_res.float(), num_stream)

    kernels = {
        "rms_norm": Kernel(lambda **arguments: ungrouped(**arguments)),
        "gated_rms_norm": Kernel(silu_gated, lambda chip, x, gate, weight, eps: None),
        "mhc_post": Kernel(mixing, lambda chip, h_res, **_: None if h_res.dim() == 3 else "it needs one token axis"),
    }
    register(Backend("older", kernels, priority={"cpu": 1}))
    yield "older"
    unregister("older")


@pytest.mark.parametrize(
    ("operator", "inputs", "option"),
    [
        ("rms_norm", 1, {"group_size": 4}),
        ("gated_rms_norm", 2, {"group_size": 4}),
        ("gated_rms_norm", 2, {"activation": "sigmoid"}),
        ("gated_rms_norm", 2, {"norm_before_gate": False}),
    ],
    ids=str,
)
def test_a_later_option_never_reaches_kwargs(older, operator, inputs, option):
    ours, operands = getattr(hp_ops, operator), (*torch.randn(inputs, 3, 8), torch.randn(8), 0.1)
    torch.testing.assert_close(ours(*operands, backend=older), getattr(hp_eager, operator)(*operands))
    with pytest.raises(ValueError, match=f"its kernel has no option {next(iter(option))}"):
        ours(*operands, **option, backend=older)
    assert hp_ops.explain_backend(ours, *operands, **option).backend == "torch"


def test_a_plug_in_always_gets_a_mixing_matrix(older):
    x, streams, gates = torch.randn(3, 8), torch.randn(3, 2, 8), torch.rand(3, 2)
    arguments = x, streams.flatten(1), gates, None, 2
    expected = streams + gates[..., None] * x[:, None]
    torch.testing.assert_close(hp_ops.mhc_post(*arguments, backend=older), expected.flatten(1))
    assert "identity" in hp_ops.explain_backend(hp_ops.mhc_post, *arguments).passed_over[older]

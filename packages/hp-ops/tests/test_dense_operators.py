"""What the norm, SwiGLU and RoPE promise beyond the conformance suite."""

import functools

import pytest
import torch
from ops_support import (
    DEVICE,
    INTERPRETING,
    SUITES,
    assert_close,
    draw_for,
    matmul_flops,
    on_backend,
    record_calls,
    saved_beyond_inputs,
)
from torch.utils.checkpoint import checkpoint

import hp_eager
import hp_ops
from hp_ops._conformance.compare import evaluate
from hp_ops._core.chips import CHIPS
from hp_ops._core.simulation import Simulation, simulate
from hp_ops._ops.swiglu.projected import glu_linear
from tools.traffic import count_traffic

OWN = ["torch", "triton"]


@pytest.mark.skipif(not INTERPRETING, reason="traffic is counted in the interpreter")
@pytest.mark.parametrize(
    ("operator", "shapes"),
    [
        ("rms_norm", {"x": (64, 2048), "weight": (2048,)}),
        ("rms_norm", {"x": (64, 4096), "weight": (4096,)}),
        ("rms_norm", {"x": (2048, 128), "weight": (128,)}),
        ("gated_rms_norm", {"x": (1024, 128), "gate": (1024, 128), "weight": (128,)}),
        ("silu_mul", {"gate": (64, 1536), "up": (64, 1536)}),
        ("swiglu", {"x": (64, 3072)}),
        ("rotary_mul", {"x": (4, 2, 64, 128), "cos": (64, 128), "sin": (64, 128)}),
        ("rotary_mul", {"x": (1, 32, 32, 128), "cos": (32, 128), "sin": (32, 128)}),
        ("rotary_mul", {"x": (2, 4, 64, 256), "cos": (2, 1, 64, 64), "sin": (2, 1, 64, 64)}),
    ],
)
def test_traffic_is_near_the_floor(operator, shapes):
    draw = draw_for(torch.bfloat16)
    arguments = {name: draw(*shape) for name, shape in shapes.items()}
    rope = {"frozen": ("cos", "sin"), "unread_in_backward": ("x",)} if operator == "rotary_mul" else {}
    with simulate(Simulation(CHIPS["910b3"])):
        traffic = count_traffic(on_backend(SUITES[operator], "triton"), arguments, **rope)
    assert 1.0 <= traffic.ratio <= 1.15


@pytest.mark.parametrize("backend", OWN)
def test_what_is_saved_beyond_the_inputs(backend):
    def saved(operator, **arguments):
        return saved_beyond_inputs(on_backend(SUITES[operator], backend), arguments)

    draw = draw_for(torch.bfloat16)
    x, weight = draw(6, 32), draw(32)
    assert (
        saved("rms_norm", x=x, weight=weight) == saved("gated_rms_norm", x=x, gate=draw(6, 32), weight=weight) == 6 * 4
    )
    assert saved("swiglu", x=x) == saved("silu_mul", gate=x, up=draw(6, 32)) == 0


@pytest.mark.parametrize("backend", OWN)
def test_rope_keeps_only_its_tables_and_the_order_of_its_input(backend):
    draw = draw_for()
    heads, table = draw(2, 5, 3, 8).requires_grad_().transpose(1, 2), draw(5, 8)
    out = hp_ops.rotary_mul(heads, table, table, backend=backend)
    assert out.stride() == heads.stride()
    assert [saved.shape for saved in out.grad_fn.saved_tensors if saved is not None] == [table.shape] * 2


@pytest.mark.parametrize("backend", OWN)
def test_rope_leaves_a_single_key_head_alone(backend):
    """With an axis of size 1, `transpose(...).contiguous()` is no copy, and an in-place kernel hits the caller."""
    draw = draw_for()
    key, cos, sin = draw(1, 2, 1, 128).transpose(1, 2), draw(2, 128), draw(2, 128)
    before = key.clone()
    out = hp_ops.rotary_mul(key, cos, sin, backend=backend)
    assert torch.equal(key, before)
    torch.testing.assert_close(out, hp_eager.rotary_mul(before, cos, sin))


@pytest.mark.parametrize("backend", OWN)
def test_a_gradient_shared_with_a_residual_and_an_input_saved_by_an_earlier_op(backend):
    def block(x, weight, backend):
        grown = x.exp()  # whose backward reads its result
        return x + hp_ops.rms_norm(x, weight, backend=backend) + hp_ops.silu_mul(grown, grown, backend=backend)

    arguments = {"x": draw_for()(5, 40), "weight": draw_for()(40)}
    assert_close(*(evaluate(functools.partial(block, backend=name), arguments) for name in (backend, "eager")), 1e-5)


@pytest.mark.parametrize("backend", OWN)
def test_rows_further_apart_than_32_bits_can_reach(backend):
    torch._C._set_deterministic_algorithms(False)  # unfilled pages are never mapped
    values = draw_for(torch.bfloat16)(3, 64)
    x = values.new_empty(2**31 + 192).as_strided((3, 64), (2**30 + 64, 1)).copy_(values)
    for call in (
        lambda x: hp_ops.rms_norm(x, None, backend=backend),
        lambda x: hp_ops.swiglu(x, backend=backend),
        lambda x: hp_ops.rotary_mul(x, values, values, backend=backend),
    ):
        assert torch.equal(call(x), call(values))


@pytest.mark.parametrize("backend", OWN)
def test_bf16_is_rounded_to_nearest_and_nan_survives_the_limit(backend):
    gate = torch.full((4096,), 64.0, device=DEVICE, dtype=torch.bfloat16).mul_(torch.rand(4096, device=DEVICE) + 1)
    up = draw_for(torch.bfloat16)(4096)
    assert torch.equal(hp_ops.silu_mul(gate, up, backend=backend), (gate.float() * up.float()).bfloat16())
    gate[0] = up[1] = torch.nan
    assert hp_ops.silu_mul(gate, up, limit=7.0, backend=backend).isnan().tolist()[:3] == [True, True, False]


@pytest.mark.parametrize("backend", ["eager", *OWN])
@pytest.mark.parametrize("frozen", [(), ("weight",), ("gate", "up")])
@pytest.mark.parametrize("autocast", [False, True])
def test_the_projected_product_is_recomputed_and_not_saved(backend, frozen, autocast):
    def plain(gate, up, weight, bias):
        return torch.nn.functional.linear(hp_eager.silu_mul(gate, up, limit=1.5), weight, bias)

    def run(function):
        return evaluate(torch.autocast(DEVICE, torch.bfloat16, enabled=autocast)(function), arguments, frozen=frozen)

    draw, narrow = draw_for(), torch.bfloat16 if autocast else torch.float32
    arguments = {
        "gate": draw(2, 3, 40, dtype=narrow),
        "up": draw(2, 3, 40, dtype=narrow),
        "weight": draw(8, 40),
        "bias": draw(8),
    }
    fused = functools.partial(glu_linear, limit=1.5, backend=backend)
    assert_close(
        run(fused), {name: value.double().cpu() for name, value in run(plain).items()}, 1e-2 if autocast else 1e-5
    )
    assert saved_beyond_inputs(torch.autocast(DEVICE, torch.bfloat16, enabled=autocast)(fused), arguments, frozen) == 0


@pytest.mark.parametrize("backend", OWN)
def test_silu_of_the_lowest_number_is_zero(backend):
    gate = torch.full((1,), torch.finfo(torch.float32).min, device=DEVICE)
    assert hp_ops.silu_mul(gate, torch.ones_like(gate), backend=backend) == 0


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_the_slope_is_one_however_large_the_gate(backend):
    gate = draw_for().exactly([30, 10**4, 10**9]).float().requires_grad_()
    hp_ops.silu_mul(gate, torch.ones_like(gate), backend=backend).sum().backward()
    assert gate.grad.tolist() == pytest.approx([1, 1, 1])


@pytest.mark.parametrize("backend", ["eager", *OWN])
@pytest.mark.parametrize("frozen", [(), ("weight",), ("gate",)])
@pytest.mark.parametrize(("activation", "approximate"), [("gelu", "none"), ("gelu_tanh", "tanh")])
def test_a_packed_gelu_mlp_is_projected_with_no_copy(backend, frozen, activation, approximate):
    def plain(gate, weight):
        gate, up = gate.chunk(2, -1)
        return (torch.nn.functional.gelu(gate, approximate=approximate) * up) @ weight.T

    arguments = {"gate": draw_for()(2, 3, 80), "weight": draw_for()(8, 40)}
    fused = functools.partial(glu_linear, up=None, activation=activation, backend=backend)
    torch.testing.assert_close(*(evaluate(function, arguments, frozen=frozen) for function in (fused, plain)))
    assert saved_beyond_inputs(fused, arguments, frozen) == 0
    if backend == "triton":
        with simulate(Simulation(CHIPS["910b3"], on_launch=lambda launch: None)):
            calls = record_calls(lambda: evaluate(fused, arguments))
        assert not {"cat", "clone", "copy_"} & {name for name, _ in calls}


@pytest.mark.parametrize("backend", ["eager", "torch"])
@pytest.mark.parametrize(("frozen", "products"), [((), 3), (("weight",), 2), (("gate", "up"), 2)])
def test_a_checkpoint_stops_before_the_projection(backend, frozen, products):
    def layer(gate, up, weight):
        return checkpoint(lambda: glu_linear(gate.exp(), up, weight, backend=backend), use_reentrant=False)

    draw = draw_for()
    arguments = {"gate": draw(6, 40), "up": draw(6, 40), "weight": draw(8, 40)}
    assert matmul_flops(record_calls(lambda: evaluate(layer, arguments, frozen=frozen))) == products * 2 * 6 * 40 * 8

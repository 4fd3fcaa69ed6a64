import functools
import math
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from ops_support import (
    INTERPRETING,
    SUITES,
    RecordKernelOps,
    assert_close,
    assert_matches_reference,
    draw_for,
    on_backend,
    saved_beyond_inputs,
)
from torch.utils._python_dispatch import TorchDispatchMode

import hp_ops
from hp_ops._conformance.compare import evaluate, expected_results
from hp_ops._core.chips import CHIPS
from hp_ops._core.kernel_op import ExpandKernelOps
from hp_ops._core.simulation import Simulation, simulate
from tools.traffic import count_traffic

SUITE = SUITES["block_attention_residuals"]
own_backends = pytest.mark.parametrize("backend", ["torch", "triton"])


def arguments_for(tokens, blocks, width, dtype=torch.float32, *, spread=1.0, shared=0.0):
    """`spread` is the standard deviation of the scores, and `shared` the size of what a token's blocks share."""
    draw = draw_for(dtype)
    common = draw(tokens, width, scale=shared)
    return {
        "prefix": draw(tokens, width) + common,
        "history": draw(tokens, blocks, width) + common[:, None],
        "projection": draw(width, scale=spread / width**0.5),
        "norm_weight": draw(width, scale=0.1, shift=1.0),
        "norm_eps": 1e-5,
    }


@own_backends
@pytest.mark.parametrize("normalize_values", [False, True])
@pytest.mark.parametrize("options", [{"spread": 12.0}, {"shared": 10.0}], ids=["peaked softmax", "similar blocks"])
def test_rounding_the_saved_result_costs_the_gradients_nothing(backend, normalize_values, options):
    arguments = {**arguments_for(3, 3, 64, torch.bfloat16, **options), "normalize_values": normalize_values}
    assert_matches_reference(SUITE, backend, arguments, torch.bfloat16)


@own_backends
def test_scores_far_beyond_the_range_of_exp(backend):
    arguments = arguments_for(4, 3, 64, spread=3000.0)
    results = evaluate(on_backend(SUITE, backend), arguments)
    assert_close(results, expected_results(SUITE, arguments), 1e-5)


@own_backends
def test_a_block_of_zeros(backend):
    arguments = arguments_for(3, 2, 24)
    arguments["history"][:, 0] = 0
    assert_matches_reference(SUITE, backend, arguments)


class LargestBuffer(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not func.is_view:
            self.elements = max(self.elements, result.numel())
        return result


@own_backends
def test_history_and_prefix_are_never_joined(backend):
    arguments = {name: value.to("meta") for name, value in arguments_for(1, 8, 2048).items() if name != "norm_eps"}
    arguments |= {name: arguments[name].expand(8192, *arguments[name].shape[1:]) for name in ("prefix", "history")}
    with simulate(Simulation(CHIPS["910b3"], dry_run=True)), LargestBuffer() as largest, ExpandKernelOps():
        hp_ops.block_attention_residuals(**arguments, norm_eps=1e-6, backend=backend)
    assert largest.elements == arguments["prefix"].numel()


def test_only_statistics_are_saved_beyond_the_inputs_and_the_result():
    arguments = arguments_for(4, 8, 2048, torch.bfloat16)
    extra = saved_beyond_inputs(on_backend(SUITE, "torch"), arguments) - arguments["prefix"].nbytes
    assert extra == 4 * (8 + 1) * 2 * 4
    assert extra < 0.02 * (arguments["prefix"].nbytes + arguments["history"].nbytes)


@pytest.mark.skipif(not INTERPRETING, reason="bytes are counted in the interpreter")
def test_traffic():
    assert 1 <= count_traffic(on_backend(SUITE, "triton"), arguments_for(16, 8, 2048, torch.float16)).ratio <= 1.25


class VendorKernel(torch.autograd.Function):
    """What `cann_ops_transformer` documents of its two kernels, limits included."""

    @staticmethod
    def forward(ctx, partial_block, block_res, proj_weight, norm_weight, valid_block_num, norm_eps):
        inputs = (partial_block, block_res, proj_weight, norm_weight)
        tokens, blocks, width = block_res.shape
        assert {tensor.dtype for tensor in inputs} in ({torch.float16}, {torch.bfloat16}, {torch.float32})
        assert all(tensor.is_contiguous() for tensor in inputs)
        assert (partial_block.shape, norm_weight.shape) == ((tokens, width), (width,))
        assert proj_weight.shape in ((width,), (1, width))
        assert 1 <= blocks <= 100
        assert valid_block_num == -1
        assert 0 < norm_eps < math.inf
        ctx.save_for_backward(*inputs)
        ctx.norm_eps = norm_eps
        return VendorKernel.formula(*inputs, norm_eps)

    @staticmethod
    def formula(partial_block, block_res, proj_weight, norm_weight, norm_eps):
        values = torch.cat([block_res, partial_block[:, None]], 1).float()
        keys = torch.nn.functional.rms_norm(values, norm_weight.shape, norm_weight.float(), norm_eps)
        probs = (keys @ proj_weight.float().flatten()).softmax(-1)
        return torch.einsum("tn,tnh->th", probs, values).to(partial_block.dtype)

    @staticmethod
    def backward(ctx, gradient):
        saved = ctx.saved_tensors
        assert saved[2].dim() == 2
        _, pull_back = torch.func.vjp(lambda *inputs: VendorKernel.formula(*inputs, ctx.norm_eps), *saved)
        return *pull_back(gradient), None, None


@pytest.fixture
def vendor(monkeypatch):
    def forward(partial_block, block_res, proj_weight, norm_weight, *, valid_block_num, norm_eps):
        """Without defaults, which differ between the library's revisions."""
        library.calls += 1
        return VendorKernel.apply(partial_block, block_res, proj_weight, norm_weight, valid_block_num, norm_eps)

    library = SimpleNamespace(
        calls=0, block_attention_residuals=forward, block_attention_residuals_backward=VendorKernel.backward
    )
    monkeypatch.setitem(sys.modules, "cann_ops_transformer", library)
    return library


@pytest.mark.parametrize("case", ["typical", "a Linear's weight", "stacked blocks", "one element"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
def test_ascendc_matches_the_reference(vendor, case, dtype):
    assert_matches_reference(SUITE, "ascendc", SUITE.cases[case](draw_for(dtype)), dtype)
    assert vendor.calls == 1


@pytest.mark.parametrize("wide", ["prefix", "history", "projection", "norm_weight"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=["fp32", "fp16"])
def test_ascendc_promotes_and_keeps_every_gradient(vendor, wide, dtype):
    arguments = arguments_for(3, 2, 24, torch.bfloat16)
    arguments[wide] = arguments[wide].to(dtype)
    results = assert_matches_reference(SUITE, "ascendc", arguments, torch.bfloat16)
    assert results["output 0"].dtype == (torch.float32 if wide in ("prefix", "history") else torch.bfloat16)


@pytest.mark.parametrize("backend", ["torch", "triton", "ascendc"])
@pytest.mark.parametrize("tokens", [0, 3])
def test_without_history_the_prefix_is_returned(vendor, backend, tokens):
    arguments = arguments_for(tokens, 0, 8, torch.bfloat16)
    arguments["history"] = arguments["history"].float()
    arguments["projection"][0] = torch.inf
    with RecordKernelOps() as record:
        results = evaluate(on_backend(SUITE, backend), arguments, gradient=torch.ones_like)
    assert (record.calls, vendor.calls) == ([], 0)
    torch.testing.assert_close(results["output 0"], arguments["prefix"].float(), rtol=0, atol=0)
    assert results["d prefix"].eq(1).all()
    assert not any(results[f"d {name}"].any() for name in ("history", "projection", "norm_weight"))


def listed(backend, kind=list):
    """The operator on a sequence of blocks, each of which has a storage of its own."""

    def call(history, **others):
        blocks = kind(block.clone() for block in history.unbind(1))
        return hp_ops.block_attention_residuals(history=blocks, **others, backend=backend)

    return call


@pytest.mark.parametrize("backend", ["eager", "torch", "triton", "ascendc"])
@pytest.mark.parametrize("kind", [list, tuple])
def test_a_sequence_of_blocks(vendor, backend, kind):
    arguments = arguments_for(3, 3, 24)
    for frozen in ([], ["history"], ["prefix", "projection"]):
        results = evaluate(listed(backend, kind), arguments, frozen=frozen)
        assert_close(results, expected_results(SUITE, arguments, frozen=frozen), 1e-5)


@pytest.mark.parametrize("backend", ["torch", "triton", "ascendc"])
def test_a_sequences_blocks_are_saved_and_no_copy_of_them(vendor, backend):
    arguments = arguments_for(4, 5, 256)
    blocks = [block.clone().requires_grad_() for block in arguments.pop("history").unbind(1)]
    call = functools.partial(hp_ops.block_attention_residuals, history=blocks, backend=backend)
    assert 5 <= saved_beyond_inputs(call, arguments) / blocks[0].nbytes < 6.1
    out = call(**arguments)
    with torch.no_grad():
        blocks[2].mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.parametrize("backend", ["eager", "torch"])
def test_a_sequence_may_be_empty_or_mix_dtypes(backend):
    arguments = arguments_for(3, 2, 24, torch.bfloat16)
    first, second = arguments.pop("history").unbind(1)
    call = functools.partial(hp_ops.block_attention_residuals, **arguments, backend=backend)
    torch.testing.assert_close(call(history=[]), arguments["prefix"], rtol=0, atol=0)
    with torch.autocast(first.device.type, torch.bfloat16):
        mixed = call(history=[first.float(), second.half()])
    torch.testing.assert_close(mixed, call(history=torch.stack([first.float(), second.half().float()], 1)))


@pytest.mark.parametrize(
    ("history", "reason"),
    [
        (lambda block: [block, block[:2]], r"history\[1\] must have shape \[3, 24\]"),
        (lambda block: [block, None], r"history\[1\] must be a tensor"),
        (lambda block: [block.to("meta")], r"history\[0\] is on meta"),
        (lambda block: iter([block]), "history must be a tensor or a sequence"),
    ],
)
def test_a_wrong_block_is_named(history, reason):
    arguments = arguments_for(3, 2, 24)
    with pytest.raises((TypeError, ValueError), match=reason):
        hp_ops.block_attention_residuals(**arguments | {"history": history(arguments["prefix"])})


def test_the_choice_for_a_sequence_is_explained(vendor):
    arguments = arguments_for(2, 101, 8)
    arguments["history"] = arguments["history"].unbind(1)
    with simulate(Simulation(CHIPS["910b3"], dry_run=True)):
        choice = hp_ops.explain_backend(hp_ops.block_attention_residuals, **arguments)
    assert "at most 100 blocks" in choice.passed_over["ascendc"]


def test_a_sequence_has_no_silent_second_derivative():
    arguments = arguments_for(3, 2, 24)
    blocks = [block.clone().requires_grad_() for block in arguments.pop("history").unbind(1)]
    out = hp_ops.block_attention_residuals(history=blocks, **arguments, backend="torch")
    (gradient,) = torch.autograd.grad(out.sum(), blocks[0], create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(gradient.sum(), blocks[1])


def test_ascendc_is_not_called_without_tokens(vendor):
    assert len(assert_matches_reference(SUITE, "ascendc", arguments_for(0, 2, 8))) == 5
    assert vendor.calls == 0


@pytest.mark.parametrize(
    ("blocks", "options", "reason"),
    [(101, {}, "at most 100 blocks"), (2, {"norm_eps": 0.0}, "above 0"), (2, {"normalize_values": True}, "raw blocks")],
)
def test_beyond_the_vendors_limits_ascendc_refuses_and_auto_moves_on(vendor, blocks, options, reason):
    arguments = arguments_for(2, blocks, 8) | options
    with pytest.raises(ValueError, match=reason):
        hp_ops.block_attention_residuals(**arguments, backend="ascendc")
    with simulate(Simulation(CHIPS["910b3"], dry_run=True)):
        choice = hp_ops.explain_backend(hp_ops.block_attention_residuals, **arguments)
        assert hp_ops.explain_backend(hp_ops.block_attention_residuals, **arguments_for(2, 100, 8)).backend == "ascendc"
    assert choice.backend == "triton"
    assert reason in choice.passed_over["ascendc"]


@pytest.mark.parametrize("absent", ["block_attention_residuals", "block_attention_residuals_backward"])
def test_a_library_with_one_of_the_two_kernels_is_not_used(vendor, absent):
    delattr(vendor, absent)
    with pytest.raises(ImportError, match=rf"has no {absent}\. Build .* block_attention_residuals_grad"):
        hp_ops.block_attention_residuals(**arguments_for(2, 2, 8), backend="ascendc")


def test_a_missing_library_is_explained(monkeypatch):
    monkeypatch.setitem(sys.modules, "cann_ops_transformer", None)
    with pytest.raises(ImportError, match="install CANN's ops-transformer") as caught:
        hp_ops.block_attention_residuals(**arguments_for(2, 2, 8), backend="ascendc")
    assert isinstance(caught.value.__cause__, ImportError)


def test_the_vendors_own_error_passes_through(vendor):
    error = RuntimeError("aclnnBlockAttentionResiduals failed")
    vendor.block_attention_residuals = mock.Mock(side_effect=error)
    with pytest.raises(RuntimeError) as caught:
        hp_ops.block_attention_residuals(**arguments_for(2, 2, 8), backend="ascendc")
    assert caught.value is error

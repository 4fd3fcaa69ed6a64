import pytest
import torch
from ops_support import DEVICE, SUITES, assert_close, draw_for, on_backend, saved_beyond_inputs
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import hp_ops
from hp_ops._conformance.cases import Draw
from hp_ops._conformance.compare import evaluate, expected_results, incoming_gradient
from hp_ops._core.chips import CHIPS
from hp_ops._core.kernel_op import ExpandKernelOps
from hp_ops._core.simulation import Simulation, simulate
from hp_ops._ops.mhc_pre.cases import case

SUITE = SUITES["mhc_pre"]
on_own_backends = pytest.mark.parametrize("backend", ["torch", "triton"])


@pytest.mark.parametrize("n", [4, 8])
def test_saves_only_statistics_of_each_token(n):
    arguments = case(16, n=n, width=2048, gamma=True, parameters=torch.float32)(draw_for(torch.bfloat16))
    saved = saved_beyond_inputs(on_backend(SUITE, "torch"), arguments)
    assert saved == 16 * 4 * (n * n + 2 * n + 1) < 0.02 * arguments["x"].nbytes


@on_own_backends
def test_never_widens_all_the_streams_at_once(backend):
    sizes = []

    class RecordFp32Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and result.dtype == torch.float32:
                sizes.append(result.numel())
            return result

    simulation = Simulation(CHIPS["910b3"], dry_run=True)
    with simulate(simulation), FakeTensorMode(), RecordFp32Sizes(), ExpandKernelOps():
        arguments = SUITE.model_sizes["n 4, D 7168"](Draw(torch.bfloat16, values=False))
        evaluate(on_backend(SUITE, backend), arguments, gradient=torch.ones_like)
    assert max(sizes) < arguments["x"].numel() / 10


@on_own_backends
@pytest.mark.parametrize("used", range(3), ids=["h_in", "h_post", "h_res"])
def test_only_one_output_is_used_and_it_is_concatenated(backend, used):
    def results(backend):
        def call(**leaves):
            output = hp_ops.mhc_pre(**leaves, backend=backend)[used]
            return torch.cat([torch.zeros_like(output), output], -1)

        return evaluate(call, case(3, n=2, width=8, gamma=True)(draw_for()))

    assert_close(results(backend), results("eager"), 1e-5)


@on_own_backends
def test_streams_that_are_one_embedding_expanded(backend):
    def results(backend):
        def call(x, **leaves):
            return hp_ops.mhc_pre(x[:, :1].expand(-1, 2, -1), **leaves, backend=backend)

        return evaluate(call, case(3, n=2, width=8)(draw_for()))

    assert_close(results(backend), results("eager"), 1e-5)


@pytest.mark.parametrize(("n", "width", "reason"), [(9, 4, "9 streams"), (1, 2**24, "16777216 values")])
def test_triton_refuses_what_its_tiles_cannot_hold(n, width, reason):
    with FakeTensorMode(), pytest.raises(ValueError, match=reason):
        hp_ops.mhc_pre(**case(1, n=n, width=width)(Draw(torch.bfloat16, DEVICE, values=False)), backend="triton")


def test_bf16_products_keep_what_is_fp32_precise():
    """With `phi` or the logits' gradient rounded to bf16, these errors would be near 1e-3."""
    arguments = case(9, n=4, width=64, parameters=torch.float32)(draw_for(torch.bfloat16))

    def gradient(output):
        return incoming_gradient(output).bfloat16().to(output.dtype)

    actual = evaluate(on_backend(SUITE, "triton"), arguments, gradient=gradient)
    expected = expected_results(SUITE, arguments, gradient=gradient)
    names = ("output 1", "output 2", "d phi")
    assert_close({name: actual[name] for name in names}, {name: expected[name] for name in names}, 3e-5)

import pytest
import torch
from ops_support import DEVICE, INTERPRETING, SUITES, assert_close, draw_for, on_backend, saved_beyond_inputs

import hp_ops
from hp_ops._conformance.compare import evaluate
from hp_ops._core.chips import CHIPS
from hp_ops._core.simulation import Simulation, simulate
from hp_ops._ops.mhc_post.cases import case
from tools.traffic import count_traffic

SUITE = SUITES["mhc_post"]
on_own_backends = pytest.mark.parametrize("backend", ["torch", "triton"])


@on_own_backends
def test_a_cyclic_matrix_moves_each_stream_forward_and_its_gradient_back(backend):
    draw = draw_for()
    streams, incoming = draw(2, 4, 8).requires_grad_(), draw(2, 4, 8)
    to_the_next = torch.eye(4, device=DEVICE).roll(1, 1).repeat(2, 1, 1).requires_grad_()  # [i, i + 1] is 1
    out = hp_ops.mhc_post(draw(2, 8), streams.flatten(1), 0 * draw(2, 4), to_the_next, 4, backend=backend)
    out.backward(incoming.flatten(1))
    assert torch.equal(out.view(2, 4, 8), streams.roll(1, 1))
    assert torch.equal(streams.grad, incoming.roll(-1, 1))
    torch.testing.assert_close(to_the_next.grad, streams.detach() @ incoming.mT)


@on_own_backends
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_an_output_that_is_concatenated(backend, axis):
    def joined(backend):
        def call(**leaves):
            return torch.cat([leaves["residual"], hp_ops.mhc_post(**leaves, backend=backend)], axis)

        return evaluate(call, case(2, 2, n=4, width=8)(draw_for()))

    assert_close(joined(backend), joined("eager"), 1e-5)


@on_own_backends
def test_saves_only_its_inputs(backend):
    arguments = case(1, 2, n=4, width=2048, coefficients=torch.float32)(draw_for(torch.bfloat16))
    assert saved_beyond_inputs(on_backend(SUITE, backend), arguments) == 0


@pytest.mark.skipif(not INTERPRETING, reason="traffic is counted in the interpreter")
@pytest.mark.parametrize(("chip", "n"), [("910b3", 4), ("910b3", 8), ("cuda", 4)])
def test_moves_little_more_than_the_floor(chip, n):
    arguments = case(1, 2, n=n, width=2048, coefficients=torch.float32)(draw_for(torch.bfloat16))
    with simulate(Simulation(CHIPS[chip])):
        assert 1 <= count_traffic(on_backend(SUITE, "triton"), arguments).ratio <= 1.02


def test_triton_refuses_more_streams_than_fit_on_chip():
    with pytest.raises(ValueError, match="num_stream is 17"):
        hp_ops.mhc_post(**case(1, n=17, width=4)(draw_for()), backend="triton")

import pytest
import torch
from ops_support import SUITES, assert_matches_reference, draw_for, on_backend, saved_beyond_inputs

import hp_ops

SUITE = SUITES["sinkhorn"]
on_own_backends = pytest.mark.parametrize("backend", ["torch", "triton"])


@on_own_backends
def test_saves_only_its_input(backend):
    assert saved_beyond_inputs(on_backend(SUITE, backend), {"logits": draw_for()(9, 4, 4), "iters": 3}) == 0


@on_own_backends
def test_undoing_a_hundred_iterations_loses_no_accuracy(backend):
    assert_matches_reference(SUITE, backend, {"logits": draw_for()(9, 4, 4, scale=5.0), "iters": 100})


@on_own_backends
def test_forbidden_routes_and_logits_beyond_the_range_of_exp(backend):
    logits = draw_for()(4, 3, 3)
    logits[0] -= 1000
    logits[1] += 1000
    logits[2, 0, 1] = -torch.inf
    logits[3, :, 2] = -torch.inf
    assert_matches_reference(SUITE, backend, {"logits": logits, "iters": 4})


def test_triton_refuses_a_matrix_that_does_not_fit_on_chip():
    with pytest.raises(ValueError, match="9 x 9"):
        hp_ops.sinkhorn(draw_for()(9, 9), backend="triton")

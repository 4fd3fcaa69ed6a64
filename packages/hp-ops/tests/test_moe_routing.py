import functools

import pytest
import torch
from ops_support import INTERPRETING, draw_for, guarded_memory, saved_beyond_inputs

import hp_ops
from hp_ops._conformance.compare import evaluate
from tools.traffic import count_traffic

on_each_backend = pytest.mark.parametrize("backend", ["torch", "triton"])
interpreted = pytest.mark.skipif(not INTERPRETING, reason="accesses are watched in the interpreter")


def routed(tokens=6, width=40, routes=4):
    """Arguments for permute, and for unpermute."""
    draw = draw_for(torch.bfloat16)
    permute = {"tokens": draw(tokens, width), "indices": draw.integers(0, 5, tokens, routes)}
    rows, sorted_indices = hp_ops.moe_token_permute(**permute, backend="eager")
    probs = draw(tokens, routes, dtype=torch.float32)
    return permute, {"permuted_tokens": rows, "sorted_indices": sorted_indices, "probs": probs}


@on_each_backend
def test_permute_saves_only_the_order(backend):
    saved, arguments = [], routed()[0]
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        hp_ops.moe_token_permute(arguments["tokens"].requires_grad_(), arguments["indices"], backend=backend)
    assert [(tensor.dtype, tensor.numel()) for tensor in saved] == [(torch.int32, 24)]


@on_each_backend
def test_unpermute_saves_the_rows_only_for_the_gradient_of_probs(backend):
    def unpermute_a_copy(permuted_tokens, **others):
        return hp_ops.moe_token_unpermute(permuted_tokens.clone(), **others, backend=backend)

    arguments = routed()[1]
    assert saved_beyond_inputs(unpermute_a_copy, arguments) == arguments["permuted_tokens"].nbytes
    assert saved_beyond_inputs(unpermute_a_copy, arguments, frozen=["probs"]) == 0


@on_each_backend
def test_a_token_gets_the_same_bits_whatever_else_is_in_the_batch(backend):
    def round_trip(tokens, indices, probs):
        rows, sorted_indices = hp_ops.moe_token_permute(tokens, indices, backend=backend)
        return hp_ops.moe_token_unpermute(rows, sorted_indices, probs, backend=backend)

    permute, unpermute = routed()
    arguments = permute | {"probs": unpermute["probs"]}
    whole = evaluate(round_trip, arguments)
    part = evaluate(round_trip, {name: value[:2] for name, value in arguments.items()})
    assert all(torch.equal(part[name], whole[name][:2]) for name in whole)


@interpreted
@pytest.mark.parametrize("width", [2048, 7168])
def test_kernels_move_each_row_once(width):
    permute, unpermute = routed(2, width, 8)
    triton = {"backend": "triton"}
    forth = count_traffic(functools.partial(hp_ops.moe_token_permute, **triton), permute, unread_in_backward=["tokens"])
    back = count_traffic(functools.partial(hp_ops.moe_token_unpermute, **triton), unpermute)
    assert max(forth.ratio, back.ratio) < 1.02


@pytest.mark.parametrize("wrong", [[0, 1, 1], [0, 1, 3], [-1, 0, 1]])
def test_the_host_refuses_an_order_that_is_no_permutation(wrong):
    with pytest.raises(ValueError, match="sorted_indices must hold each of 0 to 2 once"):
        hp_ops.moe_token_unpermute(torch.ones(3, 4), torch.tensor(wrong), backend="torch")


@interpreted
def test_kernels_stay_inside_their_tensors_whatever_the_order_holds():
    draw = draw_for()
    rows, wrong = draw(2, 8), draw.exactly([-(2**40), 2**40])
    with guarded_memory():
        results = evaluate(
            functools.partial(hp_ops.moe_token_unpermute, backend="triton"),
            {"permuted_tokens": rows, "sorted_indices": wrong, "probs": torch.ones(2, 1)},
        )
    assert torch.equal(results["output 0"], rows)

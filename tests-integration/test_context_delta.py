"""Delta nets on two gloo ranks. `context_test_delta.py` has more ranks, models and batches."""

from functools import partial

import context_delta as jobs
import pytest
import torch
from context_ranks import Outcome, on_ranks, step, succeeded

CASES = {"packed": jobs.hybrid("packed"), "padded": jobs.hybrid("padded", "qwen3_5", jobs.checkpointed, length=21)}
CASES["kimi"] = jobs.hybrid("packed-padded", "kimi_linear")
JOBS = {name: partial(step, case, 2) for name, case in CASES.items()}
JOBS |= {length: partial(jobs.operator_step, length, torch.float32) for length in (4, 140)}
JOBS |= {f"traffic {length}": partial(jobs.layer_traffic, length) for length in (24, 96)}
JOBS |= {cutter: partial(jobs.refusal_under, cutter) for cutter in jobs.CUTTERS}
JOBS |= {f"wraps {wraps}": partial(jobs.under_wrapped_helpers, wraps) for wraps in (False, True)}
JOBS |= {f"head {count}": partial(jobs.head_step, count) for count in (0, 1, 7)}
JOBS |= {"relu": jobs.refusal_of_a_patched_convolution}


@pytest.fixture(scope="module")
def results():
    by_job = dict(zip(JOBS, on_ranks(list(JOBS.values())), strict=True))
    return lambda job: succeeded(by_job[job])


@pytest.mark.parametrize("name", CASES)
def test_a_step_is_one_ranks(results, name):
    Outcome(CASES[name], results(name)).check()


@pytest.mark.parametrize("length", [4, 140], ids=["shorter than the filter", "several chunks"])
def test_the_operators_equal_their_references_on_whole_rows(results, length):
    jobs.check_operators(results(length), length, torch.float32, 1e-5)


def test_a_layers_traffic_does_not_grow_with_the_length_and_the_host_never_waits(results):
    for (short, reads), (long, _) in zip(results("traffic 24"), results("traffic 96"), strict=True):
        assert [name for name, _ in short] == [
            "all_to_all_single",
            *["all_gather_into_tensor"] * 2,
            "all_to_all_single",
        ]
        assert short == long
        assert reads == []


@pytest.mark.parametrize(("cutter", "name"), [("torch", "torch's context_parallel"), ("fla", "FLA's cp_context")])
def test_a_known_librarys_fragment_is_refused_on_every_rank(results, cutter, name):
    for refusal in results(cutter):
        assert f"Qwen3NextGatedDeltaNet carries a state from token to token, but {name} gives it only" in refusal


def test_an_unknown_librarys_fragment_is_refused_after_the_first_rank(results):
    assert "attention is patched and the positions do not start at 0" in results("unknown")[1]
    assert results("nobody") == [None, None]


@pytest.mark.parametrize("wraps", [False, True])
def test_a_library_that_carries_the_state_itself_keeps_its_helpers(results, wraps):
    for found, expected in results(f"wraps {wraps}"):
        torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("count", [0, 1, 7])
def test_a_trainers_head_scores_each_token_on_one_rank(results, count):
    scores, gradients, _ = jobs.head_step(count, None)
    first, second = results(f"head {count}")
    torch.testing.assert_close([first[0], second[0]], [scores, scores])
    torch.testing.assert_close([(a + b) / 2 for a, b in zip(first[1], second[1], strict=True)], list(gradients))
    assert first[2] == second[2] == max((count + 1) // 2, 1)


def test_a_delta_net_that_we_cannot_split_is_refused_by_name(results):
    for refusal in results("relu"):
        assert "model.layers.0.linear_attn" in refusal
        assert "relu" in refusal

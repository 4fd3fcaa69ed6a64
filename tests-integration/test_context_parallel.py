"""Context parallelism on two real gloo ranks: one case of each kind. `context_test_ranks.py` has the rest."""

import functools

import context_jobs as jobs
import pytest
from context_ranks import Case, Outcome, on_ranks, step, succeeded

_EVERY_OUTPUT = {"return_log_probs": True, "return_token_accuracy": True}
CASES = [
    Case("qwen3", "packed", prepare=jobs.recomputed),
    Case("qwen3", "packed-padded", 23, scheme="gather", arguments=_EVERY_OUTPUT, prepare=jobs.sharded),
    Case("gpt_oss", "padded", arguments={"output_router_logits": True, "num_items_in_batch": 17}),
    Case("qwen3_vl", "plain", 21),
    Case("qwen3", length=23, prepare=jobs.noised),
    Case("qwen3", prepare=jobs.logged),
]
JOBS = {
    "exchanges": jobs.exchanges,
    "whole outputs": jobs.outputs_are_whole,
    "refused calls": jobs.refused_calls,
    "hooks": jobs.hooks_in_layers,
    "widest states": jobs.widest_states,
    "copies": jobs.copies_and_unfusing,
}


@pytest.fixture(scope="module")
def results():
    everything = JOBS | {case: functools.partial(step, case, 2) for case in CASES}
    return dict(zip(everything, on_ranks(list(everything.values())), strict=True))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_two_ranks_match_one(case, results):
    Outcome(case, results[case]).check()


@pytest.mark.parametrize("name", ["exchanges", "whole outputs", "refused calls", "hooks"])
def test_what_the_ranks_check_themselves(name, results):
    succeeded(results[name])


def test_no_rank_holds_the_whole_hidden_states_or_logits(results):
    assert succeeded(results["widest states"]) == [22, 22]


def test_a_copy_stays_split_but_a_pickle_or_an_unfused_model_does_not(results):
    for original, copied, pickled, fused_again in succeeded(results["copies"]):
        assert original == copied > 0 == pickled == fused_again

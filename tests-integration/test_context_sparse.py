"""Sparse attention on two gloo ranks. `context_test_sparse.py` has more ranks, models and batches."""

from functools import partial

import pytest
from context_jobs import recomputed
from context_ranks import Outcome, on_ranks, step
from context_sparse import sparse

CASES = {
    "deepseek_v4-plain": sparse("deepseek_v4"),
    "deepseek_v4-packed": sparse("deepseek_v4", "packed-padded", recomputed),
    "deepseek_v32-plain": sparse("deepseek_v32"),
    "glm_moe_dsa-packed": sparse("glm_moe_dsa", "packed-padded"),
    "hy_v4-packed": sparse("hy_v4", "packed-padded"),
}


@pytest.fixture(scope="module")
def results():
    return dict(zip(CASES, on_ranks([partial(step, case, 2) for case in CASES.values()]), strict=True))


@pytest.mark.parametrize("name", CASES)
def test_a_step_is_one_ranks(results, name):
    Outcome(CASES[name], results[name]).check()

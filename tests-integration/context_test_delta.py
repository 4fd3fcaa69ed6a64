"""Run by `nox -s context-parallel`: delta nets on two, three and four gloo ranks."""

from functools import cache, partial

import context_delta as jobs
import pytest
import torch
from context_ranks import Outcome, compare, on_ranks, step, succeeded

CASES = [
    *(jobs.hybrid(batch) for batch in ("plain", "padded", "packed", "packed-padded", "stated")),
    *(jobs.hybrid(batch, "qwen3_5") for batch in ("plain", "padded", "packed")),
    jobs.hybrid("packed", "qwen3_5_moe", arguments={"output_router_logits": True}),
    *(jobs.hybrid(batch, family) for batch in ("padded", "packed") for family in ("kimi_linear", "bailing_hybrid")),
    jobs.hybrid("packed", "kimi_linear", jobs.sharded, length=150),
    jobs.hybrid("packed", length=301),
    jobs.hybrid("packed", length=7, settings={"linear_conv_kernel_dim": 6}),
    jobs.hybrid("plain", length=3),  # Some ranks hold only filler.
    *(
        jobs.hybrid("packed", prepare=prepare)
        for prepare in (jobs.checkpointed, jobs.reentrant, jobs.sharded, jobs.budgeted)
    ),
]
OPERATORS = [
    (12, torch.float32, 1e-5),
    (300, torch.float32, 1e-5),
    (300, torch.bfloat16, 1e-2),
    (300, torch.half, 2e-3),
]

ON_RANKS = pytest.mark.parametrize("ranks", [2, 3, 4])


@cache
def results(ranks):
    work = {case: partial(step, case, ranks) for case in CASES}
    work |= {(length, dtype): partial(jobs.operator_step, length, dtype) for length, dtype, _ in OPERATORS}
    work |= {"saved": jobs.saved_bytes, "bf16": jobs.bf16_step}
    return dict(zip(work, on_ranks(list(work.values()), ranks), strict=True))


@ON_RANKS
@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_step_is_one_ranks(ranks, case):
    Outcome(case, results(ranks)[case]).check()


@ON_RANKS
@pytest.mark.parametrize(("length", "dtype", "tolerance"), OPERATORS, ids=str)
def test_the_operators_equal_their_references_on_whole_rows(ranks, length, dtype, tolerance):
    jobs.check_operators(succeeded(results(ranks)[length, dtype]), length, dtype, tolerance)


def test_kimis_decay_is_computed_again_from_sharded_weights():
    case = jobs.hybrid("packed", "kimi_linear", jobs.only_sharded)
    Outcome(case, on_ranks([partial(jobs.recomputing_step, case)])[0]).check()


def test_a_compiled_layer():
    case = jobs.hybrid("packed", prepare=jobs.compiled)
    compare([case])[case].check()


@ON_RANKS
def test_a_rank_saves_its_share(ranks):
    share = max(succeeded(results(ranks)["saved"])) / jobs.saved_bytes(None)
    print(f"{share * ranks:.3f} / {ranks}")
    assert share <= 1.3 / ranks


@ON_RANKS
def test_bf16_is_about_as_near_to_fp32_as_on_one_rank(ranks):
    case = jobs.hybrid("packed", "qwen3_5", length=160)
    exact, alone, split = step(case, 2)[1], jobs.bf16_step(None), succeeded(results(ranks)["bf16"])
    means = {name: torch.stack([each[name] for each in split]).mean(0) for name in exact}
    ours, theirs = (
        torch.cat([(found[name] - exact[name]).flatten() for name in exact]).norm() for found in (means, alone)
    )
    print(f"{ours / theirs:.2f} times one rank's error")
    assert ours <= 1.5 * theirs

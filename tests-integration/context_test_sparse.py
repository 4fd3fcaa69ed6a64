"""Run by `nox -s context-parallel`: sparse attention on two, three and four gloo ranks."""

from functools import cache, partial

import context_sparse as jobs
import pytest
import torch
from context_jobs import budgeted, reads_and_collectives, recomputed, reentrant
from context_ranks import Outcome, on_ranks, step, succeeded
from context_sparse import FAMILIES, scattered, sparse

V4, V32, GLM = FAMILIES
CASES = {f"{family}-{batch}": sparse(family, batch) for family in FAMILIES for batch in ("plain", "padded", "packed")}
# No sample goes on after this padding, so each run of it is a sample of its own. It has labels too.
AT_THE_ENDS = torch.stack((torch.arange(43) < 29, torch.arange(43) >= 2, torch.arange(43) < 41))
for family in (V4, V32):
    CASES |= {
        f"{family}-packed-padded": sparse(family, "packed-padded"),
        f"{family}-packed-ends": sparse(
            family, "packed", jobs.widened if family == V4 else None, arguments={"attention_mask": AT_THE_ENDS.long()}
        ),
        f"{family}-scattered": scattered(family, 0, False),
        f"{family}-scattered-packed": scattered(family, 1, True),
        f"{family}-only-filler": sparse(family, length=3),
    }
    for prepare in (recomputed, reentrant, budgeted, jobs.adapted, jobs.parts_sharded):
        CASES[f"{family}-{prepare.__name__}"] = sparse(family, "packed", prepare)
CASES |= {
    f"{V4}-halo-of-several-ranks": sparse(V4, length=19, sliding_window=14),
    f"{V4}-routers": sparse(V4, "padded", arguments={"output_router_logits": True}),
    f"{V4}-no-compressor": sparse(V4, "padded", layer_types=["sliding_attention"] * 3),
    f"{V32}-every-key": sparse(V32, index_topk=64),
    f"{V32}-every-key-on-the-first-rank": sparse(V32, "packed", index_topk=24),
    f"{GLM}-recomputed": sparse(GLM, "packed", recomputed),
    "hy_v4-plain": sparse("hy_v4"),
    "hy_v4-adapted": sparse("hy_v4", "packed", jobs.adapted),
}

each_size = pytest.mark.parametrize("ranks", [2, 3, 4])


@cache
def results(ranks):
    work = {name: partial(step, case, ranks) for name, case in CASES.items()}
    for family in (V4, V32):
        work["saved", family] = partial(jobs.saved_share, family)
        work["reads", family] = partial(reads_and_collectives, sparse(family, "packed-padded", recomputed))
    work |= {"refusals": jobs.refusals} if ranks == 2 else {}
    return dict(zip(work, on_ranks(list(work.values()), ranks), strict=True))


@each_size
@pytest.mark.parametrize("name", CASES)
def test_a_step_is_one_ranks(ranks, name):
    Outcome(CASES[name], results(ranks)[name]).check()


@each_size
@pytest.mark.parametrize("family", [V4, V32])
def test_a_rank_saves_its_share(ranks, family):
    share = max(succeeded(results(ranks)["saved", family]))
    print(f"{share * ranks:.3f} / {ranks}")
    assert share <= 1.3 / ranks


@each_size
@pytest.mark.parametrize("family", [V4, V32])
def test_the_ranks_make_the_same_collectives_and_the_host_never_waits(ranks, family):
    by_rank = succeeded(results(ranks)["reads", family])
    for reads, collectives in by_rank:
        assert reads == []
        assert collectives == by_rank[0][1]


def test_what_would_meet_only_a_fragment_is_refused_by_name():
    succeeded(results(2)["refusals"])

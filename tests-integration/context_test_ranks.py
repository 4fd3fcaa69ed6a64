"""Context parallelism on two, three and four real gloo ranks. `nox -s context-parallel` runs this file."""

import functools

import context_jobs as jobs
import pytest
from context_ranks import Case, Outcome, on_ranks, step, succeeded

RANKS = (2, 3, 4)
_ROUTERS = {"output_router_logits": True}
_HEADS = {"return_log_probs": True, "return_token_accuracy": True}
_SET_UPS = (jobs.recomputed, jobs.reentrant, jobs.attention_recomputed, jobs.budgeted, jobs.adapted, jobs.sharded)
# The models have four heads, so that three ranks gather keys.
ON_ALL = [
    *(
        Case(family, batch, arguments=_ROUTERS if family == "gpt_oss" else {})
        for family in ("qwen3", "gpt_oss", "qwen3_vl", "deepseek_v3")
        for batch in ("plain", "padded", "packed")
    ),
    *(Case("qwen3", "packed", prepare=prepare) for prepare in _SET_UPS),
    Case("qwen3", length=3),
    Case("qwen3", "stated", 23, arguments={"num_items_in_batch": 17, "return_token_accuracy": True}),
    Case("qwen3", "packed-padded", 25, arguments=_HEADS),
    Case("qwen3", "packed", settings={"num_attention_heads": 12, "num_key_value_heads": 4}, scheme="ulysses"),
    Case("gpt_oss", "packed-padded", 29, settings={"sliding_window": 19}, scheme="gather", arguments=_ROUTERS),
    Case("qwen3_vl", "padded", prepare=jobs.sharded),
]
_WITH_EXPERTS = Case("qwen3_moe", "packed", arguments=_ROUTERS, prepare=jobs.expert_parallel)
CASES = {
    2: [
        *ON_ALL,
        _WITH_EXPERTS,
        *(Case("qwen3", "padded", prepare=each) for each in (jobs.head_adapted, jobs.replicated, jobs.evaluated)),
        Case("qwen3", "packed", prepare=jobs.blocks_compiled),
    ],
    3: ON_ALL,
    4: [*ON_ALL, _WITH_EXPERTS],
}
_SELF_CHECKING = (jobs.exchanges, jobs.attention, jobs.outputs_are_whole, jobs.lazy_logits, jobs.refused_calls)
_SELF_CHECKING += (jobs.unusual_steps,)
_ON_A_MESH = (jobs.beside_data_parallelism, jobs.beside_tensor_parallelism)
_WATCHED = [Case("qwen3", "packed-padded", prepare=jobs.recomputed), Case("qwen3", "packed", scheme="gather")]


@functools.cache
def results_on(ranks):
    everything = {job: job for job in (*_SELF_CHECKING, *_ON_A_MESH)}
    everything |= {case: functools.partial(step, case, ranks) for case in CASES[ranks]}
    everything |= {scheme: functools.partial(jobs.saved_share, scheme) for scheme in ("ulysses", "gather")}
    everything |= {case: functools.partial(jobs.reads_and_collectives, case) for case in _WATCHED}
    return dict(zip(everything, on_ranks(list(everything.values()), ranks), strict=True))


@pytest.mark.parametrize(("ranks", "case"), [(ranks, case) for ranks in RANKS for case in CASES[ranks]], ids=str)
def test_the_ranks_match_one(ranks, case):
    Outcome(case, results_on(ranks)[case]).check()


@pytest.mark.parametrize("job", _SELF_CHECKING, ids=lambda job: job.__name__)
@pytest.mark.parametrize("ranks", RANKS)
def test_what_the_ranks_check_themselves(ranks, job):
    succeeded(results_on(ranks)[job])


@pytest.mark.parametrize("job", _ON_A_MESH, ids=lambda job: job.__name__)
def test_the_group_may_be_one_dimension_of_a_mesh(job):
    assert all(succeeded(results_on(4)[job]))


@pytest.mark.parametrize("scheme", ["ulysses", "gather"])
@pytest.mark.parametrize("ranks", RANKS)
def test_a_rank_saves_little_more_than_its_share(ranks, scheme):
    largest = max(succeeded(results_on(ranks)[scheme]))
    print(f"{largest * ranks:.2f} / {ranks} of one rank's bytes")
    assert 1 / ranks <= largest <= 1.3 / ranks


@pytest.mark.parametrize("case", _WATCHED, ids=str)
@pytest.mark.parametrize("ranks", RANKS)
def test_no_layer_reads_a_value_and_all_ranks_make_the_same_collectives(ranks, case):
    reads, collectives = zip(*succeeded(results_on(ranks)[case]), strict=True)
    assert not any(reads)
    assert collectives[0]
    assert all(each == collectives[0] for each in collectives)

"""The search's estimates, scaled from one trace, against the composed figures of each layout."""

import dataclasses

import pytest

from hp_census._census import from_config
from hp_census._cost.step import StepTimer
from hp_census._run import Runner
from hp_census._schedule.compose import compose
from hp_census._search.estimate import Estimator, ProfileSummary
from hp_census._search.profiles import Profiles

SIZES = {"num_hidden_layers": 8, "hidden_size": 4096, "intermediate_size": 12288, "vocab_size": 32000}
GATHERED = {"reshard_after_forward": False, "reshard_after_backward": False}


@pytest.fixture(scope="module")
def search():
    options = {
        "plan": "none",
        "precision": "master",
        "optimizer_kernel": "fused",
        "world_size": 16,
        "global_batch": 128,
    }
    source, job = from_config("llama", options, SIZES, False, print)
    profiles, estimator = Profiles(Runner(source, print), False), Estimator(None, False)
    estimator.learn(ProfileSummary(job, profiles.of(job, ""), StepTimer(job.speeds)))
    return job, profiles, estimator


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"fsdp": 16},
        {"fsdp": 4},
        {"fsdp": 16, "global_batch": 16},
        {"fsdp": 16, "reshard_after_forward": False},
        {"fsdp": 16, **GATHERED},
        {"fsdp": 16, "grad_sync": "last", **GATHERED},
        {"fsdp": 8, "pp": 2},
        {"fsdp": 8, "pp": 2, "grad_sync": "every", "reshard_after_backward": True},
        {"fsdp": 4, "pp": 4, "pp_micro_batches": 8},
        {"pp": 2, "pp_schedule": "interleaved"},
        {"zero": 1},
        {"zero": 1, "pp": 2},
        {"zero": 2},
        {"zero": 3},
        {"fsdp": 16, "batch_size": 2},
        {"fsdp": 2, "tp": 8, "sequence_parallel": True, "loss_parallel": True},
        pytest.param({"fsdp": 4, "tp": 4}, marks=pytest.mark.exhaustive),
        pytest.param({"fsdp": 16, "cp": 2}, marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_an_estimate_is_near_the_composed_step(search, changes):
    """The search passes a layout over if its estimate is 25% slower than the best, or 5% over the memory."""
    plain, profiles, estimator = search
    job = dataclasses.replace(plain, **changes)
    estimate, profile = estimator.estimate(job, 1 << 60), profiles.of(job, "")
    assert 0.75 < estimate.seconds / StepTimer(job.speeds).time(profile, job).seconds < 1.25
    assert 0.7 < estimate.least_peak / max(rank.peak for rank in compose(profile, job)) < 1.05

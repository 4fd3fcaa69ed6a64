"""ZeRO's shares, time and searches. `nox -s deepspeed` holds its peaks to real DeepSpeed."""

import functools
import json

import pytest
from census_support import small_census

from hp_census import CensusError

price = functools.partial(small_census, "llama", seq_len=64, dtype="bf16", device="910b3", world_size=4)


@pytest.mark.parametrize(("stage", "expected"), [(1, (2, 2, 3)), (2, (2, 0.5, 3)), (3, (0.5, 0.5, 3))])
def test_the_bytes_for_each_parameter_on_four_ranks(stage, expected):
    report = price(zero=stage)
    held = report.parameter_bytes, report.gradient_bytes, report.optimizer_bytes
    assert tuple(nbytes / report.parameters for nbytes in held) == expected


def with_file(folder, **zero):
    (folder / "zero.json").write_text(json.dumps({"zero_optimization": zero, "bf16": {"enabled": True}}))
    return {"deepspeed": folder / "zero.json"}


FORGETFUL = {
    f"stage3_{key}": 0 for key in ("param_persistence_threshold", "max_reuse_distance", "prefetch_bucket_size")
}


@pytest.mark.parametrize(
    ("zero", "expected"),
    [
        ({"stage": 1}, {"all_reduce": 1, "all_gather": 1}),
        ({"stage": 2}, {"all_reduce": 3, "all_gather": 1}),
        ({"stage": 3, **FORGETFUL}, {"reduce_scatter": 3, "all_gather": 6}),
        # A weight that is soon needed again stays for the backward, and a small one is gathered after the update.
        ({"stage": 3, "stage3_param_persistence_threshold": 0}, {"reduce_scatter": 3, "all_gather": 3}),
        ({"stage": 3}, {"reduce_scatter": 3, "all_gather": 1}),
    ],
)
def test_how_often_the_model_is_sent_in_three_micro_batches(tmp_path, zero, expected):
    report = price(global_batch=12, **with_file(tmp_path, **zero))
    sent = {kind: nbytes / (2 * report.parameters) for kind, nbytes in report.cost["collective_bytes"].items()}
    assert sent == pytest.approx(expected)


@pytest.mark.parametrize(("stage", "default"), [(2, False), (3, True)])
def test_only_stage_3_overlaps_its_transfers_unless_told(tmp_path, stage, default):
    def seconds(**overlap):
        options = with_file(tmp_path, stage=stage, reduce_bucket_size=20_000, **overlap)
        return price(**options).cost["step_seconds"]

    told = {is_on: seconds(overlap_comm=is_on) for is_on in (False, True)}
    assert seconds() == told[default]
    assert told[True] < told[False]


def test_stage_1_shards_each_stages_own_optimizer_over_its_replicas():
    job = {"tp": 2, "pp": 2, "world_size": 16, "global_batch": 32, "precision": "master"}
    whole, sharded = price(**job), price(zero=1, **job)
    for theirs, ours in zip(whole.stages, sharded.stages, strict=True):
        assert ours["parameter_bytes"] == ours["gradient_bytes"] == theirs["parameter_bytes"]
        assert ours["optimizer_bytes"] == theirs["optimizer_bytes"] / 4
    assert sharded.cost["collective_bytes"]["all_gather"] >= sharded.parameter_bytes


def test_stage_1_reduces_once_however_often_the_pipeline_is_flushed():
    report = price(zero=1, pp=2, global_batch=16, pp_micro_batches=2)
    sent = report.cost["collective_bytes"]
    assert sent["all_reduce"] == sent["all_gather"] == report.parameter_bytes


def test_offload_has_a_peak_and_no_time():
    report = price(zero=3, offload="parameters")
    assert (report.parameter_bytes, report.optimizer_bytes, report.cost) == (0, 0, None)
    assert any("no time is modelled" in note for note in report.notes)
    with pytest.raises(CensusError, match="no time is modelled"):
        price(zero=3, offload="parameters", search=True)


def test_offload_widens_the_largest_gradient_on_the_device():
    """DeepSpeed holds a buffer of its size, and an fp64 copy for its norm."""
    report = price({"vocab_size": 1 << 16}, zero=2, offload="optimizer", world_size=1, seq_len=8)
    bucket, table = 2 * 500_000_000, (1 << 16) * 64
    assert report.peak_bytes >= report.parameter_bytes + bucket + table * (2 + 8)


@pytest.mark.parametrize(
    "job",
    [
        pytest.param({"zero": 2}, marks=pytest.mark.exhaustive),
        {"zero": 3},
        pytest.param({"zero": 3, "dpo": True}, marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_a_search_changes_only_the_batch_and_the_recomputation(job):
    peak = price(batch_size=2, **job).peak_bytes
    found = price(search=True, global_batch=16, memory=2 * peak, **job).search
    assert found
    for entry in found:
        assert {entry["layout"][degree] for degree in ("fsdp", "tp", "cp", "pp")} == {1}
    best = price(global_batch=16, **{name: found[0]["layout"][name] for name in ("batch_size", "recompute")}, **job)
    assert (best.peak_bytes, best.cost["step_seconds"]) == (found[0]["peak_bytes"], found[0]["step_seconds"])


def test_fit_devices_raises_the_world_size():
    peak = price(zero=3, world_size=6).peak_bytes
    assert price(zero=3, world_size=None, fit="devices", memory=peak + 1).fit["value"] == 6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"zero": 2, "fsdp": 2}, "is not priced with --fsdp"),
        ({"zero": 3, "tp": 2}, "--zero 3 is not priced with --tp: --zero 1 is"),
        ({"zero": 2, "offload": "parameters"}, "needs --zero 3"),
        ({"zero": 3, "precision": "pure"}, "always keeps an fp32 main copy"),
    ],
)
def test_what_zero_does_not_go_with(options, message):
    with pytest.raises(CensusError, match=message):
        price(**options)

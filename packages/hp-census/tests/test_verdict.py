"""What a report says of a job, and what it advises."""

import inspect
import re

import pytest
from census_support import small_census

from hp_census import census
from hp_census._cli import _parser
from hp_census._inputs.devices import DEVICES, GIB
from hp_census._inputs.job import SETTINGS, Job
from hp_census._inputs.unpriced import Adds
from hp_census._report.advice import advice
from hp_census._report.summary import verdict_of

HCCL_GROUP = 400 << 20


def test_the_capacity_is_what_is_left_beside_cann_and_the_layouts_groups():
    alone = Job().capacity
    assert 59 * GIB < alone < 60.96 * GIB
    assert Job(fsdp=8).capacity == alone - HCCL_GROUP
    assert Job(fsdp=4, tp=2, pp=2).capacity == alone - 4 * HCCL_GROUP
    assert Job(fsdp=4, tp=2, memory=64 * GIB).capacity == 64 * GIB


@pytest.mark.parametrize(
    ("peak", "unpriced", "verdict"),
    [
        (45, [], "fits"),
        (55, [], "tight"),
        (61, [], "does_not_fit"),
        (45, ["compile"], "unknown"),
        (55, ["compile"], "unknown"),
        (61, ["compile"], "unknown"),
        (45, [Adds("audio")], "unknown"),
        (61, [Adds("audio")], "does_not_fit"),
        (61, [Adds("audio"), "compile"], "unknown"),
    ],
)
def test_verdicts(peak, unpriced, verdict):
    assert verdict_of(Job(), peak * GIB, unpriced) == verdict


@pytest.mark.parametrize("peak", [1 << 20, 10 * GIB, 50 * GIB])
def test_a_job_is_tight_from_where_the_largest_reserve_would_not_fit(peak):
    most = DEVICES["910b3"].reserve(peak)[1]
    assert [verdict_of(Job(memory=peak + most + slack), peak, []) for slack in (-9, 9)] == ["tight", "fits"]


def test_only_a_job_that_fits_is_said_to():
    options = {"seq_len": 64, "device": "910b3"}
    peak = small_census("llama", **options).peak_bytes
    for factor, verdict, words in ((2, "fits", "Fits"), (1.1, "tight", "may reserve"), (0.9, "does_not_fit", "over")):
        report = small_census("llama", memory=int(peak * factor), **options)
        assert (report.verdict, report.fits) == (verdict, factor > 1)
        for view in (str(report), report.to_html()):
            assert words in view
            assert ("Fits" in view) == (verdict == "fits")


def test_accumulation_counts_in_the_verdict_and_in_fit():
    single = small_census("llama", seq_len=64)
    memory = (single.peak_bytes + single.accumulating_peak_bytes) // 2
    assert [small_census("llama", seq_len=64, memory=memory, global_batch=n).fits for n in (1, 8)] == [True, False]
    assert small_census("llama", seq_len=64, memory=memory, global_batch=8, fit="seq-len").fit["value"] < 64


def test_fit_leaves_room_for_the_reserve_of_a_chips_own_memory():
    report = small_census("llama", device="910b4", seq_len=4096, fit="batch-size")
    assert report.verdict == "fits"
    assert small_census("llama", device="910b4", seq_len=4096, batch_size=report.fit["value"] + 1).verdict == "tight"


def test_the_head_says_when_optimizer_state_is_in_half_precision():
    for options, warned in (({}, True), ({"precision": "mixed"}, False), ({"lora": 4}, False)):
        report = small_census("llama", seq_len=8, dtype="bf16", **options)
        assert ("Optimizer state is in bf16" in "\n".join(str(report).splitlines()[:5])) == warned
        assert ("--precision mixed" in report.to_html()) == warned


def test_every_setting_is_a_flag_a_keyword_and_in_the_json():
    flags, keywords = set(vars(_parser().parse_args(["llama"]))), set(inspect.signature(census).parameters)
    assert flags - {"json", "html"} == keywords - {"inputs", "loss", "progress"} > set(SETTINGS)
    assert set(SETTINGS) - set(small_census("llama", seq_len=8).settings) == {"memory"}


def test_an_unknown_keyword_is_a_type_error():
    with pytest.raises(TypeError, match="'seq_length'; did you mean seq_len"):
        census("llama", seq_length=8)


@pytest.mark.parametrize(
    ("model_type", "options", "flag", "change"),
    [
        ("llama", {"seq_len": 2, "optimizer_kernel": "foreach"}, "--optimizer-kernel", {"optimizer_kernel": "fused"}),
        ("llama", {"seq_len": 2, "world_size": 4}, "--fsdp 4", {"fsdp": 4}),
        ("llama", {"seq_len": 2}, "--offload", {"offload": "optimizer"}),
        ("llama", {"seq_len": 512}, "--recompute full", {"recompute": "full"}),
        ("llama", {"seq_len": 512, "tp": 2}, "--sequence-parallel", {"sequence_parallel": True}),
        ("llama", {"seq_len": 256, "pp": 2, "pp_schedule": "gpipe"}, "--pp-schedule 1f1b", {"pp_schedule": "1f1b"}),
        ("qwen3_moe", {"seq_len": 2}, "--ep", {"ep": 4}),
    ],
)
def test_advice_names_flags_that_exist_and_that_help(model_type, options, flag, change):
    report = small_census(model_type, memory="64KiB", **options)
    lines = " ".join(advice(report))
    assert flag in lines
    assert all(f"{name} " in _parser().format_help().replace(",", " ") for name in re.findall(r"--[\w-]+", lines))
    assert small_census(model_type, **{**options, **change}).peak_bytes < report.peak_bytes


def test_under_ep_fits_leaves_room_for_uneven_routing():
    job = {"seq_len": 512, "ep": 4, "fsdp": 4}
    balanced, uneven = (small_census("qwen3_moe", ep_imbalance=each, **job) for each in (1, 1.3))
    report = small_census("qwen3_moe", memory=uneven.peak_bytes, **job)
    assert (report.peak_bytes, report.cost) == (balanced.peak_bytes, balanced.cost)
    assert (report.verdict, balanced.imbalance_bytes, uneven.imbalance_bytes) == ("tight", 0, 0)
    assert "uneven routing may add" in " ".join(str(report).split())
    needed = report.peak_bytes + report.imbalance_bytes
    assert needed >= small_census("qwen3_moe", ep_imbalance=1.5, **job).peak_bytes
    assert small_census("qwen3_moe", memory=needed, **job).verdict == "fits"
    assert small_census("qwen3_moe", memory=needed - 1, fit="seq-len", **job).fit["value"] < 512
    remedy = small_census("qwen3_moe", memory=needed - 1, remedy=True, **job).remedy
    assert remedy["layout"]["recomputed_layers"] > 0

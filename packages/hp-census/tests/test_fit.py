"""`--fit`."""

import dataclasses

import pytest
from census_support import small_census
from hypothesis import given, settings
from hypothesis import strategies as st

from hp_census._inputs.job import MOST_BATCH_TOKENS, Job
from hp_census._search.fit import find_fit


@pytest.fixture(scope="module")
def blank():
    return small_census("llama", seq_len=8)


@pytest.mark.parametrize(
    ("what", "setting", "memory", "worse"),
    [("seq-len", "seq_len", "8MiB", 1), ("batch-size", "batch_size", "8MiB", 1), ("devices", "fsdp", "1.9MiB", -1)],
)
def test_the_answer_fits_and_the_next_does_not(what, setting, memory, worse):
    options = {"seq_len": 16, "memory": memory}
    report = small_census("llama", fit=what, **options)
    assert report.fits
    assert report.settings[setting] == report.fit["value"] > 1
    assert f": {report.fit['value']}" in str(report)
    assert not small_census("llama", **{**options, setting: report.fit["value"] + worse}).fits


def test_no_more_devices_than_experts_are_tried():
    report = small_census("qwen3_moe", seq_len=16, memory="64KiB", fit="devices")
    assert (report.fit["value"], report.settings["fsdp"]) == (None, 4)


def test_when_nothing_fits():
    report = small_census("llama", seq_len=16, memory="1MiB", fit="seq-len")
    assert (report.fits, report.fit["value"]) == (False, None)
    assert "No sequence length fits" in str(report)


@pytest.mark.parametrize(("what", "value"), [("seq-len", MOST_BATCH_TOKENS // 128), ("batch-size", 2048)])
def test_the_search_ends_at_the_largest_batch_that_can_be_traced(blank, what, value):
    def price(job, label):
        assert job.batch_size * job.seq_len <= MOST_BATCH_TOKENS
        return blank

    found = find_fit(Job(seq_len=32768, batch_size=128), what, price)[1].fit
    assert found == {"what": what, "value": value, "at_limit": True, "leaves_reserve": True}


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.integers(0, 10**9), st.integers(1, 10**6), st.integers(0, 10**3), st.integers(1, 10**10))
def test_the_search_is_right_and_short_for_any_growth(blank, fixed, linear, quadratic, capacity):
    def peak(batch):
        return fixed + linear * batch + quadratic * batch**2

    trials = []

    def price(job, label):
        trials.append(job.batch_size)
        phases = {"backward": peak(job.batch_size), "optimizer": fixed}
        return dataclasses.replace(blank, phase_peak_bytes=phases, fits=peak(job.batch_size) <= capacity)

    found = find_fit(Job(memory=capacity), "batch-size", price)[1].fit
    assert found["value"] == max((batch for batch in range(1, 4097) if peak(batch) <= capacity), default=None)
    assert found["at_limit"] == (peak(4096) <= capacity)
    assert len(trials) <= (2 * 12 if quadratic else 8)  # at worst every other trial halves the 2**12 batch sizes

"""The measures of `nox -s census-accuracy` can fail, and its shortcut gives a census's own figures."""

import json

import pytest

from hp_census import census
from tools.census_accuracy import pricing, targets


def missed(seconds_of):
    runs = pricing.read_runs("layouts")
    priced = [pricing.Priced(run, seconds_of(run), 0, True) for run in runs if "seconds" in run]
    return {measure.name.split()[0] for measure in targets.of_times(priced) if not measure.is_met}


def test_each_kind_of_wrong_time_misses_its_target():
    def slower_with(option):
        return lambda run: run["seconds"] * (1.5 if run["options"].get(option) else 1)

    assert missed(lambda run: run["seconds"]) == set()
    assert missed(lambda run: 0.8 * run["seconds"]) == {"Median"}
    assert missed(slower_with("ep")) == {"Time"}
    assert missed(slower_with("sequence_parallel")) == {"Median", "Share", "Spearman", "Sequence", "Time"}


@pytest.mark.parametrize(("factor", "is_met"), [(0.92, False), (1.06, True), (1.08, False)])
def test_a_peak_may_be_7_percent_off(factor, is_met):
    priced = [pricing.Priced(run, 0, factor * run["peak_gib"], True) for run in pricing.read_runs("peaks")]
    assert [measure.is_met for measure in targets.of_peaks(priced)] == [is_met] * 5


def test_spearman_with_ties():
    assert targets.spearman([1, 2, 2, 9], [1, 2, 3, 4]) == pytest.approx(0.9**0.5)


@pytest.mark.exhaustive
def test_runs_that_share_a_trace_get_the_figures_of_their_own_censuses(tmp_path):
    runs = [run for run in pricing.read_runs("layouts") if run["name"].startswith("nanotron-8.86b-8gpu-dp2-tp4")]
    model = json.loads((pricing.HERE / "models.json").read_text())[runs[0]["model"]]
    (tmp_path / "config.json").write_text(json.dumps(model))
    assert len(runs) == 2
    for each in pricing.price(runs):
        report = census(tmp_path, remedy=False, **each.run["options"])
        assert (each.seconds, each.peak_gib) == (report.cost["step_seconds"], report.peak_bytes / 2**30)

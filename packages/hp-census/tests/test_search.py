"""`--search`, the other degrees of `--fit devices`, and the remedy for a job that does not fit."""

import contextlib
import functools
import itertools
import json
import re
import subprocess

import pytest
import yaml
from census_support import SMALL_MODELS, small_census

from hp_census import CensusError, census
from hp_census._cli import _parser, main
from hp_census._report.charts import frontier
from hp_census._report.planning import how_to_lines
from hp_census._search.stages import _balanced

# A slow chip with fast launches, on which a toy model's products and traffic matter as a large one's do.
CHIP = {"fp32_tflops": 0.01, "node_gbps": 0.05, "launch_us": 0.1, "wait_us": 1, "collective_us": 1, "latency_us": 1}
JOB = {"seq_len": 128, "world_size": 2, "global_batch": 4, "speed": CHIP}


def keywords(flags):
    """What the command makes of a list of flags."""
    parsed, defaults = (vars(_parser().parse_args(["model", *each])) for each in (flags, []))
    return {name: value for name, value in parsed.items() if value != defaults[name]}


def assert_runs_again(entry, price):
    again = price(**keywords(entry["flags"]))
    assert again.verdict == "fits"
    assert again.peak_bytes == pytest.approx(entry["peak_bytes"], rel=0.01)
    assert again.cost["step_seconds"] == pytest.approx(entry["step_seconds"], rel=0.01)


@pytest.fixture(scope="module")
def exhaustive():
    """The peak and the time of each layout of two ranks, from a census of its own."""
    spreads = [{}, {"fsdp": 2}, {"cp": 2}, {"cp": 2, "fsdp": 2}, {"tp": 2}, {"pp": 2}]
    spreads.append({"tp": 2, "sequence_parallel": True, "loss_parallel": True})
    gathered = {"fsdp": 2, "reshard_after_forward": False, "reshard_after_backward": False}
    syncs = [gathered, gathered | {"grad_sync": "last"}, {"fsdp": 2, "grad_sync": "last"}]
    spreads += [*syncs, *(each | {"cp": 2} for each in syncs)]
    # Only in a pipeline does it matter which one of the layers is recomputed.
    choices = [*itertools.product(spreads, ([], [0], [0, 1])), ({"pp": 2}, [1])]
    found = []
    for (spread, layers), batch_size in itertools.product(choices, (1, 2)):
        with contextlib.suppress(CensusError):
            options = {**JOB, **spread, "batch_size": batch_size, "recompute_layers": layers or None}
            report = small_census("llama", {"num_hidden_layers": 2}, **options)
            found.append((report.peak_bytes, report.cost["step_seconds"]))
    assert len(found) == 80
    return found


@pytest.mark.parametrize("share", [0.1, 0.35, 1])
def test_the_best_is_that_of_an_exhaustive_run(exhaustive, share):
    memory = sorted(peak for peak, _ in exhaustive)[round(share * 79)] + 5000
    report = small_census("llama", {"num_hidden_layers": 2}, **JOB, memory=memory, search=True)
    seconds = [entry["step_seconds"] for entry in report.search]
    assert seconds == sorted(seconds)
    assert seconds[0] == pytest.approx(min(time for peak, time in exhaustive if peak <= memory), rel=0.001)
    assert (report.peak_bytes, report.verdict) == (report.search[0]["peak_bytes"], "fits")


def test_each_listed_layout_runs_again_by_its_flags_and_given_degrees_stay():
    job = {**JOB, "world_size": 4, "memory": "4MiB", "pp": 2, "tp": 1, "batch_size": 1}
    price = functools.partial(small_census, "qwen3_moe", {"num_hidden_layers": 5}, **job)
    report = price(search=True)
    assert len(report.search) > 1
    assert any("--recompute-layers" in entry["flags"] for entry in report.search)
    for entry in report.search:
        assert (entry["layout"]["pp"], entry["layout"]["tp"]) == (2, 1)
        assert_runs_again(entry, price)
    page = report.to_html()
    assert page.count("<title>") - 1 == len(report.tried) > len(report.search)
    assert " ".join(report.search[0]["flags"]) in re.sub("</?span>", "", page)
    assert max(map(len, str(report).splitlines())) <= 80


def test_fsdp_stays_gathered_if_there_is_room_and_no_flag_forbids_it():
    job = {**JOB, "fsdp": 2, "tp": 1, "cp": 1, "pp": 1, "batch_size": 1}
    price = functools.partial(small_census, "llama", {"num_hidden_layers": 2}, **job)
    best = price(search=True).search[0]
    assert keywords(best["flags"]).items() >= {"reshard_after_forward": False, "reshard_after_backward": False}.items()
    assert_runs_again(best, price)
    fixed = price(search=True, reshard_after_forward=True)
    assert not [entry for entry in fixed.tried if "--no-reshard-after-forward" in entry["flags"]]


def test_if_nothing_fits_the_report_is_of_the_ranks_asked_about_and_names_more():
    price = functools.partial(small_census, "llama", seq_len=8, memory="2MiB", world_size=1, tp=1, cp=1, pp=1)
    report = price(search=True)
    assert (report.search, report.verdict, report.settings["world_size"]) == ([], "does_not_fit", 1)
    assert "Fits" not in str(report) + report.to_html()
    assert f"fit are {report.remedy['layout']['world_size']}" in str(report)
    assert_runs_again(report.remedy, price)


def test_a_train_yaml_is_offered_only_what_hyperparallel_runs_of_it(tmp_path):
    config = {"model_type": "qwen3_moe", **SMALL_MODELS["qwen3_moe"], "num_hidden_layers": 2}
    (tmp_path / "config.json").write_text(json.dumps(config))
    train = {
        "model": {"config_path": "config.json"},
        "training": {"global_batch_size": 2},
        "fsdp_config": {"dp_shard_size": 2},
        "dataset": {"seq_len": 256},
        "loss_fn": {"_target_": "ChunkedCausalLMLoss", "chunk_size": 32},
        "plan_overrides": [{"match": "*.mlp", "when": "ep", "local_compute_fn": "recipes.qwen3moe_ep_compute_fn"}],
    }

    def price(**options):
        (tmp_path / "train.yaml").write_text(yaml.safe_dump(train))
        return census(tmp_path / "train.yaml", device="cpu", plan="none", world_size=2, remedy=False, **options)

    memory = int(0.85 * price().peak_bytes)
    train["fsdp_config"]["dp_shard_size"] = 8  # The file may have been written for a larger cluster.
    report = price(search=True, memory=memory)
    layouts = [entry["layout"] for entry in report.tried]
    # The chunked loss rules TP and PP out, the plan has no entry for CP, and layers cannot be chosen.
    assert {name: {each[name] for each in layouts} for name in ("tp", "pp", "cp", "ep", "recomputed_layers")} == {
        **{name: {1} for name in ("tp", "pp", "cp")},
        "ep": {1, 2},
        "recomputed_layers": {0, 2},
    }
    for key, value in report.search[0]["keys"].items():
        section, name = key.split(".")
        train.setdefault(section, {})[name] = value
        assert key in str(report)
    assert price().peak_bytes == report.peak_bytes


def test_ctrl_c_keeps_the_best_so_far():
    stages = []

    def progress(stage):
        stages.append(stage)
        if "the best takes" in stage and "the best takes" not in "".join(stages[:-1]):
            raise KeyboardInterrupt

    report = small_census("llama", **JOB, search=True, progress=progress)
    assert (len(report.search), report.verdict) == (1, "fits")
    assert "interrupted" in report.notes[0]


def test_ctrl_c_ends_a_census_that_is_no_search():
    def progress(stage):
        if "the best takes" in stage:
            raise KeyboardInterrupt

    memory = int(0.8 * small_census("llama", seq_len=256).peak_bytes)
    with pytest.raises(KeyboardInterrupt):
        small_census("llama", seq_len=256, world_size=2, memory=memory, remedy=True, progress=progress)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--fit", "devices"], "give one of them"),
        (["--world-size", "7", "--global-batch", "3"], "no layout of 7 ranks divides"),
        (["--world-size", "8", "--pp", "8"], "more than the model's 4 layers"),
    ],
)
def test_a_search_that_cannot_be_made_gets_one_line(arguments, message, capsys):
    changes = [f"--set={key}={value}" for key, value in SMALL_MODELS["llama"].items()]
    assert main(["llama", "--plan", "none", *changes, "--search", *arguments]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "share", "changed"),
    [
        ({"seq_len": 256}, 0.8, {"recompute", "recompute_layers"}),
        ({"seq_len": 64, "batch_size": 4, "recompute": "full"}, 0.9, {"batch_size", "global_batch"}),
        ({"seq_len": 4, "world_size": 4}, 0.6, {"fsdp"}),
        ({"seq_len": 4, "optimizer_kernel": "foreach"}, 0.9, {"optimizer_kernel"}),
        ({"seq_len": 4, "optimizer_kernel": "fused"}, 0.6, {"world_size", "fsdp"}),
        ({"seq_len": 4, "optimizer_kernel": "fused", "global_batch": 3}, 0.7, {"world_size", "fsdp", "global_batch"}),
    ],
    ids=str,
)
def test_a_job_that_does_not_fit_is_told_the_change_that_makes_it(options, share, changed):
    memory = int(share * small_census("llama", **options).peak_bytes)
    price = functools.partial(small_census, "llama", memory=memory, speed=CHIP, **options)
    report = price(remedy=True)
    assert set(keywords(report.remedy["flags"])) == changed
    assert_runs_again(report.remedy, price)
    assert "The cheapest change" in str(report)


def test_fit_devices_turns_to_the_other_degrees_where_fsdp_fails():
    price = functools.partial(small_census, "qwen3_moe", {"num_experts": 16}, seq_len=8, memory="1.5MiB")
    report = price(fit="devices")
    assert not price(fsdp=16).fits
    again = price(**keywords(report.fit["flags"]))
    assert (again.verdict, again.peak_bytes) == ("fits", report.peak_bytes)
    assert again.settings["world_size"] == report.fit["value"]


@pytest.mark.parametrize("stages", [2, 25, 27, 80])
def test_flags_can_be_pasted_into_a_shell_from_80_columns(stages):
    flags = ["--pp", str(stages), "--pp-split", ",".join(map(str, range(1, stages))), "--reshard-after-backward"]
    flags += ["--recompute", "full", "--recompute-layers", "0-16,31-32"]
    lines = how_to_lines({"flags": flags, "keys": None}, "   ", 80)
    assert max(map(len, lines)) <= 80
    assert subprocess.check_output("echo" + "\n".join(lines), shell=True, text=True).split() == flags


def test_the_frontier_leaves_out_what_another_layout_beats_in_both():
    entries = [{"peak_bytes": peak, "step_seconds": time} for peak, time in ((3, 2), (1, 5), (2, 6), (3, 3), (4, 1))]
    assert frontier(entries) == [entries[1], entries[0], entries[4]]


@pytest.mark.parametrize("costs", [[1, 1, 1, 1, 1, 1, 3], [5, 1, 1, 1, 1, 1, 1], [1, 2, 3, 4, 5, 6, 7], [1] * 4])
def test_a_balanced_cut_is_the_best_of_all(costs):
    def slowest(cut):
        return max(sum(costs[start:stop]) for start, stop in itertools.pairwise([0, *cut, len(costs)]))

    cut = _balanced(costs, 4)
    assert slowest(cut) == min(map(slowest, itertools.combinations(range(1, len(costs)), 3)))
    assert cut in itertools.combinations(range(1, len(costs)), 3)

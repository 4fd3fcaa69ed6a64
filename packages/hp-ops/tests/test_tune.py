"""`hp-ops tune`, and what `auto` does with what it stored."""

import json
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
from ops_support import DEVICE, SUITES, assert_matches_reference, draw_for

import hp_ops
from hp_ops._cli.isolation import Crash
from hp_ops._cli.main import main
from hp_ops._cli.timing import Timing
from hp_ops._cli.tune import choose_winners
from hp_ops._core import tuning
from hp_ops._core.launch import Launch
from hp_ops._core.operator import OPERATORS
from hp_ops._core.tuning import Tuning, store, tuning_path
from hp_ops.simulation import simulate

pytestmark = pytest.mark.stack_independent
CPU, NORMS = torch.device("cpu"), OPERATORS["rms_norm"].folder

# The planted kernels advance the clock that `tune` reads, so that the test does not depend on the machine's speed.
PLUGIN = """
import time, hp_eager
from hp_ops.backends import Backend, Kernel, register

now = [0.0]


def perf_counter():
    now[0] += 1.0
    return now[0]


time.perf_counter = perf_counter


def planted(seconds, spoil=lambda x: 1):
    def run(x, weight, **options):
        now[0] += seconds - 1.0
        return hp_eager.rms_norm(x, weight, **options) * spoil(x)

    return {"rms_norm": Kernel(run)}


register(Backend("slow", planted(0.5), priority={"cpu": 50}))
register(Backend("fast", planted(0.2), priority={"cpu": 40}))
register(Backend("wrong", planted(0.1, lambda x: 2), priority={"cpu": 30}))
register(Backend("wrong_at_size", planted(0.1, lambda x: 1 + (x.shape[:-1].numel() > 100)), priority={"cpu": 20}))
"""
LATER = """
import torch, hp_ops, hp_ops.backends
with hp_ops.backends.record_backends() as ran:
    hp_ops.rms_norm(torch.ones(2, 8), None)
print(*ran["rms_norm"], hp_ops.explain_backend(hp_ops.rms_norm, torch.ones(2, 8), None).passed_over["slow"])
"""


@pytest.fixture(autouse=True)
def _own_tuning(tmp_path, monkeypatch):
    monkeypatch.setenv("HP_OPS_CHECK_CACHE", str(tmp_path / "cache"))
    tuning._stored.cache_clear()
    yield
    tuning._stored.cache_clear()


def test_the_faster_of_two_planted_back_ends_wins_and_a_later_process_uses_it(tmp_path):
    (tmp_path / "planted.py").write_text(PLUGIN)
    (info := tmp_path / "planted-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: planted\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[hp_ops.backends]\nslow = planted\n")
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}

    def python(*arguments):
        return subprocess.run([sys.executable, *arguments], env=env, check=True, capture_output=True, text=True).stdout

    command = ("tune", "--device", "cpu", "--operator", "rms_norm", "--tokens", "128", "--json")
    report = json.loads(python("-m", "hp_ops", *command))
    assert report["backends"] == {"rms_norm": "fast"}
    faults = {result["backend"]: result["fault"] for result in report["results"]}
    assert "failed its check" in faults.pop("wrong")
    assert "differs from torch's" in faults.pop("wrong_at_size")
    assert faults == {"slow": None, "fast": None, "torch": None}
    assert python("-c", LATER).strip() == "fast hp-ops tune found fast faster"


def timed(operator, backend, milliseconds, tiling="default"):
    return Timing(operator, backend, tiling, milliseconds, None if milliseconds else "it crashed")


def test_a_gain_within_the_noise_changes_nothing_and_other_operators_keep_theirs():
    earlier = Tuning({"rms_norm": "triton", "swiglu": "triton"}, {NORMS: "half tiles"})
    timings = [timed("rms_norm", "ascendc", 1.0), timed("rms_norm", "triton", 0.97), timed("rms_norm", "torch", 3.0)]
    assert choose_winners(timings, earlier) == Tuning({"swiglu": "triton"}, {})


@pytest.mark.parametrize(
    ("gated", "expected"), [(1.0, ({"rms_norm": "triton"}, {NORMS: "half tiles"})), (None, ({}, {}))]
)
def test_a_tiling_must_serve_every_operator_that_shares_its_kernels(gated, expected):
    timings = [
        timed("rms_norm", "ascendc", 1.0),
        timed("rms_norm", "triton", 2.0),
        timed("gated_rms_norm", "triton", 1.0),
    ]
    timings += [timed("rms_norm", "triton", 0.5, "half tiles"), timed("gated_rms_norm", "triton", gated, "half tiles")]
    assert choose_winners(timings, Tuning()) == Tuning(*expected)


def test_a_stored_tiling_reaches_both_passes_of_its_own_kernels_only(monkeypatch):
    def tiles(operator):
        found, run = [], Launch.run
        with monkeypatch.context() as patch:
            patch.setattr(Launch, "run", lambda self: (found.append(self.constants), run(self)))
            arguments = {"x": draw_for()(40, 512), **({"weight": draw_for()(512)} if operator == "rms_norm" else {})}
            assert_matches_reference(SUITES[operator], "triton", arguments)
        return [each["ROWS"] * each["COLUMNS"] for each in found]

    norm, gate = tiles("rms_norm"), tiles("swiglu")
    store(Tuning({}, {NORMS: "half tiles"}), torch.device(DEVICE))
    tuning._stored.cache_clear()
    assert len(norm) == 2
    assert (tiles("rms_norm"), tiles("swiglu")) == ([size // 2 for size in norm], gate)


def choice():
    return hp_ops.explain_backend(hp_ops.rms_norm, torch.ones(2, 8), None).backend


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[]",
        '{"backends": {"rms_norm": "uninstalled"}, "tilings": {}}',
        f'{{"backends": {{"rms_norm": []}}, "tilings": {{"{NORMS}": []}}}}',
    ],
)
def test_a_damaged_or_outdated_file_changes_nothing(text):
    store(Tuning(), CPU).write_text(text)
    assert choice() == "torch"
    assert tuning.tuned_chip(NORMS, CPU) is None


def test_a_simulation_ignores_the_tuning_and_reset_removes_it():
    store(Tuning({"rms_norm": "eager"}), CPU)
    assert choice() == "eager"
    with simulate("cpu"):
        assert choice() == "torch"
    assert main(["tune", "--device", "cpu", "--reset"]) == 0
    assert not tuning_path(CPU).exists()


def test_resetting_one_operator_keeps_the_others(capsys):
    gates = OPERATORS["swiglu"].folder
    store(Tuning({"rms_norm": "eager", "swiglu": "eager"}, {NORMS: "half tiles", gates: "half tiles"}), CPU)
    assert main(["tune", "--device", "cpu", "--reset", "--operator", "moe_experts", "--json"]) == 0
    tuning._stored.cache_clear()
    assert tuning.tuning_of(CPU) == Tuning({"rms_norm": "eager"}, {NORMS: "half tiles"})
    assert json.loads(capsys.readouterr().out)["backends"] == {"rms_norm": "eager"}


def test_a_device_on_which_every_call_fails_is_an_error_and_loses_no_tuning(monkeypatch, capsys):
    monkeypatch.setattr("hp_ops._cli.tune.Worker.run", mock.Mock(side_effect=Crash("out of memory")))
    store(earlier := Tuning({"rms_norm": "triton"}, {NORMS: "half tiles"}), CPU)
    assert main(["tune", "--device", "cpu", "--operator", "rms_norm", "--also", "triton"]) == 1
    assert "No back end could be timed for rms_norm" in capsys.readouterr().out
    tuning._stored.cache_clear()
    assert tuning.tuning_of(CPU) == earlier


def test_it_says_when_there_is_nothing_to_time_and_refuses_calls_too_short_to_time(capsys):
    assert main(["tune", "--device", "cpu", "--operator", "rms_norm"]) == 0
    assert "Nothing was timed" in capsys.readouterr().out
    with pytest.raises(SystemExit):
        main(["tune", "--device", "cpu", "--tokens", "3"])
    assert "from 128 to" in capsys.readouterr().err


def test_a_cache_that_cannot_be_written_is_an_error(tmp_path, capsys):
    (tmp_path / "cache").write_text("a file")
    assert main(["tune", "--device", "cpu", "--operator", "rms_norm"]) == 2
    assert "cannot store the tuning" in capsys.readouterr().err

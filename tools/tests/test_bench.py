import json
import os
from dataclasses import replace
from unittest import mock

import pytest
import torch

from hp_ops._cli.isolation import Crash, Worker
from hp_ops._conformance.cases import Draw
from hp_ops._conformance.layer import Layer
from hp_ops._core.operator import explain_backend
from tools.bench import measures, models, operators
from tools.bench.__main__ import main
from tools.bench.peers import PACKAGES, PEERS, Peer
from tools.bench.workload import Job

TOKENS, WIDTH = 32, 4096  # of rms_norm
ROWS_BYTES = 2 * TOKENS * WIDTH
JOB = Job("rms_norm", "torch", "cpu", torch.bfloat16, TOKENS)


@pytest.fixture
def bench(tmp_path, monkeypatch):
    """Runs the command with every contender in this process. Returns its status and its rows."""
    environment = dict(os.environ)  # Triton must be imported as the other tests expect it

    def run_here(worker, function, *arguments):
        try:
            with mock.patch.dict(os.environ, environment):
                return function(*arguments)
        except Exception as error:
            raise Crash(repr(error)) from error

    def run(*arguments):
        measures.release(JOB)
        sizes = ["--tokens", str(TOKENS), "--traffic-tokens", str(TOKENS)]
        status = main(["--device", "cpu", "--out", str(tmp_path), *sizes, *arguments])
        rows = json.loads((tmp_path / "bench.json").read_text())["rows"]
        return status, {(row["part"], row["contender"]): row["problem"] or row["figures"] for row in rows}

    monkeypatch.setattr(Worker, "run", run_here)
    monkeypatch.setattr(measures, "_TURN_RUNS", 1)
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    monkeypatch.setattr("tools.bench.report.plot", lambda rows, path: None)
    return run


@pytest.mark.parametrize("suite", operators.SUITES.values(), ids=list(operators.SUITES))
def test_every_operator_has_a_valid_realistic_call_of_any_length(suite):
    assert isinstance(suite.realistic, Layer)
    sizes = []
    for case in (replace(suite.realistic, tokens=32), suite.realistic):
        arguments = case(Draw(torch.bfloat16, values=False))
        explain_backend(suite.function, **arguments)
        sizes.append(next(iter(arguments.values())).numel())
    assert sizes[1] == sizes[0] * suite.realistic.tokens // 32


def test_every_peer_stands_beside_an_operator():
    assert {name for peers in PEERS.values() for name in peers} <= set(operators.SUITES)


def test_the_command_runs_contenders_in_their_own_processes(tmp_path, capsys):
    options = "--device cpu --operators rms_norm --tokens 32 --parts time --contenders reference"
    assert main([*options.split(), "--out", str(tmp_path)]) == 0
    assert "| `rms_norm` |" in capsys.readouterr().out
    assert "| `rms_norm` |" in (tmp_path / "bench.md").read_text()


def test_memory_is_what_the_operator_must_hold(bench):
    _, rows = bench("--operators", "rms_norm", "--parts", "memory", "--contenders", "reference", "torch")
    assert rows["memory", "torch"]["saved_bytes"] == 4 * TOKENS  # one fp32 value a row
    assert rows["memory", "reference"]["saved_bytes"] >= 2 * ROWS_BYTES  # x in fp32
    assert 2 * ROWS_BYTES < rows["memory", "torch"]["peak_bytes"] < rows["memory", "reference"]["peak_bytes"]


@pytest.mark.skipif(torch.accelerator.is_available(), reason="Triton is not interpreting in this process")
def test_traffic_is_held_against_the_floor(bench):
    status, rows = bench("--operators", "rms_norm", "--parts", "traffic", "--contenders", "triton", "triton-ascend")
    assert status == 0
    for figures in (rows["traffic", "triton"], rows["traffic", "triton-ascend"]):
        # x twice, the output, and their gradients; the weight twice, and its gradient.
        assert figures["floor_bytes"] == 5 * ROWS_BYTES + 3 * 2 * WIDTH
        assert figures["floor_bytes"] < figures["moved_bytes"] < 1.5 * figures["floor_bytes"]


def _doubled(x, weight):
    return 2 * torch.nn.functional.rms_norm(x, x.shape[-1:], weight)


@pytest.mark.parametrize(
    ("package", "call", "problem"),
    [
        ("no_such_package", _doubled, "absent: no_such_package is not installed"),
        ("torch", _doubled, "wrong: "),
        ("torch", lambda x, weight: 1 / 0, "failed: ZeroDivisionError"),
    ],
    ids=["absent", "wrong", "failing"],
)
def test_a_peer_that_cannot_be_timed_says_why(bench, monkeypatch, tmp_path, package, call, problem):
    monkeypatch.setitem(PACKAGES, "transformers", package)
    monkeypatch.setitem(PEERS["transformers"], "rms_norm", Peer(call))
    status, rows = bench("--operators", "rms_norm", "--parts", "time", "--contenders", "transformers", "torch")
    assert rows["time", "transformers"].startswith(problem)
    assert problem in (tmp_path / "bench.md").read_text()
    assert "milliseconds" in rows["time", "torch"]
    assert status == 0


def test_a_fault_of_ours_fails_the_command(bench, monkeypatch):
    monkeypatch.setattr("hp_ops._ops.rms_norm.torch_backend.rms_norm_forward", lambda *tensors: tensors[-2].zero_())
    status, rows = bench("--operators", "rms_norm", "--parts", "time", "--contenders", "torch")
    assert rows["time", "torch"].startswith("wrong: ")
    assert status == 1


def test_a_peer_that_writes_into_its_tensors_spoils_no_later_run():
    workload = operators.build(JOB)
    first = workload.fresh()
    for tensor in (*first.inputs, *first.gradients):
        tensor.detach().zero_()
    second = workload.fresh()
    assert all(tensor.any() for tensor in (*second.inputs, *second.gradients))


def test_a_fused_step_is_checked_against_the_stock_one(bench, monkeypatch):
    tiny = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
    monkeypatch.setitem(models.MODELS, "tiny", (TOKENS, "llama", tiny | {"vocab_size": 96}))
    status, rows = bench("--models", "tiny", "--contenders", "stock", "fused")
    assert status == 0
    assert 0 < rows["time", "fused"]["error"] < 1e-5
    assert rows["memory", "fused"]["saved_bytes"] < rows["memory", "stock"]["saved_bytes"]


@pytest.mark.exhaustive
def test_a_checkpointed_step_with_a_budget_holds_more_than_stocks(bench, monkeypatch):
    tiny = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 6, "num_attention_heads": 2}
    monkeypatch.setitem(models.MODELS, "tiny", (256, "llama", tiny | {"vocab_size": 96}))
    monkeypatch.setitem(models.BUDGETS, "tiny", "1GiB")
    status, rows = bench("--models", "tiny", "--contenders", "stock", "fused")
    assert status == 0
    assert rows["time", "fused"]["error"] < 1e-5
    assert rows["memory", "fused"]["peak_bytes"] > rows["memory", "stock"]["peak_bytes"]


@pytest.mark.parametrize(
    "arguments",
    ["--tokens 0", "--tokens 33", "--operators conv", "--device nowhere", "--parts traffic --operators attention"],
)
def test_bad_arguments_are_refused(arguments, tmp_path):
    with pytest.raises(SystemExit, match="2"):
        main([*arguments.split(), "--out", str(tmp_path)])

"""Fused models on two real gloo ranks, against the stock model on one."""

import functools
import os
import re
import subprocess
import sys
from pathlib import Path

import budget_ranks
import modules_support
import pytest
import torch
import training_ranks
import transformers
from modules_support import assert_same_results, fused_copy, tiny_model, training_step
from training_ranks import CASES, step
from training_support import FAMILIES, fused_kinds, with_operators

EXAMPLE = Path(__file__).parents[1] / "docs" / "examples" / "fsdp2.py"


def host_environment():
    """For ranks that stay on this machine's CPU and loopback interface."""
    path = os.pathsep.join(filter(None, [str(Path(modules_support.__file__).parent), os.environ.get("PYTHONPATH")]))
    interface = "lo" if sys.platform == "linux" else "lo0"
    return {**os.environ, "PYTHONPATH": path, "GLOO_SOCKET_IFNAME": interface, "CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder, command = tmp_path_factory.mktemp("ranks"), [sys.executable, training_ranks.__file__]
    ranks = [subprocess.Popen([*command, str(rank), folder], env=host_environment()) for rank in (0, 1)]
    try:
        assert [rank.wait(timeout=600) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return [torch.load(folder / f"{rank}.pt", weights_only=False) for rank in (0, 1)]


@pytest.fixture
def on_each_rank(case, outcomes):
    both = [outcome[str(case)] for outcome in outcomes]
    for outcome in both:
        if isinstance(outcome, str):
            pytest.fail(outcome, pytrace=False)
    return both


@functools.cache
def on_one_rank(case):
    """The stock model's loss and gradients, and the operators that a fused one runs."""
    return step(case.model()), with_operators(step, fused_copy(case.model()))[1]


def with_head_scale_joined(results):
    """The final norm all but cancels the gradient of this one number, so fp32 leaves stock's own 5e-5 off."""
    results = dict(results)
    if (scale := results.pop("model.hc_head.hc_scale", None)) is not None:
        results["model.hc_head.hc_base"] = torch.cat((results["model.hc_head.hc_base"], scale))
    return results


def whole_error(actual, expected):
    assert actual.keys() == expected.keys()
    return sum(float((actual[name] - value).square().sum()) for name, value in expected.items()) ** 0.5


@pytest.mark.parametrize("case", CASES, ids=str)
def test_two_ranks_match_one(case, on_each_rank):
    expected, _ = on_one_rank(case._replace(setup="", fuse_first=False))
    for outcome in on_each_rank:
        if "bf16" in case.setup:
            assert 0 < whole_error(outcome["fused"][0], expected) < 1.25 * whole_error(outcome["stock"][0], expected)
        else:
            assert_same_results(with_head_scale_joined(outcome["fused"][0]), with_head_scale_joined(expected))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_two_ranks_run_the_operators_of_one(case, on_each_rank):
    _, expected = on_one_rank(case._replace(setup="", fuse_first=False))
    for outcome in on_each_rank:
        operators = outcome["fused"][1]
        if "bf16" in case.setup:
            assert fused_kinds(operators) == FAMILIES[case.family]
        else:
            assert operators == expected


@pytest.mark.parametrize("setup", budget_ranks.SETUPS)
def test_under_a_budget_ranks_agree_just_where_a_layer_has_collectives(setup, outcomes):
    runs = []
    for (gradients, own_runs), (expected, _) in (outcome["budget"][setup] for outcome in outcomes):
        assert_same_results(gradients, expected, 1e-6)
        runs.append(own_runs)
    assert set(runs[1]) == {1, 2}
    assert runs[0] == ([1, 1, 1] if setup == "fsdp around the checkpoint" else runs[1])


@pytest.mark.exhaustive
def test_the_example_follows_stock_on_one_rank_and_saves_what_it_trained(tmp_path):
    stock, tokenizer = tiny_model("qwen3", vocab_size=384, tie_word_embeddings=True), transformers.ByT5Tokenizer()
    for part in (stock, tokenizer):
        part.save_pretrained(tmp_path / "before")
    text = "Two ranks take turns at the samples of this text. " * 4
    (tmp_path / "text").write_text(text)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    options = ["--model=before", "--text=text", "--output=after", "--steps=4", "--seq-len=16", "--lr=1e-2"]
    printed = subprocess.check_output(
        [*torchrun, "--", EXAMPLE, *options], cwd=tmp_path, env=host_environment(), text=True, timeout=600
    )

    samples = torch.tensor(tokenizer(text).input_ids)[: 5 * 2 * 16].view(5, 2, 16)
    optimizer, losses = torch.optim.AdamW(stock.parameters(), lr=1e-2), []
    for pair in samples[:4]:
        losses.append(training_step(stock, {"input_ids": pair, "labels": pair})["loss"].item())
        optimizer.step()
    assert "CausalLMLoss" in printed
    assert [float(loss) for loss in re.findall(r"loss (\S+)", printed)] == pytest.approx(losses, abs=1e-3)
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "after")
    torch.testing.assert_close(saved(samples[4]).logits, stock(samples[4]).logits, atol=1e-2, rtol=0)

"""`--activation-budget` against real runs on the CPU, and in the census's advice, remedies and search."""

import pytest
import torch
from census_support import language_loss, real_model, real_peak_bytes, small_census
from modules_support import Work

import hp_modules
from hp_census import CensusError, census
from hp_census._report.advice import advice
from hp_census._report.planning import changes
from hp_census._setup.training import enable_recompute

TOKENS, DEEP = 256, {"num_hidden_layers": 4}
exhaustive = pytest.mark.exhaustive


def priced(model_type="llama", **options):
    return small_census(model_type, DEEP, **{"plan": "fused", "seq_len": TOKENS, "batch_size": 2, **options})


def fused(model_type, budget):
    model = real_model(model_type, **DEEP)
    hp_modules.fuse(model, quiet=True, activation_budget=budget)
    enable_recompute(model, "full")
    return model


@pytest.mark.parametrize(
    ("model_type", "budget", "options"),
    [
        ("llama", 2_800_000, {}),
        *(pytest.param("llama", budget, {}, marks=exhaustive) for budget in (300_000, 1_500_000, 3_900_000, 1 << 30)),
        pytest.param("llama", 2_800_000, {"global_batch": 4}, marks=exhaustive),
        pytest.param("llama", 2_000_000, {"precision": "mixed", "dtype": "bfloat16"}, marks=exhaustive),
        *(pytest.param(name, 4_000_000, {}, marks=exhaustive) for name in ("qwen3_moe", "qwen3_next")),
    ],
    ids=str,
)
def test_the_peak_and_the_saving_are_those_of_a_real_run(model_type, budget, options, monkeypatch):
    monkeypatch.setattr("hp_modules._core.recompute.MIN_BYTES", 1)
    peaks, flops, reports = [], [], []
    for each in (None, budget):
        model = fused(model_type, each)
        forward, inputs = language_loss(model, TOKENS, 2)
        loss = torch.autocast("cpu", torch.bfloat16, "precision" in options)(forward)
        peaks.append(real_peak_bytes(model, loss, inputs, micro_batches=options.get("global_batch", 2) // 2))
        with Work() as work:
            loss().backward()
        flops.append(work)
        reports.append(priced(model_type, recompute="full", activation_budget=each, **options))
    report, kept = reports[1], reports[1].kept
    print(f"{kept}: {report.peak_bytes / peaks[1] - 1:+.2%}")
    assert 0 < kept["bytes"] <= budget
    assert peaks[1] - peaks[0] <= budget
    assert report.peak_bytes == pytest.approx(peaks[1], rel=0.03)
    if model_type == "llama":
        assert flops[0].attentions - flops[1].attentions == kept["whole_layers"] + kept["attention_layers"]
        config = model.config  # A checkpoint stops before the down projection's product.
        widths = 2 * (config.num_attention_heads + config.num_key_value_heads) * config.head_dim
        in_layer = 2 * 2 * TOKENS * config.hidden_size * (widths + 2 * config.intermediate_size)
        assert flops[0].flops - flops[1].flops == kept["whole_layers"] * in_layer
        saving = (reports[0].cost["matmul_flops"] - report.cost["matmul_flops"]) // report.settings["micro_batches"]
        assert saving >= kept["whole_layers"] * in_layer


@pytest.fixture(scope="module")
def checkpointed():
    return priced(device="a100", dtype="bfloat16", recompute="full", seq_len=32768)


def test_auto_takes_what_is_spare_while_the_job_fits_and_the_advice_says_so(checkpointed):
    assert any("--activation-budget auto" in line for line in advice(checkpointed))
    memory = int(2.2 * checkpointed.peak_bytes)
    report = priced(device="a100", dtype="bfloat16", seq_len=32768, memory=memory, activation_budget="auto")
    assert (report.verdict, report.settings["recompute"], advice(report)) == ("fits", "full", [])
    assert 0 < report.kept["whole_layers"] == 4 - report.kept["attention_layers"] < 4
    assert report.cost["step_seconds"] < checkpointed.cost["step_seconds"]
    assert "activation budget keeps" in report.to_html()


@exhaustive
@pytest.mark.parametrize("question", ["remedy", "search"])
def test_a_layout_that_recomputes_gets_a_budget_that_prices_the_same(question, checkpointed):
    job = {"device": "a100", "dtype": "bfloat16", "seq_len": 32768, "memory": int(2.2 * checkpointed.peak_bytes)}
    report = priced(**job, **{question: True})
    entry = report.remedy or report.search[0]
    assert "--recompute full --activation-budget auto" in " ".join(entry["flags"])
    again = priced(**job, activation_budget="auto")
    assert (entry["peak_bytes"], entry["step_seconds"]) == (again.peak_bytes, again.cost["step_seconds"])
    stock = priced(**job, **{question: True}, plan="none")
    assert "--activation-budget" not in (stock.remedy or stock.search[0])["flags"]


@exhaustive
def test_a_budget_that_is_too_large_is_remedied_and_a_fit_is_not_moved_by_auto(checkpointed):
    job = {"device": "a100", "dtype": "bfloat16", "seq_len": 32768, "memory": int(1.6 * checkpointed.peak_bytes)}
    assert priced(**job, activation_budget="1GiB", remedy=True).remedy["flags"] == ["--activation-budget", "auto"]
    fits = [priced(**job, recompute="full", activation_budget=each, fit="batch-size").fit for each in (None, "auto")]
    assert fits[0] == fits[1]


@exhaustive
@pytest.mark.parametrize(
    "layout", [{"pp": 2}, {"fsdp": 2}, {"tp": 2}, {"zero": 3, "world_size": 2}, {"dpo": True}], ids=str
)
def test_in_any_layout_the_peak_rises_by_no_more_than_the_budget(layout):
    budget, job = 1_500_000, {"device": "a100", "dtype": "bfloat16", "recompute": "full", **layout}
    before, after = priced(**job), priced(**job, activation_budget=budget)
    assert after.kept["bytes"] > 0
    assert after.cost["matmul_flops"] < before.cost["matmul_flops"]
    for own, other in zip(before.stages, after.stages, strict=True):
        assert 0 <= other["peak_bytes"] - own["peak_bytes"] <= budget


def test_a_module_is_priced_with_its_own_budget():
    report = census(fused("llama", 2_800_000), device="cpu", seq_len=TOKENS, batch_size=2, remedy=False)
    assert report.settings["activation_budget"] == 2_800_000
    assert 0 < report.kept["whole_layers"] < 4


def test_a_trainers_job_is_told_how_to_launch():
    entry = {"flags": ["--recompute", "full", "--activation-budget", "auto"], "keys": {"gradient_checkpointing": True}}
    assert changes(entry) == ["gradient_checkpointing: true", "launch with hp-fuse --activation-budget auto"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"activation_budget": "20"}, "a size such as 20GiB, or auto"),
        ({"activation_budget": "auto", "plan": "none"}, "cannot go with --plan none"),
        ({"activation_budget": "auto", "offload": "activations"}, "not priced with offloaded"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(CensusError, match=message):
        priced(**options)


@exhaustive
def test_under_expert_parallelism_auto_leaves_the_margin_for_uneven_routing():
    job = {"device": "a100", "dtype": "bfloat16", "seq_len": 8192, "recompute": "full", "ep": 2, "world_size": 2}
    before = priced("qwen3_moe", **job)
    for factor in (2.2, 2.8, 3.4):
        memory = int(factor * (before.peak_bytes + before.imbalance_bytes))
        report = priced("qwen3_moe", **job, memory=memory, activation_budget="auto")
        assert report.verdict == "fits"
        assert report.kept["bytes"] > 0

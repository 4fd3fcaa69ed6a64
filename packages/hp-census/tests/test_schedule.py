"""The composed step against its oracle, the full trace, and against real runs in one process."""

import dataclasses

import pytest
import torch
from census_support import SMALL_MODELS, MainCopies, language_loss, real_model, real_peak_bytes, small_census
from hypothesis import given, settings
from hypothesis import strategies as st
from traced_fsdp import price_by_composing, price_by_full_trace, torch_can_shard

from hp_census._census import from_config
from hp_census._inputs.layout import Layout
from hp_census._run import Runner
from hp_census._schedule import compose
from hp_census._schedule.pipeline import order_of_passes

WIDE = {"hidden_size": 256, "head_dim": 64, "intermediate_size": 768}
MIXED = {"precision": "mixed", "dtype": "bfloat16"}


@pytest.mark.parametrize(
    ("model_type", "changes", "options"),
    [
        ("llama", {}, {}),
        ("llama", {"tie_word_embeddings": True, "vocab_size": 8192}, {"recompute": "selective"}),
        ("llama", WIDE, {"optimizer_kernel": "foreach", "amsgrad": True}),
        ("llama", WIDE, {"optimizer": "sgd", "momentum": True}),
        ("llama", WIDE, {"device": "cpu", "seq_len": 8}),
        ("llama", WIDE, {"fsdp": 4}),
        ("llama", WIDE, {"fsdp": 3, "device": "cpu", "recompute": "full", "recompute_layers": 2}),
        ("llama", WIDE, {"fsdp": 4, "world_size": 8, "reduce_dtype": "float32"}),
        ("llama", WIDE, {"fsdp": 8, "reshard_after_forward": False, **MIXED}),
        ("llama", {**WIDE, "vocab_size": 4096}, {"fsdp": 8, "fsdp_units": "embedding", **MIXED}),
        ("llama", {**WIDE, "vocab_size": 8192}, {"fsdp": 8, "fsdp_units": "embedding,head", "seq_len": 512, **MIXED}),
        ("llama", WIDE, {"fsdp": 4, "lora": 8}),
        ("qwen3_next", {}, {"fsdp": 2, "recompute": "full"}),
    ],
    ids=str,
)
def test_composing_gives_what_the_full_trace_does(model_type, changes, options):
    options = {"plan": "none", "seq_len": 64, "precision": "pure", **options}
    source, job = from_config(model_type, options, {**SMALL_MODELS[model_type], **changes}, False, print)
    if not torch_can_shard(job):
        pytest.skip("this torch's FSDP2 cannot run the job")
    traced, composed = (
        price_by_full_trace(source, job),
        price_by_composing(source, job),
    )
    assert composed.phase_peak_bytes == pytest.approx(traced.phase_peak_bytes, rel=0.01)
    assert composed.saved_bytes == traced.saved_bytes
    for key in ("parameter_bytes", "gradient_bytes", "optimizer_bytes"):
        assert getattr(composed, key) == pytest.approx(getattr(traced, key), rel=0.001)
    assert sum(composed.peak["bytes"].values()) == composed.peak_bytes == max(map(max, composed.timeline.values()))


@pytest.mark.parametrize("changes", [{}, WIDE, {"tie_word_embeddings": True, "vocab_size": 8192}], ids=str)
def test_accumulation_against_a_real_run(changes):
    model = real_model("llama", **changes)
    real = real_peak_bytes(model, *language_loss(model, 64), micro_batches=3)
    report = small_census("llama", changes, seq_len=64, global_batch=3)
    assert report.peak_bytes == report.accumulating_peak_bytes == pytest.approx(real, rel=0.02)


@pytest.mark.parametrize("micro_batches", [1, 2])
def test_master_weights_against_a_real_run(micro_batches):
    model = real_model("llama", torch.bfloat16)
    main = MainCopies(list(model.parameters()))
    real = real_peak_bytes(model, *language_loss(model, 32), [torch.optim.AdamW(main)], micro_batches)
    report = small_census("llama", seq_len=32, dtype="bf16", precision="master", global_batch=micro_batches)
    assert report.peak_bytes == pytest.approx(real, rel=0.02)
    per_parameter = [
        getattr(report, f"{name}_bytes") / report.parameters for name in ("parameter", "gradient", "optimizer")
    ]
    assert per_parameter == [2, 4, 12]


@pytest.mark.parametrize("recompute", ["none", "full"])
def test_mixed_precision_without_fsdp_against_real_autocast(recompute):
    model = real_model("llama")
    if recompute == "full":
        model.activation_checkpointing_enable({"use_reentrant": False})
    loss, inputs = language_loss(model, 64)
    real = real_peak_bytes(model, torch.autocast("cpu", torch.bfloat16)(loss), inputs)
    report = small_census("llama", seq_len=64, recompute=recompute, **MIXED)
    assert report.peak_bytes == pytest.approx(real, rel=0.02)
    assert report.parameter_bytes == 4 * report.parameters


@pytest.mark.parametrize(
    ("options", "make"),
    [
        ({"optimizer": "sgd", "momentum": True}, lambda weights: torch.optim.SGD(weights, momentum=0.9)),
        ({"amsgrad": True}, lambda weights: torch.optim.AdamW(weights, amsgrad=True)),
        ({"optimizer_kernel": "fused"}, lambda weights: torch.optim.AdamW(weights, fused=True)),
        ({"optimizer_kernel": "foreach"}, lambda weights: torch.optim.AdamW(weights, foreach=True)),
    ],
)
def test_optimizers_options_against_a_real_run(options, make):
    model = real_model("llama", **WIDE)
    real = real_peak_bytes(model, *language_loss(model, 8), [make(model.parameters())])
    assert small_census("llama", WIDE, seq_len=8, **options).peak_bytes == pytest.approx(real, rel=0.005)


def test_muon_keeps_one_moment_of_stacked_experts():
    report = small_census("qwen3_moe", seq_len=8, optimizer="muon")
    for_adamw = [w for name, w in real_model("qwen3_moe").named_parameters() if w.dim() < 2 or ".layers." not in name]
    assert report.optimizer_bytes == report.parameter_bytes + sum(weight.nbytes for weight in for_adamw)


@pytest.mark.parametrize("schedule", ["1f1b", "gpipe", "interleaved"])
def test_a_few_micro_batches_stand_for_a_long_step(schedule, monkeypatch):
    options = {"plan": "none", "seq_len": 64, "pp": 4, "fsdp": 2, "global_batch": 64, "pp_schedule": schedule}
    source, job = from_config("llama", options, {**SMALL_MODELS["llama"], "num_hidden_layers": 9}, False, print)
    short = Runner(source, print).price(job, "")
    monkeypatch.setattr(compose, "enough_micro_batches", lambda layout, rank, micro_batches: micro_batches)
    assert Runner(source, print).price(job, "").stages == short.stages
    alive = {"1f1b": [4, 3, 2, 1], "gpipe": [32] * 4, "interleaved": [5.5, 4.5, 3.5, 2.5]}
    assert [stage["micro_batches_alive"] for stage in short.stages] == alive[schedule]
    assert short.peak_bytes == max(stage["peak_bytes"] for stage in short.stages)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.integers(2, 6), st.integers(2, 3), st.integers(1, 4), st.data())
def test_the_interleaved_order_is_torchs(ranks, chunks, rounds, data):
    from torch.distributed.pipelining import ScheduleInterleaved1F1B

    rank, schedule = data.draw(st.integers(0, ranks - 1)), object.__new__(ScheduleInterleaved1F1B)
    vars(schedule).update(n_local_stages=chunks, pp_group_size=ranks, microbatches_per_round=ranks)
    schedule._n_microbatches = rounds * ranks
    actions = filter(None, schedule._calculate_single_rank_operations(rank))
    theirs = [
        ("forward" if each.computation_type.name == "FORWARD" else "backward", each.stage_index // ranks)
        for each in actions
    ]
    assert (
        order_of_passes(Layout(pp=ranks, pp_schedule="interleaved", pp_chunks=chunks), rank, rounds * ranks) == theirs
    )


def test_each_stage_holds_its_own_layers_and_the_ends_hold_a_copy_of_a_tied_head():
    changes = {"num_hidden_layers": 7, "tie_word_embeddings": True}
    whole = small_census("llama", changes, seq_len=16)
    report = small_census("llama", changes, seq_len=16, pp=3, pp_split="1,5")
    assert [stage["layers"] for stage in report.stages] == [[0], [1, 2, 3, 4], [5, 6]]
    assert sum(stage["parameter_bytes"] for stage in report.stages) == whole.parameter_bytes + 512 * 64 * 4
    assert report.parameters == whole.parameters
    for view in (str(report), report.to_html()):
        assert "1-4" in view
        assert "on stage " in view


@pytest.fixture(scope="module")
def priced():
    options = {"plan": "none", "seq_len": 2048, "fsdp": 4, "global_batch": 8, "optimizer_kernel": "fused"}
    options["precision"] = "pure"
    source, job = from_config(
        "llama", options, {**SMALL_MODELS["llama"], **WIDE, "num_hidden_layers": 12}, False, print
    )
    runner = Runner(source, print)
    return lambda **changes: runner.price(dataclasses.replace(job, **changes), "")


def test_offloading_moves_bytes_to_the_host(priced):
    base, moments, weights = priced(), priced(offload=("optimizer",)), priced(offload=("parameters",))
    assert (base.host_bytes, moments.host_bytes, moments.optimizer_bytes) == (0, base.optimizer_bytes, 0)
    assert base.peak_bytes - moments.peak_bytes == base.peak["bytes"]["optimizer_state"]
    assert weights.host_bytes == base.parameter_bytes + base.gradient_bytes + base.optimizer_bytes
    assert base.peak_bytes - weights.peak_bytes == pytest.approx(weights.host_bytes, rel=0.1)
    attention, everything = priced(offload=("attention",)), priced(offload=("activations",))
    assert 0 < attention.host_bytes < everything.host_bytes < base.saved_bytes
    assert everything.peak_bytes < attention.peak_bytes < base.peak_bytes
    # One layer's tensors are on their way while the next layer runs.
    assert base.peak_bytes - everything.peak_bytes <= everything.host_bytes * 11 / 12


def test_what_fsdp_keeps_between_micro_batches(priced):
    base = priced()
    whole = 4 * base.parameter_bytes
    # The last micro-batch frees each layer's sum after its backward, but that is past the peak.
    assert priced(grad_sync="last").peak_bytes - base.peak_bytes == pytest.approx(whole - base.gradient_bytes, rel=0.1)
    kept = priced(reshard_after_backward=False, reshard_after_forward=False)
    assert kept.peak["bytes"]["gathered_parameters"] == pytest.approx(whole, rel=0.01)
    assert priced(prefetch=3).peak_bytes - base.peak_bytes == pytest.approx(2 * whole / 12, rel=0.1)

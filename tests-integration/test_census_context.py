"""The census of a fused model under `--cp`, which traces `hp_modules.context_parallel` itself."""

import pytest
from census_support import real_model, small_census

import hp_census
import hp_modules
from hp_census._errors import LayoutError
from hp_census._trace.tracer import Tracer

JOB = {"plan": "fused", "seq_len": 256, "cp": 2}
UNSPLITTABLE = {"attention_dropout": 0.1}


@pytest.mark.parametrize(("scheme", "kind"), [("ulysses", "all_to_all"), ("gather", "all_gather")])
def test_our_attention_runs_and_its_exchanges_are_timed(scheme, kind):
    fast, slow = (
        small_census("llama", **JOB, cp_scheme=scheme, device="910b3", dtype="bf16", speed=speed, optimizer="none")
        for speed in ([], ["collective_us=100000"])
    )
    assert fast.unpriced == []
    assert "attention" in fast.backends
    # Ulysses sends a rank's q, k, v and result, and their gradients. Gathering takes all k and v in both passes.
    layers, head = 4, 128 * 16 * 2
    assert fast.cost["collective_bytes"][kind] == layers * 2 * head * (4 + 2 + 2 + 4 if scheme == "ulysses" else 2 * 4)
    assert slow.cost["step_seconds"] - fast.cost["step_seconds"] > layers * 8 * 0.1


def test_a_delta_nets_traffic_does_not_grow_with_the_length():
    changes = {"num_hidden_layers": 1, "layer_types": ["linear_attention"]}
    short, long = (small_census("qwen3_next", changes, **JOB | {"seq_len": length}) for length in (256, 512))
    assert short.cost["collective_bytes"] == long.cost["collective_bytes"]


@pytest.mark.parametrize(
    ("model_type", "scheme"),
    [("llama", "ulysses"), ("llama", "gather"), pytest.param("qwen3_next", "ulysses", marks=pytest.mark.exhaustive)],
)
def test_layers_are_replayed(model_type, scheme, monkeypatch):
    calls, compute, counts = [], Tracer._compute, []
    monkeypatch.setattr(Tracer, "_compute", lambda *arguments: calls.append(1) or compute(*arguments))
    for depth in (8, 16):
        calls.clear()
        small_census(model_type, {"num_hidden_layers": depth}, **JOB, cp_scheme=scheme, optimizer="none")
        counts.append(len(calls))
    assert counts[1] < 1.3 * counts[0]


def test_a_module_that_the_caller_fused_is_split_alike_and_left_whole():
    model = real_model("llama")
    hp_modules.fuse(model, quiet=True)
    report = hp_census.census(model, seq_len=256, cp=2, device="cpu", remedy=False)
    assert report.saved_bytes == small_census("llama", **JOB).saved_bytes
    assert model(model.dummy_inputs["input_ids"]).logits.isfinite().all()


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        (UNSPLITTABLE, {}, r"--cp 2: context parallelism cannot split model\.layers\.0\.self_attn .* dropout"),
        ({}, {"cp": 8}, "8 ranks do not divide its 4 heads"),
        ({}, {"cp": 4, "ulysses_degree": 2}, "takes no --ulysses-degree"),
        ({}, {"dense_mask": True}, "takes no --dense-mask"),
    ],
)
def test_what_hp_cannot_run_is_refused(changes, options, message):
    with pytest.raises(LayoutError, match=message):
        small_census("llama", changes, **JOB | options)


def test_a_search_never_offers_to_split_a_model_that_is_refused():
    job = {"plan": "fused", "seq_len": 64, "world_size": 2, "global_batch": 1, "fsdp": 1, "tp": 1, "memory": "1GiB"}
    offered = [
        {entry["layout"]["cp"] for entry in small_census("llama", changes, **job, search=True).tried}
        for changes in ({}, UNSPLITTABLE)
    ]
    assert offered == [{1, 2}, {1}]

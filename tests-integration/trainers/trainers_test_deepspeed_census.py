"""Run by `nox -s deepspeed`: the census of a DeepSpeed JSON against real DeepSpeed on two CPU ranks."""

import json

import census_support
import pytest
from trainer_support import CENSUS_PATHS, HERE, SIZES, assert_same_peak, run, torchrun

from hp_census import census

JOB = {"seq_len": 16, "global_batch": 2, "dtype": "bfloat16", "recompute": "none", "plan": "none", "lora": None}
JOB |= {"optimizer_kernel": "fused", "model": "llama"}
MODELS = {"llama": ("llama", {}), "tied": ("llama", {"tie_word_embeddings": True}), "experts": ("qwen3_moe", {})}
# The limits bear the ratio to this model that DeepSpeed's own bear to one of a few billion parameters.
BUCKET = {"reduce_bucket_size": 150_000}
LIMITS = {f"stage3_{key}": 300_000 for key in ("max_live_parameters", "max_reuse_distance")}
AUTO = dict.fromkeys(
    ("reduce_bucket_size", "stage3_prefetch_bucket_size", "stage3_param_persistence_threshold"), "auto"
)
STAGES = {1: BUCKET, 2: BUCKET, 3: AUTO | LIMITS | {"sub_group_size": 300_000}}
JOBS = {
    "weights": {},  # The update sets the peak.
    "activations": {"seq_len": 256, "global_batch": 4},
    "fused-recompute": {"seq_len": 256, "global_batch": 4, "plan": "fused", "recompute": "full"},
    "fused": {"seq_len": 256, "plan": "fused"},
    "fused-lora": {"seq_len": 256, "plan": "fused", "lora": 8},
    "tied": {"seq_len": 64, "model": "tied"},
    "experts": {"seq_len": 256, "model": "experts", "plan": "fused"},
    "lora": {"seq_len": 64, "lora": 8},
    "fp32-loop": {"dtype": "float32", "optimizer_kernel": "loop"},
}
CASES = {f"zero{n}-{name}": (STAGES[n] | {"stage": n}, JOB | job) for n in STAGES for name, job in JOBS.items()}
CASES |= {
    f"zero{n}-overlap": (STAGES[n] | {"stage": n, "overlap_comm": True}, JOB | JOBS["activations"]) for n in STAGES
}
# With these limits the whole model is one bucket, and stays gathered from the forward to the backward.
CASES |= {f"zero{n}-one-bucket": ({"stage": n, "reduce_bucket_size": 2_000_000}, JOB) for n in (2, 3)}
TRAFFIC = {f"zero{n}-traffic": (STAGES[n] | {"stage": n}, JOB | {"global_batch": 4}) for n in STAGES}
TRAFFIC["zero3-recompute-traffic"] = (STAGES[3] | {"stage": 3}, JOB | {"recompute": "full"})
TRAFFIC["zero3-default-traffic"] = ({"stage": 3, "reduce_bucket_size": 2_000_000}, JOB)


def train(folder, cases):
    """Each case's records, one for each rank."""
    for name, (model_type, changes) in MODELS.items():
        census_support.real_model(model_type, **SIZES, **changes).save_pretrained(folder / name)
    auto = dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"), "auto")
    for name, (zero, _) in cases.items():
        config = {"zero_optimization": zero, "bf16": {"enabled": "auto"}, **auto}
        (folder / f"{name}.json").write_text(json.dumps(config))
    (folder / "cases.json").write_text(json.dumps({name: job for name, (_, job) in cases.items()}))
    command = torchrun(str(HERE / "deepspeed_peaks.py"))
    ranks = run(command, folder, "probe", CENSUS_PATHS, DS_ACCELERATOR="cpu", PROBE_PEAKS="1").ranks
    return dict(zip(cases, zip(*ranks, strict=True), strict=True))


def price(folder, name, job):
    return census(
        deepspeed=folder / f"{name}.json", world_size=2, device="cpu", **job | {"model": folder / job["model"]}
    )


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    folder = tmp_path_factory.mktemp("zero")
    return folder, train(folder, CASES)


@pytest.mark.parametrize("name", CASES)
def test_the_peak_is_within_5_percent(measured, name):
    folder, records = measured
    assert_same_peak(price(folder, name, CASES[name][1]), records[name], name)


def test_the_bytes_of_each_kind_of_collective_are_the_same(tmp_path):
    train(tmp_path, TRAFFIC)
    ours = {name: price(tmp_path, name, job).cost["collective_bytes"] for name, (_, job) in TRAFFIC.items()}
    real = {name: json.loads((tmp_path / f"{name}.sent").read_text()) for name in TRAFFIC}
    for name in TRAFFIC:  # DeepSpeed also sums a few numbers, such as the gradients' norm.
        for kind in ours[name].keys() | real[name].keys():
            assert ours[name].get(kind, 0) == pytest.approx(real[name].get(kind, 0), abs=64), (name, kind)

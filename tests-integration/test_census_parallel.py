"""The census of one rank against two real ranks on gloo."""

import json
import os
import subprocess
import sys

import census_ranks
import census_support
import pytest
import yaml
from census_support import SMALL_MODELS

from hp_census import census

WIDE = {"hidden_size": 256, "head_dim": 64, "intermediate_size": 768}  # so that the weights matter
CASES = {
    "fsdp": {"model_type": "llama", "changes": {}, "degree": "fsdp"},
    "fsdp wide": {"model_type": "llama", "changes": WIDE, "degree": "fsdp"},
    "fsdp fused recompute": {
        "model_type": "llama",
        "changes": WIDE,
        "degree": "fsdp",
        "plan": "fused",
        "recompute": "full",
    },
    "fsdp mixed precision": {"model_type": "llama", "changes": WIDE, "degree": "fsdp", "mixed": True},
    "fsdp experts": {"model_type": "qwen3_moe", "changes": {}, "degree": "fsdp", "plan": "fused"},
    "tp": {"model_type": "llama", "changes": {}, "degree": "tp"},
    "tp wide": {"model_type": "llama", "changes": WIDE, "degree": "tp"},
    "tp fused": {"model_type": "llama", "changes": {}, "degree": "tp", "plan": "fused"},
}


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    path = os.pathsep.join(filter(None, [os.path.dirname(census_support.__file__), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": path}
    if sys.platform == "linux":
        environment["GLOO_SOCKET_IFNAME"] = "lo"
    command = [sys.executable, census_ranks.__file__]
    ranks = [subprocess.Popen([*command, str(rank), folder, json.dumps(CASES)], env=environment) for rank in (0, 1)]
    try:
        assert [rank.wait(timeout=600) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return json.loads((folder / "0.json").read_text())


@pytest.mark.parametrize("name", CASES)
def test_a_rank_peaks_within_3_percent_of_a_real_one(name, real, tmp_path):
    case = CASES[name]
    train = {
        "model": {"pretrained_model_name_or_path": case["model_type"], "torch_dtype": "float32"},
        "fsdp_config": {"mix_precision": {"param_dtype": "bf16", "reduce_dtype": "fp32"} if "mixed" in case else {}},
    }
    (tmp_path / "train.yaml").write_text(yaml.safe_dump(train))
    report = census(
        tmp_path / "train.yaml",
        set=SMALL_MODELS[case["model_type"]] | case["changes"],
        seq_len=census_ranks.SEQ_LEN,
        device="cpu",
        plan=case.get("plan", "none"),
        recompute=case.get("recompute"),
        **{case["degree"]: 2},
    )
    assert report.parameter_bytes == real[name]["parameter_bytes"]
    assert report.peak_bytes == pytest.approx(real[name]["peak_bytes"], rel=0.03)

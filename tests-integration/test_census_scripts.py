"""Shell scripts whose census needs hp-modules or accelerate."""

import pytest
from transformers import LlamaConfig

from hp_census import CensusError, census

SWIFT = "swift sft --model model --dataset chat.jsonl --max_length 2"
FACTORY = "model_name_or_path: model\ndataset: chat\nbf16: true\ncutoff_len: 16\n"


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_hidden_layers": 4}
    LlamaConfig(vocab_size=512, dtype="bfloat16", **sizes).save_pretrained("model")
    (tmp_path / "job.yaml").write_text(FACTORY)

    def write(text):
        (tmp_path / "train.sh").write_text(text)
        return "train.sh"

    return write


def test_hp_fuse_and_its_options_stand_for_flags(script):
    report = census(script("hp-fuse --backend torch --activation-budget 1GiB llamafactory-cli train job.yaml"))
    twin = census("job.yaml", plan="fused", backend="torch", activation_budget="1GiB")
    assert report.to_dict() == twin.to_dict()


def test_what_hp_fuse_skips_is_listed(script):
    assert list(census(script(f"hp-fuse --skip '*.mlp' {SWIFT}")).unpriced) == ["hp-fuse --skip '*.mlp'"]


def test_our_example_is_fused_by_default(script):
    assert census(script("python docs/examples/fsdp2.py --model model")).settings["plan"] == "fused"


def test_a_script_that_spreads_its_model_is_offered_only_what_goes_with_that(script):
    path = script(f"CUDA_VISIBLE_DEVICES=0,1 {SWIFT} --tuner_type full")
    text = " ".join(str(census(path, device="cpu", memory="8KiB", remedy=False)).split())
    with pytest.raises(CensusError, match="raise --device-map"):
        census(path, memory="8KiB", fit="devices")
    assert "a larger --device-map" in text
    assert not [flag for flag in ("--fsdp", "--zero", "--offload") if flag in text]

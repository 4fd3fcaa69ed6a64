"""The plan `vendor`. The ms-swift session holds it to that trainer's own patches."""

import pytest
from census_support import small_census

from hp_census import CensusError

ON_NPU = {"device": "910b3", "dtype": "bfloat16", "seq_len": 256}
DENSE = {"npu_rms_norm", "npu_rotary_mul", "npu_swiglu"}


@pytest.mark.parametrize(
    ("model_type", "options", "kernels"),
    [
        ("llama", {"precision": "mixed"}, DENSE),
        ("llama", {"tp": 2, "sequence_parallel": True}, DENSE),
        ("llama", {"lora": 8, "fsdp": 2}, DENSE),
        ("qwen3_moe", {"ep": 2, "precision": "mixed"}, {"npu_rms_norm", "npu_rotary_mul", "npu_grouped_matmul"}),
        ("qwen3_next", {"precision": "pure"}, DENSE | {"npu_grouped_matmul"}),
    ],
)
def test_the_patches_save_less_than_stock_and_are_faster(model_type, options, kernels):
    report = small_census(model_type, plan="vendor", compare=True, **ON_NPU, **options)
    assert set(report.replaced) == kernels
    assert report.vendor is None
    assert report.saved_bytes < report.stock.saved_bytes
    assert report.cost["step_seconds"] < report.stock.cost["step_seconds"]


def test_the_patches_need_an_npu():
    with pytest.raises(CensusError, match="--plan vendor runs on an NPU"):
        small_census("llama", plan="vendor", device="h100")

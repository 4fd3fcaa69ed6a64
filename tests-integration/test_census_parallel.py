"""The census of one rank against two real ranks on gloo. `nox -s census-ranks` has more cases, and four ranks."""

import pytest
from census_cases import MASTER, MIXED, WIDE, WIDE_EXPERTS, assert_as_real, case, run_ranks

CASES = {
    "fsdp": case("llama", fsdp=2),
    "fsdp fused recompute": case("llama", WIDE, fsdp=2, plan="fused", recompute="full"),
    "fsdp mixed precision": case("llama", WIDE, fsdp=2, **MIXED),
    "fsdp master weights": case("llama", WIDE, fsdp=2, **MASTER),
    "fsdp accumulation": case("llama", WIDE, fsdp=2, global_batch=4),
    "fsdp experts": case("qwen3_moe", fsdp=2, plan="fused"),
    "tp": case("llama", WIDE, tp=2),
    "tp fused": case("llama", tp=2, plan="fused"),
    "ep": case("qwen3_moe", WIDE_EXPERTS, ep=2),
    "cp ulysses": case("llama", cp=2, seq_len=512),
    "cp gather": case("llama", cp=2, cp_scheme="gather", seq_len=512),
    "pp 1f1b": case("llama", pp=2, global_batch=4),
}


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    return run_ranks(2, CASES, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("name", CASES)
def test_a_rank_peaks_within_3_percent_of_a_real_one_and_sends_the_same_bytes(name, real):
    assert_as_real(real[name], **CASES[name])

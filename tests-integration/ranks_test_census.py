"""The census against two and four real ranks on gloo. These take minutes: `nox -s census-ranks` runs them."""

import functools

import pytest
from census_cases import MASTER, MIXED, WIDE, WIDE_EXPERTS, assert_as_real, case, run_ranks

CASES = {
    2: {
        "fsdp wide": case("llama", WIDE, fsdp=2),
        "master weights, accumulating": case("llama", WIDE, fsdp=2, global_batch=4, **MASTER),
        "mixed precision, accumulating": case("llama", WIDE, fsdp=2, global_batch=6, recompute="full", **MIXED),
        "tp": case("llama", tp=2),
        "tp lora": case("llama", WIDE, tp=2, lora=8),
        "sequence parallel": case("llama", tp=2, sequence_parallel=True, regather=False),
        "loss parallel": case("llama", {"vocab_size": 4096}, tp=2, loss_parallel=True),
        "ep narrow": case("qwen3_moe", ep=2, seq_len=512),
        "ep recompute": case("qwen3_moe", WIDE_EXPERTS, ep=2, recompute="full", global_batch=4),
        "ep fused": case("qwen3_moe", WIDE_EXPERTS, ep=2, plan="fused"),
        "ep fsdp": case("qwen3_moe", WIDE_EXPERTS, ep=2, fsdp=2),
        "cp fsdp": case("llama", WIDE, cp=2, fsdp=2, seq_len=512),
        "1f1b wide": case("llama", WIDE, pp=2, global_batch=6),
        "1f1b bf16": case("llama", pp=2, global_batch=4, dtype="bfloat16"),
        "1f1b recompute": case("llama", {"num_hidden_layers": 8}, pp=2, global_batch=4, recompute="full"),
        "gpipe": case("llama", pp=2, global_batch=4, pp_schedule="gpipe"),
        "interleaved": case("llama", {"num_hidden_layers": 8}, pp=2, global_batch=4, pp_schedule="interleaved"),
    },
    4: {
        "hsdp": case("llama", WIDE, fsdp=2),
        "hsdp accumulating": case("llama", WIDE, fsdp=2, global_batch=8, **MIXED),
        "ep fsdp": case("qwen3_moe", WIDE_EXPERTS, ep=2, fsdp=4),
        "ep fsdp narrow": case("qwen3_moe", ep=2, fsdp=4, seq_len=512),
        "ep fsdp recompute": case("qwen3_moe", WIDE_EXPERTS, ep=2, fsdp=4, recompute="full", **MIXED),
        "cp gather fsdp": case("llama", cp=4, fsdp=4, cp_scheme="gather", seq_len=1024),
        "tp fsdp accumulating": case("llama", WIDE, tp=2, fsdp=2, global_batch=4),
        "1f1b": case("llama", {"num_hidden_layers": 8}, pp=4, global_batch=8),
        "1f1b fsdp": case("llama", WIDE, pp=2, fsdp=2, global_batch=8),
        "1f1b fsdp mixed": case("llama", WIDE, pp=2, fsdp=2, global_batch=8, **MIXED),
    },
}


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    return functools.cache(lambda ranks: run_ranks(ranks, CASES[ranks], tmp_path_factory.mktemp("ranks")))


@pytest.mark.parametrize(("ranks", "name"), [(ranks, name) for ranks in CASES for name in CASES[ranks]])
def test_a_rank_peaks_within_3_percent_of_a_real_one_and_sends_the_same_bytes(ranks, name, real):
    assert_as_real(real(ranks)[name], **CASES[ranks][name])

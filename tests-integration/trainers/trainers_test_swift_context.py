"""Run by `nox -s ms-swift`: its own sequence parallelism on two CPU ranks."""

import pytest
import torch
import trainer_support as support
import yaml
from tiny_hybrid import save_tiny_hybrid
from trainer_support import SUMS, assert_same_logs, run, save_tiny_model, stock_and_fused, torchrun, write_lines
from trainers_test_swift import JOB

from hp_census import census

SPLIT = {"sequence_parallel_size": 2, "attn_impl": "sdpa", "ddp_backend": "gloo", "tuner_type": "full", "max_steps": 3}


def command_for(folder, **job):
    write_lines(folder / "sums.jsonl", [{"query": question, "response": answer} for question, answer, _ in SUMS])
    flags = [f"--{name}={value}" for name, value in (JOB | SPLIT | job).items()]
    return torchrun("-m", "swift.cli.sft", *flags)


def test_the_layers_and_the_loss_are_fused_and_train_as_stock(tmp_path):
    save_tiny_model(tmp_path / "model")
    stock, fused = stock_and_fused(command_for(tmp_path, per_device_train_batch_size=2), tmp_path)
    assert "is left alone" not in fused.reported
    assert "the trainer reads the logits" not in fused.reported
    assert len(fused.ranks) == 2
    assert_same_logs(stock.ranks[0][0], fused.ranks[0][0], "token_acc")
    for (record,) in fused.ranks:
        assert record["operators"]["linear_log_probs_backward"] == 1
        assert all(record["operators"][f"{name}_backward"] for name in ("rms_norm", "silu_mul"))


def test_a_delta_net_that_ms_swift_does_not_split_is_refused(tmp_path):
    save_tiny_hybrid(tmp_path / "model")
    with pytest.raises(AssertionError, match="ms-swift's sequence_parallel_size gives it only this rank's part"):
        run(["hp-fuse", *command_for(tmp_path, model_type="qwen3_next")], tmp_path, "fused")


def test_the_census_gives_the_peak_of_a_loss_in_chunks(tmp_path):
    save_tiny_model(tmp_path / "model", torch.bfloat16, support.SIZES["vocab_size"], **support.SIZES)
    write_lines(tmp_path / "sums.jsonl", [{"query": query, "response": text} for query, text, _ in support.LONG_SUMS])
    job = JOB | SPLIT | {"tuner_type": "lora", "torch_dtype": "bfloat16", "max_steps": 4}
    job |= {"max_length": 512, "truncation_strategy": "left"}
    variables = {"CELOSS_PARALLEL_SIZE": "32"}
    command = torchrun("-m", "swift.cli.sft", *(f"--{name}={value}" for name, value in job.items()))
    real = run(command, tmp_path, "probe", PROBE_PEAKS="1", **variables)
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(job | {"ENV": variables}))
    report = census(tmp_path / "job.yaml", device="cpu", world_size=2)
    support.assert_same_peak(report, [records[0] for records in real.ranks], "a split sequence's loss in chunks")

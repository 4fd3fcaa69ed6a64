"""Run by `nox -s ms-swift`: its own sequence parallelism on two CPU ranks."""

import pytest
from tiny_hybrid import save_tiny_hybrid
from trainer_support import SUMS, assert_same_logs, run, save_tiny_model, stock_and_fused, torchrun, write_lines
from trainers_test_swift import JOB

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

"""Run by `nox -s deepspeed`."""

from tiny_hybrid import save_tiny_hybrid
from trainer_support import HERE, run, torchrun


def test_a_fused_delta_net_refuses_its_part_of_a_row_on_both_ranks(tmp_path):
    save_tiny_hybrid(tmp_path / "model")
    job = run(["hp-fuse", *torchrun(str(HERE / "deepspeed_ulysses.py"))], tmp_path, "fused", DS_ACCELERATOR="cpu")
    assert job.reported.count("DeepSpeed's Ulysses gives it only this rank's part of each row") == 2

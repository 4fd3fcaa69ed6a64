"""Launching the job that `--write` made, with the command that the census printed."""

import contextlib
import os

import torch
import trainer_support as support

from hp_census import census

JOB = {"device": "cpu", "world_size": 2, "seq_len": 256, "global_batch": 4}
BRIEF = "max_steps: 4\nsave_strategy: 'no'\nreport_to: none\n"
SHARDED = {"PROBE_FSDP": "1"}


def assert_launches_as_priced(folder, trainer, name, data, more="", variables=None, **options):
    """`data` is what the user fills in, and `more` what they add. Returns the census's report."""
    support.save_tiny_model(folder / "model", torch.bfloat16, support.SIZES["vocab_size"], **support.SIZES)
    with in_folder(folder):
        report = census("model", trainer=trainer, write=name, **JOB | options)
        assert (folder / name).read_text().count("FILL_IN") == 1
        text = (folder / name).read_text().replace("FILL_IN", data) + more
        # With this key, accelerate would pass DeepSpeed over.
        (folder / name).write_text(text.replace("use_cpu: true\n", "") if options.get("zero") else text)
        again = census(name)
    assert again.peak_bytes == report.written["peak_bytes"]
    paths, command = (support.HERE, *support.CENSUS_PATHS), ["bash", "-c", report.written["command"]]
    real = support.run(command, folder, "probe", paths, PROBE_PEAKS="1", DS_ACCELERATOR="cpu", **variables or {})
    assert len(real.ranks) == 2
    support.assert_same_peak(again, [records[0] for records in real.ranks], f"{report.written['command']} {options}")
    return report


@contextlib.contextmanager
def in_folder(folder):
    before = os.getcwd()
    os.chdir(folder)
    try:
        yield
    finally:
        os.chdir(before)

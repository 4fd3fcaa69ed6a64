"""python -m tools.bench.first_step: what the self-check adds to a process's first step once its verdicts are on disk.

The step is `host_time`'s, with every launch skipped, so no device's work or compiling makes the share look small.
"""

import argparse
import itertools
import multiprocessing
import statistics
import tempfile
import time
from typing import Any
from unittest import mock

import torch

from hp_ops._core import operator
from hp_ops._self_check import fingerprint
from hp_ops._self_check.verdicts import self_check_fault
from tools.bench import host_time

MODELS = {
    "toy": {},
    "SmolLM2-135M's sizes": {
        "num_hidden_layers": 30, "hidden_size": 576, "intermediate_size": 1536, "vocab_size": 49152,
        "num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 64,
    },
}  # fmt: skip


def _first_step(model: str, path: str, verdict_folder: str) -> tuple[float, float]:
    """Seconds of this thread's CPU time: in the self-check, and in the rest of the step."""
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    step, checking, version = host_time.training_step(path, **MODELS[model]), [], fingerprint._version

    def timed(*arguments: Any) -> str | None:
        start = time.thread_time()
        fault = self_check_fault(*arguments)
        checking.append(time.thread_time() - start)
        return fault

    with (
        host_time.launches_skipped(verdict_folder),
        host_time.on_path(path),
        mock.patch.object(operator, "self_check_fault", timed),
        # The verdicts of a library that is not installed would not be stored.
        mock.patch.object(fingerprint, "_version", lambda name: version(name) or "idle"),
    ):
        start = time.thread_time()
        step()
        return sum(checking), time.thread_time() - start - sum(checking)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.bench.first_step", description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="fresh processes for each path (default: %(default)s)")
    rounds = parser.parse_args().rounds
    if rounds < 1:
        parser.error("--rounds must be at least 1")
    print("| Model | Path | Self-check, ms | Rest of the first step, ms | Added |\n|---|---|--:|--:|--:|")
    for model, path in itertools.product(MODELS, host_time.PATHS):
        with (
            tempfile.TemporaryDirectory() as folder,
            multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool,
        ):
            _, *warm = [pool.apply(_first_step, (model, path, folder)) for _ in range(rounds + 1)]
        checking, rest = (1000 * statistics.median(times) for times in zip(*warm, strict=True))
        added = statistics.median(checking / rest for checking, rest in warm)
        print(f"| {model} | {path} | {checking:.1f} | {rest:.0f} | {added:.1%} |", flush=True)


if __name__ == "__main__":
    main()

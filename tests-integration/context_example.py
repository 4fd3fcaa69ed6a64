"""docs/examples/fsdp2.py on the ranks of `context_ranks`, and what its runs are held to."""

import contextlib
import functools
import io
import itertools
import json
import os
import re
import runpy
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from census_ranks import let_gloo_finish_first
from census_support import real_model, storage_bytes
from context_ranks import succeeded
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.profiler import ProfilerActivity, profile

from hp_census._cli import main as census_command

EXAMPLE = Path(__file__).parents[1] / "docs" / "examples" / "fsdp2.py"
TEXT = "".join(f"Row {number} holds {number**3}. " for number in range(250))
LR = 1e-3
# The census prices balanced routing, which is certain only if each token takes every expert.
BALANCED = {"num_experts_per_tok": 4}


class Run(NamedTuple):
    losses: list  # Only the first rank prints them.
    peak_bytes: int | None


def saved_model(folder, model_type, **changes):
    torch.manual_seed(0)
    model = real_model(model_type, **changes)
    for name, table in model.named_buffers():
        if name.endswith("tid2eid"):  # A new hash router names one expert for all routes, so its gradient is noise.
            table.copy_(torch.rand(table.shape).argsort())
    model.save_pretrained(folder)
    transformers.ByT5Tokenizer().save_pretrained(folder)
    (folder / "text").write_text(TEXT)
    return folder


def example(model, flags, *, measures=False):
    """A job for `on_ranks`."""
    arguments = [f"--model={model}", f"--text={model / 'text'}", f"--lr={LR}", *flags.split()]
    return functools.partial(_run, arguments, measures)


def _run(arguments, measures, group):
    rank, meter, printed = group.rank(), _Meter(), io.StringIO()
    let_gloo_finish_first(rank)
    with (
        mock.patch.dict(os.environ, RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(group.size())),
        mock.patch.multiple(dist, init_process_group=mock.DEFAULT, destroy_process_group=mock.DEFAULT),
        mock.patch.object(sys, "argv", [str(EXAMPLE), *arguments]),
        meter.watching() if measures else contextlib.nullcontext(),
        contextlib.redirect_stdout(printed),
    ):
        runpy.run_path(str(EXAMPLE), run_name="__main__")
    losses = [float(loss) for loss in re.findall(r"step \d+: loss (\S+)", printed.getvalue())]
    # Gloo's own thread may be late to let go of a buffer, so a step can only seem larger than it is.
    return Run(losses, min(meter.peaks, default=None))


class _Meter:
    """The allocator's peak from each `zero_grad` to the next, on top of the weights and the optimizer's state."""

    def __init__(self):
        self.peaks, self._recording = [], None

    @contextlib.contextmanager
    def watching(self):
        zero_grad = torch.optim.AdamW.zero_grad

        def between_steps(optimizer):
            zero_grad(optimizer)
            if self._recording is not None:
                weights = [weight for group in optimizer.param_groups for weight in group["params"]]
                state = [tensor for entry in optimizer.state.values() for tensor in entry.values()]
                self.peaks.append(storage_bytes([*weights, *state]) + self._stop())
            self._recording = profile(activities=[ProfilerActivity.CPU], profile_memory=True)
            self._recording.start()

        try:
            with mock.patch.object(torch.optim.AdamW, "zero_grad", between_steps):
                yield
        finally:
            if self._recording is not None:
                self._stop()

    def _stop(self):
        self._recording.stop()
        events = [each for each in self._recording.profiler.kineto_results.events() if each.name() == "[memory]"]
        events.sort(key=lambda each: each.start_ns())
        return max(itertools.accumulate((each.nbytes() for each in events), initial=0))


def census_json(model, flags):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        census_command([str(model), "--device=cpu", "--dtype=float32", "--no-remedy", "--json", *flags.split()])
    return json.loads(printed.getvalue())


def assert_peak_as_priced(runs, model, flags):
    real, priced = max(run.peak_bytes for run in succeeded(runs)), census_json(model, flags)["peak_bytes"]
    print(f"{flags}: the census is {priced / real - 1:+.2%} from {real:,} bytes")
    assert priced == pytest.approx(real, rel=0.03)


def read_checkpoint(folder):
    dcp_to_torch_save(folder, folder / "whole.pt")
    return torch.load(folder / "whole.pt")


def assert_follows_stock(losses, checkpoint, model, seq_len, rows):
    """AdamW hides a gradient's scale from the weights, so this compares its first moments."""
    stock = transformers.AutoModelForCausalLM.from_pretrained(model).train()
    optimizer, expected = torch.optim.AdamW(stock.parameters(), LR), []
    samples = torch.tensor(transformers.ByT5Tokenizer()(TEXT).input_ids).unfold(0, seq_len, seq_len)
    for step in range(len(losses)):
        batch = samples[torch.arange(step * rows, (step + 1) * rows) % len(samples)]
        loss = stock(batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        expected.append(loss.item())
    assert losses == pytest.approx(expected, abs=2e-4)
    saved = read_checkpoint(checkpoint)
    assert saved["steps"] == len(losses)
    moments = {
        name: optimizer.state[each]["exp_avg"] for name, each in stock.named_parameters() if each in optimizer.state
    }
    assert saved["optimizer"].keys() == moments.keys()
    for name, moment in moments.items():
        assert (saved["optimizer"][name]["exp_avg"] - moment).norm() <= 0.01 * moment.norm(), name

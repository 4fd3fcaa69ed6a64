"""The report of a job that is fused as it loads. Rank 0 prints each thing once, to standard error."""

import os
import sys

import torch.distributed as dist
from torch import nn

from hp_modules._report import Report, backend_lines, printable

# What torchrun, DeepSpeed, Accelerate, Slurm and MPI set before there is a process group.
_RANK_VARIABLES = ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "LOCAL_RANK")


class Journal:
    def __init__(self) -> None:
        self._has_report = False
        self._said: set[str] = set()

    def fused(self, model: nn.Module, report: Report) -> None:
        """The first model gets the whole report. A reference or reward model gets one line, and whatever is new."""
        name = type(model).__name__
        if self._has_report:
            partly = f"{len(report.partly)} partly fused, " if report.partly else ""
            _print(f"hp-fuse: {name} too: {len(report.replaced)} replaced, {partly}{len(report.skipped)} left alone")
            for text in (*(f"left alone: {reason}" for reason in report.skipped.values()), *report.notes):
                self.note(text)
            return
        _print(f"hp-fuse: {name}", *str(report).splitlines())
        self._has_report = bool(report.replaced or report.partly)
        self._said |= {*(f"left alone: {reason}" for reason in report.skipped.values()), *report.notes}

    def ran(self, report: Report) -> None:
        """A later model's back ends are printed only if one of them is new."""
        pairs = {f"{operator}={name}" for operator, names in report.backends.items() for name in names}
        if not pairs <= self._said:
            self._said |= pairs
            _print("hp-fuse: after the first step", *backend_lines(report.backends))

    def note(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            _print(f"hp-fuse: {text}")


def _print(*lines: str) -> None:
    if _is_rank_0():
        print(printable(lines), file=sys.stderr, flush=True)


def _is_rank_0() -> bool:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank() == 0
    return next((os.environ[name] for name in _RANK_VARIABLES if name in os.environ), "0") in ("0", "-1")

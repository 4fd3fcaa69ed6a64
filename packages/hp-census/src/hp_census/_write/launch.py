"""The parts of a command that launches a job."""

import os
import re
import shlex
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from hp_census._inputs.job import STOCK, VENDOR, Job

FUSING = ("plan", "backend", "activation_budget")


class Verbatim(str):
    """Shell text that is not to be quoted."""


NODE_RANK, MASTER_ADDR = Verbatim('"${NODE_RANK:?}"'), Verbatim('"${MASTER_ADDR:?}"')
MASTER_PORT = Verbatim('"${MASTER_PORT:-29500}"')


class Nodes(NamedTuple):
    number: int
    ranks_each: int
    size: int  # The devices that each has.

    @classmethod
    def of(cls, ranks: int, job: Job) -> "Nodes":
        """As few as hold the ranks in equal shares."""
        size = job.speeds.node_size
        if job.node_size is None or job.node_size > 16:
            size = job.device.per_server
        each = next(each for each in range(min(size, ranks), 0, -1) if ranks % each == 0)
        return cls(ranks // each, each, size)

    @property
    def ranks(self) -> int:
        return self.number * self.ranks_each

    def for_torchrun(self) -> dict[str, object]:
        others = {"nnodes": self.number, "node_rank": NODE_RANK, "master_addr": MASTER_ADDR, "master_port": MASTER_PORT}
        return {"nproc_per_node": self.ranks_each} | (others if self.number > 1 else {})

    def for_accelerate(self) -> dict[str, object]:
        others = {"num_machines": self.number, "machine_rank": NODE_RANK, "main_process_ip": MASTER_ADDR}
        ranks: dict[str, object] = {"num_processes": self.ranks}
        return ranks | (others | {"main_process_port": MASTER_PORT} if self.number > 1 else {})

    def as_variables(self) -> dict[str, object]:
        """As LLaMA-Factory and ms-swift take them."""
        return {name.upper(): value for name, value in self.for_torchrun().items()}


def holds_on_every_node(name: str, value: object) -> bool:
    """Whether a fixed value will do for a node's rank, or for the first node's address or port."""
    if value is None or name.lower().endswith("rank"):
        return False
    return not re.match(r"localhost|127\.|0\.0\.0\.0", str(value))


def quoted(word: object) -> str:
    return word if isinstance(word, Verbatim) else shlex.quote(str(word))


def joined(words: Iterable[object]) -> str:
    return " ".join(map(quoted, words))


def as_options(options: dict[str, object]) -> list[object]:
    return [word for name, value in options.items() for word in (f"--{name}", value)]


def as_assignments(variables: dict[str, object]) -> list[object]:
    return [Verbatim(f"{name}={quoted(value)}") for name, value in variables.items()]


def as_argument(path: Path) -> str:
    """A path that no program takes for an option."""
    return os.path.join(os.curdir, path) if str(path).startswith("-") else str(path)


def fusing_options(settings: Mapping[str, Any]) -> dict[str, object] | None:
    """The options of `hp-fuse` for the settings in `FUSING`, or None if the job runs without it."""
    plan, backend, budget = map(settings.get, FUSING)
    if plan is None or plan in (STOCK, VENDOR):
        return None
    options: dict[str, object] = {"plan": plan.path, "backend": backend != "auto" and backend}
    options["activation-budget"] = budget and size_text(budget)
    return {name: value for name, value in options.items() if value}


def size_text(size: int | str) -> str:
    """The exact size, in the largest unit that divides it."""
    if isinstance(size, str):
        return size
    units = ((30, "GiB"), (20, "MiB"), (10, "KiB"), (0, "B"))
    return next(f"{size >> power}{unit}" for power, unit in units if size % (1 << power) == 0)

"""The figures of a report, apart from the ways of showing them."""

import re
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, repr=False)
class Figures:
    """The fields of `Report`. They are the keys of the JSON form, which docs/census-reference.md describes."""

    model: str
    settings: dict[str, Any]
    parameters: int
    experts: int | None
    saved_bytes: int
    peak_bytes: int
    parameter_bytes: int
    gradient_bytes: int
    optimizer_bytes: int
    host_bytes: int
    capacity_bytes: int | None
    headroom_bytes: int | None
    reserve_bytes: list[int]
    fits: bool | None
    verdict: str
    unpriced: list[str]
    peak: dict[str, Any]
    phase_peak_bytes: dict[str, int]
    accumulating_peak_bytes: int
    stages: list[dict[str, Any]]
    saved_by_kind: dict[str, int]
    saved_by_module: dict[str, int]
    largest_tensors: list[dict[str, Any]]
    backends: dict[str, list[str]]
    replaced: dict[str, int]
    left_alone: dict[str, str]
    not_counted: list[str]
    notes: list[str]
    timeline: dict[str, list[int]]
    stock: Any = None  # Under --compare, the figures of the stock model.
    vendor: Any = None  # Under --compare on an NPU, those of the vendor plan.
    fit: dict[str, Any] | None = None
    cost: dict[str, Any] | None = None
    search: list[dict[str, Any]] | None = None
    tried: list[dict[str, Any]] | None = None
    remedy: dict[str, Any] | None = None
    kept: dict[str, int] | None = None  # Under --activation-budget.
    imbalance_bytes: int = 0
    written: dict[str, Any] | None = None  # Under --write.


def module_pattern(name: str) -> str:
    """A module's name with `*` for each index, as in `model.layers.*.mlp`."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name)

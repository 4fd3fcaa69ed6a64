"""What `check` found."""

import dataclasses
import math
import shlex
from dataclasses import dataclass, field
from typing import Any

from hp_modules._report import backend_lines, printable


@dataclass(frozen=True)
class Side:
    """One side's figures. Each is None if the step raised an error, or if it could not be measured."""

    loss: float | None = None
    step_seconds: float | None = None
    peak_bytes: int | None = None  # the weights, and the most that forward and backward add to them
    gradient_error: float | None = None  # of all gradients together, relative to the reference's


@dataclass
class CheckResult:
    """The verdict of `check`. Printing it gives the figures, and on a fault the switch that avoids it."""

    stock: Side = Side()
    fused: Side = Side()
    reference: str = ""  # the dtype of the stock step that both sides are compared with
    backends: dict[str, list[str]] = field(default_factory=dict)  # operator -> those that ran in the fused step
    problems: list[str] = field(default_factory=list)
    blame: list[str] = field(default_factory=list)  # such as "rms_norm=ascendc"
    switch: str | None = None  # a `backend` text with which the fused step was right
    skip: list[str] = field(
        default_factory=list
    )  # the factories without which it was right, if no back end is to blame
    notes: list[str] = field(default_factory=list)
    named_backends: bool = field(default=False, repr=False)  # A named back end comes before HP_OPS_BACKEND.

    @property
    def ok(self) -> bool:
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok

    def to_dict(self) -> dict[str, Any]:
        """Data for strict JSON, in which a figure that is not finite is None."""
        data = {"ok": self.ok, **dataclasses.asdict(self)}
        del data["named_backends"]
        for side in (data["stock"], data["fused"]):
            side.update({name: None for name, value in side.items() if value is not None and not math.isfinite(value)})
        return data

    def __str__(self) -> str:
        lines = ["ok: the fused step agrees with the stock step"] if self.ok else [f"NOT OK: {self.problems[0]}"]
        lines += [f"  {problem}" for problem in self.problems[1:]]
        lines.append(f"{'':5}{'loss':>12}{'step time':>14}{'peak':>14}  gradients' error against {self.reference}")
        for name, side in (("stock", self.stock), ("fused", self.fused)):
            lines.append(
                f"{name}{_shown(side.loss, '{:.5f}'):>12}{_shown(side.step_seconds, '{:,.1f} ms', 1000):>14}"
                f"{_shown(side.peak_bytes, '{:,.1f} MiB', 2**-20):>14}  {_shown(side.gradient_error, '{:.1e}')}"
            )
        lines += backend_lines(self.backends)
        lines += [f"Note: {note}" for note in self.notes]
        return printable(lines + self._advice())

    def _advice(self) -> list[str]:
        ways = []
        if self.switch is not None:
            ways = [
                f'hp_modules.fuse(model, "{self.switch}")',
                f"hp-fuse --backend {shlex.quote(self.switch)} COMMAND...",
            ]
            if not self.named_backends:
                ways.append(f"HP_OPS_BACKEND={shlex.quote(self.switch)}")
        if self.skip:
            backend = [] if self.switch is None else ["--backend", self.switch]
            flags = shlex.join([*backend, *(word for name in self.skip for word in ("--skip", name))])
            arguments = f'"{self.switch or "auto"}", skip={self.skip}'
            ways = [f"hp_modules.fuse(stock_model, {arguments})", f"hp-fuse {flags} COMMAND..."]
        lines = [f"To blame: {', '.join(self.blame)}"] if self.blame else []
        return [*lines, "The step is right with any one of these:", *(f"  {way}" for way in ways)] if ways else lines


def _shown(value: float | None, form: str, factor: float = 1) -> str:
    return "-" if value is None else form.format(value * factor)

"""A modelled time for counted launches: each takes as long as its FLOPs or its bytes need, whichever is longer."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from hp_census._cost.work import kernel_seconds
from hp_census._inputs.speeds import SPEEDS, Speed
from hp_census._trace.costs import Cost

# These two are assumptions, not measurements, and the same for every device.
LAUNCH_SECONDS, WAIT_SECONDS = Speed.launch_us * 1e-6, Speed.wait_us * 1e-6


@dataclass(frozen=True)
class Roofline:
    title: str
    speed: Speed  # A row of the census's table.

    def seconds(self, costs: Iterable[Cost], *, overheads: bool) -> float:
        """Without `overheads`, launches and waits themselves are free. All products get the same efficiency."""
        speed = replace(self.speed, attention_efficiency=self.speed.matmul_efficiency)
        speed = speed if overheads else replace(speed, launch_us=0, wait_us=0)
        return sum(kernel_seconds(speed, cost)[0] for cost in costs)


ROOFLINES = {"910b3": Roofline("910B3", SPEEDS["910b3"]), "cuda": Roofline("H100", SPEEDS["h100"])}

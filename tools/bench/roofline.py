"""A modelled time for counted launches: each takes as long as its FLOPs or its bytes need, whichever is longer."""

from collections.abc import Iterable
from dataclasses import dataclass

from hp_census._trace.costs import Cost

# These two are assumptions, not measurements, and the same for every device.
LAUNCH_SECONDS = 10e-6  # No launch takes less: the host cannot queue them faster.
WAIT_SECONDS = 100e-6  # After a wait, the device is idle for this long while its queue fills again.


@dataclass(frozen=True)
class Roofline:
    title: str
    bytes_per_second: float
    flops_per_second: dict[str, float]  # By the operands' precision.

    def seconds(self, costs: Iterable[Cost], *, overheads: bool) -> float:
        """Without `overheads`, launches and waits themselves are free."""
        launch, wait = (LAUNCH_SECONDS, WAIT_SECONDS) if overheads else (0.0, 0.0)
        return sum(wait if cost.is_wait else max(self._kernel_seconds(cost), launch) for cost in costs)

    def _kernel_seconds(self, cost: Cost) -> float:
        products = sum(flops / self.flops_per_second[precision] for precision, flops in cost.matmul_flops.items())
        return max(products, cost.bytes_moved / self.bytes_per_second)


ROOFLINES = {
    # Ascend/msmodeling, tensor_cast/device.py, A2_313T_64G: 1.6 TB/s, 294.9 TFLOPS in bf16 and 83 in fp32. That file
    # takes 60% of the bandwidth and 70% of the FLOPS to be within reach.
    "910b3": Roofline("910B3", 0.96e12, {"bfloat16": 206e12, "float16": 206e12, "float32": 58e12}),
    # NVIDIA's data sheet for the H100 SXM: 3.35 TB/s, 989 dense TFLOPS in bf16, half that in tf32, and 67 in fp32.
    # We assume that 85% of the bandwidth, two thirds of the tensor cores' rate and three quarters of fp32's is reached.
    "cuda": Roofline(
        "H100", 2.85e12, {"bfloat16": 650e12, "float16": 650e12, "tf32": 325e12, "tf32x3": 325e12 / 3, "float32": 50e12}
    ),
}

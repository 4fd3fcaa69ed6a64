"""How fast each chip and its links are. docs/census-reference.md gives the source of each figure."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass

from hp_census._errors import CensusError
from hp_census._inputs import parsing


@dataclass(frozen=True)
class Speed:
    """The fields are the keys of --speed. A bandwidth is one device's, in one direction, in GB/s."""

    tflops: float  # The peak of dense half-precision products.
    fp32_tflops: float
    memory_gbps: float
    node_size: int  # How many devices the fast links join.
    node_gbps: float
    network_gbps: float
    host_gbps: float
    full_mesh: bool = False  # Each peer in a node has a link of its own, so a smaller group gets less of `node_gbps`.

    # The shares of those peaks that are reached.
    matmul_efficiency: float = 0.7
    fp32_efficiency: float = 0.7
    attention_efficiency: float = 0.5  # For kernels that mix products with other arithmetic.
    memory_efficiency: float = 0.6
    link_efficiency: float = 0.7
    overlap: float = 0.7  # The share of a transfer that is hidden when kernels run beside it.

    # For hp-ops' Triton kernels on an Ascend A2 or A3. These are good to a factor of two.
    vector_step_us: float = 0.0011
    core_wait_us: float = 1.5
    copy_gbps: float = 2200  # Between the cores and global memory, whose cache serves much of it.

    launch_us: float = 10  # No launch takes less, because the host cannot queue them faster.
    wait_us: float = 100  # After the host has waited, the device is idle while its queue fills again.
    collective_us: float = 100  # The host's part in each collective, which no kernel hides.
    latency_us: float = 10  # Of each round of a collective.
    scale: float = 1  # Multiplies every time.

    @property
    def bytes_per_second(self) -> float:
        return self.memory_gbps * 1e9 * self.memory_efficiency

    def flops_per_second(self, precision: str) -> float:
        """`precision` is that of the operands: a dtype's name, or "tf32" or "tf32x3"."""
        if precision in ("float32", "float64"):
            return self.fp32_tflops * 1e12 * self.fp32_efficiency
        return self.tflops * 1e12 * self.matmul_efficiency / {"tf32": 2, "tf32x3": 6}.get(precision, 1)


_A2 = Speed(294.9, 83, 1600, node_size=8, node_gbps=196, network_gbps=25, host_gbps=32, full_mesh=True)
_GPU = dataclasses.replace(_A2, full_mesh=False, fp32_efficiency=0.75, memory_efficiency=0.85)
SPEEDS = {
    "910b2": dataclasses.replace(_A2, tflops=353.9, fp32_tflops=99.5),
    "910b3": _A2,
    "910b4": dataclasses.replace(_A2, tflops=245.8, fp32_tflops=75, memory_gbps=800, vector_step_us=0.0013),
    "910c": Speed(353.9, 99.5, 1600, node_size=768, node_gbps=196, network_gbps=24.5, host_gbps=32),
    "950": Speed(378, 189, 1400, 4, 159, 24, 64, full_mesh=True, matmul_efficiency=0.9, memory_efficiency=0.8),
    "a100": dataclasses.replace(_GPU, tflops=312, fp32_tflops=19.5, memory_gbps=2039, node_gbps=300),
    "h100": dataclasses.replace(
        _GPU,
        tflops=989,
        fp32_tflops=67,
        memory_gbps=3350,
        node_gbps=450,
        network_gbps=50,
        host_gbps=64,
        matmul_efficiency=0.66,
        attention_efficiency=0.35,
    ),
    "cpu": Speed(1, 1, 50, node_size=1 << 14, node_gbps=5, network_gbps=1, host_gbps=50),
}


def read_overrides(name: str, value: object) -> tuple[tuple[str, float], ...]:
    """Parse --speed: a dict, or texts such as `network_gbps=50`."""
    pairs = value.items() if isinstance(value, Mapping) else (item.partition("=")[::2] for item in parsing.items(value))
    keys = [field.name for field in dataclasses.fields(Speed) if field.name != "node_size"]
    overrides: dict[str, float] = {}
    for text, figure in pairs:
        key = parsing.choice(f"a key of {name}", str(text).replace("-", "_"), keys)
        if figure == "":
            raise CensusError(f"{name} takes KEY=VALUE, as in network_gbps=50, not {parsing.shown(text)}")
        if key == "full_mesh":
            overrides[key] = parsing.boolean(f"{name} {key}", figure)
            continue
        least = 0 if key == "overlap" or key.endswith("us") else 0.001
        most = 1 if key == "overlap" or key.endswith("efficiency") else 1_000_000
        overrides[key] = parsing.number(f"{name} {key}", figure, least=least, most=most)
    return tuple(overrides.items())

"""The devices that a job can be priced for. docs/census-accuracy.md gives the source of each figure."""

import os
from dataclasses import dataclass

from hp_census._inputs.speeds import SPEEDS, Speed

GIB = 1 << 30
_ALLOCATOR_STEP = 512
# What the caching allocator reserves beyond its tensors: the least and the most of the published jobs, in bytes and
# as a share of the peak. The smaller of the two bounds applies.
_RESERVE_BYTES, _RESERVE_SHARES = (0.6 * GIB, 8.76 * GIB), (0.01, 0.30)
# By the type of device: what the runtime keeps for itself, and what each communication group takes.
_RUNTIME = {"npu": 1.1 * GIB, "cuda": 0.5 * GIB}
_GROUP_BUFFERS = {"npu": 400 << 20, "cuda": 0}


@dataclass(frozen=True)
class Device:
    name: str
    type: str
    total: float | None  # The GiB that torch reports. None means this computer's memory.
    padding: int = 0  # The bytes that the allocator adds to a request before it rounds up.
    capacity_note: str | None = None

    @property
    def speed(self) -> Speed:
        return SPEEDS["h100" if self.name == "cuda" else self.name]

    @property
    def per_server(self) -> int:
        """The devices of a usual machine. Its fast links may join more or fewer."""
        return 16 if self.name == "910c" else 8

    def rounded(self, nbytes: int) -> int:
        """The bytes that the device's caching allocator takes for a request of `nbytes`."""
        if self.type == "cpu" or nbytes == 0:
            return nbytes
        return -(-(nbytes + self.padding) // _ALLOCATOR_STEP) * _ALLOCATOR_STEP

    def usable(self, process_groups: int) -> int | None:
        """The bytes that torch's allocator can get, or None if the operating system does not tell."""
        if self.total is not None:
            return int(self.total * GIB - _RUNTIME[self.type] - process_groups * _GROUP_BUFFERS[self.type])
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else None

    def reserve(self, peak: int) -> tuple[int, int]:
        """The least and the most that the allocator is expected to hold beyond a peak of tensors."""
        if self.type == "cpu":
            return 0, 0
        least, most = (min(cap, share * peak) for cap, share in zip(_RESERVE_BYTES, _RESERVE_SHARES, strict=True))
        return int(least), int(most)

    def safe_peak(self, capacity: int) -> int:
        """The highest peak that leaves room for the whole range of the allocator's reserve."""
        if self.type == "cpu":
            return capacity
        return int(max(capacity - _RESERVE_BYTES[1], capacity / (1 + _RESERVE_SHARES[1])))


DEVICES = {
    device.name: device
    for device in (
        Device("910b3", "npu", 60.96, padding=32),
        Device("910b2", "npu", 60.96, padding=32),
        Device("910b4", "npu", 29.50, padding=32),
        Device("910c", "npu", 61.27, padding=32, capacity_note="a rank on a 910C has one die, of 64 GB"),
        Device("950", "npu", 92.0, capacity_note="950 boards have 84 to 144 GB, and 96 GB is assumed"),
        Device("cuda", "cuda", 79.1, capacity_note="an H100 of 80 GB is assumed"),
        Device("h100", "cuda", 79.1),
        Device("a100", "cuda", 79.1, capacity_note="an A100 of 80 GB is assumed"),
        Device("cpu", "cpu", None, capacity_note="the capacity is this computer's memory"),
    )
}

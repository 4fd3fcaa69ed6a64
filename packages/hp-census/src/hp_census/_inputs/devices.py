"""The devices that a job can be priced for."""

import os
from dataclasses import dataclass

GIB = 1 << 30
_ALLOCATOR_STEP = 512


@dataclass(frozen=True)
class Device:
    name: str
    type: str
    capacity: int | None  # In bytes. None means this computer's memory.
    padding: int = 0  # The bytes that the allocator adds to a request before it rounds up.
    capacity_note: str | None = None

    def rounded(self, nbytes: int) -> int:
        """The bytes that the device's caching allocator takes for a request of `nbytes`."""
        if self.type == "cpu" or nbytes == 0:
            return nbytes
        return -(-(nbytes + self.padding) // _ALLOCATOR_STEP) * _ALLOCATOR_STEP

    def memory(self) -> int | None:
        """The device's memory in bytes, or None if the operating system does not tell."""
        if self.capacity is not None or not hasattr(os, "sysconf"):
            return self.capacity
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


DEVICES = {
    device.name: device
    for device in (
        Device("910b3", "npu", 64 * GIB, padding=32),
        Device("910b2", "npu", 64 * GIB, padding=32),
        Device("910b4", "npu", 32 * GIB, padding=32),
        Device("910c", "npu", 64 * GIB, padding=32, capacity_note="a rank on a 910C has one die, of 64 GiB"),
        Device("950", "npu", 96 * GIB, capacity_note="950 boards have 84 to 144 GiB, and 96 GiB is assumed"),
        Device("cuda", "cuda", 80 * GIB, capacity_note="a GPU of 80 GiB is assumed"),
        Device("cpu", "cpu", None, capacity_note="the capacity is this computer's memory"),
    )
}

"""What a device says of its memory."""

import os
import re
from pathlib import Path
from typing import Protocol

import torch

# The most that a caching allocator has reserved beyond its tensors in published jobs: in bytes, and as a share of the
# peak. The smaller applies. hp-census leaves the same room for its verdict Fits.
_RESERVE_BYTES, _RESERVE_SHARE = 8.76 * 2**30, 0.30
# A container's limit and its use, in version 2 and in version 1 of control groups.
_CONTAINER = (("memory.max", "memory.current"), ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes"))


class Memory(Protocol):
    def in_use(self) -> int: ...

    def peak(self) -> int: ...

    def reset_peak(self) -> None: ...

    def capacity(self) -> int:
        """The bytes that this process has or could get now."""


def memory_of(device: torch.device) -> Memory | None:
    """None if the device keeps no statistics."""
    if device.type == "cpu":
        return _Host() if os.path.exists("/proc/self/status") else None
    return _Accelerator(device) if hasattr(getattr(torch, device.type, None), "mem_get_info") else None


def safe_peak(memory: Memory) -> int:
    """The highest peak of tensors that leaves room for the allocator."""
    capacity = memory.capacity()
    return int(max(capacity - _RESERVE_BYTES, capacity / (1 + _RESERVE_SHARE)))


class _Accelerator:
    def __init__(self, device: torch.device) -> None:
        self._library, self._device = getattr(torch, device.type), device

    def in_use(self) -> int:
        return int(self._library.memory_allocated(self._device))

    def peak(self) -> int:
        return int(self._library.max_memory_allocated(self._device))

    def reset_peak(self) -> None:
        self._library.reset_peak_memory_stats(self._device)

    def capacity(self) -> int:
        free, total = self._library.mem_get_info(self._device)
        read_share = getattr(self._library, "get_per_process_memory_fraction", lambda device: 1.0)
        return int(min(free + self._library.memory_reserved(self._device), total * read_share(self._device)))


class _Host:
    """The process's resident memory on Linux."""

    def in_use(self) -> int:
        return _kernel_figure("/proc/self/status", "VmRSS")

    def peak(self) -> int:
        return _kernel_figure("/proc/self/status", "VmHWM") or self.capacity()  # Some sandboxes do not tell.

    def reset_peak(self) -> None:
        """The peak of the process's whole life stands in. It can only be too high."""

    def capacity(self) -> int:
        free = _kernel_figure("/proc/meminfo", "MemAvailable")
        for names in _CONTAINER:
            try:
                limit, used = (int(Path("/sys/fs/cgroup", name).read_text()) for name in names)
            except (OSError, ValueError):  # There is no such file, or the limit is "max".
                continue
            free = min(free, limit - used)
        return self.in_use() + free // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def _kernel_figure(file: str, name: str) -> int:
    match = re.search(rf"^{name}:\s*(\d+) kB", Path(file).read_text(errors="replace"), re.MULTILINE)
    return 0 if match is None else int(match[1]) * 1024

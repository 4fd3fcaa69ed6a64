"""Makes this process rank 0 of a fake process group, which sends nothing, for torch's FSDP2 and tensor parallelism."""

import contextlib
import math
import sys
from collections.abc import Iterator, Mapping

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from hp_census import _internals
from hp_census._errors import CensusError


@contextlib.contextmanager
def fake_ranks(axes: Mapping[str, int]) -> Iterator[DeviceMesh]:
    """Start the fake process group. Yields a device mesh with these axes, the outermost first."""
    if dist.is_initialized():
        raise CensusError("--fsdp and --tp need a process group of their own: take the census before starting yours")
    hook = sys.excepthook  # init_process_group replaces it, and destroy_process_group does not restore it.
    dist.init_process_group("fake", store=_internals.fake_store(), rank=0, world_size=math.prod(axes.values()))
    try:
        yield init_device_mesh("cpu", tuple(axes.values()), mesh_dim_names=tuple(axes))
    finally:
        dist.destroy_process_group()
        sys.excepthook = hook

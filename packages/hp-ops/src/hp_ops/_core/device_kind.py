"""The kind of device, for code outside the custom ops, which torch.compile traces."""

import torch

from hp_ops._core.operator import constant_when_compiled
from hp_ops._core.simulation import current_simulation


@constant_when_compiled
def device_kind(device: torch.device) -> str:
    """`device.type`, or that of the chip being simulated."""
    simulation = current_simulation()
    return device.type if simulation is None else simulation.chip.device_type

"""The device type under a simulation, in a form that torch.compile can trace. Use it outside the custom ops."""

import torch

from hp_ops._core.chips import detect_chip
from hp_ops._core.compiling import constant_when_compiled
from hp_ops._core.simulation import current_simulation


@constant_when_compiled
def device_kind(device: torch.device) -> str:
    """The device type of the chip that is being simulated, or else `device.type`."""
    simulation = current_simulation()
    return device.type if simulation is None else simulation.chip.device_type


@constant_when_compiled
def chip_generation(device: torch.device) -> str:
    simulation = current_simulation()
    return (detect_chip(device) if simulation is None else simulation.chip).generation

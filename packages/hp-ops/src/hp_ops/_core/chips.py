"""The hardware facts that tile sizes, grids and vendor limits depend on."""

import functools
from dataclasses import dataclass, replace

import torch

KIB = 1024


@dataclass(frozen=True)
class Chip:
    """A device, as far as the choice of a kernel and of its tiles depends on it."""

    name: str
    device_type: str
    generation: str  # "A2", "A3", "950" or "unknown" on Ascend, as Huawei's pages say; otherwise "gpu" or "host".
    vector_cores: int  # How many programs of a kernel without `tl.dot` run at once.
    cube_cores: int  # How many programs of a kernel with `tl.dot` run at once.
    buffer_bytes: int  # The on-chip memory of one program: Ascend's unified buffer, or a GPU's registers.
    tile_scale: float = 1.0  # `hp-ops tune` may have found that smaller tiles, or a GPU's larger ones, are faster.

    def __hash__(self) -> int:
        return hash(self.name)  # Every launch looks up its plan by chip, and this is quicker than hashing all fields.

    def is_ascend_other_than(self, *generations: str) -> bool:
        """Whether this is an NPU that belongs to none of these generations. An unknown NPU belongs to none."""
        return self.device_type == "npu" and self.generation not in generations


CHIPS = {
    chip.name: chip
    for chip in (
        Chip("910b2", "npu", "A2", 48, 24, 192 * KIB),
        Chip("910b3", "npu", "A2", 40, 20, 192 * KIB),
        Chip("910b4", "npu", "A2", 40, 20, 192 * KIB),
        # Core counts vary within these two families; a real device reports its own.
        Chip("910c", "npu", "A3", 48, 24, 192 * KIB),
        Chip("950", "npu", "950", 72, 36, 248 * KIB),
        Chip("cuda", "cuda", "gpu", 132 * 8, 132, 256 * KIB),
        # Triton's interpreter gets Ascend's tiles, but few cores, so that programs loop even on small test inputs.
        Chip("cpu", "cpu", "host", 4, 2, 192 * KIB),
    )
}


@functools.cache
def detect_chip(device: torch.device) -> Chip:
    if device.type == "npu":
        return ascend_chip(torch.get_device_module("npu").get_device_properties(device))
    if device.type == "cuda":
        units = torch.cuda.get_device_properties(device).multi_processor_count
        return replace(CHIPS["cuda"], vector_cores=8 * units, cube_cores=units)
    return replace(CHIPS["cpu"], device_type=device.type)


def ascend_chip(properties: object) -> Chip:
    """The chip that torch_npu's device properties describe. An unknown one gets the smallest tiles and grid."""
    name = str(getattr(properties, "name", "")).lower().removeprefix("ascend")
    family = "910c" if name.startswith("910_93") else "950" if name.startswith(("950", "910_95")) else name[:5]
    generation = "A2" if family == "910b1" else "unknown"  # The 910B1 is an A2, but is not in CHIPS.
    chip = CHIPS.get(family, replace(CHIPS["910b4"], name=name, generation=generation))
    # Older torch_npu releases do not report core counts.
    return replace(
        chip,
        vector_cores=getattr(properties, "vector_core_num", 0) or chip.vector_cores,
        cube_cores=getattr(properties, "cube_core_num", 0) or chip.cube_cores,
    )

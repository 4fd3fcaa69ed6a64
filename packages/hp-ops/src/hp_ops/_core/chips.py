"""The hardware facts that tile sizes, grids and vendor limits depend on."""

import functools
from dataclasses import dataclass, replace

import torch

KIB = 1024


@dataclass(frozen=True)
class Chip:
    name: str
    device_type: str
    generation: str  # on Ascend "A2", "A3" or "950", as Huawei's operator pages name them, or else "unknown"
    vector_cores: int  # programs that run at once, for a kernel without `tl.dot`
    cube_cores: int  # and for one with it
    buffer_bytes: int  # what one program may keep on chip: Ascend's unified buffer, a GPU's registers

    def is_ascend_other_than(self, *generations: str) -> bool:
        """Whether this is an NPU outside these generations, as an unknown one always is."""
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
        # The interpreter runs Ascend's tiles, on so few programs that small inputs exercise the task loops.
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
    generation = "A2" if family == "910b1" else "unknown"  # the 910B1 is an A2 with no entry of its own
    chip = CHIPS.get(family, replace(CHIPS["910b4"], name=name, generation=generation))
    # Older torch_npu releases do not report core counts.
    return replace(
        chip,
        vector_cores=getattr(properties, "vector_core_num", 0) or chip.vector_cores,
        cube_cores=getattr(properties, "cube_core_num", 0) or chip.cube_cores,
    )

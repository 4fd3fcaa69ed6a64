"""What Huawei's compilers need of kernels whose vector cores and cube core hand each other tiles."""

from hp_ops._core.cann import cann_in_force, version_key
from hp_ops._core.chips import Chip
from hp_ops._core.launch import SINGLE_BUFFERED, AscendOptions
from hp_ops._core.tiling import MIN_BLOCK


def _is_before_cann_9_1(chip: Chip) -> bool:
    # The interpreter follows Ascend, so that tests on a host run the same branches.
    return chip.generation != "gpu" and version_key(cann_in_force()) < (9, 1)


def divides_vector_work(chip: Chip) -> bool:
    """Whether the compiler gives each of a program's two vector cores half of a tile, so that twice as much fits."""
    return chip.generation in ("A2", "A3", "host") and version_key(cann_in_force()) >= (9, 0)


def mixed_kernel_options(chip: Chip, *, single_buffered: bool) -> AscendOptions:
    options = SINGLE_BUFFERED.copy() if single_buffered else {}
    if chip.generation == "950" and _is_before_cann_9_1(chip):
        # CANN 9.0's compiler crashes as it divides such a kernel between the two vector cores.
        options["enable_auto_bind_sub_block"] = False
    return options


def must_rewrite_gathers(chip: Chip) -> bool:
    """Whether a vector instruction must rewrite gathered rows before `tl.dot` takes them.

    The compilers of CANN 8.5 and 9.0 do not hand the cube core a bare gather. They crash, or silently drop it.
    """
    return _is_before_cann_9_1(chip)


def gathered_kib(chip: Chip) -> int:
    """The largest tile that a kernel gathers on Ascend. Rewriting one takes room for a copy in fp32."""
    return 32 if must_rewrite_gathers(chip) else 64


def shortest_row(chip: Chip) -> int:
    """The fewest columns in a tile. The 950's compilers crash as they narrow rows of 16 to half precision."""
    return 2 * MIN_BLOCK if chip.generation == "950" else MIN_BLOCK

"""What a launch asks of the cores of an Ascend A2 or A3, scaled from what the compiler planned at a real model's size.

`planned.json` holds, for each kernel and each variant of it, the planned module's counts over the `Extent` of the same
launch. The compile check writes that file, and fails when the compiler no longer agrees with it.
"""

import functools
import json
from pathlib import Path
from typing import NamedTuple

TABLE = Path(__file__).with_name("planned.json")
# A kernel's vector steps for each element, copied bytes for each byte, and waits for each product, by its variant.
Ratios = dict[str, list[float]]
_SIDES = ("ROWS=", "COLUMNS=", "KEYS=", "VALUES=", "HEADS=", "PAIRS=")


class Extent(NamedTuple):
    """The size of a launch, as its source shows it. Masked lanes count. A loop that data steers makes one trip."""

    kernel: str
    variant: str  # Its compile-time arguments and absent tensors, as words such as `ROWS=8`.
    elements: int  # Loaded and stored by the busiest program.
    bytes: int  # Loaded and stored by all programs.
    products: int  # How often the busiest program executes its most frequent `tl.dot`.

    @property
    def sizes(self) -> tuple[int, int, int]:
        return self.elements, self.bytes, self.products


@functools.cache
def stored_ratios() -> dict[str, Ratios]:
    table: dict[str, Ratios] = json.loads(TABLE.read_text())
    return table


def _distance(variant: str, other: str) -> tuple[int, int]:
    """Options change the work for each element far more than a tile's sides do, so they count first."""
    different = set(variant.split()).symmetric_difference(other.split())
    sides = sum(word.startswith(_SIDES) for word in different)
    return len(different) - sides, sides


def core_work(extent: Extent) -> tuple[int, ...] | None:
    """Vector steps, copied bytes and waits, by the most similar variant. None for a kernel that was never counted."""
    variants = stored_ratios().get(extent.kernel)
    if not variants:
        return None
    nearest = min(variants, key=functools.partial(_distance, extent.variant))
    return tuple(round(ratio * size) for ratio, size in zip(variants[nearest], extent.sizes, strict=True))

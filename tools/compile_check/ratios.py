"""Keeps hp-ops' table of planned counts, by which a census prices kernels, equal to what the compiler plans."""

import json
import math
from collections.abc import Iterable

from hp_ops._costs import planned
from hp_ops._costs.source import kernel_cost
from tools.compile_check.variants import Outcome, Variant

# The table is of this chip, CANN release and dtype.
CHIP, CANN, DTYPE = "910b3", "9.0.0", "bfloat16"
COMMAND = "python -m tools.compile_check --write-counts"
# These launch different variants of the same kernels, so their counts are written together.
SHARING_KERNELS = frozenset({"chunk_gated_delta_rule", "chunk_kimi_delta_attention"})


def ratios_of(checked: Iterable[tuple[Variant, Outcome]]) -> dict[str, planned.Ratios]:
    """Variants that differ only in their tensors' dtypes or in special integers share the first one's ratios."""
    table: dict[str, planned.Ratios] = {}
    for variant, outcome in checked:
        if (work := outcome.work) is not None:
            extent = kernel_cost(variant.launch).extent
            counts = zip((work.vector_steps or 0, work.global_bytes, work.waits), extent.sizes, strict=True)
            ratios = [float(f"{count / size:.3g}") if size else 0.0 for count, size in counts]
            table.setdefault(extent.kernel, {}).setdefault(extent.variant, ratios)
    return table


def stale_kernels(found: dict[str, planned.Ratios], *, complete: bool) -> list[str]:
    """Those whose stored ratios are missing or over 2% off. If `found` is `complete`, also those that are gone.

    Otherwise a kernel may have more stored variants than were found, because another operator launches them.
    """
    stored = planned.stored_ratios()
    stale = {kernel for kernel, ratios in found.items() if not _agree(ratios, stored.get(kernel, {}))}
    if complete:
        stale |= {kernel for kernel, ratios in stored.items() if ratios.keys() != found.get(kernel, {}).keys()}
    return sorted(stale)


def _agree(found: planned.Ratios, stored: planned.Ratios) -> bool:
    return found.keys() <= stored.keys() and all(
        math.isclose(new, old, rel_tol=0.02)
        for variant, ratios in found.items()
        for new, old in zip(ratios, stored[variant], strict=True)
    )


def write(found: dict[str, planned.Ratios], *, complete: bool) -> None:
    """Unless `found` is `complete`, other kernels keep their ratios. Each variant has a line, so diffs are short."""
    table = found if complete else {**planned.stored_ratios(), **found}
    kernels = []
    for kernel, variants in sorted(table.items()):
        lines = ",\n".join(f"    {json.dumps(variant)}: {json.dumps(ratios)}" for variant, ratios in variants.items())
        kernels.append(f"  {json.dumps(kernel)}: {{\n{lines}\n  }}")
    planned.TABLE.write_text("{\n" + ",\n".join(kernels) + "\n}\n")
    planned.stored_ratios.cache_clear()

"""The self-check's case: four uneven groups, one of them empty, of narrower weights in the same layout."""

from typing import Any

from hp_ops._self_check.operand import Operand, few, narrowed, normal

_WIDEST = 256


def grouped_matmul(tokens: int, x: Operand, weight: Operand, group_sizes: Operand) -> dict[str, Any]:
    rows, groups = few(x.shape[0], tokens), few(weight.shape[0], 4)
    inner, outer = (narrowed(width, _WIDEST) for width in weight.shape[1:])
    return {
        "x": x.resized(rows, inner),
        "weight": weight.resized(groups, inner, outer, values=normal(max(inner, 1) ** -0.5)),
        "group_sizes": group_sizes.holding([rows - rows // 4 - rows // 8, 0, rows // 4, rows // 8][:groups]),
    }

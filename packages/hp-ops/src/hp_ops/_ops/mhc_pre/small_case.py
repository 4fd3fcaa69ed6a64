"""The self-check's case: fewer tokens, with the same streams and width."""

from typing import Any

from hp_ops._self_check.operand import Operand, normal


def mhc_pre(tokens: int, x: Operand, phi: Operand, alpha: Operand, gamma: Operand | None, **_: Any) -> dict[str, Any]:
    return {
        "x": x.shortened(tokens // 8, features=2),
        "phi": phi.filled(normal(phi.shape[1] ** -0.5)),
        "alpha": alpha.filled(normal(0.3, 1.0)),
        "gamma": gamma and gamma.filled(normal(0.3, 1.0)),
    }

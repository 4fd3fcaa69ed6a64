"""The self-check's case: fewer matrices, of the same size."""

from typing import Any

from hp_ops._self_check.operand import Operand


def sinkhorn(tokens: int, logits: Operand, **_: Any) -> dict[str, Any]:
    return {"logits": logits.shortened(tokens, features=2)}

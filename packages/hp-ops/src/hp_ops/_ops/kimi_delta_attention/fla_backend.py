"""flash-linear-attention's `chunk_kda`, which has the arguments and the limits of its gated delta rule."""

from typing import Any

from torch import Tensor

from hp_ops._ops.gated_delta_rule import fla_backend

refuse_chunk_kimi_delta_attention = fla_backend.refuse_chunk_gated_delta_rule


def load() -> None:
    fla_backend.load("fla.ops.kda")


def chunk_kimi_delta_attention(**arguments: Any) -> tuple[Tensor, Tensor | None]:
    from fla.ops.kda import chunk_kda

    return fla_backend.run(chunk_kda, **arguments)

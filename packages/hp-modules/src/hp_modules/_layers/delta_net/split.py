"""A delta net's rule and convolution on one rank's stretch of each row."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from hp_modules._layers.delta_net.forget_gate import forgetting_at
from hp_modules._parallel.split import Split
from hp_ops import parallel


def split_rule(split: Split, operator: str, backend: str, arguments: Mapping[str, Any]) -> tuple[Tensor, None]:
    """`arguments` are those of the function in hp_ops that `operator` names."""
    if arguments.get("initial_state") is not None or arguments.get("output_final_state"):
        raise ValueError("under context parallelism a gated delta net can neither take a state nor return one")
    q, k, v, g, beta = (arguments[name] for name in ("q", "k", "v", "g", "beta"))
    _require_stretch(split, g)
    if split.samples is not None:  # A cut between ranks starts nothing, but a sample may start right on one.
        g = forgetting_at(split.take(split.samples.starts), g)
    options = {name: arguments[name] for name in ("scale", "use_qk_l2norm_in_kernel") if name in arguments}
    return getattr(parallel, operator)(q, k, v, g, beta, split.group, **options, backend=backend), None


def split_convolution(split: Split, backend: str, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """x is `[B, H, S]`; weight is `[H, K]`."""
    _require_stretch(split, x.mT)
    cu_seqlens = None if split.samples is None else split.samples.cu_seqlens
    cu_seqlens = None if cu_seqlens is None else cu_seqlens.to(x.device)
    options: dict[str, Any] = {"activation": "silu", "cu_seqlens": cu_seqlens, "backend": backend}
    return parallel.causal_conv1d(x.mT, weight.T, bias, split.group, **options).mT


def _require_stretch(split: Split, x: Tensor) -> None:
    if x.shape[:2] != (split.rows, split.stretch):
        raise ValueError(
            f"under context parallelism a gated delta net must keep its {split.rows} rows of {split.stretch} tokens, "
            f"but it has made them {list(x.shape[:2])}"
        )

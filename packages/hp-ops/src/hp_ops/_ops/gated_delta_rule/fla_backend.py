"""The rule of flash-linear-attention, which has kernels of its own for Ascend and for GPUs."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hp_ops._core.chips import Chip
from hp_ops._core.first_order import refuse_create_graph
from hp_ops._core.libraries import require
from hp_ops._core.packing import host_boundaries
from hp_ops._core.simulation import is_dry_run
from hp_ops._ops.gated_delta_rule.chunks import MIN_LOG_DECAY

_OLDEST = (0, 6, 2)  # The limits below are those of this release.
_ADVICE = "Install fla-core 0.6.2 or later, beside triton or triton-ascend."
_MAX_KEY_SIZE = 256


def load(module: str = "fla.ops.gated_delta_rule") -> None:
    if is_dry_run():
        return
    version = require("fla", _ADVICE).__version__
    if tuple(map(int, re.findall(r"\d+", version)[:3])) < _OLDEST:
        raise ImportError(f"fla-core {version} is too old. {_ADVICE}")
    require(module, _ADVICE)


def refuse_chunk_gated_delta_rule(chip: Chip, q: Tensor, k: Tensor, v: Tensor, **_: Any) -> str | None:
    if is_dry_run():
        return "a dry run cannot follow FLA's kernels"
    if chip.device_type not in ("npu", "cuda"):
        return f"FLA's kernels do not run on {chip.device_type} tensors"
    if not q.dtype == k.dtype == v.dtype:
        return f"FLA takes q, k and v in one dtype, not in {q.dtype}, {k.dtype} and {v.dtype}"
    if q.shape[3] > _MAX_KEY_SIZE:
        return f"q and k have {q.shape[3]} features a head, and FLA takes at most {_MAX_KEY_SIZE}"
    if q.itemsize == 2 and (q.shape[3] % 2 or v.shape[3] % 2):
        return f"in half precision FLA needs even head sizes, not {q.shape[3]} and {v.shape[3]}"
    return None


def chunk_gated_delta_rule(**arguments: Any) -> tuple[Tensor, Tensor | None]:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule as rule

    return run(rule, **arguments)


def run(
    rule: Callable[..., Any],
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, scale: float | None, initial_state: Tensor | None,
    output_final_state: bool, use_qk_l2norm_in_kernel: bool, cu_seqlens: Tensor | None,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    packing = {}
    if cu_seqlens is not None:
        # FLA trusts the boundaries, and remembers what it derived from a tensor even if that was changed since.
        on_host = torch.tensor(host_boundaries(cu_seqlens, q.shape[1]), device="cpu")
        packing = {"cu_seqlens": on_host.to(q.device), "cu_seqlens_cpu": on_host}
    # FLA subtracts sums of gates, so a gate of -inf, which marks a packed sample's start, would give NaN.
    gates = g.float().clamp(min=MIN_LOG_DECAY)
    result: tuple[Tensor, Tensor | None] = rule(
        q=q, k=k, v=v, g=gates, beta=beta, scale=scale,
        initial_state=None if initial_state is None else initial_state.float(),
        output_final_state=output_final_state, use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel, **packing,
    )  # fmt: skip
    if not torch.compiler.is_compiling():
        refuse_create_graph(result)
    return result

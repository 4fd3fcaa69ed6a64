"""The launches that the gated delta rule and Kimi delta attention have in common."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from hp_ops._core.chips import Chip
from hp_ops._core.launch import SINGLE_BUFFERED, AscendOptions, Launcher
from hp_ops._core.layout import as_rows
from hp_ops._core.mixed_kernels import divides_vector_work, mixed_kernel_options
from hp_ops._core.simulation import chip_of, is_dry_run
from hp_ops._core.tiling import block_size, ceil_div, grid, row_tile
from hp_ops._ops.gated_delta_rule.chunk_table import chunk_table
from hp_ops._ops.gated_delta_rule.chunks import CHUNK, L2_EPS

_norms, _matrices, _scans = (
    Launcher(f"{__package__}.triton_kernels_{stage}") for stage in ("norms", "matrices", "scans")
)
# A scan holds all rows of a state at once.
_MAX_KEY_SIZE = 256
# The features in a tile that one vector core holds alone.
NARROW = 64
# A scan's block of a state is a whole tile wide at up to this many rows, and narrower at more.
_STATE_ROWS = 128
# A GPU has more cores to fill than Ascend has, and a wider block does not fit in its registers.
# Nor does it fit beside decayed keys on the 950, under CANN 9.0.
_FEW_STATE_COLUMNS = 32


def refuse_wide_keys(chip: Chip, q: Tensor, **_: Any) -> str | None:
    if q.shape[3] > _MAX_KEY_SIZE:
        return f"q and k have {q.shape[3]} features a head, and its kernels take at most {_MAX_KEY_SIZE}"
    return None


def heads_first(scalars: Tensor) -> Tensor:
    """A copy of `[B, T, heads]` as `[heads, B, T]` in fp32."""
    return scalars.movedim(2, 0).to(torch.float32, memory_format=torch.contiguous_format, copy=True)


def _contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


class ScanInputs(NamedTuple):
    """What a scan decays a state with. `triton_kernels_scans` says what `decayed` changes."""

    q: Tensor
    k: Tensor
    gates: Tensor
    decayed: bool


class Stages:
    """One pass over one call's inputs. A method launches the kernel of its name."""

    def __init__(
        self, q: Tensor, k: Tensor, v: Tensor, beta: Tensor, cu_seqlens: Tensor | None, inverse: Tensor,
        scale: float, normalize: bool,
    ) -> None:  # fmt: skip
        self.chip, self.tokens = chip_of(q), q.shape[0] * q.shape[1]
        (self.key_heads, self.key_size), (self.heads, self.value_size) = q.shape[2:], v.shape[2:]
        self.group = self.heads // self.key_heads
        self.table, self.firsts = chunk_table(q, cu_seqlens)
        self.chunks = len(self.table)
        # What most kernels take after their strides.
        self.geometry = (self.table, self.chunks, self.tokens, self.key_heads, self.group)

        self.inverse, self.beta = inverse.contiguous(), heads_first(beta)
        self.parts = 2 if inverse.dtype == torch.bfloat16 else 1
        # Double buffering is reported to race where fp32 products mix with vector work.
        self.ascend: AscendOptions = SINGLE_BUFFERED if self.parts == 1 else {}
        # Tiles twice as wide halve the waits between cube and vector cores, but fit only if each core takes half.
        self.side = 2 * NARROW if self.parts == 2 and divides_vector_work(self.chip) else NARROW
        self.keys, self.values = block_size(self.key_size, self.side), block_size(self.value_size, self.side)
        self.key_blocks = ceil_div(self.key_size, self.keys)
        self.q, self.k, self.v = self.operand(q), self.operand(k), as_rows(v.flatten(2))
        self.q_factors = self.norm_factors(self.q, scale, normalize)
        self.k_factors = self.norm_factors(self.k, 1.0, normalize)

    def operand(self, tensor: Tensor) -> Tensor:
        """`[tokens, heads * size]`, in the dtype of the matrix products."""
        return as_rows(tensor.flatten(2).to(self.inverse.dtype))

    def _programs(self, tasks_per_chunk: int) -> int:
        return grid(self.chip, self.chunks * tasks_per_chunk, uses_dot=True)

    def _norm_kernel(self, name: str, tensors: tuple[Tensor, ...], *numbers: float) -> None:
        tile = row_tile(self.chip, self.key_size, 40)
        _norms(
            name, grid(self.chip, ceil_div(self.tokens, tile.rows) * self.key_heads),
            *tensors, tensors[0].stride(0), self.tokens, self.key_heads, self.key_size, *numbers,
            ROWS=tile.rows, COLUMNS=tile.columns,
        )  # fmt: skip

    def norm_factors(self, x: Tensor, scale: float, normalize: bool) -> Tensor:
        factors = self.beta.new_empty(self.key_heads, self.tokens)
        if not normalize:
            return factors.fill_(scale)
        self._norm_kernel("norm_factors", (x, factors), scale, L2_EPS)
        return factors

    def norm_gradient(self, x: Tensor, d_direct: Tensor, d_x: Tensor) -> None:
        self._norm_kernel("norm_gradient", (x, d_direct, d_x), L2_EPS)

    def _fp32_precision(self) -> str | None:
        """Of fp32 products on NVIDIA's tensor cores, or None for plain fp32. Parts in bf16 hide tf32x3's error."""
        if self.chip.generation != "gpu" or self.inverse.dtype != torch.bfloat16 or torch.version.hip is not None:
            return None
        # The interpreters multiply in fp32 whatever is asked, and triton-ascend's refuses the name tf32x3.
        return "ieee" if self.inverse.device.type == "cpu" and not is_dry_run() else "tf32x3"

    def _new_matrices(self, heads: int) -> Tensor:
        return self.inverse.new_empty(heads, self.parts, self.tokens, CHUNK)

    def inverse_parts(self) -> Tensor:
        if self.parts == 1:
            return self.inverse
        parts = self._new_matrices(self.heads)
        _matrices(
            "inverse_parts", grid(self.chip, self.chunks * self.heads),
            self.inverse, parts, self.table, self.chunks, self.tokens, self.heads,
        )  # fmt: skip
        return parts

    def _scan_kernel(self, name: str, inputs: ScanInputs, by_value: Tensor, *tensors: Tensor | None) -> None:
        q, k, gates, decayed = inputs
        keys, sequences = block_size(self.key_size, _MAX_KEY_SIZE), len(self.firsts) - 1
        values = min(self.values, _STATE_ROWS * self.side // keys)
        if self.chip.generation == "gpu" or (self.chip.generation == "950" and decayed):
            values = min(values, _FEW_STATE_COLUMNS)
        # A GPU fetches the next chunks' q and k early, if its shared memory has room for them.
        stages = 3 if keys * k.element_size() <= 256 and not decayed else 1
        _scans(
            name, grid(self.chip, sequences * self.heads * ceil_div(self.value_size, values), uses_dot=True),
            q, k, by_value, self.q_factors, self.k_factors, gates, self.beta, *tensors,
            q.stride(0), k.stride(0), by_value.stride(0), self.table, self.firsts, sequences, self.tokens,
            self.heads, self.group, self.key_size, self.value_size,
            KEYS=keys, VALUES=values, PARTS=self.parts, DECAYED=decayed, STAGES=stages, warps=8,
            ascend=mixed_kernel_options(self.chip, single_buffered=self.parts == 1),
        )  # fmt: skip

    def _new_states_and_tokens(self) -> tuple[Tensor, Tensor]:
        return (
            self.inverse.new_empty(self.chunks, self.heads, self.parts, self.key_size, self.value_size),
            self.inverse.new_empty(self.tokens, self.heads, self.parts, self.value_size),
        )

    def scan(
        self,
        inputs: ScanInputs,
        inverse: Tensor,
        scores: Tensor,
        initial: Tensor | None,
        out: Tensor,
        final: Tensor | None,
    ) -> None:
        self._scan_kernel("scan", inputs, self.v, inverse, scores, _contiguous(initial), out, final, None, None)

    def replay_scan(self, inputs: ScanInputs, inverse: Tensor, initial: Tensor | None) -> tuple[Tensor, Tensor]:
        states, updates = self._new_states_and_tokens()
        self._scan_kernel("scan", inputs, self.v, inverse, None, _contiguous(initial), None, None, states, updates)
        return states, updates

    def scan_back(
        self, inputs: ScanInputs, d_out: Tensor, inverse: Tensor, scores: Tensor, d_final: Tensor | None,
        d_initial: Tensor | None,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        d_states, d_errors = self._new_states_and_tokens()
        self._scan_kernel(
            "scan_back", inputs, d_out, inverse, scores, _contiguous(d_final), d_initial, d_states, d_errors
        )
        return d_states, d_errors

"""Forward: inverses and scores for all chunks at once, then one scan that writes the output and no chunk state.

Backward: replay the scan for the states and updates, scan back for their gradients, then finish chunk by chunk.
"""

from typing import Any

import torch
from torch import Tensor

from hp_ops._core.chips import Chip
from hp_ops._core.launch import SINGLE_BUFFERED, AscendOptions, Launcher
from hp_ops._core.layout import as_rows
from hp_ops._core.mixed_kernels import divides_vector_work, mixed_kernel_options
from hp_ops._core.simulation import chip_of, is_dry_run
from hp_ops._core.tiling import block_size, ceil_div, grid, row_tile
from hp_ops._ops.gated_delta_rule.chunk_table import chunk_table
from hp_ops._ops.gated_delta_rule.chunks import CHUNK, L2_EPS, MIN_LOG_DECAY

_norms, _matrices, _scans, _pairs, _inputs = (
    Launcher(f"{__package__}.triton_kernels_{stage}") for stage in ("norms", "matrices", "scans", "pairs", "inputs")
)
# A scan holds all rows of a state at once.
_MAX_KEY_SIZE = 256
# The features in a tile that one vector core holds alone.
_NARROW = 64
# A scan's block of a state is a whole tile wide at up to this many rows, and narrower at more.
_STATE_ROWS = 128
# A GPU has more cores to fill than Ascend has, and a wider block does not fit in its registers.
_GPU_STATE_COLUMNS = 32


def refuse_chunk_gated_delta_rule(chip: Chip, q: Tensor, **_: Any) -> str | None:
    if q.shape[3] > _MAX_KEY_SIZE:
        return f"q and k have {q.shape[3]} features a head, and its kernels take at most {_MAX_KEY_SIZE}"
    return None


def _heads_first(scalars: Tensor) -> Tensor:
    """A copy of `[B, T, heads]` as `[heads, B, T]` in fp32."""
    return scalars.movedim(2, 0).to(torch.float32, memory_format=torch.contiguous_format, copy=True)


def _contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


class _Stages:
    """One pass over one call's inputs. A method launches the kernel of its name."""

    def __init__(
        self, q: Tensor, k: Tensor, v: Tensor, beta: Tensor, cu_seqlens: Tensor | None, gates: Tensor, inverse: Tensor,
        scale: float, normalize: bool,
    ) -> None:  # fmt: skip
        self.chip, self.tokens = chip_of(q), q.shape[0] * q.shape[1]
        (self.key_heads, self.key_size), (self.heads, self.value_size) = q.shape[2:], v.shape[2:]
        self.group = self.heads // self.key_heads
        self.table, self.firsts = chunk_table(q, cu_seqlens)
        self.chunks = len(self.table)
        # What most kernels take after their strides.
        self.geometry = (self.table, self.chunks, self.tokens, self.key_heads, self.group)

        self.gates, self.inverse, self.beta = gates.contiguous(), inverse.contiguous(), _heads_first(beta)
        self.parts = 2 if inverse.dtype == torch.bfloat16 else 1
        # Double buffering is reported to race where fp32 products mix with vector work.
        self.ascend: AscendOptions = SINGLE_BUFFERED if self.parts == 1 else {}
        # Tiles twice as wide halve the waits between cube and vector cores, but fit only if each core takes half.
        self.side = 2 * _NARROW if self.parts == 2 and divides_vector_work(self.chip) else _NARROW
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
        factors = self.gates.new_empty(self.key_heads, self.tokens)
        if not normalize:
            return factors.fill_(scale)
        self._norm_kernel("norm_factors", (x, factors), scale, L2_EPS)
        return factors

    def norm_gradient(self, x: Tensor, d_direct: Tensor, d_x: Tensor) -> None:
        self._norm_kernel("norm_gradient", (x, d_direct, d_x), L2_EPS)

    def _inversion_precision(self) -> str | None:
        """Of its products on NVIDIA's tensor cores, or None for plain fp32. The saved 16 bits hide tf32x3's error."""
        if self.chip.generation != "gpu" or self.inverse.dtype != torch.bfloat16 or torch.version.hip is not None:
            return None
        # The interpreters multiply in fp32 whatever is asked, and triton-ascend's refuses the name tf32x3.
        return "ieee" if self.inverse.device.type == "cpu" and not is_dry_run() else "tf32x3"

    def chunk_inverses(self, g: Tensor) -> None:
        _matrices(
            "chunk_inverses", self._programs(self.heads),
            self.k, self.k_factors, _heads_first(g).clamp_(min=MIN_LOG_DECAY), self.beta, self.gates, self.inverse,
            self.k.stride(0), *self.geometry, self.key_size,
            KEYS=self.keys, PARTS=self.parts, PRECISION=self._inversion_precision(), warps=8,
            ascend=mixed_kernel_options(self.chip, single_buffered=True),
        )  # fmt: skip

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

    def chunk_scores(self) -> Tensor:
        scores = self._new_matrices(self.heads)
        _matrices(
            "chunk_scores", self._programs(self.key_heads),
            self.q, self.k, self.q_factors, self.k_factors, self.gates, scores,
            self.q.stride(0), self.k.stride(0), *self.geometry, self.key_size,
            KEYS=self.keys, PARTS=self.parts, ascend=self.ascend,
        )  # fmt: skip
        return scores

    def _scan_kernel(self, name: str, by_value: Tensor, *tensors: Tensor | None) -> None:
        keys, sequences = block_size(self.key_size, _MAX_KEY_SIZE), len(self.firsts) - 1
        values = min(self.values, _STATE_ROWS * self.side // keys)
        if self.chip.generation == "gpu":
            values = min(values, _GPU_STATE_COLUMNS)
        # A GPU fetches the next chunks' q and k early, if its shared memory has room for them.
        stages = 3 if keys * self.k.element_size() <= 256 else 1
        _scans(
            name, grid(self.chip, sequences * self.heads * ceil_div(self.value_size, values), uses_dot=True),
            self.q, self.k, by_value, self.q_factors, self.k_factors, self.gates, self.beta, *tensors,
            self.q.stride(0), self.k.stride(0), by_value.stride(0), self.table, self.firsts, sequences, self.tokens,
            self.heads, self.group, self.key_size, self.value_size,
            KEYS=keys, VALUES=values, PARTS=self.parts, STAGES=stages, warps=8,
            ascend=mixed_kernel_options(self.chip, single_buffered=self.parts == 1),
        )  # fmt: skip

    def _new_states_and_tokens(self) -> tuple[Tensor, Tensor]:
        return (
            self.inverse.new_empty(self.chunks, self.heads, self.parts, self.key_size, self.value_size),
            self.inverse.new_empty(self.tokens, self.heads, self.parts, self.value_size),
        )

    def scan(self, inverse: Tensor, scores: Tensor, initial: Tensor | None, out: Tensor, final: Tensor | None) -> None:
        self._scan_kernel("scan", self.v, inverse, scores, _contiguous(initial), out, final, None, None)

    def replay_scan(self, inverse: Tensor, initial: Tensor | None) -> tuple[Tensor, Tensor]:
        states, updates = self._new_states_and_tokens()
        self._scan_kernel("scan", self.v, inverse, None, _contiguous(initial), None, None, states, updates)
        return states, updates

    def scan_back(
        self, d_out: Tensor, inverse: Tensor, scores: Tensor, d_final: Tensor | None, d_initial: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        d_states, d_errors = self._new_states_and_tokens()
        self._scan_kernel("scan_back", d_out, inverse, scores, _contiguous(d_final), d_initial, d_states, d_errors)
        return d_states, d_errors

    def score_gradients(self, d_out: Tensor, updates: Tensor, d_gates: Tensor) -> Tensor:
        d_qk = self._new_matrices(self.key_heads)
        _pairs(
            "score_gradients", self._programs(self.key_heads),
            self.q, self.k, d_out, updates, self.q_factors, self.k_factors, self.gates, d_qk, d_gates,
            self.q.stride(0), self.k.stride(0), d_out.stride(0), *self.geometry, self.key_size, self.value_size,
            KEYS=self.keys, VALUES=self.values, PARTS=self.parts, warps=8, ascend=self.ascend,
        )  # fmt: skip
        return d_qk

    def system_gradients(self, d_errors: Tensor, updates: Tensor, d_gates: Tensor, d_beta: Tensor) -> Tensor:
        d_kk = self._new_matrices(self.key_heads)
        _pairs(
            "system_gradients", self._programs(self.key_heads),
            self.k, d_errors, updates, self.k_factors, self.gates, self.beta, d_kk, d_gates, d_beta,
            self.k.stride(0), *self.geometry, self.key_size, self.value_size,
            KEYS=self.keys, VALUES=self.values, PARTS=self.parts, warps=8, ascend=self.ascend,
        )  # fmt: skip
        return d_kk

    def query_gradient(self, d_out: Tensor, states: Tensor, d_qk: Tensor, d_q: Tensor, d_gates: Tensor) -> None:
        _inputs(
            "query_gradient", self._programs(self.key_heads * self.key_blocks),
            self.q, self.k, d_out, states, d_qk, self.q_factors, self.gates, d_q, d_gates,
            self.q.stride(0), self.k.stride(0), d_out.stride(0), *self.geometry, self.key_size, self.value_size,
            KEYS=self.keys, VALUES=self.values, PARTS=self.parts, ascend=self.ascend,
        )  # fmt: skip

    def key_gradient(self, sources: tuple[Tensor, ...], d_k: Tensor, recalled: Tensor, written: Tensor) -> None:
        _inputs(
            "key_gradient", self._programs(self.key_heads * self.key_blocks),
            self.q, self.k, *sources, self.k_factors, self.gates, self.beta, d_k, recalled, written,
            self.q.stride(0), self.k.stride(0), *self.geometry, self.key_size, self.value_size,
            KEYS=self.keys, VALUES=self.values, PARTS=self.parts, warps=8,
            ascend=SINGLE_BUFFERED,  # Otherwise CANN 9.1's compiler drops the last load of narrow keys.
        )  # fmt: skip

    def value_and_gate_gradients(
        self, sources: tuple[Tensor, ...], terms: tuple[Tensor, ...], d_v: Tensor
    ) -> tuple[Tensor, Tensor]:
        d_g, d_beta = torch.empty_like(self.gates), torch.empty_like(self.gates)
        _inputs(
            "value_and_gate_gradients", grid(self.chip, self.chunks * self.heads),
            self.v, *sources, self.gates, self.beta, *terms, d_v, d_g, d_beta, self.v.stride(0), self.key_blocks,
            self.table, self.chunks, self.tokens, self.heads, self.key_size, self.value_size,
            VALUES=min(self.values, _NARROW), PARTS=self.parts,
        )  # fmt: skip
        return d_g.movedim(0, 2), d_beta.movedim(0, 2)


def gated_delta_rule_forward(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, initial_state: Tensor | None, cu_seqlens: Tensor | None,
    scale: float, normalize: bool, output_final_state: bool,
    out: Tensor, final: Tensor | None, gates: Tensor, inverse: Tensor,
) -> None:  # fmt: skip
    stages = _Stages(q, k, v, beta, cu_seqlens, gates, inverse, scale, normalize)
    stages.chunk_inverses(g)
    stages.scan(stages.inverse_parts(), stages.chunk_scores(), initial_state, out, final)


def gated_delta_rule_backward(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, initial_state: Tensor | None, cu_seqlens: Tensor | None,
    gates: Tensor, inverse: Tensor, d_out: Tensor, d_final: Tensor | None,
    scale: float, normalize: bool, state_trains: bool,
    d_q: Tensor, d_k: Tensor, d_v: Tensor, d_g: Tensor, d_beta: Tensor, d_initial: Tensor | None,
) -> None:  # fmt: skip
    stages = _Stages(q, k, v, beta, cu_seqlens, gates, inverse, scale, normalize)
    d_out, inverse = stages.operand(d_out), stages.inverse_parts()
    d_states, d_errors = stages.scan_back(d_out, inverse, stages.chunk_scores(), d_final, d_initial)
    states, updates = stages.replay_scan(inverse, initial_state)
    del inverse

    # The gates get a term from each chunk matrix, and then one from each block of the queries' features.
    gate_terms, beta_term = gates.new_empty(2 + stages.key_blocks, *gates.shape), gates.new_empty(gates.shape)
    recalled, written = gates.new_empty(2, stages.key_blocks, *gates.shape)
    d_qk = stages.score_gradients(d_out, updates, gate_terms[0])
    d_kk = stages.system_gradients(d_errors, updates, gate_terms[1], beta_term)
    # The norm's gradient can be a small remainder of the direct one, which therefore stays in fp32.
    d_direct = gates.new_empty(q.shape) if normalize else None
    stages.query_gradient(d_out, states, d_qk, d_q if d_direct is None else d_direct, gate_terms[2:])
    if d_direct is not None:
        stages.norm_gradient(stages.q, d_direct, d_q)
    sources = (updates, d_errors, states, d_states, d_qk, d_kk)
    stages.key_gradient(sources, d_k if d_direct is None else d_direct, recalled, written)
    if d_direct is not None:
        stages.norm_gradient(stages.k, d_direct, d_k)
    terms = (gate_terms, beta_term, recalled, written)
    d_log_decay, d_rate = stages.value_and_gate_gradients((d_errors, states, d_states), terms, d_v)
    d_g.copy_(d_log_decay).masked_fill_(g < MIN_LOG_DECAY, 0)
    d_beta.copy_(d_rate)

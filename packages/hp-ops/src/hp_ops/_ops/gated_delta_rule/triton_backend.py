"""Forward: inverses and scores for all chunks at once, then one scan that writes the output and no chunk state.

Backward: replay the scan for the states and updates, scan back for their gradients, then finish chunk by chunk.
"""

from typing import Any

import torch
from torch import Tensor

from hp_ops._core.launch import SINGLE_BUFFERED, Launcher
from hp_ops._core.mixed_kernels import mixed_kernel_options
from hp_ops._core.tiling import grid
from hp_ops._ops.gated_delta_rule.chunks import MIN_LOG_DECAY
from hp_ops._ops.gated_delta_rule.triton_stages import NARROW, ScanInputs, Stages, heads_first, refuse_wide_keys

_matrices, _pairs, _inputs = (
    Launcher(f"{__package__}.triton_kernels_{stage}") for stage in ("matrices", "pairs", "inputs")
)
refuse_chunk_gated_delta_rule = refuse_wide_keys


class _Stages(Stages):
    def __init__(self, gates: Tensor, *others: Any) -> None:
        super().__init__(*others)
        self.gates = gates.contiguous()
        self.scan_inputs = ScanInputs(self.q, self.k, self.gates, decayed=False)

    def chunk_inverses(self, g: Tensor) -> None:
        _matrices(
            "chunk_inverses", self._programs(self.heads),
            self.k, self.k_factors, heads_first(g).clamp_(min=MIN_LOG_DECAY), self.beta, self.gates, self.inverse,
            self.k.stride(0), *self.geometry, self.key_size,
            KEYS=self.keys, PARTS=self.parts, PRECISION=self._fp32_precision(), warps=8,
            ascend=mixed_kernel_options(self.chip, single_buffered=True),
        )  # fmt: skip

    def chunk_scores(self) -> Tensor:
        scores = self._new_matrices(self.heads)
        _matrices(
            "chunk_scores", self._programs(self.key_heads),
            self.q, self.k, self.q_factors, self.k_factors, self.gates, scores,
            self.q.stride(0), self.k.stride(0), *self.geometry, self.key_size,
            KEYS=self.keys, PARTS=self.parts, ascend=self.ascend,
        )  # fmt: skip
        return scores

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
            VALUES=min(self.values, NARROW), PARTS=self.parts,
        )  # fmt: skip
        return d_g.movedim(0, 2), d_beta.movedim(0, 2)


def gated_delta_rule_forward(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, initial_state: Tensor | None, cu_seqlens: Tensor | None,
    scale: float, normalize: bool, output_final_state: bool,
    out: Tensor, final: Tensor | None, gates: Tensor, inverse: Tensor,
) -> None:  # fmt: skip
    stages = _Stages(gates, q, k, v, beta, cu_seqlens, inverse, scale, normalize)
    stages.chunk_inverses(g)
    stages.scan(stages.scan_inputs, stages.inverse_parts(), stages.chunk_scores(), initial_state, out, final)


def gated_delta_rule_backward(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, initial_state: Tensor | None, cu_seqlens: Tensor | None,
    gates: Tensor, inverse: Tensor, d_out: Tensor, d_final: Tensor | None,
    scale: float, normalize: bool, state_trains: bool,
    d_q: Tensor, d_k: Tensor, d_v: Tensor, d_g: Tensor, d_beta: Tensor, d_initial: Tensor | None,
) -> None:  # fmt: skip
    stages = _Stages(gates, q, k, v, beta, cu_seqlens, inverse, scale, normalize)
    d_out, inverse = stages.operand(d_out), stages.inverse_parts()
    d_states, d_errors = stages.scan_back(stages.scan_inputs, d_out, inverse, stages.chunk_scores(), d_final, d_initial)
    states, updates = stages.replay_scan(stages.scan_inputs, inverse, initial_state)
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

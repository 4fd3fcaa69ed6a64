"""The gated delta rule's passes and scans, with other kernels for the work that is local to a chunk."""

from typing import Any

import torch
from torch import Tensor

from hp_ops._core.chips import Chip
from hp_ops._core.launch import Launcher
from hp_ops._core.layout import as_rows
from hp_ops._core.mixed_kernels import divides_vector_work, mixed_kernel_options
from hp_ops._core.tiling import block_size, ceil_div, grid
from hp_ops._ops.gated_delta_rule.chunks import CHUNK
from hp_ops._ops.gated_delta_rule.triton_stages import NARROW, ScanInputs, Stages, refuse_wide_keys
from hp_ops._ops.kimi_delta_attention.chunks import LEVELS

_matrices, _gradients = (Launcher(f"{__package__}.triton_kernels_{stage}") for stage in ("matrices", "gradients"))
# On the 950, CANN 9.0's compiler cannot fit the backward scan's decayed keys if they are wider.
_MAX_KEY_SIZE_950 = 128


def refuse_chunk_kimi_delta_attention(chip: Chip, q: Tensor, **_: Any) -> str | None:
    if chip.generation == "950" and q.shape[3] > _MAX_KEY_SIZE_950:
        return f"q and k have {q.shape[3]} features a head, and on this chip it takes at most {_MAX_KEY_SIZE_950}"
    return refuse_wide_keys(chip, q)


class _Stages(Stages):
    def __init__(self, g: Tensor, pairs: Tensor, *others: Any) -> None:
        super().__init__(*others)
        self.pairs = pairs.contiguous()
        self.given_g, self.g = as_rows(g.flatten(2)), pairs.new_empty(g.shape)
        self.raise_gates()
        self.spans = pairs.new_empty(LEVELS + 2, CHUNK, CHUNK)
        _matrices("fill_spans", len(self.spans), self.spans)
        # What a kernel that computes decays takes first, and the options of one with fp32 products.
        self.inputs, self.strides = (self.q, self.k, self.g, self.spans), (self.q.stride(0), self.k.stride(0))
        self.fp32: dict[str, Any] = {
            "PRECISION": self._fp32_precision(),
            "warps": 8,
            "ascend": mixed_kernel_options(self.chip, single_buffered=True),
        }
        # Unrolling the levels halves the waits between cube and vector cores. It is left to the wide tiles, which real
        # models take, because it triples the time to compile.
        self.unroll = LEVELS if self.keys > NARROW and self.chip.generation != "gpu" else 1
        self.head_geometry = (self.table, self.chunks, self.tokens, self.heads)

    def raise_gates(self) -> None:
        width = self.heads * self.key_size
        columns = block_size(width, 2 * NARROW)
        _matrices(
            "raise_gates", grid(self.chip, ceil_div(self.tokens, CHUNK) * ceil_div(width, columns)),
            self.given_g, self.g, self.given_g.stride(0), self.tokens, width, COLUMNS=columns,
        )  # fmt: skip

    def chunk_pairs(self) -> None:
        _matrices(
            "chunk_pairs", self._programs(self.heads), *self.inputs, self.q_factors, self.k_factors, self.pairs,
            *self.strides, *self.geometry, self.key_size, KEYS=self.keys, UNROLL=self.unroll, **self.fp32,
        )  # fmt: skip

    def chunk_inverses(self) -> None:
        _matrices(
            "chunk_inverses", self._programs(self.heads), self.pairs, self.beta, self.inverse, *self.head_geometry,
            PARTS=self.parts, **self.fp32,
        )  # fmt: skip

    def score_parts(self) -> Tensor:
        scores, programs = self._new_matrices(self.heads), grid(self.chip, self.chunks * self.heads)
        _matrices("score_parts", programs, self.pairs, scores, *self.head_geometry, PARTS=self.parts)
        return scores

    def decayed_tokens(self) -> ScanInputs:
        width = self.heads * self.parts * self.key_size
        q, k = self.inverse.new_empty(self.tokens, width), self.inverse.new_empty(self.tokens, 2 * width)
        keep = self.g.new_empty(self.chunks, self.heads, self.key_size)
        _matrices(
            "decayed_tokens", self._programs(self.heads * self.key_blocks), *self.inputs, q, k, keep,
            *self.strides, *self.geometry, self.key_size, KEYS=self.keys, PARTS=self.parts, **self.fp32,
        )  # fmt: skip
        return ScanInputs(q, k, keep, decayed=True)

    def pair_gradients(self, d_out: Tensor, d_errors: Tensor, updates: Tensor, d_beta: Tensor) -> list[Tensor]:
        d_pairs = [self.pairs.new_empty(self.heads, 2, self.tokens, CHUNK), torch.empty_like(d_beta)]
        _gradients(
            "pair_gradients", self._programs(self.heads),
            d_out, d_errors, updates, self.pairs, self.q_factors, self.k_factors, self.beta, *d_pairs, d_beta,
            d_out.stride(0), *self.geometry, self.value_size,
            VALUES=self.values, PARTS=self.parts, warps=8, ascend=self.ascend,
        )  # fmt: skip
        return d_pairs

    def value_and_keep_gradients(
        self, sources: tuple[Tensor, ...], keep: Tensor, d_v: Tensor, d_beta: Tensor
    ) -> Tensor:
        d_keep = torch.empty_like(keep)
        _gradients(
            "value_and_keep_gradients", grid(self.chip, self.chunks * self.heads),
            self.v, *sources, keep, self.beta, d_v, d_keep, d_beta,
            self.v.stride(0), *self.head_geometry, self.key_size, self.value_size,
            KEYS=min(self.keys, NARROW // 2), VALUES=min(self.values, NARROW), PARTS=self.parts,
        )  # fmt: skip
        return d_keep

    def through_pairs(self, d_pairs: list[Tensor]) -> list[Tensor]:
        terms, keys = [torch.empty_like(self.g) for _ in range(3)], self.keys
        if self.chip.generation in ("A2", "A3") and not divides_vector_work(self.chip):
            # CANN 8.5's plan of the buffer differs from run to run, and with the narrow tile it sometimes overflows.
            keys = min(keys, NARROW // 2)
        _gradients(
            "through_pairs", self._programs(self.heads * ceil_div(self.key_size, keys)),
            *self.inputs, *d_pairs, *terms, *self.strides, *self.geometry, self.key_size,
            KEYS=keys, UNROLL=self.unroll, **self.fp32,
        )  # fmt: skip
        return terms

    def through_states(
        self, d_out: Tensor, sources: tuple[Tensor, ...], d_g: Tensor, d_beta: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The gradients of q and k for each value head, in fp32, with the norms' factors taken for constants."""
        d_q, d_k = torch.empty_like(self.g), torch.empty_like(self.g)
        _gradients(
            "through_states", self._programs(self.heads * self.key_blocks),
            *self.inputs, d_out, *sources, self.q_factors, self.k_factors, self.beta, self.given_g,
            d_q, d_k, d_g, d_beta, *self.strides, d_out.stride(0), self.given_g.stride(0),
            *self.geometry, self.key_size, self.value_size,
            KEYS=self.keys, VALUES=self.values, PARTS=self.parts, **self.fp32,
        )  # fmt: skip
        return d_q, d_k


def kimi_delta_attention_forward(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, initial_state: Tensor | None, cu_seqlens: Tensor | None,
    scale: float, normalize: bool, output_final_state: bool,
    out: Tensor, final: Tensor | None, pairs: Tensor, inverse: Tensor,
) -> None:  # fmt: skip
    stages = _Stages(g, pairs, q, k, v, beta, cu_seqlens, inverse, scale, normalize)
    stages.chunk_pairs()
    stages.chunk_inverses()
    stages.scan(stages.decayed_tokens(), stages.inverse_parts(), stages.score_parts(), initial_state, out, final)


def kimi_delta_attention_backward(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, initial_state: Tensor | None, cu_seqlens: Tensor | None,
    pairs: Tensor, inverse: Tensor, d_out: Tensor, d_final: Tensor | None,
    scale: float, normalize: bool, state_trains: bool,
    d_q: Tensor, d_k: Tensor, d_v: Tensor, d_g: Tensor, d_beta: Tensor, d_initial: Tensor | None,
) -> None:  # fmt: skip
    stages = _Stages(g, pairs, q, k, v, beta, cu_seqlens, inverse, scale, normalize)
    d_out, inverse, decayed = stages.operand(d_out), stages.inverse_parts(), stages.decayed_tokens()
    d_states, d_errors = stages.scan_back(decayed, d_out, inverse, stages.score_parts(), d_final, d_initial)
    states, updates = stages.replay_scan(decayed, inverse, initial_state)

    # beta gets a term from the values, one from the pairs, and one from each block of key features.
    beta_terms = stages.beta.new_empty(2 + stages.key_blocks, *stages.beta.shape)
    d_keep = stages.value_and_keep_gradients((d_errors, states, d_states), decayed.gates, d_v, beta_terms[0])
    del inverse, decayed
    terms = stages.through_pairs(stages.pair_gradients(d_out, d_errors, updates, beta_terms[1]))
    sources = (d_errors, updates, states, d_states, d_keep, *terms)
    d_queries, d_keys = stages.through_states(d_out, sources, d_g, beta_terms[2:])
    del sources, d_errors, updates, states, d_states, terms

    for x, d_direct, d_x in ((stages.q, d_queries, d_q), (stages.k, d_keys, d_k)):
        if stages.group > 1:
            d_direct = torch.unflatten(d_direct, 2, (-1, stages.group)).sum(3)
        if normalize:
            stages.norm_gradient(x, d_direct, d_x)
        else:
            d_x.copy_(d_direct)
    d_beta.copy_(beta_terms.sum(0).movedim(0, 2))

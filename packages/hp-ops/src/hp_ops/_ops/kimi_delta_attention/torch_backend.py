"""Runs `Chunks` on the windows of the gated delta rule."""

from torch import Tensor

from hp_ops._ops.gated_delta_rule.chunks import MIN_LOG_DECAY
from hp_ops._ops.gated_delta_rule.torch_windows import Window, before_norm, walk, walk_back
from hp_ops._ops.kimi_delta_attention.torch_chunks import Chunks


def _chunks(window: Window, keys: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Chunks:
    return Chunks(keys, window.take(v), window.take(beta.unsqueeze(-1)), window.take(g).clamp_(min=MIN_LOG_DECAY))


def kimi_delta_attention_forward(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, initial_state: Tensor | None, cu_seqlens: Tensor | None,
    scale: float, normalize: bool, output_final_state: bool,
    out: Tensor, final: Tensor | None, pairs: Tensor, inverse: Tensor,
) -> None:  # fmt: skip
    pairs, inverse = pairs.movedim(0, 2), inverse.movedim(0, 2)

    def advance(window: Window, state: Tensor) -> Tensor:
        chunks = _chunks(window, window.take_unit(k, normalize)[0], v, g, beta)
        queries = window.take_unit(q, normalize)[0].mul_(scale)
        scores, overlap = chunks.scores_and_overlap(queries)
        window.put(pairs, scores + overlap.mT)
        solved = chunks.invert(overlap)
        states, updates = chunks.scan(solved, state)
        window.put(out, chunks.output(queries, scores, states, updates))
        window.put_inverse(inverse, solved)
        return states[-1].clone()

    walk(advance, q, v, cu_seqlens, pairs.dtype, initial_state, final)


def kimi_delta_attention_backward(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, initial_state: Tensor | None, cu_seqlens: Tensor | None,
    pairs: Tensor, inverse: Tensor, d_out: Tensor, d_final: Tensor | None,
    scale: float, normalize: bool, state_trains: bool,
    d_q: Tensor, d_k: Tensor, d_v: Tensor, d_g: Tensor, d_beta: Tensor, d_initial: Tensor | None,
) -> None:  # fmt: skip
    pairs, inverse = pairs.movedim(0, 2), inverse.movedim(0, 2)

    def advance(window: Window, state: Tensor) -> Tensor:
        chunks = _chunks(window, window.take_unit(k, normalize)[0], v, g, beta)
        return chunks.scan(window.take_inverse(inverse), state)[0][-1]

    def retreat(window: Window, state: Tensor, d_state: Tensor) -> Tensor:
        (queries, query_factors), (keys, key_factors) = window.take_unit(q, normalize), window.take_unit(k, normalize)
        d_queries, d_keys, *others, d_state = _chunks(window, keys, v, g, beta).gradients(
            queries * scale, window.take(pairs), window.take_inverse(inverse), state, window.take(d_out), d_state
        )
        window.put(d_q, before_norm(d_queries.mul_(scale), queries, query_factors))
        window.put(d_k, before_norm(d_keys, keys, key_factors))
        for target, tile in zip((d_v, d_g, d_beta.unsqueeze(-1)), others, strict=True):
            window.put(target, tile)
        return d_state

    walk_back(advance, retreat, q, v, cu_seqlens, pairs.dtype, initial_state, d_final, d_initial)
    d_g.masked_fill_(g < MIN_LOG_DECAY, 0)

"""Runs `Chunks` on one window after another."""

from torch import Tensor

from hp_ops._ops.gated_delta_rule.chunks import MIN_LOG_DECAY
from hp_ops._ops.gated_delta_rule.torch_chunks import Chunks
from hp_ops._ops.gated_delta_rule.torch_windows import Window, before_norm, walk, walk_back


def _by_token(gates: Tensor, inverse: Tensor) -> tuple[Tensor, Tensor]:
    return gates.movedim(0, 2).unsqueeze(-1), inverse.movedim(0, 2)


def gated_delta_rule_forward(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, initial_state: Tensor | None, cu_seqlens: Tensor | None,
    scale: float, normalize: bool, output_final_state: bool,
    out: Tensor, final: Tensor | None, gates: Tensor, inverse: Tensor,
) -> None:  # fmt: skip
    (gates, inverse), g, beta = _by_token(gates, inverse), g.unsqueeze(-1), beta.unsqueeze(-1)

    def advance(window: Window, state: Tensor) -> Tensor:
        cumulated = window.take(g).clamp_(min=MIN_LOG_DECAY).cumsum(-2)
        chunks = Chunks(window.take_unit(k, normalize)[0], window.take(v), window.take(beta), cumulated)
        solved = chunks.invert(chunks.overlap())
        states, updates = chunks.scan(solved, state)
        window.put(out, chunks.output(window.take_unit(q, normalize)[0].mul_(scale), states, updates))
        window.put(gates, cumulated)
        window.put_inverse(inverse, solved)
        return states[-1].clone()

    walk(advance, q, v, cu_seqlens, gates.dtype, initial_state, final)


def gated_delta_rule_backward(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, initial_state: Tensor | None, cu_seqlens: Tensor | None,
    gates: Tensor, inverse: Tensor, d_out: Tensor, d_final: Tensor | None,
    scale: float, normalize: bool, state_trains: bool,
    d_q: Tensor, d_k: Tensor, d_v: Tensor, d_g: Tensor, d_beta: Tensor, d_initial: Tensor | None,
) -> None:  # fmt: skip
    (gates, inverse), beta = _by_token(gates, inverse), beta.unsqueeze(-1)

    def advance(window: Window, state: Tensor) -> Tensor:
        chunks = Chunks(window.take_unit(k, normalize)[0], window.take(v), window.take(beta), window.take_gates(gates))
        return chunks.scan(window.take_inverse(inverse), state)[0][-1]

    def retreat(window: Window, state: Tensor, d_state: Tensor) -> Tensor:
        (queries, query_factors), (keys, key_factors) = window.take_unit(q, normalize), window.take_unit(k, normalize)
        chunks = Chunks(keys, window.take(v), window.take(beta), window.take_gates(gates))
        d_queries, d_keys, *others, d_state = chunks.gradients(
            queries * scale, window.take_inverse(inverse), state, window.take(d_out), d_state
        )
        window.put(d_q, before_norm(d_queries.mul_(scale), queries, query_factors))
        window.put(d_k, before_norm(d_keys, keys, key_factors))
        for target, tile in zip((d_v, d_g.unsqueeze(-1), d_beta.unsqueeze(-1)), others, strict=True):
            window.put(target, tile)
        return d_state

    walk_back(advance, retreat, q, v, cu_seqlens, gates.dtype, initial_state, d_final, d_initial)
    d_g.masked_fill_(g < MIN_LOG_DECAY, 0)

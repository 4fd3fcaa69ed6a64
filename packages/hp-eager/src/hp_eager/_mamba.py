import torch
from torch import Tensor

from hp_eager._checks import check_flag, check_floating, check_has_heads, check_same_device, check_shape
from hp_eager.precision import compute_dtype, without_autocast


def mamba_chunk_scan(
    x: Tensor,
    dt: Tensor,
    g: Tensor,
    b: Tensor,
    c: Tensor,
    skip: Tensor | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Mamba-2's scan, token by token: `state = exp(g) * state + dt * outer(x, b)`, and `state @ c + skip * x`.

    x is `[B, T, H, P]`. dt, the time step, and g, the logarithm of the decay, are `[B, T, H]`; Mamba's g is `A * dt`.
    b and c are `[B, T, G, N]`, where each of the G groups serves `H / G` consecutive heads. skip, Mamba's D, is `[H]`.
    States are `[B, H, P, N]`. Returns x's shape and dtype, and the final state in fp32 if it is asked for.
    """
    check_mamba_chunk_scan(x, dt, g, b, c, skip, initial_state, output_final_state)
    dtype, out_dtype = compute_dtype(x, dt, g, b, c, skip, initial_state), x.dtype
    x, dt, g, b, c = (tensor.to(dtype) for tensor in (x, dt, g, b, c))
    b, c = (tensor.repeat_interleave(x.shape[2] // b.shape[2], dim=2) for tensor in (b, c))
    if initial_state is None:
        state = x.new_zeros(len(x), *x.shape[2:], b.shape[3])
    else:
        state = initial_state.to(dtype, copy=True)
    outs = []
    with without_autocast(x):
        for value, step, gate, key, query in zip(*(tensor.unbind(1) for tensor in (x, dt, g, b, c)), strict=True):
            state = state * gate.exp()[..., None, None] + (value * step[..., None])[..., None] * key[..., None, :]
            outs.append((state @ query[..., None]).squeeze(-1))
    # An empty result still depends on every input.
    out = torch.stack(outs, 1) if outs else x * (dt * g * (b * c).sum(-1))[..., None]
    if skip is not None:
        out = out + x * skip.to(dtype)[:, None]
    return out.to(out_dtype), state if output_final_state else None


def check_mamba_chunk_scan(
    x: Tensor, dt: Tensor, g: Tensor, b: Tensor, c: Tensor, skip: Tensor | None, initial_state: Tensor | None,
    output_final_state: bool,
) -> None:  # fmt: skip
    check_floating(x=x, dt=dt, g=g, b=b, c=c)
    check_shape("x", x, ["B", "T", "H", "P"])
    check_has_heads("x", x)
    check_shape("dt", dt, x.shape[:3])
    check_shape("g", g, x.shape[:3])
    check_shape("b", b, [*x.shape[:2], "G", "N"])
    check_has_heads("b", b)
    if x.shape[2] % b.shape[2]:
        raise ValueError(f"b has {b.shape[2]} groups, which do not divide the {x.shape[2]} heads of x")
    check_shape("c", c, b.shape)
    if skip is not None:
        check_floating(skip=skip)
        check_shape("skip", skip, x.shape[2:3])
    if initial_state is not None:
        check_floating(initial_state=initial_state)
        check_shape("initial_state", initial_state, [x.shape[0], *x.shape[2:], b.shape[3]])
    check_same_device(x=x, dt=dt, g=g, b=b, c=c, skip=skip, initial_state=initial_state)
    check_flag("output_final_state", output_final_state)

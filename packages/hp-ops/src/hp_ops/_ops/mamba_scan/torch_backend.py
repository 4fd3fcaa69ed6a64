"""Runs `Chunks` on one window after another. Backward first scans again, for the state before each window."""

import torch
from torch import Tensor

from hp_eager.precision import compute_dtype
from hp_ops._core.host_matmul import multiplies_slowly
from hp_ops._core.simulation import chip_of
from hp_ops._core.tiling import ceil_div, next_power_of_2, rows_per_span, spans
from hp_ops._ops.gated_delta_rule.chunks import MIN_LOG_DECAY, matrix_dtype
from hp_ops._ops.mamba_scan.torch_chunks import Chunks, Window

# A longer chunk has fewer states to move, and a larger matrix of decays.
_HOST_CHUNK, _ACCELERATOR_CHUNK = 64, 128


class _Walk:
    """The windows of one call, and its dtypes."""

    def __init__(self, x: Tensor, dt: Tensor, g: Tensor, b: Tensor, c: Tensor, *others: Tensor | None) -> None:
        batch, tokens, heads, width = x.shape
        groups, size = b.shape[2:]
        self._inputs, self.wide = (x, dt, g, b), compute_dtype(x, dt, g, b, c, *others)
        self.matrix = self.wide if multiplies_slowly(x) else matrix_dtype(c, b, x, self.wide)
        chunk = min(_HOST_CHUNK if chip_of(x).device_type == "cpu" else _ACCELERATOR_CHUNK, next_power_of_2(tokens))
        length = chunk * rows_per_span(x, batch * heads * max(chunk * chunk, chunk * width, width * size))
        self.count, self.state_shape = ceil_div(tokens, length), (batch, groups, heads // groups, width, size)
        self.windows = [(span.start // length, Window(span, chunk, groups)) for span in spans(tokens, length)]

    def chunks(self, window: Window) -> Chunks:
        return Chunks(window, *self._inputs, self.matrix, self.wide)

    def state(self, given: Tensor | None) -> Tensor:
        state = self._inputs[0].new_zeros(self.state_shape, dtype=self.wide)
        return state if given is None else state.copy_(given.unflatten(1, self.state_shape[1:3]))

    def by_head(self, skip: Tensor) -> Tensor:
        return skip.to(self.matrix).reshape(*self.state_shape[1:3], 1, 1)


def mamba_scan_forward(
    x: Tensor, dt: Tensor, g: Tensor, b: Tensor, c: Tensor, skip: Tensor | None, initial_state: Tensor | None,
    output_final_state: bool, out: Tensor, final: Tensor | None,
) -> None:  # fmt: skip
    walk = _Walk(x, dt, g, b, c, skip, initial_state)
    state = walk.state(initial_state)
    for _, window in walk.windows:
        chunks = walk.chunks(window)
        tiles = chunks.output(window.take(c, walk.matrix), chunks.scan(state))
        window.put(out, tiles if skip is None else tiles.addcmul_(chunks.x, walk.by_head(skip)))
    if final is not None:
        final.copy_(state.flatten(1, 2))


def mamba_scan_backward(
    x: Tensor, dt: Tensor, g: Tensor, b: Tensor, c: Tensor, skip: Tensor | None, initial_state: Tensor | None,
    d_out: Tensor, d_final: Tensor | None,
    d_x: Tensor, d_dt: Tensor, d_g: Tensor, d_b: Tensor, d_c: Tensor, d_skip: Tensor | None, d_initial: Tensor | None,
) -> None:  # fmt: skip
    walk = _Walk(x, dt, g, b, c, skip, initial_state)
    state = walk.state(initial_state)
    starts = state.new_empty((walk.count, *state.shape))
    for index, window in walk.windows:
        starts[index] = state
        if index < walk.count - 1:
            walk.chunks(window).scan(state)
    d_state, skip_sum = walk.state(d_final), torch.zeros_like(state[0, :, :, 0, 0])
    for index, window in reversed(walk.windows):
        chunks, d_tiles = walk.chunks(window), window.take(d_out, walk.matrix)
        gradients = chunks.gradients(window.take(c, walk.matrix), chunks.scan(starts[index]), d_tiles, d_state)
        if skip is not None:
            gradients[0].addcmul_(d_tiles, walk.by_head(skip))
            skip_sum += d_tiles.mul_(chunks.x).sum((0, 1, 4, 5), dtype=walk.wide)
        for target, tiles in zip((d_x, d_dt.unsqueeze(-1), d_g.unsqueeze(-1), d_b, d_c), gradients, strict=True):
            window.put(target, tiles)
    d_g.masked_fill_(g < MIN_LOG_DECAY, 0)
    if d_skip is not None:
        d_skip.copy_(skip_sum.flatten())
    if d_initial is not None:
        d_initial.copy_(d_state.flatten(1, 2))

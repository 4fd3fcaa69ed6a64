"""torch's two CUDA attention kernels, called directly: `scaled_dot_product_attention` hides what is needed here.

The flash kernel takes grouped heads, a window and packed sequences, but no mask. The memory-efficient kernel takes a
mask as a bias, and skips the keys above the diagonal even then. Both give zeros for a query that sees no key.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hp_ops._ops.attention.platform_kernel import Operands

aten = torch.ops.aten
# The kernels read 16 bytes at a time, so rows must start at a multiple of this many elements.
ALIGNMENT = 8


@dataclass(frozen=True)
class Flash:
    """Its rule is int32 `cu_seqlens`, or None. With unequal lengths the last query stands at the last key."""

    causal: bool
    scale: float
    window: int | None
    longest: int  # at least the length of every packed sequence

    def _options(self) -> dict[str, Any]:
        if self.window is None:
            return {"scale": self.scale}
        after = 0 if self.causal else self.window - 1
        return {"scale": self.scale, "window_size_left": self.window - 1, "window_size_right": after}

    def _lengths(self, operands: Operands, rule: Tensor | None) -> tuple[Tensor | None, Tensor | None, int, int]:
        if rule is None:
            return None, None, operands[0].shape[2], operands[1].shape[2]
        return rule, rule, self.longest, self.longest

    def forward(self, operands: Operands, rule: Tensor | None) -> tuple[Tensor, tuple[Tensor, ...]]:
        out, log_sums, rng_state, unused, _ = aten._flash_attention_forward(
            *[_token_major(tensor, rule) for tensor in operands], *self._lengths(operands, rule),
            0.0, self.causal, False, **self._options(),
        )  # fmt: skip
        return _head_major(out), (log_sums, rng_state, unused)

    def log_sums(self, statistics: tuple[Tensor, ...]) -> Tensor:
        return statistics[0] if statistics[0].dim() == 3 else statistics[0][None]

    def backward(
        self, d_out: Tensor, operands: Operands, rule: Tensor | None, out: Tensor, statistics: tuple[Tensor, ...]
    ) -> Operands:
        log_sums, rng_state, unused = statistics
        d_query, d_key, d_value = aten._flash_attention_backward(
            *[_token_major(tensor, rule) for tensor in (aligned(d_out), *operands, out)], log_sums,
            *self._lengths(operands, rule), 0.0, self.causal, rng_state, unused, **self._options(),
        )  # fmt: skip
        return _head_major(d_query), _head_major(d_key), _head_major(d_value)


def _token_major(tensor: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    """`[B, N, S, D]` as `[B, S, N, D]`, or as `[S, N, D]` if it is packed."""
    return tensor.transpose(1, 2) if cu_seqlens is None else tensor.transpose(1, 2).squeeze(0)


def _head_major(tensor: Tensor) -> Tensor:
    return (tensor if tensor.dim() == 4 else tensor[None]).transpose(1, 2)


@dataclass(frozen=True)
class MemoryEfficient:
    """Its rule is a boolean mask of four axes, or None. Neither the bias nor the repeated heads are saved."""

    causal: bool
    scale: float
    window: int | None

    def _skips_upper_triangle(self, queries: int, keys: int) -> bool:
        """The kernel's own causal mask starts at the top left."""
        if self.causal and queries == keys:  # noqa: SIM103  # under torch.compile only a branch gives a plain bool
            return True
        return False

    def _spells_out_band(self, queries: int, keys: int) -> bool:
        return self.window is not None or (self.causal and not self._skips_upper_triangle(queries, keys))

    def bias_shape(self, query: Tensor, key: Tensor, mask: Tensor | None) -> tuple[int, int, int, int]:
        batch, heads, rows = (1, 1, 1) if mask is None else mask.shape[:3]
        queries, keys = query.shape[2], key.shape[2]
        return batch, heads, queries if self._spells_out_band(queries, keys) else rows, keys

    def _bias(self, query: Tensor, key: Tensor, mask: Tensor | None) -> Tensor | None:
        queries, keys, visible = query.shape[2], key.shape[2], mask
        if self._spells_out_band(queries, keys):
            reach = queries + keys if self.window is None else self.window - 1
            band = query.new_ones(queries, keys, dtype=torch.bool)
            band = band.tril_(keys - queries + (0 if self.causal else reach)).triu_(keys - queries - reach)
            visible = band if mask is None else band & mask
        if visible is None:
            return None
        padded = query.new_full((*self.bias_shape(query, key, mask)[:3], keys + -keys % ALIGNMENT), -torch.inf)
        return padded[..., :keys].masked_fill_(visible, 0).expand(*query.shape[:3], keys)

    def _inputs(self, operands: Operands, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        query, key, value = operands
        return query, _repeated(key, query), _repeated(value, query), self._bias(query, key, mask)

    def forward(self, operands: Operands, rule: Tensor | None) -> tuple[Tensor, tuple[Tensor, ...]]:
        causal = self._skips_upper_triangle(operands[0].shape[2], operands[1].shape[2])
        out, log_sums, seed, offset = aten._scaled_dot_product_efficient_attention(
            *self._inputs(operands, rule), True, 0.0, causal, scale=self.scale
        )
        return out, (log_sums, seed, offset)

    def log_sums(self, statistics: tuple[Tensor, ...]) -> Tensor:
        return statistics[0]

    def backward(
        self, d_out: Tensor, operands: Operands, rule: Tensor | None, out: Tensor, statistics: tuple[Tensor, ...]
    ) -> Operands:
        query, key, _ = operands
        d_query, d_key, d_value, _ = aten._scaled_dot_product_efficient_attention_backward(
            aligned(d_out), *self._inputs(operands, rule), out, *statistics, 0.0, [True, True, True, False],
            self._skips_upper_triangle(query.shape[2], key.shape[2]), scale=self.scale,
        )  # fmt: skip
        return d_query, _summed_over_groups(d_key, key), _summed_over_groups(d_value, key)


def memory_efficient_packed(operands: Operands, cu_seqlens: Tensor, longest: int, causal: bool, scale: float) -> Tensor:
    """The same kernel over packed sequences, where it takes no bias, with torch's own autograd."""
    query, key, value = operands
    by_token = [tensor.transpose(1, 2) for tensor in (query, _repeated(key, query), _repeated(value, query))]
    out: Tensor = aten._efficient_attention_forward(
        *by_token, None, cu_seqlens, cu_seqlens, longest, longest, 0.0, int(causal), True, scale=scale
    )[0]
    return out.transpose(1, 2)


def _repeated(shared: Tensor, query: Tensor) -> Tensor:
    """A key or value with a head for each of the query's."""
    group = query.shape[1] // shared.shape[1]
    return shared if group == 1 else shared[:, :, None].expand(-1, -1, group, -1, -1).flatten(1, 2)


def _summed_over_groups(gradient: Tensor, key: Tensor) -> Tensor:
    if gradient.shape[1] == key.shape[1]:
        return gradient
    return torch.unflatten(gradient.transpose(1, 2), 2, (key.shape[1], -1)).sum(3).transpose(1, 2)


def aligned(tensor: Tensor) -> Tensor:
    """The tensor, or a copy of it, with adjacent features and aligned rows. The compiler aligns its own buffers."""
    starts = [*tensor.stride()[:3], 0 if torch.compiler.is_compiling() else tensor.storage_offset()]
    if tensor.stride(3) == 1 and all([start % ALIGNMENT == 0 for start in starts]):  # noqa: C419  # for torch.compile
        return tensor
    return tensor.transpose(1, 2).clone(memory_format=torch.contiguous_format).transpose(1, 2)

"""Where packed samples begin. A decoder works this out once a step and hands it to every layer."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.nn import functional

from hp_eager.packing import check_boundaries, sequence_numbers

# The keyword that carries `Samples`, or None for an unpacked batch, from a fused decoder to its layers.
SAMPLES = "hp_samples"
# A decoder sets this keyword where it leaves a call's `cu_seq_lens_q` or `seq_idx` to its layers' stock code.
UNREAD = "hp_boundaries_unread"
_REFUSAL = "the packed samples of this batch cannot be kept apart: "


class Samples(NamedTuple):
    """The samples of a `[B, S]` batch. It is a tuple because checkpointing, FSDP and Accelerate can carry those."""

    starts: Tensor  # bool [B, S]: True where a sample follows another in its row
    # The next two count through the rows joined end to end. They are None while tracing, when no value can be read.
    cu_seqlens: Tensor | None = None
    boundaries: tuple[int, ...] | None = None  # `cu_seqlens`, on the host
    isolates_padding: bool = False  # each run of padding is a sample of its own, so attention needs no mask for it
    host_cu_seqlens: Tensor | None = None  # Attention's kernels read this, so that no layer waits for the device.

    def numbers(self) -> Tensor:
        """int32 `[B, S]`: each token's sample, counted from 0 in its row."""
        return self.starts.cumsum(1, dtype=torch.int32)

    def positions(self, real: Tensor | None) -> Tensor:
        """`[B, S]`: how many real tokens of its sample come before each token. `real` is False for padding."""
        counted = torch.ones_like(self.starts, dtype=torch.long) if real is None else real.long()
        before = counted.cumsum(1) - counted
        return before - (before * self.starts).cummax(1).values


def is_readable(tensor: Tensor) -> bool:
    """Whether the tensor has values, as fake, meta and compiled tensors do not."""
    from transformers.utils import import_utils

    if hasattr(import_utils, "is_tracing"):
        return not import_utils.is_tracing(tensor) and not tensor.is_meta
    is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
    return not (is_traced or isinstance(tensor, (FakeTensor, torch.fx.Proxy)) or tensor.is_meta)


def refuse(samples: Samples, cause: str) -> None:
    """Raise, or while tracing, when the batch may well hold no packed samples, leave a check in the graph."""
    if samples.boundaries is not None:
        raise ValueError(_REFUSAL + cause)
    torch._assert_async(~samples.starts.any(), _REFUSAL + cause)


def has_boundaries(keywords: Mapping[str, Any]) -> bool:
    """Whether a call states its samples outright, as Transformers' collators can."""
    return keywords.get("cu_seq_lens_q") is not None or keywords.get("seq_idx") is not None


def stated_starts(keywords: Mapping[str, Any], rows: int, length: int) -> Tensor:
    """bool `[rows, length]`, from `cu_seq_lens_q` or `seq_idx`. No value is read."""
    if (cu_seqlens := keywords.get("cu_seq_lens_q")) is not None:
        numbers = sequence_numbers(cu_seqlens.flatten(), rows * length).view(rows, length)
    elif (numbers := keywords["seq_idx"]).shape not in ((rows, length), (1, length)):
        raise ValueError(f"seq_idx must be [{rows}, {length}], like the tokens, not {list(numbers.shape)}")
    return functional.pad(numbers.diff() != 0, (1, 0)).expand(rows, length)


def restarts(positions: Tensor, real: Tensor | None = None) -> Tensor:
    """bool `[B, S]`: True where a run of positions 0, 1, 2 and so on follows another. No value is read.

    It is all False unless the batch's real tokens are wholly such runs, and not all at 0. Other positions, such as
    repeated, shuffled or offset ones, mean something else than packing.
    """
    if real is None:
        real = torch.ones_like(positions, dtype=torch.bool)
    # The positions of padding are arbitrary, so each token is compared with the last real one before it.
    places = torch.arange(positions.shape[1], device=positions.device)
    last_real = functional.pad(torch.where(real, places, -1).cummax(1).values[:, :-1], (1, 0), value=-1)
    follows, is_zero = last_real >= 0, positions == 0
    continues = follows & (positions == positions.gather(1, last_real.clamp_min(0)) + 1)
    are_runs = (is_zero | continues | ~real).all() & (continues & real).any()
    return is_zero & real & follows & are_runs


def find_samples(
    keywords: Mapping[str, Any], tokens: Tensor, positions: Tensor | None, real: Tensor | None
) -> Samples | None:
    """The samples that a decoder's call describes, or None if each row holds one.

    `tokens` is `[B, S, ...]`. `cu_seq_lens_q` or `seq_idx` in `keywords` decides if given, and otherwise `positions`,
    `[B or 1, S]`. `real` is bool `[B, S]`, False for padding.
    """
    (rows, length), readable = tokens.shape[:2], is_readable(tokens)
    if readable:  # The host needs the boundaries anyway, and these small integer operations are slow on an NPU.
        keywords = {
            name: keywords[name].cpu() for name in ("cu_seq_lens_q", "seq_idx") if keywords.get(name) is not None
        }
        real = None if real is None else real.cpu()
        if "cu_seq_lens_q" in keywords:
            _check_cu_seq_lens(keywords["cu_seq_lens_q"], rows * length)
    if has_boundaries(keywords):
        return samples_at(stated_starts(keywords, rows, length), tokens, real)
    assert positions is not None
    return samples_at(restarts((positions.cpu() if readable else positions).expand(rows, length), real), tokens, real)


def samples_at(starts: Tensor, tokens: Tensor, real: Tensor | None = None) -> Samples | None:
    """None if nothing starts. While tracing the answer is never None, because it would depend on values."""
    if not is_readable(tokens):
        return Samples(starts.to(tokens.device))
    starts = starts.cpu()
    return read_samples(starts, real, tokens.device) if starts.any() else None


def _check_cu_seq_lens(cu_seq_lens: Tensor, count: int) -> None:
    try:
        check_boundaries(cu_seq_lens.flatten().tolist(), count)
    except ValueError as error:
        raise ValueError(f"cu_seq_lens_q does not describe this batch: {error}") from error


def read_samples(starts: Tensor, real: Tensor | None, device: torch.device) -> Samples:
    """`starts` and `real` are on the host."""
    isolates_padding = True
    if real is not None:
        edges = functional.pad(real.diff(), (1, 0))
        resumes_a_sample = edges & real & ~starts & (real.cumsum(1) > 1)
        isolates_padding = not resumes_a_sample.any()
        starts = starts | edges if isolates_padding else starts
    cu_seqlens = functional.pad(_with_row_starts(starts), (0, 1), value=True).nonzero()[:, 0].int()
    return Samples(starts.to(device), cu_seqlens.to(device), tuple(cu_seqlens.tolist()), isolates_padding, cu_seqlens)


def _with_row_starts(starts: Tensor) -> Tensor:
    """From `[B, S]` to `[B * S]`, in which the first token of each row begins a sample too."""
    return functional.pad(starts[:, 1:], (1, 0), value=True).flatten()


def padded_cu_seqlens(starts: Tensor) -> Tensor:
    """int32 `[B * S + 1]`, for tracing: it has room for a sample at every token, and the unused ones are empty."""
    numbers = _with_row_starts(starts).cumsum(0)
    wanted = torch.arange(len(numbers) + 1, device=starts.device)
    return torch.searchsorted(numbers, wanted, right=True, out_int32=True)

"""Context parallelism: a rank holds a part of each sequence, and only attention sees the rest.

A fused model runs `hp_modules.context_parallel` itself, on a fake group. The rest of this file stands in for other
trainers. As HyperParallel's wrappers do, it intercepts `scaled_dot_product_attention`. Within a subgroup, Ulysses
trades heads for tokens by all-to-all. Across the subgroups, K and V are gathered. Either step can span the whole group.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from hp_census import _internals
from hp_census._errors import LayoutError
from hp_census._inputs.job import Job
from hp_census._inputs.layout import Layout, must_divide
from hp_census._setup.axes.axis import Axis, Ranks, divisors
from hp_census._setup.collectives import FakeProcessGroup, Group, all_gather, all_to_all
from hp_census._setup.hp_packages import PlanResult, split_context, splits_itself
from hp_census._setup.structure import Outline, config_numbers, token_mixers

_MOST_SEARCHED = 64


class ContextParallel(Axis):
    name, searched = "cp", ("cp_scheme",)

    def check(self, model: Any, job: Job) -> None:
        if not any(token_mixers(model)) or not hasattr(model, "config"):
            kind = type(model).__name__
            raise LayoutError(f"--cp needs a Transformers model with attention layers, which {kind} is not")

    def prepare(self, model: Any, job: Job, outcome: PlanResult) -> None:
        if not splits_itself(model, job):
            return
        if job.mtp_layers:
            raise LayoutError("a fused model's context parallelism takes no --mtp-layers: --plan none prices another's")
        if job.dense_mask or job.head_groups not in (1, job.cp):
            option = "--dense-mask" if job.dense_mask else "--ulysses-degree between 1 and --cp"
            raise LayoutError(f"a fused model's context parallelism takes no {option}: --plan none prices another's")
        # Either name then stands for all `cp` ranks. The last of them sees the most keys.
        name, scheme = ("cp", "gather") if job.head_groups == 1 else ("ulysses", "ulysses")
        split_context(model, FakeProcessGroup(Group(name, job.cp), job.cp - 1), scheme)

    def split(self, model: Any, job: Job, mesh: Any, outcome: PlanResult) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if splits_itself(model, job) else self._stand_in(model, job, outcome)

    @contextlib.contextmanager
    def _stand_in(self, model: Any, job: Job, outcome: PlanResult) -> Iterator[None]:
        """Price the model's token mixers as parts of a group. One that has no known scheme is listed as unpriced."""
        attention, unpriced = _SplitAttention(job, config_numbers(model, "sliding_window")), outcome.unpriced

        def call_attention(kind: str, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            before = attention.calls
            result = call(*args, **kwargs)
            if attention.calls == before:
                unpriced.append(f"context parallelism in {kind}, which does not call torch's fused attention")
            return result

        for _, mixer in token_mixers(model):
            kind = type(mixer).__name__
            if "DeltaNet" in kind:
                _split_delta_net(mixer, Group("delta net", job.cp))
                continue
            if any("indexer" in name or "compressor" in name for name, _ in mixer.named_children()):
                unpriced.append(f"context parallelism in the selection of keys by {kind}")
            _internals.wrap_call(mixer, functools.partial(call_attention, kind))
        with _internals.replacing(nn.functional, {"scaled_dot_product_attention": attention}):
            yield

    def groups(self, layout: Layout) -> dict[str, Ranks]:
        cp, tp, heads = layout.cp, layout.tp, layout.head_groups
        return {"ulysses": Ranks(heads, tp), "cp": Ranks(cp // heads, tp * heads), "delta net": Ranks(cp, tp)}

    def degrees(self, job: Job, outline: Outline) -> list[int]:
        if not outline.takes_tokens or not outline.heads:
            return []
        return [cp for cp in divisors(math.gcd(job.ranks // job.pp // job.tp, job.seq_len)) if cp <= _MOST_SEARCHED]

    def candidates(self, job: Job, degree: int, outline: Outline, free: Collection[str]) -> Iterable[Job]:
        """Ulysses needs less memory and traffic than gathering, but the ranks must divide the heads."""
        changes: dict[str, Any] = {} if job.trainer is None or degree == job.cp else {"ulysses_degree": None}
        if "cp_scheme" in free and degree > 1 and not job.ulysses_degree:
            changes["cp_scheme"] = "ulysses" if _divides_heads(outline, job.tp, degree) else "gather"
        job = dataclasses.replace(job, cp=degree, **changes)
        return [job] if _divides_heads(outline, job.tp, job.head_groups) else []


def _divides_heads(outline: Outline, tp: int, groups: int) -> bool:
    queries, *keys = (max(heads // tp, 1) for heads in outline.heads or (groups * tp,))
    return queries % groups == 0 and all(heads % groups == 0 or groups % heads == 0 for heads in keys)


def _split_delta_net(mixer: nn.Module, group: Group) -> None:
    """Under Ulysses the delta rule sees `cp` times the tokens and 1 / `cp` of the heads, which is as many values.

    So the rule is traced on the rank's own tokens, between the exchanges that Ulysses would make.
    """
    for name, child in mixer.named_children():
        if name.startswith("in_proj"):
            _internals.wrap_call(child, lambda call, x: all_to_all(call(x), group))
        elif name == "out_proj":
            _internals.wrap_call(child, lambda call, x: call(all_to_all(x, group)))


class _SplitAttention:
    """Stands in for `scaled_dot_product_attention`. The query, key and value are `[B, N, S / cp, D]`."""

    def __init__(self, job: Job, windows: list[int]) -> None:
        self.calls = 0
        self._attend = nn.functional.scaled_dot_product_attention
        self._heads, self._keys = Group("ulysses", job.head_groups), Group("cp", job.cp // job.head_groups)
        self._masks_window = not job.has_flash_attention and any(0 < window < job.seq_len for window in windows)
        self._flag = "--cp" if job.head_groups == job.cp else "--ulysses-degree"
        self._on_gpu = job.device.type == "cuda"

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *args: Any, **options: Any
    ) -> Tensor:
        self.calls += 1
        if self._heads.size > 1:
            must_divide(self._flag, self._heads.size, "the attention heads of a rank", query.shape[1])
            query, key, value = map(self._trade_heads_for_tokens, (query, key, value))
        if self._keys.size > 1:
            key, value = (self._gather_tokens(heads) for heads in (key, value))
        # The kernels' own causal mask fits only a square, and the model made its mask for the rank's tokens alone.
        if attn_mask is not None or self._keys.size > 1 or self._masks_window:
            shape, dtype = ((), torch.bool) if attn_mask is None else (attn_mask.shape, attn_mask.dtype)
            leading = [1 if axis == 1 else size for axis, size in enumerate(shape[:-2])]
            attn_mask = torch.empty(*leading, query.shape[2], key.shape[2], dtype=dtype)
            options["is_causal"] = False
            if self._on_gpu:  # With a mask, a GPU's fused kernel needs as many key heads as query heads.
                key, value = (_repeated(heads, query.shape[1]) for heads in (key, value))
        options["enable_gqa"] = key.shape[1] != query.shape[1]
        output = self._attend(query, key, value, attn_mask, *args, **options)
        return self._trade_tokens_for_heads(output) if self._heads.size > 1 else output

    def _trade_heads_for_tokens(self, heads: Tensor) -> Tensor:
        """`[B, N, S, D]` to `[B, N / size, size * S, D]`. Too few key heads are repeated first."""
        size = self._heads.size
        if size % heads.shape[1] == 0:
            heads = _repeated(heads, size)
        must_divide(self._flag, size, "the key and value heads of a rank", heads.shape[1])
        received = all_to_all(heads.unflatten(1, (size, -1)).transpose(0, 1), self._heads)
        return received.permute(1, 2, 0, 3, 4).flatten(2, 3)

    def _trade_tokens_for_heads(self, heads: Tensor) -> Tensor:
        received = all_to_all(heads.unflatten(2, (self._heads.size, -1)).permute(2, 0, 1, 3, 4), self._heads)
        return received.transpose(0, 1).flatten(1, 2)

    def _gather_tokens(self, heads: Tensor) -> Tensor:
        return all_gather(heads.movedim(2, 0), self._keys, sums_gradients=True).movedim(0, 2)


def _repeated(heads: Tensor, count: int) -> Tensor:
    return heads if heads.shape[1] == count else heads.repeat_interleave(count // heads.shape[1], 1)

"""What generation holds before a step's first forward: Transformers' cache, or a rollout engine's share."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from hp_census._errors import LayoutError
from hp_census._inputs.devices import GIB
from hp_census._inputs.job import MOST_BATCH_TOKENS, Job
from hp_census._setup.images import part_of
from hp_census._setup.models import keeping_logits, ordinary_token
from hp_census._setup.objectives.frozen import without_gradients
from hp_census._setup.weights import Weight

_PROCESSOR_COPIES = 3  # Of the scores, alive together in the chain of logits processors.
_BUCKET_BYTES = 512 << 20
_CACHES = ("cache", "past_key_values", "cache_params")  # The name depends on the model and the release.


def fullest_calls(job: Job, model: nn.Module) -> Iterator[Callable[[], object]]:
    """The two calls of `generate` that can set its peak: that on the prompts, and that for the last token."""
    rows, token = job.generated_at_once, ordinary_token(model)
    if rows * job.seq_len > MOST_BATCH_TOKENS:
        raise LayoutError(f"generating {rows:,} x {job.seq_len:,} tokens is more than {MOST_BATCH_TOKENS:,}")

    # PEFT's `generate` bypasses the forward that the trainer has wrapped in autocast.
    generating = dataclasses.replace(job, precision="pure") if job.lora else job
    latest: dict[str, Tensor] = {}  # What sampling makes for one token lives until it is replaced for the next.

    def sample(length: int, **cache: Any) -> dict[str, Any]:
        """Choose the token after the first `length`. Returns the cache, by its keyword."""
        tokens = torch.full((rows, 1 if cache else length), token)
        mask = torch.ones(rows, length, dtype=torch.long)
        if rows > 1 and length > 1:  # The prompts are padded on the left.
            mask[-1, 0] = 0
        with without_gradients(generating, model):
            output = model(input_ids=tokens, attention_mask=mask, use_cache=True, **cache, **keeping_logits(model, 1))
        latest["logits"] = output.logits[:, -1].to(torch.float32, copy=True)
        latest["scores"] = [latest["logits"] / 0.9 for _ in range(_PROCESSOR_COPIES)].pop()
        latest["probabilities"] = latest["scores"].softmax(-1)
        torch.multinomial(latest["probabilities"], 1)
        return {name: value for name, value in output.items() if name in _CACHES}

    yield functools.partial(sample, job.seq_len - job.completion_tokens)
    if job.completion_tokens > 1:
        yield functools.partial(sample, job.seq_len - 1, **sample(job.seq_len - 2))


def engine_bytes(job: Job) -> int:
    """A colocated engine keeps its weights, its cache and its activations within a share of the whole device."""
    if job.rollout != "colocate" or job.rollout_share is None:
        return 0
    whole = job.memory or (job.capacity if job.device.total is None else job.device.total * GIB)
    return int(job.rollout_share * (whole or 0))


def sync_bytes(job: Job, weights: Sequence[Weight]) -> int:
    """What ms-swift adds while it hands ZeRO-3's weights to an engine. Nothing has been offloaded by then."""
    if job.weight_sync is None or job.zero != 3 or job.rollout not in ("colocate", "server"):
        return 0
    sizes = {weight: weight.numel * weight.itemsize for weight in weights}
    layers = list(dict.fromkeys(w.layer for w in weights if w.layer and part_of(w.name) == "language"))
    batches = job.weight_sync.batches
    groups: collections.Counter[object] = collections.Counter()
    for weight, nbytes in sizes.items():
        if batches is None:
            groups["all"] += nbytes
        elif weight.layer in layers:
            groups[layers.index(weight.layer) // -(-len(layers) // batches)] += nbytes
        else:
            groups[part_of(weight.name) == "language"] += nbytes
    # Merging an adapter builds its product, and scales that.
    merging = 2 * max((nbytes for weight, nbytes in sizes.items() if weight.layer), default=0) if job.lora else 0
    if job.rollout == "server":  # The weights go in flat buckets.
        return max(groups.values()) + max(merging, min(_BUCKET_BYTES, max(groups.values())), *sizes.values())
    # Of an engine that sleeps, only the weights are awake.
    engine = sum(sizes.values()) // job.weight_sync.engine_ranks if job.rollout_sleeps else engine_bytes(job)
    return max(groups.values()) + merging + engine


def gathered_bytes(job: Job, weights: Sequence[Weight]) -> int:
    """The whole weights that a sharded model holds in a pass without gradients. To generate, ZeRO-3 gathers all."""
    if not (job.uses_fsdp or job.zero == 3):
        return 0
    units: collections.Counter[str] = collections.Counter()
    for weight in weights:
        units[weight.unit] += weight.numel * weight.itemsize
    if job.zero == 3 or not job.reshard_after_forward:
        return sum(units.values())
    # Beside the root, FSDP holds one unit, its buffer, and the buffer of the one before.
    return units.pop("", 0) + 3 * max(units.values(), default=0)

"""Making sure that every rank makes the same call. A loader that deals each rank its own batch is the usual mistake."""

import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from hp_modules._core.guards import are_plain
from hp_modules._layers.packing.samples import is_readable
from hp_ops.parallel import all_gather
from hp_ops.simulation import is_dry_run

# Besides its arguments, these decide which collectives a call makes.
MODE, HEAD = "the training mode", "whether the head runs on a stretch"
# These have a checksum each, so that the error can name them. All other arguments share one.
_BATCH = ("input_ids", "inputs_embeds", "attention_mask", "position_ids", "labels", "shift_labels", "pixel_values")
_OUTPUTS = ("output_hidden_states", "output_router_logits", "logits_to_keep", "return_dict")
_NAMED = (*_BATCH, *_OUTPUTS, "skip_logits", "return_log_probs", "return_token_accuracy", MODE, HEAD)
_OTHERS = "the other arguments"
# A trainer may count these on each rank for itself.
_MAY_DIFFER = ("num_items_in_batch",)
# Pixels and embeddings are sampled, so that they need not all go to the host.
_MAX_FLOATS = 1 << 16


def require_same_call(arguments: Mapping[str, Any], tokens: Tensor, group: Any) -> None:
    """Raises on every rank, or on none. It makes the host wait once, before the first layer."""
    if is_dry_run() or not is_readable(tokens):
        return
    sums = dict.fromkeys((*_NAMED, _OTHERS), 0)
    for name, value in sorted(arguments.items()):
        slot = name if name in _NAMED else _OTHERS
        for leaf in () if name in _MAY_DIFFER else tree_leaves(value):
            if isinstance(leaf, Tensor) and are_plain(leaf):
                sums[slot] = _checksum(leaf, sums[slot])
            elif isinstance(leaf, int | float | str | slice):  # Other objects may print their address.
                sums[slot] = zlib.crc32(f"{name}={leaf!r}".encode(), sums[slot])
    # Not every collective library has 64-bit integers.
    own = torch.tensor([each >> 1 for each in sums.values()], dtype=torch.int32, device=tokens.device)
    first, *rest = all_gather(own[None], 0, group).tolist()
    for rank, theirs in enumerate(rest, 1):
        if differing := [name for name, one, other in zip(sums, first, theirs, strict=True) if one != other]:
            raise ValueError(
                f"context parallelism needs the same whole batch on every rank of its group, but ranks 0 and {rank} "
                f"differ in {', '.join(differing)}: deal batches by the data-parallel rank alone, and make the same "
                "call on all ranks"
            )


def _checksum(tensor: Tensor, before: int) -> int:
    values = tensor.detach().flatten()
    if values.is_floating_point():
        values = values[:: len(values) // _MAX_FLOATS | 1].float()
    return zlib.crc32(values.cpu().numpy().tobytes(), zlib.crc32(repr(tuple(tensor.shape)).encode(), before))

"""The chunked form of the rule, in the names that all back ends use.

Take one head, one chunk, and S, the state before it. Q has the scale in it; `*` with a vector scales rows.

    gates   = cumsum(g)                       read = exp(gates), write = exp(gates[-1] - gates), keep = exp(gates[-1])
    decay   = exp(gates[i] - gates[j])        for j <= i, else 0
    scores  = decay * (Q K^T)
    overlap = decay * (K K^T)                 for j < i, else 0

Each token adds `key^T update` to the state. Its update depends on the earlier ones: a triangular system.

    inverse = (I + beta * overlap)^-1
    errors  = beta * (V - read * K S)
    updates = inverse errors
    out     = read * Q S + scores updates
    S'      = keep S + K^T (write * updates)

Backward, from the last chunk to the first:

    d_updates = scores^T d_out + write * K dS'
    d_errors  = inverse^T d_updates
    dS        = keep dS' + Q^T (read * d_out) - K^T (read * beta * d_errors)
    d_scores  = d_out updates^T               d(beta * overlap) = -d_errors updates^T

The rest is local to a chunk. `g[t]` gets the terms whose decay spans token t: the pairs with j < t <= i, the reads
from t on, the writes before t, and keep. The diagonal and the last token's write span no token. They are left out,
not added and cancelled, because under strong decay their rounding error alone would exceed the gradient.
"""

import torch
from torch import Tensor

CHUNK = 64
L2_EPS = 1e-6  # The reference adds this under the root when it normalises q and k.
# exp(-40) is 4e-18, below even float64's resolution. Raising g to this keeps a chunk's sums finite and precise.
MIN_LOG_DECAY = -40.0


def matrix_dtype(q: Tensor, k: Tensor, v: Tensor, compute: torch.dtype) -> torch.dtype:
    """The dtype of the saved inverse and of the kernels' matrix operands. fp16 lacks the range for a state.

    An inverse in bf16 keeps its rounding error, transposed, in its empty upper triangle.
    """
    return torch.bfloat16 if q.dtype == k.dtype == v.dtype == torch.bfloat16 and compute == torch.float32 else compute

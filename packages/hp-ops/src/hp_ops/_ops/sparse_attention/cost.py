"""What a listed key costs, for a layer that could also run dense attention."""

import torch

from hp_ops._core.device_kind import device_kind

# Dense attention makes about so many multiply-adds in the time that a byte takes, on an A2, a 950 or an H100.
_MULTIPLY_ADDS_A_BYTE = 80


def listed_key_cost(device: torch.device, heads: int, width: int) -> tuple[int, int]:
    """The time for one key of one query in `sparse_attention_with_sink`, forward and backward.

    The unit is a multiply-add of dense attention. A CPU is bound by the products. An accelerator is bound by the bytes
    of the gathered rows and of their scores, which are counted here for half precision.
    """
    if device_kind(device) == "cpu":
        return 2 * heads * width, 5 * heads * width
    return _MULTIPLY_ADDS_A_BYTE * (8 * width + 22 * heads), _MULTIPLY_ADDS_A_BYTE * (18 * width + 52 * heads)

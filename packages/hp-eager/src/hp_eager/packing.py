"""Sequences packed end to end in a batch of one.

`cu_seqlens` is `[n + 1]`: 0, then the end of each sequence, so that the last entry is the token count. A sequence
may be empty.
"""

from hp_eager._packing import sequence_numbers
from hp_eager._values import check_boundaries

__all__ = ["check_boundaries", "sequence_numbers"]

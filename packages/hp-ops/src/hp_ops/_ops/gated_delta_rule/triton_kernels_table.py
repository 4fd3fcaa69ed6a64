"""The chunk table of packed sequences. torch would need `searchsorted`, which Ascend runs on its slow AI CPU."""

import triton.language as tl

from hp_ops._core.triton_language import kernel
from hp_ops._ops.gated_delta_rule.triton_tiles import CHUNK


@kernel
def fill_table(
    boundaries: tl.tensor, table: tl.tensor, firsts: tl.tensor, sequences: tl.tensor, length: tl.tensor
) -> None:
    """One program walks the sequences of `boundaries`, which lie within `length`. `table` starts as zeros.

    Boundaries are made to rise from 0 to `length`, so that no kernel goes astray on wrong ones.
    """
    start, chunk = tl.program_id(0), tl.program_id(0)  # zeros of the type that the loop carries
    for sequence in range(sequences):
        end = tl.where(sequence == sequences - 1, length, tl.maximum(tl.load(boundaries + sequence + 1), start))
        tl.store(firsts + sequence, chunk)
        count = (end - start + (CHUNK - 1)) // CHUNK
        for number in range(count):
            first = start + number * CHUNK
            tl.store(table + 2 * (chunk + number), first)
            tl.store(table + 2 * (chunk + number) + 1, tl.minimum(end - first, CHUNK))
        start, chunk = end, chunk + count
    tl.store(firsts + sequences, chunk)

"""Each kernel takes a span of `tokens` queries. `sums` is `[tokens, 2, slots]`: the teacher's mass, then the scores."""

import triton.language as tl

from hp_ops._core.triton_gather import gather_operand, scatter_add
from hp_ops._core.triton_language import device_function, dot, kernel, load, narrow, offset_of, tile_pointers, widen
from hp_ops._ops.lightning_indexer.triton_kernels import relu
from hp_ops._ops.lightning_indexer.triton_kernels_listed import (
    assumed_contents,  # noqa: F401  # A dry run looks for it in each module of kernels.
    key_pointers,
    load_heads,
    query_start,
)

# The scores' gradients lie within [-1, 1], and are mostly tiny. Times this they use fp16's whole range.
_HALF_SCALE = tl.constexpr(2.0**14)


@device_function
def _is_key(table_rows: tl.tensor, PADDING: tl.constexpr) -> tl.tensor:
    return table_rows.to(tl.float32) >= PADDING


@kernel
def attention_terms(
    query: tl.tensor, sample_stride: tl.tensor, token_stride: tl.tensor, head_stride: tl.tensor,
    heads: tl.tensor, width: tl.tensor, table: tl.tensor, table_rows: tl.tensor, extents: tl.tensor,
    first: tl.tensor, tokens: tl.tensor, sequence: tl.tensor, slots: tl.tensor,
    sinks: tl.tensor, scale: tl.tensor, terms: tl.tensor, peaks: tl.tensor, log_totals: tl.tensor,
    PADDING: tl.constexpr, HEADS: tl.constexpr, KEYS: tl.constexpr, COLUMNS: tl.constexpr, REWRITE: tl.constexpr,
) -> None:  # fmt: skip
    """Each head's softmax in three parts: a key's weight is `term * exp(peak - log_total)`.

    A peak is the head's highest logit in a tile of keys, so a term is at most 1. After `[tokens, head tiles]`,
    terms is `[slots, HEADS]`, peaks `[slots / KEYS, HEADS]` and log_totals, which counts the sink, `[HEADS]`.
    """
    head_tiles, head_lanes = tl.cdiv(heads, HEADS), tl.arange(0, HEADS)
    for task in range(tl.program_id(0), tokens * head_tiles, tl.num_programs(0)):
        token, head = task // head_tiles, task % head_tiles * HEADS
        start = query_start(query, first + token, sequence, sample_stride, token_stride)
        # As the right operand, the query stays on chip for all its keys.
        queries = load_heads(start, table, head, heads, head_stride, width, HEADS, COLUMNS)
        # The sink starts the running softmax. A lane past the last head gets one that leaves its keys nothing.
        sink = tl.load(sinks + head + head_lanes, mask=head + head_lanes < heads, other=1e38)
        highest, total = tl.maximum(sink, -1e38, propagate_nan=tl.PropagateNan.ALL), tl.full((HEADS,), 1.0, tl.float32)
        for slot in range(0, tl.load(extents + token), KEYS):
            rows = tl.load(table_rows + offset_of(token, slots) + slot + tl.arange(0, KEYS))
            logits = dot(gather_operand(key_pointers(table, rows, COLUMNS), REWRITE), tl.trans(queries)) * scale
            logits += tl.where(_is_key(rows, PADDING), 0.0, float("-inf"))[:, None]
            peak = tl.maximum(tl.max(logits, 0), -1e38)
            tile = tl.exp(logits - peak[None, :])
            out = tile_pointers(terms + offset_of(task, slots) * HEADS, slot, HEADS, head_lanes, KEYS)
            tl.store(out, tile.to(terms.dtype.element_ty))
            tl.store(peaks + offset_of(task * (slots // KEYS) + slot // KEYS, HEADS) + head_lanes, peak)
            higher = tl.maximum(highest, peak)
            total = total * tl.exp(highest - higher) + tl.sum(tile, 0) * tl.exp(peak - higher)
            highest = higher
        tl.store(log_totals + offset_of(task, HEADS) + head_lanes, highest + tl.log(total))


@kernel
def attention_mass(
    terms: tl.tensor, peaks: tl.tensor, log_totals: tl.tensor, extents: tl.tensor, sums: tl.tensor,
    tokens: tl.tensor, heads: tl.tensor, slots: tl.tensor,
    HEADS: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """The attention weights summed over the heads. The tile must be that of `attention_terms`."""
    head_tiles, head_lanes = tl.cdiv(heads, HEADS), tl.arange(0, HEADS)
    for token in range(tl.program_id(0), tokens, tl.num_programs(0)):
        for slot in range(0, tl.load(extents + token), KEYS):
            mass = tl.zeros((KEYS,), tl.float32)
            for task in range(token * head_tiles, (token + 1) * head_tiles):
                tile = tl.load(tile_pointers(terms + offset_of(task, slots) * HEADS, slot, HEADS, head_lanes, KEYS))
                peak = tl.load(peaks + offset_of(task * (slots // KEYS) + slot // KEYS, HEADS) + head_lanes)
                log_total = tl.load(log_totals + offset_of(task, HEADS) + head_lanes)
                mass += tl.sum(tile.to(tl.float32) * tl.exp(peak - log_total)[None, :], 1)
            tl.store(sums + offset_of(token, 2 * slots) + slot + tl.arange(0, KEYS), mass)


@device_function
def _mass_and_scores(
    sums: tl.tensor, table_rows: tl.tensor, row: tl.tensor, tokens: tl.tensor, slot: tl.tensor, slots: tl.tensor,
    ROWS: tl.constexpr, PADDING: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """A `[ROWS, PADDING]` tile of each. Padding has no mass, and the reference's score of -1e9."""
    lanes = slot + tl.arange(0, PADDING)
    live = (row + tl.arange(0, ROWS) < tokens)[:, None] & (lanes < slots)[None, :]
    real = _is_key(tl.load(tile_pointers(table_rows, row, slots, lanes, ROWS), mask=live, other=0), PADDING)
    mass = load(tile_pointers(sums, row, 2 * slots, lanes, ROWS), live)
    scores = load(tile_pointers(sums + slots, row, 2 * slots, lanes, ROWS), live)
    return tl.where(real, mass, 0.0), tl.where(real, scores, -1e9)


@kernel
def divergence(
    sums: tl.tensor, table_rows: tl.tensor, losses: tl.tensor, d_scores: tl.tensor, tokens: tl.tensor, slots: tl.tensor,
    ROWS: tl.constexpr, PADDING: tl.constexpr,
) -> None:  # fmt: skip
    """Each query's KL divergence, and its `[tokens, slots]` gradient for the scores unless `d_scores` is None."""
    for task in range(tl.program_id(0), tl.cdiv(tokens, ROWS), tl.num_programs(0)):
        row = task * ROWS
        row_lanes, peak = row + tl.arange(0, ROWS), tl.full((ROWS,), -1e38, tl.float32)
        total_mass, total = tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS,), tl.float32)
        for slot in range(0, slots, PADDING):
            mass, scores = _mass_and_scores(sums, table_rows, row, tokens, slot, slots, ROWS, PADDING)
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            total = total * tl.exp(peak - new_peak) + tl.sum(tl.exp(scores - new_peak[:, None]), 1)
            total_mass, peak = total_mass + tl.sum(mass, 1), new_peak
        # A query without mass adds nothing to the loss or to the gradients.
        counts, divisor = tl.where(total_mass == 0.0, 0.0, 1.0), tl.where(total_mass == 0.0, 1.0, total_mass)
        loss, log_total = tl.zeros((ROWS,), tl.float32), tl.log(total)
        for slot in range(0, slots, PADDING):
            mass, scores = _mass_and_scores(sums, table_rows, row, tokens, slot, slots, ROWS, PADDING)
            teacher, log_student = mass / divisor[:, None], scores - peak[:, None] - log_total[:, None]
            loss += tl.sum(teacher * (tl.log(tl.where(teacher == 0.0, 1.0, teacher)) - log_student), 1)
            if d_scores is not None:
                lanes = slot + tl.arange(0, PADDING)
                live = (row_lanes < tokens)[:, None] & (lanes < slots)[None, :]
                gradient = tl.exp(log_student) * counts[:, None] - teacher
                tl.store(tile_pointers(d_scores, row, slots, lanes, ROWS), gradient, mask=live)
        tl.store(losses + row_lanes, loss, mask=row_lanes < tokens)


@kernel
def student_gradients(
    query: tl.tensor, sample_stride: tl.tensor, token_stride: tl.tensor, head_stride: tl.tensor,
    heads: tl.tensor, width: tl.tensor, table: tl.tensor, table_rows: tl.tensor, extents: tl.tensor,
    first: tl.tensor, tokens: tl.tensor, sequence: tl.tensor, slots: tl.tensor,
    weights: tl.tensor, d_scores: tl.tensor, factor: tl.tensor,
    d_query: tl.tensor, d_listed: tl.tensor, d_weights: tl.tensor,
    GPU: tl.constexpr, HEADS: tl.constexpr, KEYS: tl.constexpr, COLUMNS: tl.constexpr, REWRITE: tl.constexpr,
) -> None:  # fmt: skip
    """`factor` times the gradients of the span's queries, of their keys and of the weights, for those not None.

    `d_listed` is `[tokens, head tiles, slots, COLUMNS]`. It is left for `add_to_keys` to scale.

    The gradient of a product that passed the ReLU is `factor * d_score * weight`, which is too small for fp16. So
    the matrix products take it scaled up, and their fp32 results are scaled back.
    """
    head_tiles, key_lanes, columns = tl.cdiv(heads, HEADS), tl.arange(0, KEYS), tl.arange(0, COLUMNS)
    for task in range(tl.program_id(0), tokens * head_tiles, tl.num_programs(0)):
        token, head = task // head_tiles, task % head_tiles * HEADS
        start = query_start(query, first + token, sequence, sample_stride, token_stride)
        head_lanes = head + tl.arange(0, HEADS)
        weight = load(weights + offset_of(token, heads) + head_lanes, head_lanes < heads)
        largest = tl.maximum(tl.max(tl.abs(weight), 0), 1e-20) if table.dtype.element_ty == tl.float16 else 1.0
        queries = load_heads(start, table, head, heads, head_stride, width, HEADS, COLUMNS)
        query_sums, weight_sums = tl.zeros((HEADS, COLUMNS), tl.float32), tl.zeros((HEADS,), tl.float32)
        for slot in range(0, tl.load(extents + token), KEYS):
            at = offset_of(token, slots) + slot
            rows, d_score = tl.load(table_rows + at + key_lanes), tl.load(d_scores + at + key_lanes)
            keys = gather_operand(key_pointers(table, rows, COLUMNS), REWRITE)
            # Ascend may overwrite a left operand, so it loads a copy.
            left = queries if GPU else load_heads(start, table, head, heads, head_stride, width, HEADS, COLUMNS)
            dots = dot(left, tl.trans(keys))
            if d_weights is not None:
                weight_sums += tl.sum(relu(dots) * d_score[None, :], 1)
            passed = tl.where(dots > 0.0, (d_score * _HALF_SCALE)[None, :], 0.0)
            if d_query is not None:
                query_sums += dot(narrow(passed, keys.dtype), keys)
            if d_listed is not None:
                d_dots = passed * (weight / largest)[:, None]
                d_keys = dot(tl.trans(narrow(d_dots, keys.dtype)), queries) * largest
                tile = tile_pointers(d_listed + offset_of(task, slots) * COLUMNS, slot, COLUMNS, columns, KEYS)
                tl.store(tile, narrow(d_keys, d_listed.dtype.element_ty))
        if d_weights is not None:
            tl.store(d_weights + offset_of(token, heads) + head_lanes, weight_sums * factor, mask=head_lanes < heads)
        if d_query is not None:
            out = tile_pointers(d_query + offset_of(token, heads) * width, head, width, columns, HEADS)
            live = (head_lanes < heads)[:, None] & (columns < width)[None, :]
            tl.store(out, query_sums * (weight * (factor / _HALF_SCALE))[:, None], mask=live)


@kernel
def add_to_keys(
    d_listed: tl.tensor, table_rows: tl.tensor, extents: tl.tensor, d_table: tl.tensor,
    factor: tl.tensor, tokens: tl.tensor, head_tiles: tl.tensor, slots: tl.tensor,
    KEYS: tl.constexpr, COLUMNS: tl.constexpr, GPU: tl.constexpr,
) -> None:  # fmt: skip
    """Add the rows that `student_gradients` wrote to the table's. The tile must be that of that kernel."""
    columns = tl.arange(0, COLUMNS)
    for token in range(tl.program_id(0), tokens, tl.num_programs(0)):
        for slot in range(0, tl.load(extents + token), KEYS):
            sums = tl.zeros((KEYS, COLUMNS), tl.float32)
            for task in range(token * head_tiles, (token + 1) * head_tiles):
                tile = tile_pointers(d_listed + offset_of(task, slots) * COLUMNS, slot, COLUMNS, columns, KEYS)
                sums += widen(tl.load(tile)) * (factor / _HALF_SCALE)
            rows = tl.load(table_rows + offset_of(token, slots) + slot + tl.arange(0, KEYS))
            scatter_add(key_pointers(d_table, rows, COLUMNS), sums, GPU)

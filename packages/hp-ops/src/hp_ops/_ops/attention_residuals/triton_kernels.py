"""Statistics are `[N + 1, T]`. Index 0 is the prefix, which lies apart from the history."""

import triton.language as tl

from hp_ops._core.triton_language import device_function, kernel, load, offset_of, store, tile_pointers


@device_function
def _keep(base: tl.tensor, start: tl.tensor, values: tl.tensor, live_rows: tl.tensor) -> None:
    tl.store(base + start + tl.arange(0, live_rows.shape[0]), values, mask=live_rows)


@device_function
def _keep_sums(
    values: tl.tensor, against: tl.tensor, dots: tl.tensor, squares: tl.tensor, at: tl.tensor, live_rows: tl.tensor
) -> None:
    _keep(dots, at, tl.sum(values * against, 1), live_rows)
    if squares is not None:
        _keep(squares, at, tl.sum(values * values, 1), live_rows)


@kernel
def block_dots(
    prefix: tl.tensor, history: tl.tensor, other: tl.tensor, dots: tl.tensor, squares: tl.tensor,
    prefix_stride: tl.tensor, history_stride: tl.tensor, block_stride: tl.tensor, other_stride: tl.tensor,
    tokens: tl.tensor, blocks: tl.tensor, width: tl.tensor, groups: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Each column tile's share, `[column tiles, N + 1, T]`, of the blocks' dots with `other` and with themselves."""
    for task in range(tl.program_id(0), groups * tl.cdiv(width, COLUMNS), tl.num_programs(0)):
        columns = task // groups * COLUMNS + tl.arange(0, COLUMNS)
        share = offset_of(task // groups * (blocks + 1), tokens)
        for row in range(task % groups * ROWS, tokens, groups * ROWS):
            live_rows = row + tl.arange(0, ROWS) < tokens
            live = live_rows[:, None] & (columns < width)[None, :]
            against = load(tile_pointers(other, row, other_stride, columns, ROWS), live)
            running = load(tile_pointers(prefix, row, prefix_stride, columns, ROWS), live)
            _keep_sums(running, against, dots, squares, share + row, live_rows)
            for block in range(blocks):
                source = history + offset_of(block, block_stride)
                values = load(tile_pointers(source, row, history_stride, columns, ROWS), live)
                _keep_sums(values, against, dots, squares, share + offset_of(block + 1, tokens) + row, live_rows)


@device_function
def _score(
    values: tl.tensor, query: tl.tensor, dots: tl.tensor, squares: tl.tensor, rstd: tl.tensor, scores: tl.tensor,
    at: tl.tensor, live_rows: tl.tensor, keeps: tl.tensor, width: tl.tensor, eps: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    if dots is None:
        dot, square = tl.sum(values * query, 1), tl.sum(values * values, 1)
    else:
        lanes = tl.arange(0, live_rows.shape[0])
        dot, square = load(dots + at + lanes, live_rows), load(squares + at + lanes, live_rows)
    inverse = tl.rsqrt(square / width + eps)
    if keeps:
        _keep(rstd, at, inverse, live_rows)
        _keep(scores, at, dot * inverse, live_rows)
    return dot * inverse, inverse


@kernel
def forward(
    prefix: tl.tensor, history: tl.tensor, queries: tl.tensor, dots: tl.tensor, squares: tl.tensor,
    out: tl.tensor, rstd: tl.tensor, scores: tl.tensor,
    prefix_stride: tl.tensor, history_stride: tl.tensor, block_stride: tl.tensor,
    tokens: tl.tensor, blocks: tl.tensor, width: tl.tensor, groups: tl.tensor, eps: tl.tensor,
    NORMALIZE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """An online softmax: the mixture so far is rescaled whenever a higher score arrives.

    `dots` and `squares` are None when a tile holds whole rows.
    """
    for task in range(tl.program_id(0), groups * tl.cdiv(width, COLUMNS), tl.num_programs(0)):
        columns = task // groups * COLUMNS + tl.arange(0, COLUMNS)
        query = load(queries + columns, columns < width)[None, :]
        keeps = task < groups
        for row in range(task % groups * ROWS, tokens, groups * ROWS):
            live_rows = row + tl.arange(0, ROWS) < tokens
            live = live_rows[:, None] & (columns < width)[None, :]
            mixture = load(tile_pointers(prefix, row, prefix_stride, columns, ROWS), live)
            top, first_inverse = _score(mixture, query, dots, squares, rstd, scores, row, live_rows, keeps, width, eps)
            if NORMALIZE:
                mixture *= first_inverse[:, None]
            total = tl.full((ROWS,), 1.0, tl.float32)
            for block in range(blocks):
                source, at = history + offset_of(block, block_stride), offset_of(block + 1, tokens) + row
                values = load(tile_pointers(source, row, history_stride, columns, ROWS), live)
                score, inverse = _score(values, query, dots, squares, rstd, scores, at, live_rows, keeps, width, eps)
                new_top = tl.maximum(top, score)
                rescale, share = tl.exp(top - new_top), tl.exp(score - new_top)
                top, total = new_top, total * rescale + share
                if NORMALIZE:
                    share *= inverse
                mixture = mixture * rescale[:, None] + values * share[:, None]
            store(tile_pointers(out, row, width, columns, ROWS), mixture * (1.0 / total)[:, None], live)


@kernel
def backward(
    d_out: tl.tensor, prefix: tl.tensor, history: tl.tensor, queries: tl.tensor, out: tl.tensor,
    rstd: tl.tensor, scores: tl.tensor, probabilities: tl.tensor, likeliest: tl.tensor,
    pulls: tl.tensor, total_pulls: tl.tensor, d_prefix: tl.tensor, d_history: tl.tensor, partials: tl.tensor,
    d_out_stride: tl.tensor, prefix_stride: tl.tensor, history_stride: tl.tensor, block_stride: tl.tensor,
    tokens: tl.tensor, blocks: tl.tensor, width: tl.tensor, groups: tl.tensor,
    NORMALIZE: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """A block's pull is d_out's dot with its term of the mixture, and its score's gradient needs the total pull.

    A tile of whole rows gets no `pulls`. To read each block once, it takes d_out's dot with `out` for the total. But
    `out` was rounded, and where the softmax is peaked that error is as large as the likeliest score's gradient. So
    the likeliest block comes last, when the exact total is known, and the query's gradient is then corrected for
    the others. `d_history`, and `partials`, `[groups, width]`, are None for what is frozen.
    """
    for task in range(tl.program_id(0), groups * tl.cdiv(width, COLUMNS), tl.num_programs(0)):
        columns = task // groups * COLUMNS + tl.arange(0, COLUMNS)
        live = columns < width
        query = load(queries + columns, live)
        d_query = tl.zeros((COLUMNS,), tl.float32)
        for token in range(task % groups, tokens, groups):
            d_mixture = load(d_out + offset_of(token, d_out_stride) + columns, live)
            if pulls is None:
                estimate = tl.sum(d_mixture * load(out + offset_of(token, width) + columns, live), 0)
            else:
                estimate = tl.load(total_pulls + token)
            last, total = tl.load(likeliest + token), 0.0
            estimated_keys = tl.zeros((COLUMNS,), tl.float32)
            for step in range(blocks + 1):
                index = (last + 1 + step) % (blocks + 1)
                block, at = tl.maximum(index - 1, 0), offset_of(index, tokens) + token
                if index == 0:
                    values = load(prefix + offset_of(token, prefix_stride) + columns, live)
                else:
                    values = load(
                        history + offset_of(token, history_stride) + offset_of(block, block_stride) + columns, live
                    )
                inverse, probability = tl.load(rstd + at), tl.load(probabilities + at)
                of_d_out = probability
                if NORMALIZE:
                    of_d_out *= inverse
                if pulls is None:
                    pull = of_d_out * tl.sum(values * d_mixture, 0)
                    total += pull
                    d_score = pull - probability * tl.where(step == blocks, total, estimate)
                else:
                    pull = tl.load(pulls + at)
                    d_score = pull - probability * estimate
                of_query, of_block = d_score * inverse, d_score * tl.load(scores + at)
                if NORMALIZE:
                    of_block += pull
                d_values = d_mixture * of_d_out + query * of_query - values * (of_block * inverse * inverse / width)
                if index == 0:
                    store(d_prefix + offset_of(token, width) + columns, d_values, live)
                elif d_history is not None:
                    store(d_history + offset_of(offset_of(token, blocks) + block, width) + columns, d_values, live)
                if partials is not None:
                    d_query += values * of_query
                    if pulls is None:  # Next to `pull`, this crashes CANN 9.0's compiler for the 950.
                        estimated_keys += values * tl.where(step == blocks, 0.0, probability * inverse)
            if partials is not None and pulls is None:
                d_query += estimated_keys * (estimate - total)
        if partials is not None:
            tl.store(partials + offset_of(task % groups, width) + columns, d_query, mask=live)

import triton.language as tl

from hp_ops._core.triton_language import device_function, kernel, load, offset_of, store, tile_pointers


@device_function
def _slab(
    base: tl.tensor, slab: tl.tensor, inner: tl.tensor, outer_stride: tl.tensor, inner_stride: tl.tensor
) -> tl.tensor:
    return base + offset_of(slab // inner, outer_stride) + offset_of(slab % inner, inner_stride)


@device_function
def _load_pairs(
    base: tl.tensor, row: tl.tensor, stride: tl.tensor, columns: tl.tensor, live: tl.tensor, pairs: tl.tensor,
    ROWS: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVE: tl.constexpr, STRIDED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    if not INTERLEAVE:
        a = load(tile_pointers(base, row, stride, columns, ROWS), live)
        b = load(tile_pointers(base + pairs, row, stride, columns, ROWS), live)
    elif STRIDED:
        a = load(tile_pointers(base, row, stride, columns * 2, ROWS), live)
        b = load(tile_pointers(base, row, stride, columns * 2 + 1, ROWS), live)
    else:
        a, b = tl.split(tl.reshape(load(tile_pointers(base, row, stride, columns, ROWS), live), (ROWS, PAIRS, 2)))
    return a, b


@device_function
def _rotate(
    x: tl.tensor, cos: tl.tensor, sin: tl.tensor, out: tl.tensor,
    x_outer: tl.tensor, x_inner: tl.tensor, x_row: tl.tensor,
    cos_outer: tl.tensor, cos_inner: tl.tensor, cos_row: tl.tensor,
    sin_outer: tl.tensor, sin_inner: tl.tensor, sin_row: tl.tensor,
    out_outer: tl.tensor, out_inner: tl.tensor, out_row: tl.tensor,
    tasks: tl.tensor, inner: tl.tensor, rows: tl.tensor, pairs: tl.tensor, sharing: tl.tensor, share: tl.tensor,
    ROWS: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVE: tl.constexpr, STRIDED: tl.constexpr, TRANSPOSED: tl.constexpr,
) -> None:  # fmt: skip
    """A slab is one `[rows, features]` matrix. TRANSPOSED applies the transpose of the rotation: its backward.

    STRIDED loads the two halves of interleaved pairs one after the other, instead of splitting one tile.
    """
    pair_tiles, row_tiles, splits = tl.cdiv(pairs, PAIRS), tl.cdiv(rows, ROWS), tl.cdiv(sharing, share)
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        row, group = task // pair_tiles % row_tiles * ROWS, task // pair_tiles // row_tiles
        pair, live_rows = task % pair_tiles * PAIRS, (row + tl.arange(0, ROWS) < rows)[:, None]
        features = 2 * pair + tl.arange(0, 2 * PAIRS)
        live_features = live_rows & (features < 2 * pairs)[None, :]
        if INTERLEAVE and not STRIDED:
            columns, live = features, live_features
        else:
            columns = pair + tl.arange(0, PAIRS)
            live = live_rows & (columns < pairs)[None, :]

        family = group // splits * sharing
        cosines, sines = (
            _slab(cos, family, inner, cos_outer, cos_inner),
            _slab(sin, family, inner, sin_outer, sin_inner),
        )
        cos_a, cos_b = _load_pairs(cosines, row, cos_row, columns, live, pairs, ROWS, PAIRS, INTERLEAVE, STRIDED)
        sin_a, sin_b = _load_pairs(sines, row, sin_row, columns, live, pairs, ROWS, PAIRS, INTERLEAVE, STRIDED)
        if TRANSPOSED:
            b_into_a, a_into_b = sin_b, -sin_a
        else:
            b_into_a, a_into_b = -sin_a, sin_b

        first = family + group % splits * share
        for slab in range(first, tl.minimum(first + share, family + sharing)):
            source, target = _slab(x, slab, inner, x_outer, x_inner), _slab(out, slab, inner, out_outer, out_inner)
            a, b = _load_pairs(source, row, x_row, columns, live, pairs, ROWS, PAIRS, INTERLEAVE, STRIDED)
            rotated_a, rotated_b = a * cos_a + b * b_into_a, b * cos_b + a * a_into_b
            if INTERLEAVE:
                rotated = tl.interleave(rotated_a, rotated_b)
                store(tile_pointers(target, row, out_row, features, ROWS), rotated, live_features)
            else:
                store(tile_pointers(target, row, out_row, columns, ROWS), rotated_a, live)
                store(tile_pointers(target + pairs, row, out_row, columns, ROWS), rotated_b, live)


@kernel
def rotate(
    x: tl.tensor, cos: tl.tensor, sin: tl.tensor, out: tl.tensor,
    x_outer: tl.tensor, x_inner: tl.tensor, x_row: tl.tensor,
    cos_outer: tl.tensor, cos_inner: tl.tensor, cos_row: tl.tensor,
    sin_outer: tl.tensor, sin_inner: tl.tensor, sin_row: tl.tensor,
    out_outer: tl.tensor, out_inner: tl.tensor, out_row: tl.tensor,
    tasks: tl.tensor, inner: tl.tensor, rows: tl.tensor, pairs: tl.tensor, sharing: tl.tensor, share: tl.tensor,
    ROWS: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVE: tl.constexpr, STRIDED: tl.constexpr, TRANSPOSED: tl.constexpr,
) -> None:  # fmt: skip
    _rotate(
        x, cos, sin, out, x_outer, x_inner, x_row, cos_outer, cos_inner, cos_row, sin_outer, sin_inner, sin_row,
        out_outer, out_inner, out_row, tasks, inner, rows, pairs, sharing, share,
        ROWS, PAIRS, INTERLEAVE, STRIDED, TRANSPOSED,
    )  # fmt: skip


@kernel
def rotate_both(
    x: tl.tensor, cos: tl.tensor, sin: tl.tensor, out: tl.tensor,
    x_outer: tl.tensor, x_inner: tl.tensor, x_row: tl.tensor,
    cos_outer: tl.tensor, cos_inner: tl.tensor, cos_row: tl.tensor,
    sin_outer: tl.tensor, sin_inner: tl.tensor, sin_row: tl.tensor,
    out_outer: tl.tensor, out_inner: tl.tensor, out_row: tl.tensor,
    tasks: tl.tensor, inner: tl.tensor, rows: tl.tensor, pairs: tl.tensor, sharing: tl.tensor, share: tl.tensor,
    k_x: tl.tensor, k_cos: tl.tensor, k_sin: tl.tensor, k_out: tl.tensor,
    k_x_outer: tl.tensor, k_x_inner: tl.tensor, k_x_row: tl.tensor,
    k_cos_outer: tl.tensor, k_cos_inner: tl.tensor, k_cos_row: tl.tensor,
    k_sin_outer: tl.tensor, k_sin_inner: tl.tensor, k_sin_row: tl.tensor,
    k_out_outer: tl.tensor, k_out_inner: tl.tensor, k_out_row: tl.tensor,
    k_tasks: tl.tensor, k_inner: tl.tensor, k_rows: tl.tensor,
    k_pairs: tl.tensor, k_sharing: tl.tensor, k_share: tl.tensor,
    ROWS: tl.constexpr, PAIRS: tl.constexpr, K_ROWS: tl.constexpr, K_PAIRS: tl.constexpr,
    INTERLEAVE: tl.constexpr, STRIDED: tl.constexpr, TRANSPOSED: tl.constexpr,
) -> None:  # fmt: skip
    """Each program takes its share of the query's tasks, and then of the key's."""
    _rotate(
        x, cos, sin, out, x_outer, x_inner, x_row, cos_outer, cos_inner, cos_row, sin_outer, sin_inner, sin_row,
        out_outer, out_inner, out_row, tasks, inner, rows, pairs, sharing, share,
        ROWS, PAIRS, INTERLEAVE, STRIDED, TRANSPOSED,
    )  # fmt: skip
    _rotate(
        k_x, k_cos, k_sin, k_out, k_x_outer, k_x_inner, k_x_row, k_cos_outer, k_cos_inner, k_cos_row, k_sin_outer,
        k_sin_inner, k_sin_row, k_out_outer, k_out_inner, k_out_row, k_tasks, k_inner, k_rows, k_pairs, k_sharing,
        k_share, K_ROWS, K_PAIRS, INTERLEAVE, STRIDED, TRANSPOSED,
    )  # fmt: skip

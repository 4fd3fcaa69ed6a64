"""Kernels with the faults that the compile check must catch."""

import triton.language as tl

from hp_ops._core.triton_language import kernel


@kernel
def square(source, target, count, BLOCK: tl.constexpr):
    for start in range(tl.program_id(0) * BLOCK, count, tl.num_programs(0) * BLOCK):
        lanes = start + tl.arange(0, BLOCK)
        values = tl.load(source + lanes, mask=lanes < count, other=0.0)
        tl.store(target + lanes, values * values, mask=lanes < count)


@kernel
def gather(source, order, target, count, BLOCK: tl.constexpr, WIDTH: tl.constexpr):
    for start in range(tl.program_id(0) * BLOCK, count, tl.num_programs(0) * BLOCK):
        lanes = start + tl.arange(0, BLOCK)
        picks = tl.load(order + lanes)
        if WIDTH == 1:
            tl.store(target + lanes, tl.load(source + picks))
        else:
            columns = tl.arange(0, WIDTH)[None, :]
            tl.store(target + lanes[:, None] * WIDTH + columns, tl.load(source + picks[:, None] * WIDTH + columns))


@kernel
def scatter(source, order, target, count, BLOCK: tl.constexpr):
    for start in range(tl.program_id(0) * BLOCK, count, tl.num_programs(0) * BLOCK):
        lanes = start + tl.arange(0, BLOCK)
        tl.store(target + tl.load(order + lanes), tl.load(source + lanes))


@kernel
def add_rows(source, order, target, count, BLOCK: tl.constexpr, WIDTH: tl.constexpr, MASKED: tl.constexpr):
    for start in range(tl.program_id(0) * BLOCK, count, tl.num_programs(0) * BLOCK):
        lanes, columns = start + tl.arange(0, BLOCK), tl.arange(0, WIDTH)[None, :]
        picks = tl.load(order + lanes)[:, None]
        rows = tl.load(source + lanes[:, None] * WIDTH + columns)
        tl.atomic_add(target + picks * WIDTH + columns, rows, mask=picks >= 0 if MASKED else None)


@kernel
def copy_unmasked(source, target, count, BLOCK: tl.constexpr):
    for start in range(tl.program_id(0) * BLOCK, count, tl.num_programs(0) * BLOCK):
        lanes = start + tl.arange(0, BLOCK)
        tl.store(target + lanes, tl.load(source + lanes, mask=lanes < count, other=0.0))


@kernel
def add_products_to_rows(left, right, order, target, width, count, BLOCK: tl.constexpr):
    """The gradient of gathered keys in one kernel: a product, whose rows are added where a list says."""
    lanes = tl.arange(0, BLOCK)
    square = lanes[:, None] * BLOCK + lanes[None, :]
    for start in range(tl.program_id(0) * BLOCK, count, tl.num_programs(0) * BLOCK):
        sums = tl.dot(tl.load(left + start * BLOCK + square), tl.load(right + start * BLOCK + square))
        sums *= tl.where(lanes + start % BLOCK < width, 1.0, 0.0)[None, :]
        tl.atomic_add(target + tl.load(order + start + lanes)[:, None] * BLOCK + lanes[None, :], sums)


@kernel
def multiply_gathered(left, table, order, target, count, BLOCK: tl.constexpr, SCALED: tl.constexpr):
    lanes = tl.arange(0, BLOCK)
    square = lanes[:, None] * BLOCK + lanes[None, :]
    for start in range(tl.program_id(0) * BLOCK, count, tl.num_programs(0) * BLOCK):
        rows = tl.load(table + tl.load(order + start + lanes)[:, None] * BLOCK + lanes[None, :])
        product = tl.dot(tl.load(left + start * BLOCK + square), rows)
        tl.store(target + start * BLOCK + square, product * 3.0 if SCALED else product)

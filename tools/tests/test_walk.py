"""The walk of a planned module, on modules small enough to work out by hand."""

import textwrap

import numpy as np
import pytest

from tools.compile_check.walk.program import Memory, Work, walk
from tools.compile_check.walk.syntax import WalkError, parse

GM, UB = "#hivm.address_space<gm>", "#hivm.address_space<ub>"
HEAD = """\
#map = affine_map<()[s0, s1] -> (64, -s0 + s1)>
#map1 = affine_map<(d0)[s0] -> ((d0 * 3) ceildiv s0 + d0 mod 2 - d0 floordiv 4)>
module attributes {spec = #dlti.dl_entry<"UB_SIZE", 8192 : i32>} {
  func.func @size() -> index attributes {type = #hacc.host_func_type<infer_workspace_shape_function>} {
    %c1024 = arith.constant 1024 : index
    return %c1024 : index
  }
"""
PARAMETERS = (
    f"%space: memref<?xi8, {GM}> {{hacc.arg_type = #hacc.arg_type<workspace>}}, %x: memref<?xf32, {GM}>, "
    f"%table: memref<?xi32, {GM}> {{tt.tensor_kind = 0 : i32}}, %n: index, %grid: index, %y: i32, %z: i32"
)
PROLOGUE = f"""\
%c0 = arith.constant 0 : index
%c1 = arith.constant 1 : index
%c64 = arith.constant 64 : index
%zero = arith.constant 0.000000e+00 : f32
%program = hivm.hir.get_block_idx -> i64
%tile = hivm.hir.pointer_cast(%c0) : memref<64xf32, {UB}>
hivm.hir.vbrc ins(%zero : f32) outs(%tile : memref<64xf32, {UB}>)
"""


def entry(core, body):
    lines = textwrap.indent((PROLOGUE if core == "AIV" else "") + textwrap.dedent(body), "    ")
    attributes = f"hacc.entry, hivm.func_core_type = #hivm.func_core_type<{core}>"
    return f"  func.func @kernel({PARAMETERS}) attributes {{{attributes}}} {{\n{lines}\n    return\n  }}\n"


def run(body, *, cube=None, n=0, elements=1000, table=(0,), programs=1):
    text = HEAD + ("" if cube is None else entry("AIC", cube)) + entry("AIV", body) + "}\n"
    return walk(parse(text), [Memory("x", elements), Memory("table", len(table), np.array(table)), n], programs)


def store(offset, size="64", suffix=""):
    return f"""
        %to = memref.reinterpret_cast %x to offset: [{offset}], sizes: [{size}], strides: [1] : memref<?xf32, {GM}>
        hivm.hir.store ins(%tile : memref<64xf32, {UB}>) outs(%to : memref<?xf32, {GM}>){suffix}
    """


def value_of(body, **keywords):
    """`%value`, read from the complaint about a store at that offset."""
    with pytest.raises(WalkError, match="touches") as caught:
        run(body + store("%value"), elements=0, **keywords)
    return int(str(caught.value).split("elements ")[1].split()[0].replace(",", ""))


MASKED_LOOP = f"""
    %first = arith.muli %program, %c64 : index
    %step = arith.muli %grid, %c64 : index
    scf.for %start = %first to %n step %step {{
      %size = affine.min #map()[%start, %n]
      hivm.hir.vadd ins(%tile, %zero : memref<64xf32, {UB}>, f32) outs(%tile : memref<64xf32, {UB}>)
      {store("%start", "%size")}
    }}
"""


def test_counts_of_a_loop_that_programs_share():
    """Sixteen tiles go to three programs, so the busiest has six, and one step to fill its tile."""
    assert run(MASKED_LOOP, n=1000, programs=3) == Work(7, global_bytes=4000, copies=6, waits=0, idle_loops=0)


@pytest.mark.parametrize("n", [1001, 64 * 100_001])
def test_the_one_trip_that_goes_too_far_is_found(n):
    with pytest.raises(WalkError, match=f"program {(n - 1) // 64 % 7} touches .* of x, which has {n - 1:,}"):
        run(MASKED_LOOP, n=n, elements=n - 1, programs=7)


def test_a_loop_without_trips_is_counted():
    assert run(MASKED_LOOP, n=0).idle_loops == 1


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ("%value = affine.apply #map1(%n)[%c64]", -2 + 1 + 12),
        ("%d = arith.constant 2 : index\n%value = arith.divsi %n, %d : index", -22),
        ("%d = arith.constant 2 : index\n%value = arith.remsi %n, %d : index", -1),
        ("%b = arith.cmpi ult, %n, %c0 : index\n%value = arith.select %b, %c1, %c64 : index", 64),
        ("%b = arith.cmpi slt, %n, %c0 : index\n%value = arith.extui %b : i1 to i64", 1),
        ("%b = arith.index_cast %c64 : index to i1\n%value = arith.extsi %b : i1 to i64", 0),
        ("%a = arith.constant 49152 : i32\n%value = arith.muli %a, %a : i32", 49152**2 - 2**32),
        ("%a = arith.constant 0x42280000 : f32\n%value = arith.fptosi %a : f32 to i32", 42),
    ],
)
def test_arithmetic(lines, expected):
    assert value_of(lines, n=-45) == expected


def test_a_loop_carries_integers_and_reads_a_table():
    body = f"""
        %r:2 = scf.for %i = %c0 to %n step %c1 iter_args(%sum = %c0, %t = %tile) -> (index, memref<64xf32, {UB}>) {{
          %item = memref.load %table[%i] : memref<?xi32, {GM}>
          %next = arith.addi %sum, %item : index
          scf.yield %next, %t : index, memref<64xf32, {UB}>
        }}
        %value = arith.addi %r#0, %c0 : index
    """
    assert value_of(body, n=3, table=(5, 60, 700, 8000)) == 765
    with pytest.raises(WalkError, match="elements 4 to 4 of table"):
        run(body, n=5, table=(5, 60, 700, 8000))


def test_programs_take_their_own_branches():
    body = """
        %last = arith.cmpi eq, %program, %n : index
        %at = scf.if %last -> (index) {
          scf.yield %c64 : index
        } else {
          scf.yield %c0 : index
        }
    """ + store("%at")
    assert run(body, n=3, programs=3, elements=64).global_bytes == 3 * 256
    with pytest.raises(WalkError, match="program 2 touches elements 64 to 127"):
        run(body, n=2, programs=3, elements=64)


def test_views_keep_their_strides():
    body = f"""
        %m = memref.reinterpret_cast %x to offset: [5], sizes: [4, 8], strides: [100, 1] : memref<4x8xf32, {GM}>
        %column = memref.subview %m[0, 2] [4, 1] [1, 1] : memref<4x8xf32, {GM}> to memref<4x1xf32, {GM}>
        %flat = memref.collapse_shape %column [[0, 1]] : memref<4x1xf32, {GM}> into memref<4xf32, {GM}>
        %square = memref.expand_shape %flat [[0, 1]] output_shape [2, 2] : memref<4xf32> into memref<2x2xf32, {GM}>
        %row = memref.subview %square[1, 0] [1, 2] [1, 1] : memref<2x2xf32, {GM}> to memref<2xf32, {GM}>
        memref.store %zero, %row[%c1] : memref<2xf32, {GM}>
    """
    assert run(body, elements=308).global_bytes == 4
    with pytest.raises(WalkError, match="elements 307 to 307"):
        run(body, elements=307)


def workspace(shift, slot):
    return f"""
        %share = arith.constant {shift} : index
        %shift = arith.muli %program, %share : index
        %slots = memref.view %space[%shift][] : memref<?xi8, {GM}> to memref<4x64xf32, {GM}>
        %slot = memref.subview %slots[{slot}, 0] [1, 64] [1, 1] : memref<4x64xf32, {GM}> to memref<64xf32, {GM}>
    """


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        (workspace(1024, 4), "indices 4 to 4 along an axis of 4 in %slots in its workspace"),
        (workspace(512, 0), "program 1 touches elements -512 to 511 of its workspace"),
        (f"%b = hivm.hir.pointer_cast(%c64) : memref<256xf32, {UB}>", "bytes 64 to 1,088 of 1,024"),
        (f"memref.store %zero, %tile[%c64] : memref<64xf32, {UB}>", "elements 64 to 64 of the ub buffer %tile"),
        (store("-1"), "elements -1 to 62 of x"),
        (store("0", "-1"), "takes -1 elements of x"),
        (workspace(1024, 3) + f"%v = memref.load %slot[%c0] : memref<64xf32, {GM}>", "which nothing writes"),
        ("scf.for %i = %c0 to %c1 step %c0 {\n}", "never ends"),
        ("hivm.hir.teleport ins(%tile : memref<64xf32>)", "not understood: hivm.hir.teleport"),
        ("func.call @library(%tile) : (memref<64xf32>) -> ()", "not understood: func.call"),
        ("%sum = arith.addi %undefined, %c1 : index", "not understood: arith.addi"),
        ("^bb1:", "not understood"),
    ],
)
def test_faults(body, complaint):
    with pytest.raises(WalkError, match=complaint):
        run(body, programs=2)


def test_an_atomic_add_must_be_guarded_or_split_between_vector_cores():
    wait = "hivm.hir.sync_block_wait[<CUBE>, <PIPE_MTE2>, <PIPE_S>] flag = 0\n"
    core = "%core = hivm.hir.get_sub_block_idx -> i64\n"
    add, add_half = (store(offset, suffix=" atomic = <add>") for offset in ("0", "%half"))
    guarded = f"{core}%first = arith.cmpi eq, %core, %c0 : index\nscf.if %first {{{add}\n}}\n{wait}"
    assert run(guarded, cube=2 * wait, programs=5) == Work(1, 5 * 256, copies=1, waits=1, idle_loops=0)
    assert run(f"{core}%half = arith.muli %core, %c64 : index{add_half}", cube="").global_bytes == 2 * 256
    assert run(add, programs=2).global_bytes == 2 * 256  # Without products a program has one core.
    with pytest.raises(WalkError, match="both vector cores make the same atomic add to x"):
        run(add, cube="")

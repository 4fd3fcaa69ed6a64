"""The compile check catches what it is for. Needs Huawei's compiler, so `nox -s ascend-compile` names this file."""

import re
from functools import partial
from unittest import mock

import pytest
import torch
from triton.backends.ascend import compiler as triton_ascend

from hp_ops._conformance.cases import Suite
from hp_ops._core.cann import cann_in_force
from hp_ops._core.chips import CHIPS
from hp_ops._core.launch import SINGLE_BUFFERED, AscendOptions, Launch, Launcher
from hp_ops._core.operator import OPERATORS
from hp_ops._core.tiling import Tile, spans
from tools.compile_check import count
from tools.compile_check.__main__ import main
from tools.compile_check.check import check_variant
from tools.compile_check.compilers import COMPILERS, TARGETS, flags
from tools.compile_check.variants import Variant, all_kernel_names, collect_variants

COUNT = 1 << 16
VALUES = torch.empty(COUNT * 128, device="meta")
HALVES, ORDER = VALUES.bfloat16(), VALUES.int()
PAIRS = [(chip, cann) for cann, compiler in COMPILERS.items() for chip in compiler.chips]
on_every_pair = pytest.mark.parametrize(("chip", "cann"), PAIRS)


def check(name, *arguments, chip="910b3", cann="9.1.0", programs=40, count=COUNT, ascend=None, **constants):
    launch = Launch("tools.tests.planted_kernels", name, programs, (*arguments, count), constants, 4, ascend or {})
    return check_variant(Variant(launch, "planted"), chip, cann)


def add_products(**keywords):
    return check("add_products_to_rows", HALVES, HALVES, ORDER, VALUES, 64, programs=20, BLOCK=64, **keywords)


@on_every_pair
def test_a_sound_kernel_passes_and_its_bytes_follow_its_tile(chip, cann):
    small, large = (check("square", VALUES, VALUES, chip=chip, cann=cann, BLOCK=block) for block in (2048, 4096))
    assert small.faults == large.faults == []
    assert large.on_chip_bytes == 2 * small.on_chip_bytes >= 2 * 4 * 4096


@on_every_pair
def test_the_work_of_a_sound_kernel(chip, cann):
    """Each of four programs squares four tiles of 4,096 floats, 64 at a step. The last tile is 96 short."""
    work = check("square", VALUES, VALUES, chip=chip, cann=cann, programs=4, count=COUNT - 96, BLOCK=4096).work
    assert (work.global_bytes, work.waits, work.idle_loops) == (2 * 4 * (COUNT - 96), 0, 0)
    assert work.vector_steps == (None if chip == "950" else 4 * 64 + 64)  # The short tile is first filled with zeros.


@on_every_pair
def test_an_oversize_tile(chip, cann):
    (found,) = check("square", VALUES, VALUES, chip=chip, cann=cann, BLOCK=131072).faults
    assert found.startswith("buffer overflow")


@on_every_pair
def test_a_tile_that_fits_only_once_needs_single_buffering(chip, cann):
    block = 16384 if (chip, cann) == ("950", "9.0.0") else 32768  # That compiler does not square in place.
    square = partial(check, "square", VALUES, VALUES, chip=chip, cann=cann, BLOCK=block)
    assert square(ascend={"multibuffer": True}).faults[0].startswith("lost double buffering")
    assert square(ascend=SINGLE_BUFFERED).faults == []


@on_every_pair
def test_a_store_past_an_argument(chip, cann):
    """Only the last trip of program 23 is at fault."""
    copy = partial(check, "copy_unmasked", chip=chip, cann=cann, count=COUNT - 1, BLOCK=1024)
    assert copy(VALUES[: COUNT - 1], VALUES[:COUNT]).faults == []
    assert copy(VALUES[: COUNT - 1], VALUES[: COUNT - 1]).faults == [
        "access outside a buffer: program 23 touches elements 64,512 to 65,535 of target, which has 65,535"
    ]


@pytest.mark.parametrize("chip", ["910b3", "910c"])
def test_double_buffering_misplans_products_with_atomics(chip):
    declared, walked = add_products(chip=chip).faults
    assert "SINGLE_BUFFERED" in declared
    assert re.fullmatch("access outside a buffer: .* in its workspace", walked)


@pytest.mark.parametrize("cann", COMPILERS)
def test_single_buffering_mends_products_with_atomics(cann):
    outcome = add_products(cann=cann, ascend=SINGLE_BUFFERED)
    assert outcome.faults == []
    assert outcome.work.waits > 0


@pytest.mark.parametrize("cann", ["9.0.0", "9.1.0"])
def test_an_atomic_add_that_both_vector_cores_make(cann):
    """These compilers make it of triton-ascend 3.2.0's atomics, which the check otherwise restates for them."""
    with mock.patch("tools.compile_check.mlir.with_atomic_stores", side_effect=lambda linalg: linalg):
        faults = add_products(cann=cann, ascend=SINGLE_BUFFERED).faults
    assert faults == ["both vector cores make the same atomic add to target"]


def test_a_product_whose_gather_the_compiler_drops():
    multiply = partial(check, "multiply_gathered", HALVES, HALVES, ORDER, VALUES, programs=20, BLOCK=64)
    assert multiply(cann="9.0.0", SCALED=True).faults[0].endswith("which nothing writes")
    assert multiply(cann="9.0.0", SCALED=False).faults == []  # With no vector work, the cube core gathers.
    assert multiply(cann="9.1.0", SCALED=True).faults == []


def test_every_option_makes_the_flag_that_triton_ascend_makes():
    options = {
        "multibuffer": False,
        "limit_auto_multi_buffer_only_for_local_buffer": True,
        "set_workspace_multibuffer": 1,
        "enable_auto_bind_sub_block": False,
    }
    assert options.keys() == AscendOptions.__annotations__.keys()
    for given in ({}, options):
        assert sorted(flags("910b3", COMPILERS["8.5.0"].options("910b3", given))) == flags_of_triton_ascend(given)
    for cann in COMPILERS:
        assert check("square", VALUES, VALUES, cann=cann, ascend=options, BLOCK=64).faults == []


def flags_of_triton_ascend(options):
    """From its own last stage, which is stopped as it starts the compiler."""
    parsed = triton_ascend.NPUOptions(**options)
    with (
        mock.patch.multiple(
            triton_ascend,
            NPUUtils=lambda: mock.Mock(get_arch=lambda: TARGETS["910b3"]),
            _get_npucompiler_path=lambda: "bishengir-compile",
            _check_bishengir_api_change=lambda: True,
            _check_bishengir_is_regbased=lambda: False,
            _parse_linalg_metadata=lambda *arguments: arguments,
        ),
        mock.patch("subprocess.run", side_effect=InterruptedError) as run,
        pytest.raises(InterruptedError),
    ):
        triton_ascend.linalg_to_bin_enable_npu_compile_A2_A3("", dict(vars(parsed)), parsed)
    return sorted(word for word in map(str, run.call_args.args[0]) if word.startswith("--"))


def test_gathering_or_scattering_elements_fails_and_gathering_rows_passes():
    fault = ["element-by-element access in a loop"]
    assert check("gather", VALUES, ORDER, VALUES, BLOCK=16, WIDTH=1).faults == fault
    assert check("scatter", VALUES, ORDER, VALUES, BLOCK=16).faults == fault
    assert check("gather", VALUES, ORDER, VALUES, BLOCK=16, WIDTH=128).faults == []


def test_a_mask_read_from_memory_breaks_an_atomic_add_of_rows_into_elements():
    assert check("add_rows", VALUES, ORDER, VALUES, BLOCK=16, WIDTH=128, MASKED=False).faults == []
    assert "element-by-element" in check("add_rows", VALUES, ORDER, VALUES, BLOCK=16, WIDTH=128, MASKED=True).faults[0]


@pytest.mark.parametrize("operator", ["rms_norm", "chunk_gated_delta_rule"])
def test_a_new_length_compiles_nothing(operator):
    def case(length, draw):
        if operator == "rms_norm":
            return {"x": draw(length, 128), "weight": draw(128)}
        heads = {name: draw(1, length, 2, 64) for name in "qkv"}
        return {**heads, "g": draw(1, length, 2), "beta": draw(1, length, 2), "use_qk_l2norm_in_kernel": True}

    def count(*lengths):
        sizes = {str(length): partial(case, length) for length in lengths}
        suite = Suite(operator, {}, {}, {}, model_sizes=sizes)
        return len(collect_variants([suite], CHIPS["910b3"], [torch.bfloat16]).variants)

    assert count(1, 48, 65, 1000, 2048) == count(2048)


def test_a_grid_past_the_limit():
    assert check("square", VALUES, VALUES, programs=65_535, BLOCK=64).faults == []
    assert "65,536" in check("square", VALUES, VALUES, programs=65_536, BLOCK=64).faults[0]


def test_an_oversize_tile_in_real_launch_code_fails_the_command(capsys):
    with mock.patch("hp_ops._ops.rms_norm.triton_backend.row_tile", return_value=Tile(16, 4096)):
        assert main(["--chip", "910b3", "--cann", "9.0.0", "--operator", "rms_norm", "--case", "H 4096"]) == 1
    assert "FAIL buffer overflow" in capsys.readouterr().out


def test_a_kernel_that_nothing_launches_fails_the_command(capsys):
    assert "rms_norm.forward" in all_kernel_names()
    with mock.patch("tools.compile_check.__main__.all_suites", return_value=[]):
        assert main(["--chip", "910b3"]) == 1
    assert "FAIL rms_norm.forward is launched by none" in capsys.readouterr().out


def test_a_chip_that_a_release_lacks_is_no_pass(capsys):
    assert main(["--chip", "950", "--cann", "8.5.0"]) == 1
    assert "does not support this chip\n0 passed" in capsys.readouterr().out


def test_a_refusal_by_release_is_shown(capsys):
    def refusal(*_):
        return "too old" if cann_in_force() == "8.5.0" else None

    with mock.patch.object(OPERATORS["rms_norm"], "_objection", refusal):
        main(["--chip", "910b3", "--cann", "8.5.0", "--cann", "9.0.0", "--operator", "rms_norm", "--case", "H 4096"])
    rows = capsys.readouterr().out.splitlines()
    old, new = ([row for row in rows if cann in row] for cann in ("8.5.0", "9.0.0"))
    assert {"refused" in row and row.endswith("too old") for row in old} == {True}
    assert {"refused" in row for row in new} == {False}


def test_a_call_is_counted_with_every_trip_of_its_launch_code(capsys):
    """A plain dry run would keep four of these ten spans."""

    def forward(x, backend):
        for rows in spans(len(x), 4096):
            Launcher("tools.tests.planted_kernels")("square", 1, x[rows], x[rows], len(x[rows]), BLOCK=4096)
        return x.clone()

    suite = mock.Mock(function=forward, model_sizes={"ten": lambda draw: {"x": draw(9 * 4096 + 64)}})
    with mock.patch.object(count, "_suites", return_value={"planted": (suite, {})}):
        assert count.main(["planted", "ten", "--dtype", "float32"]) == 0
    launches, steps, _, copies, waits = capsys.readouterr().out.splitlines()[-1].split()[:5]
    assert (launches, steps, copies, waits) == ("10", str(10 * 64 + 64), "20", "0")

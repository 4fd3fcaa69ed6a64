"""The compile check catches what it is for. Needs Huawei's compiler, so `nox -s ascend-compile` names this file."""

from functools import partial
from unittest import mock

import pytest
import torch

from hp_ops._conformance.cases import Suite
from hp_ops._core.chips import CHIPS
from hp_ops._core.launch import Launch
from hp_ops._core.tiling import Tile
from tools.compile_check.__main__ import main
from tools.compile_check.check import check_variant
from tools.compile_check.compilers import TARGETS
from tools.compile_check.variants import Variant, all_kernel_names, collect_variants

VALUES, ORDER = torch.empty(1), torch.empty(1, dtype=torch.int32)


def check(name, *arguments, chip="910b3", programs=40, **constants):
    launch = Launch("tools.tests.planted_kernels", name, programs, (*arguments, 1 << 20), constants, 4, {})
    return check_variant(Variant(launch, "planted"), chip, "9.1.0")


@pytest.mark.parametrize("chip", TARGETS)
def test_a_sound_kernel_passes_and_its_bytes_follow_its_tile(chip):
    small, large = (check("square", VALUES, VALUES, chip=chip, BLOCK=block) for block in (2048, 4096))
    assert small.faults == large.faults == []
    assert large.on_chip_bytes == 2 * small.on_chip_bytes >= 2 * 4 * 4096


@pytest.mark.parametrize("chip", TARGETS)
@pytest.mark.parametrize(("block", "fault"), [(131072, "buffer overflow"), (32768, "lost double buffering")])
def test_an_oversize_tile(chip, block, fault):
    (found,) = check("square", VALUES, VALUES, chip=chip, BLOCK=block).faults
    assert found.startswith(fault)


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
        assert main(["--chip", "910b3", "--operator", "rms_norm", "--case", "H 4096"]) == 1
    assert "FAIL buffer overflow" in capsys.readouterr().out


def test_a_kernel_that_nothing_launches_fails_the_command(capsys):
    assert "rms_norm.forward" in all_kernel_names()
    with mock.patch("tools.compile_check.__main__.all_suites", return_value=[]):
        assert main(["--chip", "910b3"]) == 1
    assert "FAIL rms_norm.forward is launched by none" in capsys.readouterr().out

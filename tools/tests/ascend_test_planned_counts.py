"""hp-ops' stored counts against Huawei's compiler. `nox -s ascend-compile` names this file."""

import json
from unittest import mock

import pytest
import torch

from hp_ops._conformance.cases import all_suites
from hp_ops._conformance.launches import planned_launches
from hp_ops._core.chips import CHIPS
from hp_ops._costs import planned
from hp_ops._costs.source import kernel_cost
from hp_ops._ops.gated_delta_rule.cases import rule_case
from tools.compile_check import ratios
from tools.compile_check.__main__ import main
from tools.compile_check.count import count

SUITES = {suite.operator: suite for suite in all_suites()}


def counted_and_scaled(operator, case):
    """Vector steps, bytes and waits of a whole call: in the planned modules, and as a census gets them."""
    launches = planned_launches(SUITES[operator], case, CHIPS[ratios.CHIP], torch.bfloat16, cann=ratios.CANN)
    works = [work for each in count(launches, ratios.CHIP, ratios.CANN) for work in each.works]
    assert len(works) == len(launches)
    counted = [(work.vector_steps, work.global_bytes, work.waits) for work in works]
    scaled = [planned.core_work(kernel_cost(launch).extent) for launch in launches]
    return [tuple(map(sum, zip(*rows, strict=True))) for rows in (counted, scaled)]


@pytest.mark.parametrize("operator", ["causal_conv1d", "rms_norm", "silu_mul"])
def test_the_counts_scale_to_a_size_that_they_were_not_taken_at(operator):
    counted, scaled = counted_and_scaled(operator, SUITES[operator].realistic)
    assert scaled == pytest.approx(counted, rel=0.25)


def test_the_delta_rule_of_qwen3_next():
    case = rule_case(1, 8192, (16, 32), (128, 128), states=False)
    counted, scaled = counted_and_scaled("chunk_gated_delta_rule", case)
    assert scaled == pytest.approx(counted, rel=0.05)
    assert counted[2] < 9500


@pytest.fixture
def table(tmp_path):
    """A copy that the test may change."""
    copy = tmp_path / "planned.json"
    copy.write_text(planned.TABLE.read_text())
    with mock.patch.object(planned, "TABLE", copy):
        planned.stored_ratios.cache_clear()
        yield copy
    planned.stored_ratios.cache_clear()


def test_stale_counts_fail_the_check_until_they_are_written(table, capsys):
    right, wrong = json.loads(table.read_text()), json.loads(table.read_text())
    del wrong["sinkhorn.triton_kernels.forward"]
    next(iter(wrong["sinkhorn.triton_kernels.backward"].values()))[0] *= 1.1
    table.write_text(json.dumps(wrong))
    assert main(["--chip", ratios.CHIP, "--cann", ratios.CANN, "--operator", "sinkhorn"]) == 1
    assert capsys.readouterr().out.count("are out of date") == 2
    assert main(["--write-counts", "--operator", "sinkhorn"]) == 0
    assert json.loads(table.read_text()) == right


def test_the_counts_of_a_kernel_that_is_gone_are_stale():
    kept, gone = {**planned.stored_ratios()}, "sinkhorn.triton_kernels.forward"
    del kept[gone]
    assert ratios.stale_kernels(kept, complete=True) == [gone]
    assert ratios.stale_kernels(kept, complete=False) == []


def test_one_operator_may_launch_only_some_variants_of_a_kernel():
    found, shared = {**planned.stored_ratios()}, "gated_delta_rule.triton_kernels_scans.scan"
    found[shared] = {variant: each for variant, each in found[shared].items() if "DECAYED=False" in variant}
    assert ratios.stale_kernels(found, complete=False) == []
    assert ratios.stale_kernels(found, complete=True) == [shared]

"""The forms and options that the compilers of each CANN need, where they would miscompile and say nothing."""

from unittest import mock

import pytest
import torch
from ops_support import INTERPRETING, SUITES, assert_matches_reference, draw_for, guarded_memory

from hp_ops._conformance.launches import planned_launches
from hp_ops._core.chips import CHIPS
from hp_ops._core.simulation import Simulation, simulate

GATHERING = {"indexer_kl_loss": {"attention_terms", "listed_scores", "student_gradients"}}


def launches_of(operator, chip, dtype, cann):
    suite = SUITES[operator]
    with mock.patch("hp_ops._core.cann.installed_cann", return_value=cann):
        return planned_launches(suite, suite.cases["typical"], CHIPS[chip], dtype)


@pytest.mark.parametrize("operator", GATHERING)
@pytest.mark.parametrize(
    ("chip", "cann", "rewritten"),
    [("910b3", "8.5.0", True), ("910c", "9.0.0", True), ("910b3", "9.1.0", False), ("cuda", "9.0.0", False)],
)
def test_gathered_keys_are_rewritten_only_for_the_compilers_that_would_lose_them(operator, chip, cann, rewritten):
    launches = launches_of(operator, chip, torch.bfloat16, cann)
    forms = {(launch.name, launch.constants["REWRITE"]) for launch in launches if "REWRITE" in launch.constants}
    assert forms == {(name, rewritten) for name in GATHERING[operator]}


@pytest.mark.skipif(not INTERPRETING, reason="a device runs its own form")
@pytest.mark.parametrize("operator", GATHERING)
@pytest.mark.parametrize("cann", ["9.0.0", "9.1.0"])
def test_both_forms_of_the_gather_are_right(operator, cann):
    suite = SUITES[operator]
    with simulate(Simulation(CHIPS["cpu"], cann=cann)), guarded_memory():
        assert_matches_reference(suite, "triton", suite.cases["typical"](draw_for()))


@pytest.mark.parametrize(
    ("operator", "kernels"),
    [*GATHERING.items(), ("mhc_pre", {"project", "stream_gradients"}), ("compressed_causal_topk", {"causal_scores"})],
)
def test_fp32_products_beside_vector_work_are_single_buffered(operator, kernels):
    launches = launches_of(operator, "910b3", torch.float32, "9.1.0")
    assert {launch.name for launch in launches if launch.ascend.get("multibuffer") is False} == kernels

"""The form of the rotary kernel that only the 950 under CANN 9.0 gets."""

import pytest
from ops_support import INTERPRETING, SUITES, assert_matches_reference, draw_for, guarded_memory

from hp_ops._core.chips import CHIPS
from hp_ops._core.simulation import Simulation, simulate


@pytest.mark.skipif(not INTERPRETING, reason="it runs another chip's kernel")
@pytest.mark.parametrize(("cann", "strided"), [("9.0.0", True), ("9.1.0", False)])
@pytest.mark.parametrize("operator", ["rotary_mul", "rotary_mul_qk"])
def test_interleaved_pairs_on_the_950(operator, cann, strided):
    draw, launches = draw_for(), []
    heads = {"x": 3} if operator == "rotary_mul" else {"query": 3, "key": 1}
    arguments = {name: draw(2, count, 7, 24) for name, count in heads.items()}
    arguments |= {"cos": draw(7, 20), "sin": draw(7, 20), "rotary_mode": "interleave"}

    def run(launch):
        launches.append(launch)
        launch.run()

    with guarded_memory(), simulate(Simulation(CHIPS["950"], cann=cann, on_launch=run)):
        assert_matches_reference(SUITES[operator], "triton", arguments)
    assert {launch.constants["STRIDED"] for launch in launches} == {strided}

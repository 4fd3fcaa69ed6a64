import math
import runpy
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[1] / "docs" / "examples" / "residual_streams.py"


def test_the_example_learns_and_follows_the_reference(monkeypatch, capsys):
    def losses(*arguments):
        monkeypatch.setattr(sys, "argv", [str(EXAMPLE), *arguments])
        runpy.run_path(str(EXAMPLE), run_name="__main__")
        return [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]

    fused = losses()
    # A model that saw only the current token would have to guess among the three strides.
    assert max(fused[-5:]) < 0.8 * math.log(3) < fused[0]
    assert losses("--backend", "eager", "--steps", "8") == pytest.approx(fused[:8], abs=1e-3)

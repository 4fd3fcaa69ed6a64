import pytest

from hp_ops._core.operator import OPERATORS
from tools.bench import host_time


@pytest.mark.parametrize(
    ("subject", "operator", "path", "backend"),
    [
        ("norm", "rms_norm", "triton", "triton"),
        ("norm", "rms_norm", "vendor", "ascendc"),
        ("swiglu", "silu_mul", "vendor", "triton"),
        ("rope", "rotary_mul_qk", "triton", "triton"),
        ("rope", "rotary_mul_qk", "vendor", "ascendc"),
        ("step", "attention", "vendor", "ascendc"),
    ],
)
def test_each_path_runs_the_back_end_that_it_is_named_for(subject, operator, path, backend, monkeypatch):
    monkeypatch.setattr(host_time, "_LAYERS", 1)
    call = host_time.SUBJECTS[subject][0](path)
    with host_time.launches_skipped(), host_time.on_path(path):
        call()
        assert set(OPERATORS[operator]._resolved.values()) == {backend}

import pytest
import torch


@pytest.fixture(autouse=True)
def _fresh_buffers_are_nan():
    """In deterministic mode torch fills `empty` tensors with NaN, so an output that nothing wrote cannot pass."""
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    yield
    torch._C._set_deterministic_algorithms(False)

import dataclasses
import os
from unittest import mock

import pytest
import torch

from hp_ops._core.backends import REGISTRY


@pytest.fixture(autouse=True, scope="session")
def _no_idle_overflow_checks():
    """Triton's interpreter spends a fifth of its time on these checks, and acts on them only in its debug mode."""
    if os.environ.get("TRITON_INTERPRET") == "1":
        from triton.runtime.interpreter import interpreter_builder as builder

        builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


@pytest.fixture
def registry():
    """Back ends that the test registers are gone after it."""
    with mock.patch.dict(REGISTRY):
        yield


@pytest.fixture(autouse=True)
def _fresh_buffers_are_nan():
    """In deterministic mode torch fills `empty` tensors with NaN, so an output that nothing wrote cannot pass."""
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    yield
    torch._C._set_deterministic_algorithms(False)

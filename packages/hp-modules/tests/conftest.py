from unittest import mock

import pytest

from hp_modules._check import measure
from hp_ops._core.backends import REGISTRY
from hp_ops._core.operator import OPERATORS
from hp_ops.backends import Backend, Kernel, register


@pytest.fixture
def plant():
    """`plant(rms_norm=function, ...)` registers the back end "planted"."""

    def registered(refuse=None, priority=None, **kernels):
        register(Backend("planted", {name: Kernel(run, refuse) for name, run in kernels.items()}, priority or {}))
        for operator in OPERATORS.values():  # They notice a new back end only by the number of back ends.
            operator._resolved.clear()
        return "planted"

    yield registered
    REGISTRY.pop("planted", None)


@pytest.fixture
def quick_checks(monkeypatch):
    monkeypatch.setattr(measure, "_MOST_TIMED_STEPS", 1)
    monkeypatch.setattr(measure, "gc", mock.Mock())  # A collection takes longer than a whole check of a tiny model.


@pytest.fixture
def fused_prefill(monkeypatch):
    """Makes a test's short prompts run the fused forwards, as long ones do."""
    monkeypatch.setattr("hp_modules._core.stock_calls._FEW_TOKENS", 0)

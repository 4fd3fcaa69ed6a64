from contextlib import ExitStack
from unittest import mock

import pytest

from hp_modules._check import measure
from hp_ops.backends import Backend, Kernel, register, unregister


@pytest.fixture
def plant():
    """`plant(rms_norm=function, ...)` registers the back end "planted"."""

    def registered(refuse=None, priority=None, **kernels):
        register(Backend("planted", {name: Kernel(run, refuse) for name, run in kernels.items()}, priority or {}))
        cleanup.callback(unregister, "planted")
        return "planted"

    with ExitStack() as cleanup:
        yield registered


@pytest.fixture
def quick_checks(monkeypatch):
    monkeypatch.setattr(measure, "_MOST_TIMED_STEPS", 1)
    monkeypatch.setattr(measure, "gc", mock.Mock())  # A collection takes longer than a whole check of a tiny model.


@pytest.fixture
def fused_prefill(monkeypatch):
    """Makes a test's short prompts run the fused forwards, as long ones do."""
    monkeypatch.setattr("hp_modules._core.stock_calls._FEW_TOKENS", 0)

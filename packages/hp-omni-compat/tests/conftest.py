import sys

import pytest

import hp_omni_compat

MODULE = "omni_training_custom_ops"


@pytest.fixture
def no_omni(monkeypatch):
    """Torch cannot forget the shim's operators, but the module is gone before the test and after it."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, MODULE, raising=False)
    yield
    sys.modules.pop(MODULE, None)


@pytest.fixture
def omni(request):
    """The shim, or the Omni that is on the path."""
    if MODULE not in sys.modules:
        request.getfixturevalue("no_omni")
    hp_omni_compat.install()

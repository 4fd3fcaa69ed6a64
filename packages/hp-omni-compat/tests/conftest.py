import sys

import pytest

import hp_omni_compat

MODULE = "omni_training_custom_ops"


@pytest.fixture
def no_omni():
    """Torch cannot forget the shim's operators, but what `install` adds to the imports is gone after the test."""
    path = list(sys.path)
    yield
    sys.path[:] = path
    sys.modules.pop(MODULE, None)


@pytest.fixture
def omni(request):
    """The Omni that is already imported, or else the shim."""
    if MODULE not in sys.modules:
        request.getfixturevalue("no_omni")
    hp_omni_compat.install()

"""What every test in the repository runs under."""

import os
from unittest import mock

import pytest
import torch

# Triton reads this while it is imported. With an accelerator the kernels run on that instead.
if not torch.accelerator.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")


@pytest.fixture(autouse=True, scope="session")
def _own_cache(tmp_path_factory):
    """Tests and their child processes neither read the user's verdicts on kernels, nor leave any."""
    with mock.patch.dict(os.environ, HP_OPS_CHECK_CACHE=str(tmp_path_factory.mktemp("hp-ops"))):
        os.environ.pop("HP_OPS_BACKEND", None)
        yield


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)

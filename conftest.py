"""What every test in the repository runs under."""

import os

import pytest
import torch

# Triton reads this while it is imported. With an accelerator the kernels run on that instead.
if not torch.accelerator.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)

import pytest
import torch

import hp_eager
from hp_eager.checks import argument_check


def test_every_reference_has_a_check():
    assert all(callable(argument_check(getattr(hp_eager, name))) for name in hp_eager.__all__)


def test_a_check_refuses_what_its_reference_refuses():
    check = argument_check(hp_eager.rms_norm)
    check(x=torch.ones(2, 8), weight=torch.ones(8), eps=1e-6, offset=0.0)
    with pytest.raises(ValueError, match=r"weight must have shape \[8\]"):
        check(x=torch.ones(2, 8), weight=torch.ones(7), eps=1e-6, offset=0.0)


def test_another_librarys_function_has_none():
    with pytest.raises(TypeError, match="one of hp_eager's operators"):
        argument_check(torch.nn.functional.rms_norm)

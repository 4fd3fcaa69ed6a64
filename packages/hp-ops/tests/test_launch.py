"""Each vendor's compiler gets its own options, and no other's."""

from unittest import mock

import pytest
import torch

from hp_ops._core.launch import SINGLE_BUFFERED, Launch, Launcher


class Placed(torch.Tensor):
    """A tensor as it looks after torch_npu's `transfer_to_npu`, which makes `is_cuda` true on an NPU too."""

    is_cpu = False
    is_cuda = True
    device = None


def keywords_of_a_launch(device_type, **keywords):
    tensor = torch.empty(1)
    if device_type != "cpu":
        tensor = tensor.as_subclass(Placed)
        tensor.device = mock.Mock(type=device_type)
    kernel = mock.MagicMock()
    with mock.patch.object(Launch, "kernel", kernel), mock.patch("torch.get_device_module"):
        Launcher("kernels")("scale", 3, tensor, BLOCK=64, **keywords)
    return kernel[(3,)].call_args.kwargs


def test_an_npu_that_claims_to_be_a_gpu_gets_no_warps():
    assert keywords_of_a_launch("npu", warps=8) == {"BLOCK": 64}


@pytest.mark.parametrize(
    ("device_type", "options"), [("npu", {"multibuffer": False}), ("cuda", {"num_warps": 8}), ("cpu", {})]
)
def test_options_reach_only_their_own_compiler(device_type, options):
    assert keywords_of_a_launch(device_type, warps=8, ascend=SINGLE_BUFFERED) == {"BLOCK": 64, **options}

import torch
from torch.nn import functional

from hp_eager import mhc_pre


def test_matches_torchs_norm_and_linear_layer_in_float64():
    x, phi, alpha, bias, gamma = (torch.randn(shape).double() for shape in ([5, 2, 6], [8, 12], [3], [8], [2, 6]))
    normed = functional.rms_norm(x, (2, 6), gamma, eps=0.3).flatten(1)
    logits = functional.linear(normed, phi * alpha[[0, 0, 1, 1, 2, 2, 2, 2], None], bias)
    h_in, h_post, h_res = mhc_pre(x, phi, alpha, bias, gamma=gamma, norm_eps=0.3, hc_eps=0.1)
    torch.testing.assert_close(h_in, torch.einsum("tn,tnd->td", logits[:, :2].sigmoid() + 0.1, x))
    torch.testing.assert_close(h_post, 2 * logits[:, 2:4].sigmoid())
    torch.testing.assert_close(h_res, logits[:, 4:].view(5, 2, 2))


def test_a_zero_projection_leaves_the_bias():
    x, bias = torch.tensor([[2.0], [6.0]]), torch.tensor([0.0, 0.0, 0.0, 0.0, 1.0, 2.0, 3.0, 4.0])
    outputs = mhc_pre(x, torch.zeros(8, 2), torch.ones(3), bias, hc_eps=0.0)
    assert [output.tolist() for output in outputs] == [[4.0], [1.0, 1.0], [[1.0, 2.0], [3.0, 4.0]]]


def test_half_precision_keeps_the_coefficients_in_fp32():
    arguments = [torch.randn(shape).bfloat16() for shape in ([5, 2, 6], [8, 12], [3], [8])]
    h_in, h_post, h_res = mhc_pre(*[argument.float() for argument in arguments])
    torch.testing.assert_close(mhc_pre(*arguments), (h_in.bfloat16(), h_post, h_res), rtol=0, atol=0)

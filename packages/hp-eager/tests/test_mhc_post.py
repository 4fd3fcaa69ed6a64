import torch

from hp_eager import mhc_post


def test_the_first_index_of_h_res_is_the_input_stream():
    x, residual = torch.tensor([100.0]), torch.tensor([1.0, 10.0])
    h_post, h_res = torch.tensor([1.0, 2.0]), torch.tensor([[1.0, 2.0], [3.0, 4.0]])
    assert mhc_post(x, residual, h_post, h_res, 2).tolist() == [100 + 1 + 30, 200 + 2 + 40]


def test_matches_a_matrix_product_in_float64():
    x, streams, h_post, h_res = (torch.randn(2, 5, *shape).double() for shape in ([7], [3, 7], [3], [3, 3]))
    expected = h_res.mT @ streams + h_post[..., None] @ x[..., None, :]
    torch.testing.assert_close(mhc_post(x, streams.flatten(2), h_post, h_res, 3), expected.flatten(2))


def test_half_precision_is_rounded_once():
    x, residual = torch.randn(5, 16).bfloat16(), torch.randn(5, 64).bfloat16()
    h_post, h_res = torch.randn(5, 4), torch.randn(5, 4, 4)
    out = mhc_post(x, residual, h_post, h_res, 4)
    assert out.dtype == torch.bfloat16
    assert torch.equal(out, mhc_post(x.float(), residual.float(), h_post, h_res, 4).bfloat16())


def test_a_half_precision_block_does_not_narrow_fp32_streams():
    out = mhc_post(torch.randn(16).bfloat16(), torch.randn(64), torch.randn(4), torch.randn(4, 4), 4)
    assert out.dtype == torch.float32


def test_no_matrix_stands_for_the_identity():
    x, residual, h_post = torch.randn(5, 4), torch.randn(5, 12), torch.randn(5, 3)
    expected = mhc_post(x, residual, h_post, torch.eye(3).expand(5, 3, 3), 3)
    torch.testing.assert_close(mhc_post(x, residual, h_post, None, 3), expected)

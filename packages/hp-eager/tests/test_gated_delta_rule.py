import math

import pytest
import torch

from hp_eager import chunk_gated_delta_rule, chunk_kimi_delta_attention


def inputs(batch=2, length=6, key_heads=2, value_heads=4):
    keys, values = (batch, length, key_heads, 3), (batch, length, value_heads, 5)
    drawn = torch.randn(keys), torch.randn(keys), torch.randn(values), -torch.rand(values[:3]), torch.rand(values[:3])
    return [tensor.double() for tensor in drawn]


def test_two_tokens_by_hand():
    q, k, v = (torch.tensor(pair).view(1, 2, 1, 1) for pair in ([1.0, 3.0], [1.0, 2.0], [4.0, 5.0]))
    g, beta = torch.tensor([0.0, math.log(0.5)]).view(1, 2, 1), torch.tensor([0.5, 0.25]).view(1, 2, 1)
    out, state = chunk_gated_delta_rule(q, k, v, g, beta, scale=2.0, output_final_state=True)
    # The state is 0.5 * 4 = 2, decays to 1, recalls 2 for the second key, and gains 2 * 0.25 * (5 - 2).
    assert state.item() == pytest.approx(2.5)
    assert out.flatten().tolist() == pytest.approx([4.0, 15.0])


def test_a_full_update_makes_the_state_recall_the_value():
    _, k, v, g, beta = inputs()
    out, state = chunk_gated_delta_rule(
        100 * k, 100 * k, v, g, torch.ones_like(beta), 1.0, use_qk_l2norm_in_kernel=True
    )
    torch.testing.assert_close(out, v)
    assert state is None


def test_a_key_head_serves_consecutive_value_heads():
    q, k, v, g, beta = inputs()
    last = chunk_gated_delta_rule(q[:, :, 1:], k[:, :, 1:], v[:, :, 2:], g[:, :, 2:], beta[:, :, 2:], 3**-0.5)[0]
    torch.testing.assert_close(chunk_gated_delta_rule(q, k, v, g, beta)[0][:, :, 2:], last)


def test_packed_sequences_are_rows_of_a_batch():
    rows, state = inputs(), torch.randn(2, 4, 3, 5)
    options = {"initial_state": state, "output_final_state": True}
    expected_out, expected_state = chunk_gated_delta_rule(*rows, **options)
    packed = [tensor.flatten(0, 1)[None] for tensor in rows]
    out, final = chunk_gated_delta_rule(*packed, **options, cu_seqlens=torch.tensor([0, 6, 12]))
    torch.testing.assert_close((out.view_as(expected_out), final), (expected_out, expected_state))


@pytest.mark.parametrize("bounds", [[1, 6], [0, 5], [0, 4, 2, 6], [0]])
def test_wrong_boundaries_are_refused(bounds):
    with pytest.raises(ValueError, match="cu_seqlens"):
        chunk_gated_delta_rule(*inputs(batch=1), cu_seqlens=torch.tensor(bounds))


def test_half_precision_is_rounded_once_and_its_state_is_fp32():
    half = [tensor.bfloat16() for tensor in inputs()]
    out, state = chunk_gated_delta_rule(*half, output_final_state=True)
    wide_out, wide_state = chunk_gated_delta_rule(*(tensor.float() for tensor in half), output_final_state=True)
    torch.testing.assert_close((out, state), (wide_out.bfloat16(), wide_state), rtol=0, atol=0)


def test_kda_decays_each_row_of_the_state_by_its_own_gate():
    q, k, v, _, beta = inputs(length=1)
    g, state = -torch.rand(2, 1, 4, 3).double(), torch.randn(2, 4, 3, 5).double()
    _, final = chunk_kimi_delta_attention(q, k, v, g, 0 * beta, initial_state=state, output_final_state=True)
    torch.testing.assert_close(final, torch.diag_embed(g[:, 0].exp()) @ state)


def test_kda_with_equal_gates_is_the_gated_delta_rule_and_each_refuses_the_others_gates():
    q, k, v, g, beta = inputs()
    by_feature = g[..., None].expand(-1, -1, -1, 3)
    out, _ = chunk_kimi_delta_attention(q, k, v, by_feature, beta)
    torch.testing.assert_close(out, chunk_gated_delta_rule(q, k, v, g, beta)[0])
    for rule, wrong in ((chunk_kimi_delta_attention, g), (chunk_gated_delta_rule, by_feature)):
        with pytest.raises(ValueError, match=r"^g must"):
            rule(q, k, v, wrong, beta)

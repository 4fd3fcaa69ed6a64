import torch

import hp_eager


def test_the_experts_match_a_loop_over_routes():
    tokens, probs, indices = torch.randn(5, 8), torch.rand(5, 2), torch.randint(0, 4, (5, 2))
    gate_up_weight, down_weight = torch.randn(3, 12, 8), torch.randn(3, 8, 6)
    expected = torch.zeros(5, 8)
    for token, route in (indices < 3).nonzero():
        gate, up = (gate_up_weight[indices[token, route]] @ tokens[token]).chunk(2)
        product = torch.nn.functional.silu(gate) * up
        expected[token] += probs[token, route] * (down_weight[indices[token, route]] @ product)
    out = hp_eager.moe_experts(tokens, indices, probs, gate_up_weight, down_weight)
    torch.testing.assert_close(out, expected, rtol=1e-4, atol=1e-4)

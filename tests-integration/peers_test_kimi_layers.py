"""With FLA installed, Transformers wraps its rule in a function that prefers FLA's. Fusing must see through that."""

import inspect

import torch
from modules_support import assert_same_training, batch, fused_copy, kernel_calls, tiny_model
from transformers.models.kimi_linear import modeling_kimi_linear

from hp_modules._core.dependencies import beneath_kernel


def test_the_layer_is_fused_and_keeps_samples_apart():
    rule = beneath_kernel(modeling_kimi_linear.chunk_kimi_delta_attention)
    assert inspect.getclosurevars(rule).nonlocals["implementation"].__module__.startswith("fla.")
    stock, tokens = tiny_model("kimi_linear"), batch(rows=1, length=9)["input_ids"]
    fused = fused_copy(stock)
    assert "kimi_delta_attention_forward" in dict(kernel_calls(fused, tokens, use_cache=False))
    assert_same_training(stock, fused)
    packed = fused(tokens, cu_seq_lens_q=torch.tensor([0, 4, 9]), use_cache=False).logits
    apart = torch.cat([stock(sample, use_cache=False).logits for sample in tokens.split([4, 5], 1)], 1)
    torch.testing.assert_close(packed, apart, rtol=1e-4, atol=1e-4)

"""A model with a delta net, for the trainers' context parallelism."""

import torch
import transformers
from trainer_support import save_tiny_model


def save_tiny_hybrid(folder):
    """A Qwen3-Next with the tokenizer of `save_tiny_model`."""
    save_tiny_model(folder)
    dense = transformers.AutoConfig.from_pretrained(folder)
    kept = ("vocab_size", "hidden_size", "head_dim", "initializer_range", "pad_token_id", "eos_token_id")
    config = transformers.Qwen3NextConfig(
        **{name: getattr(dense, name) for name in kept}, num_hidden_layers=2, num_attention_heads=4,
        num_key_value_heads=2, layer_types=["linear_attention", "full_attention"], linear_num_key_heads=2,
        linear_num_value_heads=4, linear_key_head_dim=8, linear_value_head_dim=8, num_experts=4, num_experts_per_tok=2,
        moe_intermediate_size=16, shared_expert_intermediate_size=16, router_aux_loss_coef=0.1,
    )  # fmt: skip
    model = transformers.Qwen3NextForCausalLM(config)
    torch.nn.init.constant_(model.model.layers[0].linear_attn.A_log, -4.0)  # The state then outlasts a stretch.
    model.save_pretrained(folder)

"""The sizes and settings of the tiny models, by the names that configs give them."""

VOCABULARY, HIDDEN, HEAD_DIM = 128, 64, 16


def _each(value: float, names: str) -> dict[str, float]:
    return dict.fromkeys(names.split(), value)


LAYER_COUNTS = [
    *("num_hidden_layers", "num_layers", "n_layer", "n_layers", "depth", "num_blocks"),
    *("decoder_layers", "encoder_layers", "num_decoder_layers", "num_encoder_layers"),
]

# Each replaces a default that is a number other than zero, so that a feature that is off stays off.
SETTINGS = {
    **_each(VOCABULARY, "vocab_size unpadded_vocab_size decoder_vocab_size vocab_size_per_layer_input"),
    **_each(VOCABULARY, "ngram_vocab_size_base encoder_hash_byte_group_vocab output_vocab_size"),
    **_each(HIDDEN, "hidden_size d_model n_embd emb_dim embed_dim embedding_dim embedding_size word_embed_proj_dim"),
    **_each(HIDDEN, "out_hidden_size lru_width ple_embed_dim input_embedding_size output_embedding_size"),
    **_each(HIDDEN, "projector_input_dim projector_output_dim vision_output_dim projection_dim text_hidden_size"),
    **_each(HIDDEN, "hidden_size_global adapter_in_dim adapter_input_size adapter_out_dim"),
    **_each(48, "intermediate_size intermediate_size_mlp dense_intermediate_size mlp_only_intermediate_size"),
    **_each(48, "ffn_dim ffn_hidden_size decoder_ffn_dim encoder_ffn_dim d_ff dff dim_ff d_inner feed_forward_size"),
    **_each(48, "first_dense_intermediate_size mlp_dim projector_hidden_size"),
    **_each(24, "moe_intermediate_size expert_ffn_hidden_size shared_intermediate_size"),
    **_each(24, "shared_expert_intermediate_size shared_experts_intermediate_size moe_shared_expert_intermediate_size"),
    # Attention.
    **_each(4, "num_attention_heads n_head n_heads num_heads attention_heads swa_num_attention_heads"),
    **_each(4, "decoder_attention_heads encoder_attention_heads num_decoder_attention_heads"),
    **_each(4, "num_encoder_attention_heads num_attention_heads_per_layer"),
    **_each(2, "num_key_value_heads swa_num_key_value_heads num_global_key_value_heads o_groups"),
    **_each(HEAD_DIM, "head_dim swa_head_dim global_head_dim d_head d_kv dim_head kv_channels attention_head_size"),
    **_each(16, "q_lora_rank kv_lora_rank o_lora_rank v_head_dim qk_nope_head_dim"),
    **_each(8, "qk_rope_head_dim rotary_dim rel_extent d_rel"),
    **_each(5, "sliding_window sliding_window_size window_size attention_window_size"),
    **_each(8, "attention_chunk_size local_attention keep_window_size floor_scale log_scaling_n_floor"),
    # Indexers. With few heads, many scores are zero after the ReLU, and top-k breaks their ties as it likes.
    **_each(16, "index_n_heads index_num_heads indexer_n_heads index_head_dim indexer_head_dim"),
    **_each(4, "index_topk index_block_size"),
    **_each(2, "index_topk_blocks index_kpool indexer_compress_ratio"),
    **_each(1, "indexer_kv_heads"),
    **_each(8, "indexer_budget"),
    # Experts.
    **_each(4, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    **_each(2, "num_experts_per_tok num_experts_per_token moe_k moe_topk n_group num_expert_group zero_expert_num"),
    **_each(2, "top_k_experts moe_top_k"),
    **_each(1, "n_shared_experts topk_group first_k_dense_replace num_dense_layers max_window_layers"),
    # Linear attention and state spaces.
    **_each(8, "linear_key_head_dim linear_value_head_dim linear_head_dim"),
    **_each(2, "linear_num_key_heads n_groups"),
    **_each(4, "linear_num_value_heads linear_num_heads"),
    **_each(8, "mamba_n_heads mamba_num_heads mamba_d_state ssm_state_size state_size mamba_dt_rank time_step_rank"),
    **_each(8, "mamba_chunk_size chunk_size"),
    **_each(16, "mamba_d_head mamba_head_dim"),
    **_each(2 * HIDDEN, "mamba_d_ssm"),
    # Other ranks and widths.
    **_each(8, "hidden_size_per_layer_input laurel_rank hc_lowrank adapter_rank loop_gate_rank router_hidden_size"),
    **_each(32, "base_channels downsample_hidden_size"),
    **_each(2, "split_ngram_parts heads_per_ngram n_layers_per_attn_res_block"),
    # Caps and clamps low enough to be reached, and scales other than one.
    **_each(1.5, "attn_logit_softcapping logits_soft_cap output_logit_soft_cap gate_soft_cap"),
    **_each(1.0, "swiglu_limit mlp_gate_softcap mlp_up_softcap"),
    **_each(0.7, "logit_scale logits_scaling lm_head_multiplier output_multiplier residual_multiplier"),
    **_each(1.3, "embedding_multiplier key_multiplier attention_in_multiplier attention_out_multiplier"),
    **_each(1.3, "mlp_multipliers logits_mup_width_multiplier routed_scaling_factor"),
    **_each(0.4, "attention_multiplier"),
    **_each(12, "query_pre_attn_scalar"),
    **_each(32, "dim_model_base"),
}

# Some configs leave these as None, although their models need a number.
REQUIRED = {
    *("head_dim", "num_key_value_heads", "num_experts", "n_routed_experts", "num_experts_per_tok", "top_k_experts"),
    *("moe_intermediate_size", "n_shared_experts", "indexer_n_heads", "indexer_kv_heads", "indexer_head_dim"),
    *("indexer_budget", "indexer_compress_ratio"),
}

# These hold whatever the default is.
ALWAYS = {"final_logit_softcapping": 1.5, "clip_qkv": 1.5, "is_decoder": True}

# A vision tower sees 4 x 4 patches, with a key for each head.
VISION = {"image_size": 16, "patch_size": 4, "num_key_value_heads": 4, "window_size": 8, "num_position_embeddings": 16}

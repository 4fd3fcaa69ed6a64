"""What the general rules cannot work out, by the `model_type` of a config or a sub-config."""

from typing import Any

from tools.fusion_sweep.settings import HEAD_DIM, HIDDEN, VOCABULARY

_WINDOW_THEN_FULL = ["sliding_attention", "full_attention"]
_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": HEAD_DIM}
_TOWER = _HEADS | {"hidden_size": HIDDEN, "intermediate_size": 48, "num_hidden_layers": 2, "patch_size": 4}
_MROPE = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [3, 3, 2]}
_IMAGE_TOKEN = VOCABULARY - 1

OVERRIDES: dict[str, dict[str, Any]] = {
    "aria": {"projector_patch_to_query_dict": {16: 4}},
    "bamba": {"attn_layer_indices": [1]},
    "chameleon": {"vocabulary_map": {"<image>": _IMAGE_TOKEN}},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _MROPE}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "clip_qkv": 1.5, "rope_theta": 10000.0}},
    "deepseek_v4": {"compress_rates": {"heavily_compressed_attention": 8, "compressed_sparse_attention": 4}},
    "dory": {"num_hidden_layers": 3, "layer_types": [*_WINDOW_THEN_FULL, "full_attention"]}
    | {"n_input_layers": 1, "n_recurrent_layers": 1, "n_output_layers": 1},
    "emu3": {"vocabulary_map": {"<image>": _IMAGE_TOKEN, "<|extra_200|>": _IMAGE_TOKEN - 1}},
    "gemma3": {"mm_tokens_per_image": 4},
    # Gemma 3n does not scale its scores. With wider heads even stock's fp32 gradients are 1e-4 off their true values.
    "gemma3n_text": {"num_hidden_layers": 4, "layer_types": _WINDOW_THEN_FULL * 2, "num_kv_shared_layers": 2}
    | {"intermediate_size": 48, "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0], "head_dim": 4},
    "gemma4": {"vision_config": _TOWER | {"pooling_kernel_size": 2, "position_embedding_size": 8}},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_num_heads": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"], "full_attn_idxs": [1]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "llama4_vision_model": {"intermediate_size": 4 * HIDDEN},
    "mamba2": {"num_heads": 8},
    "mllama_text_model": {"cross_attention_layers": [1], "num_hidden_layers": 3},
    "mllama_vision_model": {"intermediate_layers_indices": [0], "num_global_layers": 1}
    | {"vision_output_dim": 2 * HIDDEN},
    "muse_glimmer": {"out_hidden_size": 4 * HIDDEN},
    "qwen2_5_omni_thinker": {"vision_start_token_id": _IMAGE_TOKEN},
    "qwen3_omni_moe_thinker": {"vision_start_token_id": _IMAGE_TOKEN},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "local"]},
    "shieldgemma2": {"mm_tokens_per_image": 4},
    "vipllava": {"vision_feature_layers": [-2, -1]},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 3, "layers_block_type": ["linear_attention", "hybrid", "hybrid"]},
    "zaya": {"num_experts_per_tok": 1},
}

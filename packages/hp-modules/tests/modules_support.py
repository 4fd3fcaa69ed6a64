"""Tiny Transformers models, and the comparison of a fused model with the stock one."""

import copy

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import hp_modules

VOCABULARY = 96
transformers.logging.disable_progress_bar()

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.15,  # large enough for attention and gates to be far from uniform
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
_DENSE = {"intermediate_size": 48}
_MOE = {"moe_intermediate_size": 24, "num_experts_per_tok": 2}
_HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_SHARED_EXPERT = {"num_experts": 4, "shared_expert_intermediate_size": 16}
_SETTINGS = {
    "llama": _DENSE,
    "mistral": _DENSE | {"sliding_window": 6},
    "qwen2": _DENSE | {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    "qwen3": _DENSE,
    "qwen3_moe": _DENSE | _MOE | {"num_experts": 4, "mlp_only_layers": [0]},
    "mixtral": _DENSE | {"num_local_experts": 4},
    "qwen3_next": _DENSE | _MOE | _HYBRID | _SHARED_EXPERT,
    "qwen3_5": _DENSE | _HYBRID,
    "qwen3_5_moe": _MOE | _HYBRID | _SHARED_EXPERT,
    "deepseek_v3": _DENSE
    | _MOE
    | {"n_routed_experts": 4, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1, "num_key_value_heads": 4}
    | {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_nope_head_dim": 12, "qk_rope_head_dim": 8, "v_head_dim": 12}
    | {"head_dim": 8},
    "deepseek_v4": _MOE
    | {"n_routed_experts": 4, "num_key_value_heads": 1, "q_lora_rank": 16, "o_groups": 2, "o_lora_rank": 8}
    | {"index_n_heads": 8, "index_head_dim": 8, "index_topk": 8, "sliding_window": 4, "partial_rotary_factor": 0.25}
    | {"layer_types": ["heavily_compressed_attention", "compressed_sparse_attention"], "swiglu_limit": 1.0}
    | {"compress_rates": {"heavily_compressed_attention": 8, "compressed_sparse_attention": 4}}
    | {"mlp_layer_types": ["moe", "moe"]},
    "inkling2": _MOE
    | {"n_routed_experts": 4, "unpadded_vocab_size": VOCABULARY, "layer_types": ["hybrid_sliding", "hybrid"]}
    | {"swa_num_attention_heads": 4, "swa_num_key_value_heads": 2, "swa_head_dim": 16, "sliding_window_size": 6}
    | {"d_rel": 4, "rel_extent": 8, "n_layers_per_attn_res_block": 1},
}
FAMILIES = tuple(_SETTINGS)
# These two have tests of their own. With fewer indexer heads many scores are zero, and top-k breaks ties as it likes.
_SETTINGS["deepseek_v32"] = _SETTINGS["deepseek_v3"] | {"index_n_heads": 24, "index_head_dim": 16, "index_topk": 4}
_SETTINGS["glm_moe_dsa"] = _SETTINGS["deepseek_v32"] | {"indexer_types": ["full", "shared"]}
_SETTINGS["hy_v4"] = _SETTINGS["glm_moe_dsa"] | {"n_group": 1, "mlp_layer_types": ["dense", "sparse"], "hc_mult": 2}
_SETTINGS["qwen4_moe"] = _MOE | _HYBRID | _SHARED_EXPERT | {"layer_types": ["linear_attention", "indexed_attention"]}
_SETTINGS["qwen4_moe"] |= {"hc_count": 5, "hc_lowrank": 6, "indexer_head_dim": 16, "indexer_budget": 64}
_KIMI = _DENSE | _MOE | {"layer_types": ["linear_attention", "full_attention"], "mlp_layer_types": ["dense", "sparse"]}
_KIMI |= {"num_key_value_heads": 4, "kv_lora_rank": 16, "qk_nope_head_dim": 12, "qk_rope_head_dim": 8, "v_head_dim": 12}
_KIMI_HEADS = {"linear_head_dim": 8, "linear_num_heads": 3}
_SETTINGS["kimi_linear"] = _KIMI | _KIMI_HEADS | {"num_experts": 4}
_SETTINGS["bailing_hybrid"] = _KIMI | {"num_experts": 4, "num_expert_group": 2, "topk_group": 1, "head_dim": 8}
_SETTINGS["glm5_next"] = _KIMI | _KIMI_HEADS | {"n_routed_experts": 4, "q_lora_rank": 16, "qk_rope_head_dim": 0}
_SETTINGS["glm5_next"] |= {"index_n_heads": 24, "index_head_dim": 16, "index_topk": 8, "index_kpool": 2}
_SETTINGS["glm5_next"] |= {"hc_sinkhorn_iters": 3}
_GLM_VISION = {"depth": 1, "hidden_size": 16, "num_heads": 2, "intermediate_size": 16, "patch_size": 2}
_GLM_VISION |= {"out_hidden_size": 32, "projection_intermediate_size": 16}


def tiny_config(family, **settings):
    if family == "glm5_next":  # It has no class for text alone.
        text = copy.deepcopy(_COMMON | _SETTINGS[family] | settings)
        return transformers.AutoConfig.for_model(family, text_config=text, vision_config=dict(_GLM_VISION))
    model_type = f"{family}_text" if family in ("qwen3_5", "qwen3_5_moe", "qwen4_moe", "inkling2") else family
    return transformers.AutoConfig.for_model(model_type, **copy.deepcopy(_COMMON | _SETTINGS[family] | settings))


def capped_config():
    """A Gemma 2, whose logits go well into their soft cap."""
    return transformers.AutoConfig.for_model("gemma2", **_COMMON | _DENSE, final_logit_softcapping=1.5)


def tiny_model(family="llama", **settings):
    """A causal language model in training mode, the same at every call. No norm weight or bias is at its default.

    It comes from `from_pretrained`, which, unlike `from_config`, turns Transformers' hub kernels on.
    """
    with torch.random.fork_rng():
        torch.manual_seed(0)
        auto = transformers.AutoModelForImageTextToText if family == "glm5_next" else transformers.AutoModelForCausalLM
        model = auto.from_config(tiny_config(family, **settings))
        with torch.no_grad():
            for parameter in model.parameters():
                if parameter.dim() == 1:
                    parameter.add_(0.2 * torch.randn_like(parameter))
        return type(model).from_pretrained(None, config=model.config, state_dict=model.state_dict()).train()


def fused_copy(model, backend="auto"):
    """Fused in evaluation mode, as a model is just after loading, and then put back in the original's mode."""
    fused = copy.deepcopy(model).eval()
    hp_modules.fuse(fused, backend, quiet=True)
    return fused.train().train(model.training)


def batch(rows=2, length=12):
    """Arguments for a training step."""
    tokens = torch.randint(1, VOCABULARY, (rows, length), generator=torch.Generator().manual_seed(1))
    return {"input_ids": tokens, "labels": tokens, "use_cache": False}


def training_step(model, inputs=None):
    """The loss and each parameter's gradient, by name."""
    model.zero_grad()
    loss = model(**(batch() if inputs is None else inputs)).loss
    loss.backward()
    return {"loss": loss.detach()} | {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def assert_same_results(actual, expected, tolerance=1e-4):
    """The same names, each within a relative norm error."""
    assert actual.keys() == expected.keys()
    errors = {
        name: float((actual[name].double() - value.double()).norm() / value.double().norm().clamp(min=1e-6))
        for name, value in expected.items()
    }
    wrong = {name: error for name, error in errors.items() if not error <= tolerance}
    assert not wrong, f"relative errors over {tolerance}: {wrong}"


def assert_same_training(stock, fused, inputs=None, tolerance=1e-4):
    assert_same_results(training_step(fused, inputs), training_step(stock, inputs), tolerance)


def greedy_tokens(model, inputs=None, new_tokens=6, **options):
    inputs = batch(length=7) if inputs is None else inputs
    prompt = {name: inputs[name] for name in ("input_ids", "attention_mask") if name in inputs}
    was_training = model.training
    tokens = model.eval().generate(**prompt, max_new_tokens=new_tokens, do_sample=False, **options)
    model.train(was_training)
    return tokens.tolist()


def assert_same_text(stock, fused, inputs=None, **options):
    assert greedy_tokens(fused, inputs, **options) == greedy_tokens(stock, inputs, **options)


class RecordShapes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.seen |= {leaf.shape for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)}
        return result


class Work(TorchDispatchMode):
    """Counts the FLOPs of matrix products, and the runs of attention's forward."""

    def __init__(self):
        super().__init__()
        self.flops = self.attentions = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm):
            self.flops += 2 * args[-2].numel() * args[-1].shape[1]
        self.attentions += "attention" in func.__name__ and "backward" not in func.__name__
        return func(*args, **(kwargs or {}))


class _RecordOps(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "hp":
            self.calls.append((func.__name__.removesuffix(".default"), args[-1]))
        return func(*args, **(kwargs or {}))


def kernel_calls(function, *args, **kwargs):
    """(custom op, back end) for each of our ops that the call runs, such as ("rms_norm_forward", "torch")."""
    with _RecordOps() as recorder:
        function(*args, **kwargs)
    return recorder.calls


def residual_calls(function, *args, **kwargs):
    """The back end of each forward of `block_attention_residuals` that the call runs."""
    return [backend for op, backend in kernel_calls(function, *args, **kwargs) if op == "attention_residuals_forward"]


def kernels_beside_attention(model):
    """The names of our ops in a training forward. Attention is left out: torch's version decides who runs it."""
    return [name for name, _ in kernel_calls(model, **batch()) if name != "attention_forward"]


def saved_tensors(model, inputs=None):
    """One tensor for each storage that a training forward saves, other than parameters and buffers."""
    held = {}

    def pack(tensor):
        held.setdefault(tensor.untyped_storage()._cdata, tensor.detach())
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        model(**(batch() if inputs is None else inputs))
    for tensor in (*model.parameters(), *model.buffers()):
        held.pop(tensor.untyped_storage()._cdata, None)
    return list(held.values())


def square_shapes(model, inputs):
    """The shapes in a training step that have two axes of about the batch's length."""
    length = inputs["input_ids"].shape[1]
    with RecordShapes() as shapes:
        training_step(model, inputs)
    return [shape for shape in shapes.seen if sum(length <= size <= length + 2 for size in shape) > 1]


def continued_logits(model, sizes):
    """The logits of the second of two parts of a prompt, after the first has filled a cache."""
    first, second = batch(length=sum(sizes))["input_ids"].split(sizes, 1)
    return model(second, cache=model.eval()(first, use_cache=True).cache).logits


def saved_bytes(model, inputs=None):
    return sum(tensor.untyped_storage().nbytes() for tensor in saved_tensors(model, inputs))

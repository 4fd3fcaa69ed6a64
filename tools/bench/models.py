"""Whole training steps as subjects: forward, loss and backward on one row of tokens, with random weights."""

import copy
import importlib
import sys
from dataclasses import replace
from typing import Any

import torch

from hp_ops._conformance.compare import Results
from tools.bench.workload import Job, Workload

CONTENDERS = ("stock", "liger", "fused")
# The large models keep their head sizes, and lose width, experts and depth. With a few layers a real vocabulary would
# make the step all loss, so that shrinks too.
_SMALL = {"hidden_size": 1024, "vocab_size": 8192, "moe_intermediate_size": 384, "num_experts_per_tok": 4}
# Tokens, Transformers' model type and its settings.
MODELS: dict[str, tuple[int, str, dict[str, Any]]] = {
    "smollm2-135m": (
        1024,
        "llama",
        {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "vocab_size": 49_152}
        | {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True},
    ),
    "qwen3-moe": (
        1024,
        "qwen3_moe",
        _SMALL
        | {"num_hidden_layers": 2, "num_experts": 32}
        | {"num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 128},
    ),
    "qwen3-next": (
        2048,
        "qwen3_next",
        _SMALL
        | {"num_hidden_layers": 4, "num_experts": 16, "shared_expert_intermediate_size": 384}
        | {"num_attention_heads": 8, "num_key_value_heads": 1, "linear_num_key_heads": 8, "linear_num_value_heads": 16},
    ),
    "kimi-linear": (
        1024,
        "kimi_linear",
        _SMALL
        | {"num_hidden_layers": 2, "num_experts": 16, "intermediate_size": 2048, "pad_token_id": None}
        | {"layer_types": ["linear_attention", "full_attention"], "bos_token_id": None, "eos_token_id": None}
        | {"num_attention_heads": 8, "num_key_value_heads": 8, "linear_num_heads": 8},
    ),
    "deepseek-v4": (
        2048,
        "deepseek_v4",
        _SMALL
        | {"num_hidden_layers": 2, "n_routed_experts": 16, "mlp_layer_types": ["moe", "moe"]}
        | {"layer_types": ["heavily_compressed_attention", "compressed_sparse_attention"]}
        | {"num_attention_heads": 16, "q_lora_rank": 256, "o_groups": 2, "o_lora_rank": 256, "index_n_heads": 16},
    ),
}
# Here every contender checkpoints its layers, as trainers do, and ours has this activation budget.
BUDGETS = {"smollm2-135m-checkpointed": "1GiB"}
MODELS["smollm2-135m-checkpointed"] = MODELS["smollm2-135m"]


def _model(job: Job) -> Any:
    _, model_type, settings = MODELS[job.subject]
    if model_type in ("qwen3_next", "kimi_linear") and job.contender != "liger":
        # Transformers would hand its delta rule to FLA, which here belongs with the peers.
        sys.modules["fla"] = None  # type: ignore[assignment]
    import transformers

    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(settings))
    torch.manual_seed(0)
    with torch.device(job.device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=job.dtype).train()
    if job.subject in BUDGETS:
        enable = getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)
        enable({"use_reentrant": False})
    if job.contender == "liger":
        importlib.import_module("liger_kernel.transformers")._apply_liger_kernel_to_instance(model)
    elif job.contender == "fused":
        importlib.import_module("hp_modules").fuse(model, quiet=True, activation_budget=BUDGETS.get(job.subject))
    return model


def build(job: Job) -> Workload:
    model, length = _model(job), job.tokens or MODELS[job.subject][0]
    tokens = torch.randint(model.config.vocab_size, (1, length), generator=torch.Generator().manual_seed(0))
    tokens = tokens.to(job.device)

    def loss(tokens: torch.Tensor) -> Any:
        return model(input_ids=tokens, labels=tokens, use_cache=False).loss

    def results() -> Results:
        value = loss(tokens)
        gradients = torch.autograd.grad(value, list(model.parameters()), materialize_grads=True)
        return {"loss": value.detach(), "gradients": torch.cat([gradient.flatten()[::17] for gradient in gradients])}

    # In half precision, rounding sends some tokens to other experts.
    return Workload(loss, {"tokens": tokens}, results, 1e-3 if job.dtype == torch.float32 else 0.2, model=model)


def expected(job: Job) -> Results:
    return build(replace(job, contender="stock")).results()

"""Which model types there are, and a tiny model of each."""

import copy
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from tools.fusion_sweep.shrink import tiny_config

CAUSAL = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
VISION_LANGUAGE = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
TYPES = sorted({*CAUSAL, *VISION_LANGUAGE})
MAX_PARAMETERS = 20_000_000


def model_class(model_type: str) -> Any:
    """A type that is both kinds is built as a vision-language model."""
    return getattr(transformers, VISION_LANGUAGE.get(model_type) or CAUSAL[model_type])


def tiny_model(model_type: str) -> Any:
    """An fp32 model, the same at every call."""
    kind, config = model_class(model_type), tiny_config(model_type)
    with torch.device("meta"):
        sizes = {name: tensor.numel() for name, tensor in kind(copy.deepcopy(config)).named_parameters()}
    if sum(sizes.values()) > MAX_PARAMETERS:
        raise ValueError(f"{sum(sizes.values()):,} parameters remain, most in {max(sizes, key=sizes.__getitem__)}")
    torch.manual_seed(0)
    model = kind(copy.deepcopy(config)).float()
    _randomize(model)
    return _load(kind, config, model)


def reloaded(model: Any, **options: Any) -> Any:
    """The same weights, loaded with other options."""
    return _load(type(model), model.config, model, **options)


def _load(kind: Any, config: Any, weights: Any, **options: Any) -> Any:
    """Only `from_pretrained` sets a model up as users get it, with hub kernels and the default implementations."""
    state = copy.deepcopy(weights.state_dict())
    return kind.from_pretrained(None, config=copy.deepcopy(config), state_dict=state, dtype=torch.float32, **options)


@torch.no_grad()
def _randomize(model: Any) -> None:
    """Matrices keep activations near one, so that caps are reached. Norms, biases and sinks leave their defaults."""
    for name, parameter in model.named_parameters():
        if not parameter.is_floating_point():
            continue
        if parameter.squeeze().dim() > 1 and "norm" not in name.lower():
            parameter.normal_(std=0.12)
        else:
            parameter.add_(0.2 * torch.randn_like(parameter))
    for name, buffer in model.named_buffers():
        if name.endswith("bias") and buffer.dim() == 1 and buffer.is_floating_point():
            buffer.add_(0.05 * torch.randn_like(buffer))
        elif name.endswith("tid2eid"):  # DeepSeek-V4's table of each token's experts is all zeros until it is loaded.
            buffer.copy_(torch.rand(len(buffer), model.config.n_routed_experts).topk(buffer.shape[1]).indices)

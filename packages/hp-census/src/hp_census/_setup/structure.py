"""Finds a model's repeated layers, and the parts of it that parallelism treats apart."""

import math
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from torch import Tensor, nn

_MIXER = re.compile(r"(\w+_)?(attn|attention|mixer|mamba)|conv|temporal_block")
_ENCODER = re.compile(r"vis(ion|ual)|audio")


class Layer(NamedTuple):
    """A member of a `ModuleList` or `Sequential`, such as a decoder layer."""

    name: str
    number: int  # Its index in the list.
    depth: int  # The length of the list.
    module: nn.Module

    def trained_parameters(self) -> list[Tensor]:
        return [parameter for parameter in self.module.parameters() if parameter.requires_grad]


def find_layers(model: nn.Module, prefix: str = "") -> Iterator[Layer]:
    """The members of the model's outermost lists of modules. They are the units of replay, checkpointing and FSDP."""
    is_list = isinstance(model, nn.ModuleList | nn.Sequential)
    for index, (name, child) in enumerate(model.named_children()):
        if is_list and not isinstance(child, nn.ModuleList):
            yield Layer(prefix + name, index, len(model), child)  # type: ignore[arg-type]
        else:
            yield from find_layers(child, f"{prefix}{name}.")


def decoder_layers(model: nn.Module) -> list[Layer]:
    """The list of layers with the most weights. Pipeline stages and --recompute-layers count these."""
    lists: dict[str, list[Layer]] = {}
    for layer in find_layers(model):
        lists.setdefault(layer.name.rpartition(".")[0], []).append(layer)
    if len(lists) == 1:
        return next(iter(lists.values()))

    def weights(layers: list[Layer]) -> int:
        return sum(parameter.numel() for layer in layers for parameter in layer.module.parameters())

    # A cropped language model can be smaller than the vision encoder beside it.
    language = [layers for name, layers in lists.items() if not _ENCODER.search(name)]
    return max(language or lists.values(), key=weights, default=[])


def token_mixers(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The parts of the decoder's layers in which tokens see each other, such as attention or a delta net."""
    for layer in decoder_layers(model):
        for name, child in layer.module.named_children():
            if _MIXER.fullmatch(name):
                yield f"{layer.name}.{name}", child


def expert_modules(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """The modules that declare `num_experts`, as all of Transformers' do, and have `[num_experts, ., .]` weights."""
    for name, module in model.named_modules():
        count = vars(module).get("num_experts")
        if count and any(weight.dim() == 3 and weight.shape[0] == count for weight in module.parameters(False)):
            yield name, module


def count_experts(model: nn.Module) -> int | None:
    """How many experts are stacked in one weight, or None if the model has no such weight."""
    return min((module.num_experts for _, module in expert_modules(model)), default=None)


class Outline(NamedTuple):
    """What limits the degrees of a model's layouts, known without a trace."""

    depth: int
    experts: int | None
    heads: tuple[int, ...]  # Of the attention's queries, and of its keys. Empty if the model has no config that tells.
    has_tp_plan: bool
    is_tied: bool
    takes_tokens: bool
    has_ep_plan: bool  # Whether Transformers can dispatch tokens to its experts.


def config_numbers(model: Any, key: str) -> list[int]:
    """A whole number of the text config: one for each layer where they may differ, and none if it is not set."""
    if not hasattr(getattr(model, "config", None), "get_text_config"):
        return []
    config = model.config.get_text_config()
    varies = key in (getattr(config, "per_layer_attributes", None) or ())
    values = (getattr(each, key, None) for each in (config.per_layer_config if varies else [config]))
    return [value for value in values if isinstance(value, int)]


def outline_of(model: Any, takes_tokens: bool) -> Outline:
    counts = (config_numbers(model, key) for key in ("num_attention_heads", "num_key_value_heads"))
    embedding, head = embedding_and_head(model)
    return Outline(
        len(decoder_layers(model)),
        count_experts(model),
        tuple(math.gcd(*each) for each in counts if each),
        bool(getattr(model, "tp_plan", None)),
        None not in (embedding, head) and embedding.weight is head.weight,
        takes_tokens,
        "ep_dispatch_experts" in (getattr(model, "ep_plan", None) or {}).values(),
    )


def unwrapped(model: nn.Module) -> Any:
    """The Transformers model inside a wrapper, such as PEFT's or torch.compile's. Otherwise the model itself."""
    return next((each for each in model.modules() if hasattr(type(each), "loss_function")), model)


def embedding_and_head(model: nn.Module) -> tuple[Any, Any]:
    """A Transformers model's input embedding and output head. Either is None if the model does not name it."""
    getters = (getattr(model, name, lambda: None) for name in ("get_input_embeddings", "get_output_embeddings"))
    embedding, head = (getter() for getter in getters)
    return embedding, head


def extra_units(model: Any, patterns: Sequence[str]) -> dict[str, nn.Module]:
    """The modules outside the layers that --fsdp-units names: by `embedding` or `head`, by class or by name.

    A tied embedding and head stay in the root, because FSDP cannot share a weight between two units.
    """
    if not patterns:
        return {}
    embedding, head = embedding_and_head(model)
    tied = (embedding, head) if None not in (embedding, head) and embedding.weight is head.weight else ()
    inside_layers = {part for layer in find_layers(model) for part in layer.module.modules()}
    roles = {embedding: "embedding", head: "head"}
    return {
        name: module
        for name, module in model.named_modules()
        if name and module not in inside_layers and module not in tied and not isinstance(module, nn.ModuleList)
        if any(each in (roles.get(module), type(module).__name__) or fnmatchcase(name, each) for each in patterns)
    }


def muon_parameters(model: nn.Module) -> set[nn.Parameter]:
    """What Muon updates: the layers' weights of two or more dimensions. AdamW takes the rest."""
    hidden = [parameter for layer in find_layers(model) for parameter in layer.module.parameters()]
    return {parameter for parameter in hidden or model.parameters() if parameter.dim() >= 2}

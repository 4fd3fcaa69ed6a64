"""Multi-token prediction as in DeepSeek-V3, which Megatron trains and Transformers does not.

Each further token has a predictor. That joins the hidden states before it with the next token's embedding, and passes
them through one more layer, a final norm, the shared head and a loss. All but the joining is a copy of the model
itself, cut to its last layer, so that it runs the model's own code and is fused as the model is.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from hp_census import _internals
from hp_census._errors import CensusError
from hp_census._inputs.job import Job
from hp_census._setup.structure import decoder_layers, embedding_and_head
from hp_census._tensors import tensors_in

_PASSED_ON = ("labels", "attention_mask", "position_ids", "use_cache")


class Predictor(nn.Module):
    def __init__(self, model: Any, embedding: nn.Embedding) -> None:
        super().__init__()
        self.model, width = _cut_to_last_layer(model, embedding), embedding.embedding_dim
        self.eh_proj = nn.Linear(2 * width, width, bias=False, device="meta", dtype=embedding.weight.dtype)

    def add_norms(self) -> None:
        """Called once the plan is applied, since these are copies of the final norm."""
        final = getattr(_decoder_of(self.model), "norm", nn.Identity())
        self.enorm, self.hnorm = copy.deepcopy(final), copy.deepcopy(final)

    def forward(self, hidden: Tensor, input_ids: Tensor, **batch: Any) -> Tensor:
        """Returns the loss. `hidden` is `[B, S, H]`."""
        embedded = self.model.get_input_embeddings()(input_ids)
        joined = self.eh_proj(torch.cat([self.enorm(embedded), self.hnorm(hidden)], -1))
        del embedded
        loss: Tensor = self.model(inputs_embeds=joined, **{key: batch[key] for key in _PASSED_ON if key in batch}).loss
        return loss


def make_predictors(model: Any, job: Job) -> list[Predictor]:
    """They share the model's head, and its embedding unless a pipeline puts that on another stage."""
    if not job.mtp_layers:
        return []
    embedding, head = embedding_and_head(model)
    if not isinstance(embedding, nn.Embedding) or head is None or not decoder_layers(model):
        raise CensusError(f"--mtp-layers needs a Transformers language model, which {type(model).__name__} is not")
    if job.pp > 1 and head.weight is not embedding.weight:
        embedding = copy.deepcopy(embedding)
    return [Predictor(model, embedding) for _ in range(job.mtp_layers)]


def attach_predictors(model: nn.Module, predictors: list[Predictor]) -> None:
    """They go in a dictionary, since the members of a list would be taken for layers."""
    for predictor in predictors:
        predictor.add_norms()
    if predictors:
        model.mtp = nn.ModuleDict({f"depth_{depth}": each for depth, each in enumerate(predictors, 1)})


def language_models(model: nn.Module) -> list[Any]:
    """The model, and the copies of it that its predictors hold."""
    return [model, *(each.model for each in model.modules() if isinstance(each, Predictor))]


def run_predictors(model: Any) -> None:
    """Make the model's call return the sum of its own loss and theirs."""
    latest: dict[str, Tensor] = {}

    def keep(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = call(*args, **kwargs)
        latest["hidden"] = next(iter(tensors_in(result)))
        return result

    for each in language_models(model):
        _internals.wrap_call(_decoder_of(each), keep)
    _internals.wrap_call(model, functools.partial(_add_losses, list(model.mtp.values()), latest))


def _add_losses(predictors: list[Predictor], latest: dict[str, Tensor], call: Any, /, *args: Any, **batch: Any) -> Any:
    if not {"input_ids", "labels"} <= batch.keys():
        raise CensusError("--mtp-layers needs a batch with the keywords input_ids and labels")
    loss = call(*args, **batch).loss
    for predictor in predictors:
        loss = loss + 0.1 * predictor(latest.pop("hidden"), **batch)
    latest.clear()
    return {"loss": loss}


def _decoder_of(model: nn.Module) -> nn.Module:
    return model.get_submodule(".".join(decoder_layers(model)[0].name.split(".")[:-2]))


def _cut_to_last_layer(model: Any, embedding: nn.Embedding) -> Any:
    layers, decoder = decoder_layers(model), _decoder_of(model)
    own_embedding, head = embedding_and_head(model)
    # deepcopy's memo: by id, what the copy holds in place of each module.
    replacements: dict[int, Any] = {id(layer.module): None for layer in layers[:-1]}
    for parent in (each for each in model.modules() if each is not decoder and decoder in each.modules()):
        encoders = (child for child in parent.children() if decoder not in child.modules())
        replacements |= {id(each): nn.Identity() for each in encoders if any(True for _ in each.parameters())}
    replacements |= {id(own_embedding): embedding, id(head): head}
    cut = copy.deepcopy(model, replacements)
    last, depth = cut.get_submodule(layers[-1].name), len(layers)
    parent_name, _, child = layers[-1].name.rpartition(".")[0].rpartition(".")
    setattr(cut.get_submodule(parent_name), child, nn.ModuleList([last]))
    for module in last.modules():
        if getattr(module, "layer_idx", None) == depth - 1:
            module.layer_idx = 0
    config = cut.config.get_text_config()
    for key, value in list(vars(config).items()):
        if isinstance(value, list) and len(value) == depth and ("layer" in key or "ratios" in key or "types" in key):
            vars(config)[key] = value[-1:]
    config.num_hidden_layers = 1
    return cut

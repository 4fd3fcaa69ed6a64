"""The model on which a trainer's function is compared with ours."""

import sys
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.modeling_outputs import BaseModelOutput, CausalLMOutput

from hp_modules._fuse import fuse
from hp_modules._layers.loss.lazy import give_lazy_logits
from hp_modules._layers.loss.targets import IGNORED
from hp_modules._trainers.entry import Case

_WIDTH, _CLASSES = 8, 37
_SCALE, _CAP = 1.3, 4.0


class _Decoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.table = nn.Parameter(2 * torch.randn(_CLASSES, _WIDTH))

    def forward(self, input_ids: Tensor, **unused: Any) -> Any:
        return BaseModelOutput(last_hidden_state=self.table[input_ids])


class TinyModel(nn.Module):
    """A language model with a bias, a scale and a soft cap, and a batch for it: `input_ids` and `labels`, `[4, 7]`."""

    def __init__(self) -> None:
        super().__init__()
        self.base_model, self.lm_head = _Decoder(), nn.Linear(_WIDTH, _CLASSES)
        self.loss_function = ForCausalLMLoss
        self.config = config = SimpleNamespace(logit_scale=_SCALE, final_logit_softcapping=_CAP)
        config.get_text_config = lambda: config
        self.input_ids = torch.randint(_CLASSES, (4, 7))
        self.input_ids[0, 4] = self(self.input_ids).logits[0, 3].argmax()  # One label is the likeliest token.
        self.labels = self.input_ids.clone()
        self.labels[:, :2] = self.labels[1, 5:] = self.labels[2, 2] = IGNORED

    def get_output_embeddings(self) -> nn.Module:
        return self.lm_head

    def forward(self, input_ids: Tensor, labels: Tensor | None = None, logits_to_keep: int = 0, **unused: Any) -> Any:
        hidden = self.base_model(input_ids).last_hidden_state[:, -logits_to_keep:]
        logits = torch.tanh(self.lm_head(hidden) * _SCALE / _CAP) * _CAP
        loss = None
        if labels is not None:
            loss = self.loss_function(logits, labels, _CLASSES)
        return CausalLMOutput(loss=loss, logits=logits)


def outcome(case: Case, module: ModuleType, *, fused: bool) -> list[Any]:
    """The case's results, and then the model's gradients for a random weighting of them."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        model = TinyModel().float()
        if fused:
            give_lazy_logits(model, fuse(model, "torch", quiet=True), lambda _: None)
        # Under ZeRO-3, trainers ask each weight whether it is whole.
        if zero := sys.modules.get("deepspeed.runtime.zero.partition_parameters"):
            for parameter in model.parameters():
                vars(parameter)["ds_status"] = zero.ZeroParamStatus.AVAILABLE
        results = tree_leaves(case(module, model))
        generator = torch.Generator().manual_seed(0)
        total = sum(
            (each * torch.randn(each.shape, generator=generator)).sum()
            for each in results
            if isinstance(each, Tensor) and each.is_floating_point()
        )
        assert isinstance(total, Tensor)
        return [*results, *torch.autograd.grad(total, list(model.parameters()), materialize_grads=True)]


def are_same(ours: list[Any], theirs: list[Any]) -> bool:
    return len(ours) == len(theirs) and all(map(_is_same, ours, theirs))


def _is_same(ours: Any, theirs: Any) -> bool:
    if not isinstance(ours, Tensor) or not isinstance(theirs, Tensor):
        return type(ours) is type(theirs) and ours == theirs
    is_alike = ours.shape == theirs.shape and ours.dtype == theirs.dtype
    return is_alike and torch.allclose(ours.float(), theirs.float(), rtol=1e-4, atol=2e-5)

"""The two things that a census can be taken of. Each trace gets a model of its own."""

import copy
import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._device import DeviceContext
from transformers.initialization import no_init_weights

from hp_census._errors import CensusError, describe
from hp_census._inputs.config import Blueprint, BuildError
from hp_census._inputs.job import MOST_BATCH_TOKENS, Job
from hp_census._trace.tensor import Layout, map_leaves, tensors_in


class _OnMeta(DeviceContext):
    """`torch.device("meta")`, with the shapes of rotary tables remembered: each layer may compute its own, slowly."""

    _REMEMBERED = frozenset({"arange", "div", "__rpow__", "__rdiv__"})

    def __init__(self) -> None:
        super().__init__("meta")
        self._layouts: dict[str, Layout] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        on_meta: Callable[..., Any] = super().__torch_function__
        if getattr(func, "__name__", None) not in self._REMEMBERED:
            return on_meta(func, types, args, kwargs)
        key = repr((func, map_leaves(lambda tensor: (Layout.of(tensor), tensor.device), (args, kwargs))))
        if key in self._layouts:
            shape, strides, dtype = self._layouts[key]
            return torch.empty_strided(shape, strides, dtype=dtype, device="meta")
        result = on_meta(func, types, args, kwargs)
        if isinstance(result, Tensor) and result.is_meta:
            self._layouts[key] = Layout.of(result)
        return result


@dataclass
class Configured:
    """A causal language model, built from its config."""

    name: str
    blueprint: Blueprint

    def build(self, job: Job) -> nn.Module:
        dtype, blueprint = getattr(torch, job.dtype), self.blueprint
        try:
            with _OnMeta(), no_init_weights():
                model = blueprint.model_class._from_config(
                    copy.deepcopy(blueprint.config), dtype=dtype, **blueprint.options
                )
            model.tie_weights()
        except Exception as error:
            raise BuildError(f"Transformers cannot build {self.name}: {describe(error)}") from error
        _widen_as_loading_does(model, dtype)
        built: nn.Module = model.train()
        return built


@dataclass
class Given:
    """The caller's module, which is copied without its values and never changed."""

    module: nn.Module
    inputs: Any
    loss: Callable[[Any], Tensor] | None
    cast: bool

    @property
    def name(self) -> str:
        return type(self.module).__name__

    def build(self, job: Job) -> nn.Module:
        stand_ins: dict[int, Any] = {}
        for parameter in self.module.parameters():
            if hasattr(parameter, "__tensor_flatten__"):
                raise CensusError(
                    f"a {type(parameter).__name__} cannot be priced: give the plain model, and fsdp or tp"
                )
            blank = torch.empty_strided(parameter.shape, parameter.stride(), dtype=parameter.dtype, device="meta")
            stand_ins[id(parameter)] = nn.Parameter(blank, parameter.requires_grad)
        for buffer in self.module.buffers():
            stand_ins[id(buffer)] = buffer.detach()  # its values may steer the model; nothing writes to it
        try:
            model = copy.deepcopy(self.module, stand_ins)
        except Exception as error:
            raise CensusError(f"{self.name} cannot be copied: {describe(error)}") from error
        return (model.to(getattr(torch, job.dtype)) if self.cast else model).train()


Subject = Configured | Given


def takes_tokens(subject: Subject) -> bool:
    return isinstance(subject, Configured) or subject.inputs is None


def example_inputs(subject: Subject, model: nn.Module, job: Job) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments of the model's call, as plain tensors."""
    if isinstance(subject, Given) and subject.inputs is not None:
        inputs = dict(subject.inputs) if isinstance(subject.inputs, Mapping) else subject.inputs
        if subject.cast:
            dtype = getattr(torch, job.dtype)
            inputs = map_leaves(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, inputs)
        if isinstance(inputs, dict):
            return (), inputs
        return tuple(inputs) if isinstance(inputs, list | tuple) else (inputs,), {}
    if not hasattr(model, "config"):
        raise CensusError(f"{subject.name} is no Transformers model, so the census needs example inputs")
    special = [value for key, value in vars(model.config).items() if re.search("(token_id|_index)$", key)]
    token = next(token for token in range(5, 100) if token not in special)
    if job.batch_size * job.seq_len > MOST_BATCH_TOKENS:
        raise CensusError(f"{job.batch_size:,} x {job.seq_len:,} tokens on one rank is more than {MOST_BATCH_TOKENS:,}")
    tokens = torch.full((job.batch_size, job.seq_len), token, device="cpu")
    parameters = inspect.signature(type(model).forward).parameters
    caches = "use_cache" in parameters or any(item.kind is item.VAR_KEYWORD for item in parameters.values())
    return (), {"input_ids": tokens, "labels": tokens, **({"use_cache": False} if caches else {})}


def loss_of(subject: Subject, output: Any) -> Tensor:
    loss: Tensor | None
    if isinstance(subject, Given) and subject.loss is not None:
        loss = subject.loss(output)
    elif isinstance(output, Mapping) and output.get("loss") is not None:
        loss = output["loss"]
    else:
        loss = next((tensor for tensor in tensors_in(output) if tensor.requires_grad), None)
        if takes_tokens(subject) and (loss is None or loss.dim()):
            raise CensusError(f"{subject.name} returns no loss when it is given labels")
    if not isinstance(loss, Tensor) or not loss.requires_grad:
        raise CensusError(f"{subject.name} gives nothing that needs a gradient, so there is no backward to price")
    return loss.sum() if loss.dim() else loss


def _widen_as_loading_does(model: Any, dtype: torch.dtype) -> None:
    """`from_pretrained` keeps some models' sensitive weights in fp32."""
    patterns = [*(model._keep_in_fp32_modules_strict or ())]
    if dtype == torch.float16:
        patterns += model._keep_in_fp32_modules or ()
    if patterns:
        wanted = re.compile("|".join(pattern.replace("*", ".*") for pattern in patterns))
        for name, tensor in model.state_dict(keep_vars=True).items():
            if tensor.dtype == dtype and wanted.search(name):
                tensor.data = tensor.data.float()

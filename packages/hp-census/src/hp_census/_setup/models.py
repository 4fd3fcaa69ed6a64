"""Builds the model for a trace, from a config or from the caller's module. Each trace gets a new one."""

import copy
import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hp_census import _internals
from hp_census._errors import BuildError, CensusError, describe
from hp_census._inputs.job import MOST_BATCH_TOKENS, Job
from hp_census._setup.images import add_images
from hp_census._tensors import TensorMeta, map_leaves, tensors_in

if TYPE_CHECKING:  # That module imports Transformers, which a census of a plain module does not need.
    from hp_census._inputs.config import ModelSpec


class _OnMeta(_internals.DeviceContext):
    """Like `torch.device("meta")`, but caches the shapes that the operators behind a rotary table return.

    Some models compute such a table in every layer, and these operators are slow on meta tensors.
    """

    _REMEMBERED = frozenset({"arange", "div", "__rpow__", "__rdiv__"})
    # It is entered as `torch.device` is. DeviceContext's own way fails within another device's block in torch 2.7.
    __enter__, __exit__ = TorchFunctionMode.__enter__, TorchFunctionMode.__exit__

    def __init__(self) -> None:
        super().__init__("meta")
        self._known: dict[str, TensorMeta] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        on_meta: Callable[..., Any] = super().__torch_function__
        if getattr(func, "__name__", None) not in self._REMEMBERED:
            return on_meta(func, types, args, kwargs)
        key = repr((func, map_leaves(lambda tensor: (TensorMeta.of(tensor), tensor.device), (args, kwargs))))
        if key in self._known:
            shape, strides, dtype = self._known[key]
            return torch.empty_strided(shape, strides, dtype=dtype, device="meta")
        result = on_meta(func, types, args, kwargs)
        if isinstance(result, Tensor) and result.is_meta:
            self._known[key] = TensorMeta.of(result)
        return result


@dataclass
class FromConfig:
    """A causal language model, built from its config."""

    name: str
    spec: "ModelSpec"
    inputs: Mapping[str, Any] | None = None  # The keyword arguments of the call, in place of a made-up batch.

    def build(self, job: Job) -> nn.Module:
        dtype, spec = getattr(torch, job.dtype), self.spec
        try:
            with _OnMeta(), _internals.no_init_weights():
                model = _internals.from_config_of(spec.model_class)(
                    copy.deepcopy(spec.config), dtype=dtype, **spec.options
                )
            model.tie_weights()
        except Exception as error:
            raise BuildError(f"Transformers cannot build {self.name}: {describe(error)}") from error
        _widen_as_loading_does(model, dtype)
        built: nn.Module = model.train()
        return built


@dataclass
class FromModule:
    """The caller's module. It is copied without its weights, and never changed."""

    module: nn.Module
    inputs: Any
    loss: Callable[[Any], Tensor] | None
    cast: bool  # Whether the caller gave a dtype, to which the copy and its inputs are then cast.

    @property
    def name(self) -> str:
        return type(self.module).__name__

    def build(self, job: Job) -> nn.Module:
        replacements: dict[int, Any] = {}  # deepcopy's memo: by id, what the copy holds in place of each tensor.
        for parameter in self.module.parameters():
            if hasattr(parameter, "__tensor_flatten__"):
                kind = type(parameter).__name__
                raise CensusError(f"a {kind} cannot be priced: give the unsharded model, with the option fsdp or tp")
            blank = torch.empty_strided(parameter.shape, parameter.stride(), dtype=parameter.dtype, device="meta")
            replacements[id(parameter)] = nn.Parameter(blank, parameter.requires_grad)
        for buffer in self.module.buffers():
            replacements[id(buffer)] = (
                buffer.detach()
            )  # The model may branch on its values. A trace never writes to it.
        try:
            model = copy.deepcopy(self.module, replacements)
        except Exception as error:
            raise CensusError(f"{self.name} cannot be copied: {describe(error)}") from error
        return (model.to(getattr(torch, job.dtype)) if self.cast else model).train()


ModelSource = FromConfig | FromModule


def takes_tokens(source: ModelSource) -> bool:
    """Whether the census makes up a batch of tokens, as opposed to using the caller's example inputs."""
    return isinstance(source, FromConfig) or source.inputs is None


def example_inputs(source: ModelSource, model: nn.Module, job: Job) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The positional and keyword arguments with which the model is called, as plain tensors."""
    if source.inputs is not None:
        inputs: Any = dict(source.inputs) if isinstance(source.inputs, Mapping) else source.inputs
        if isinstance(source, FromModule) and source.cast:
            dtype = getattr(torch, job.dtype)
            inputs = map_leaves(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, inputs)
        if isinstance(inputs, dict):
            return (), inputs
        return tuple(inputs) if isinstance(inputs, list | tuple) else (inputs,), {}
    if not hasattr(model, "config"):
        raise CensusError(f"{source.name} is not a Transformers model, so the census needs example inputs")
    # A padding or image token would send the model down another branch, so the batch repeats an ordinary one.
    special = [value for key, value in vars(model.config).items() if re.search("(token_id|_index)$", key)]
    token = next(token for token in range(5, 100) if token not in special)
    length = job.seq_len // job.cp
    if job.batch_size * length > MOST_BATCH_TOKENS:
        raise CensusError(f"{job.batch_size:,} x {length:,} tokens on one rank is more than {MOST_BATCH_TOKENS:,}")
    tokens = torch.full((job.batch_size * (1 + job.dpo), length), token, device="cpu")
    batch = {"input_ids": tokens, "labels": tokens, **(add_images(model, tokens, job) if job.images else {})}
    if job.dense_mask:
        batch["attention_mask"] = torch.empty(len(tokens), 1, length, length, dtype=torch.bool, device="meta")
    elif job.padded_from is not None and len(tokens) >= job.padded_from:
        batch["attention_mask"] = torch.ones_like(tokens)
        batch["attention_mask"][-1, -1] = 0
    parameters = inspect.signature(type(model).forward).parameters
    caches = "use_cache" in parameters or any(item.kind is item.VAR_KEYWORD for item in parameters.values())
    return (), {**batch, **({"use_cache": False} if caches else {})}


def loss_of(source: ModelSource, output: Any) -> Tensor:
    """The scalar to run the backward from: the caller's loss, the model's own, or the sum of its first output."""
    loss: Tensor | None
    if isinstance(source, FromModule) and source.loss is not None:
        loss = source.loss(output)
    elif isinstance(output, Mapping) and output.get("loss") is not None:
        loss = output["loss"]
    else:
        loss = next((tensor for tensor in tensors_in(output) if tensor.requires_grad), None)
        if takes_tokens(source) and (loss is None or loss.dim()):
            raise CensusError(f"{source.name} returns no loss when it is given labels")
    if not isinstance(loss, Tensor) or not loss.requires_grad:
        raise CensusError(f"{source.name} returns nothing that needs a gradient, so there is no backward to price")
    return loss.sum() if loss.dim() else loss


def _widen_as_loading_does(model: Any, dtype: torch.dtype) -> None:
    """`from_pretrained` keeps some sensitive weights in fp32, and building from a config does not. Cast those."""
    always, in_fp16 = _internals.fp32_module_patterns(model)
    patterns = [*(always or ()), *(in_fp16 if in_fp16 and dtype == torch.float16 else ())]
    if patterns:
        wanted = re.compile("|".join(pattern.replace("*", ".*") for pattern in patterns))
        for name, tensor in model.state_dict(keep_vars=True).items():
            if tensor.dtype == dtype and wanted.search(name):
                tensor.data = tensor.data.float()

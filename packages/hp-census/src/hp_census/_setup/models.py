"""Builds the model for a trace, from a config or from the caller's module. Each trace gets a new one."""

import copy
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hp_census import _internals
from hp_census._errors import BuildError, CensusError, describe
from hp_census._inputs.job import Job
from hp_census._tensors import TensorMeta, map_leaves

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

    @property
    def unpriced(self) -> Sequence[str]:
        return self.spec.unpriced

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

    @property
    def unpriced(self) -> Sequence[str]:
        found = []
        if getattr(getattr(self.module, "config", None), "quantization_config", None):
            found.append("the model's quantization, whose kernels' buffers are not known")
        mapped = set((getattr(self.module, "hf_device_map", None) or {}).values())
        devices = {parameter.device for parameter in self.module.parameters() if not parameter.is_meta}
        if len(mapped) > 1 or len(devices) > 1:
            found.append("the split of the model over several devices; one is priced")
        return found

    def build(self, job: Job) -> nn.Module:
        replacements: dict[int, Any] = {}  # deepcopy's memo: by id, what the copy holds in place of each tensor.
        for parameter in self.module.parameters():
            if hasattr(parameter, "__tensor_flatten__"):
                kind = type(parameter).__name__
                raise CensusError(f"a {kind} cannot be priced: give the unsharded model, with the option fsdp or tp")
            blank = torch.empty_strided(parameter.shape, parameter.stride(), dtype=parameter.dtype, device="meta")
            replacements[id(parameter)] = nn.Parameter(blank, parameter.requires_grad)
        for buffer in self.module.buffers():  # The model may branch on their values. A trace never writes to them.
            replacements[id(buffer)] = buffer.detach()
        try:
            model = copy.deepcopy(self.module, replacements)
        except Exception as error:
            raise CensusError(f"{self.name} cannot be copied: {describe(error)}") from error
        _internals.keep_hub_kernels_as_they_are(model)
        return (model.to(getattr(torch, job.dtype)) if self.cast else model).train()


ModelSource = FromConfig | FromModule
Inputs = tuple[tuple[Any, ...], dict[str, Any]]  # The positional and keyword arguments of the model's call.


def takes_tokens(source: ModelSource) -> bool:
    """Whether the census makes up a batch of tokens, as opposed to using the caller's example inputs."""
    return isinstance(source, FromConfig) or source.inputs is None


def example_inputs(source: ModelSource, job: Job) -> Inputs | None:
    """The caller's own inputs, if there are any."""
    if source.inputs is None:
        return None
    inputs: Any = dict(source.inputs) if isinstance(source.inputs, Mapping) else source.inputs
    if isinstance(source, FromModule) and source.cast:
        dtype = getattr(torch, job.dtype)
        inputs = map_leaves(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, inputs)
    if isinstance(inputs, dict):
        return (), inputs
    return tuple(inputs) if isinstance(inputs, list | tuple) else (inputs,), {}


def ordinary_token(model: Any) -> int:
    """A padding or image token would send the model down another branch, so a made-up batch repeats this one."""
    special = [value for key, value in vars(model.config).items() if re.search("(token_id|_index)$", key)]
    return next(token for token in range(5, 100) if token not in special)


def keeping_logits(model: nn.Module, positions: int) -> dict[str, int]:
    """The keyword that limits the logits to the last positions, if the model takes it."""
    takes_it = "logits_to_keep" in inspect.signature(type(model).forward).parameters
    return {"logits_to_keep": positions} if takes_it else {}


def _widen_as_loading_does(model: Any, dtype: torch.dtype) -> None:
    """`from_pretrained` keeps some sensitive weights in fp32, and building from a config does not. Cast those."""
    always, in_fp16 = _internals.fp32_module_patterns(model)
    patterns = [*(always or ()), *(in_fp16 if in_fp16 and dtype == torch.float16 else ())]
    if patterns:
        wanted = re.compile("|".join(pattern.replace("*", ".*") for pattern in patterns))
        for name, tensor in model.state_dict(keep_vars=True).items():
            if tensor.dtype == dtype and wanted.search(name):
                tensor.data = tensor.data.float()

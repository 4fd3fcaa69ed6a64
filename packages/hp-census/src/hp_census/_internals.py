"""Every private name of torch and Transformers that hp-census uses.

A release of either library may move any of them. Keeping them here leaves one file to adapt, and
tests/test_internals.py exercises each one. None is looked up with a default, so a missing name is an error and never
a wrong figure.

The contracts import this module and must load neither Transformers nor FSDP, so those are imported on use.
"""

import contextlib
import importlib.util
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import fake_tensor as fake_tensor
from torch.utils import _device, _python_dispatch, _pytree

aten = torch.ops.aten

# The dispatcher.
pytree = _pytree
DeviceContext = _device.DeviceContext
OpOverloadPacket = torch._ops.OpOverloadPacket
parse_schema = torch._C.parse_schema
schema_of = operator.attrgetter("_schema")
has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
scoped_library = torch.library._scoped_library
no_dispatch = torch._C._DisableTorchDispatch
below_autograd = torch._C._AutoDispatchBelowAutograd
below_autograd_and_views = torch._C._AutoDispatchBelowADInplaceOrView

# Tensor subclasses.
make_wrapper_subclass = Tensor._make_wrapper_subclass
make_subclass = Tensor._make_subclass
is_view = Tensor._is_view
disabled_torch_function = torch._C._disabled_torch_function_impl

# Autograd numbers its nodes in the order in which the forward creates them.
next_node_number = torch._C._autograd._get_sequence_nr
node_number = operator.methodcaller("_sequence_nr")
running_node = torch._C._current_autograd_node

# Modules.
tensor_tables = operator.attrgetter("_parameters", "_buffers")
forward_hook_tables = operator.attrgetter("_forward_hooks", "_forward_pre_hooks")
MODULE_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"} | {"_compiled_call_impl", "_is_hf_initialized"}

# Operators.
item = aten._local_scalar_dense.default
unsafe_view, safe_softmax, foreach_sqrt = aten._unsafe_view, aten._safe_softmax, aten._foreach_sqrt
SOFTMAXES = (aten._softmax, aten._log_softmax, aten._softmax_backward_data, aten._log_softmax_backward_data)
math_attention = aten._scaled_dot_product_attention_math
flash_attention = aten._scaled_dot_product_flash_attention
efficient_attention = aten._scaled_dot_product_efficient_attention
cpu_attention = aten._scaled_dot_product_flash_attention_for_cpu
cpu_attention_backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
FUSED_ATTENTION = (
    flash_attention,
    efficient_attention,
    cpu_attention,
    aten._scaled_dot_product_cudnn_attention,
    aten._flash_attention_forward,
    aten._efficient_attention_forward,
)
HAS_ONEDNN_BF16 = torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
FOREACH_PREFIX = "_foreach"
# These go by name, because an operator does not exist until its library is imported, or in every version of torch.
GROUPED_MM = "aten::_grouped_mm"
WAIT_TENSOR, WRAP_TENSOR = "_c10d_functional::wait_tensor", "_c10d_functional::_wrap_tensor_autograd"
ALL_GATHER, REDUCE_SCATTER = "c10d::_allgather_base_", "c10d::_reduce_scatter_base_"
# The functional collectives return new tensors. Their shape rules need no process group, only a name for one.
COLLECTIVES = "_c10d_functional"
collectives = getattr(torch.ops, COLLECTIVES)
FSDP_COPY_IN = "fsdp::all_gather_copy_in"

# Transformers' models.
unsplit_classes = operator.attrgetter("_no_split_modules")
fp32_module_patterns = operator.attrgetter("_keep_in_fp32_modules_strict", "_keep_in_fp32_modules")
from_config_of = operator.attrgetter("_from_config")


class DispatchMode(_python_dispatch.TorchDispatchMode):
    """A `TorchDispatchMode` without torch's guard against compilation, which imports Dynamo and slows every call."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def in_fake_mode() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def run_kernel(func: Any, key: str, args: Any, kwargs: Any) -> Any:
    """Call the kernel that an operator has for one dispatch key, such as "CPU"."""
    return func._op_dk(getattr(torch._C.DispatchKey, key), *args, **kwargs)


def wrap_call(module: nn.Module, wrapper: Callable[..., Any]) -> None:
    """Make `module(...)` run `wrapper(call, ...)`, where `call` runs the hooks and `forward`. Wrappers nest.

    This uses the slot that `nn.Module.compile` fills, so the module gets no hook and keeps its `forward`.
    """
    call = module._compiled_call_impl or module._call_impl
    module._compiled_call_impl = lambda *args, **kwargs: wrapper(call, *args, **kwargs)


@contextlib.contextmanager
def replacing(target: Any, attributes: dict[str, Any]) -> Iterator[None]:
    """Set attributes of a Python module for the length of a `with` block. Each must exist already."""
    with contextlib.ExitStack() as stack:
        for name, value in attributes.items():
            stack.callback(setattr, target, name, getattr(target, name))
            setattr(target, name, value)
        yield


def fake_store() -> Any:
    """The store for torch's "fake" process group. Importing its module registers that back end."""
    return importlib.import_module("torch.testing._internal.distributed.fake_pg").FakeStore()


def forget_redistributions() -> None:
    """Clear DTensor's cached plans, from which a split embedding would get the mask buffer of an earlier census."""
    importlib.import_module("torch.distributed.tensor._redistribute")._gen_transform_infos.cache_clear()


def no_init_weights() -> Any:
    """Transformers' context in which a new model's weights are left as they are. Release 5 moved it."""
    name = "initialization" if importlib.util.find_spec("transformers.initialization") else "modeling_utils"
    return importlib.import_module(f"transformers.{name}").no_init_weights()


def transformers_attention_on(device_type: str) -> contextlib.AbstractContextManager[None]:
    """Make Transformers' sdpa attention take a device's branches. It detects the host's devices once, on import."""
    module = importlib.import_module("transformers.integrations.sdpa_attention")
    # Only some releases have a branch for Intel's or Apple's GPUs.
    others = {name: False for name in ("_is_torch_xpu_available", "_is_torch_mps_available") if hasattr(module, name)}
    return replacing(module, {"_is_torch_npu_available": device_type == "npu", **others})


def transformers_without_masks() -> contextlib.AbstractContextManager[None]:
    """Make Transformers build no mask for sdpa, as it builds none for flash attention."""
    module = importlib.import_module("transformers.masking_utils")
    functions = module.AttentionMaskInterface()
    functions["sdpa"] = lambda *args, **kwargs: None
    return replacing(module, {"ALL_MASK_ATTENTION_FUNCTIONS": functions})


def supports_sdpa(model_class: type) -> bool:
    return bool(getattr(model_class, "_supports_sdpa", False))


def attention_of(module: nn.Module) -> str | None:
    """The name of the attention that a Transformers module calls."""
    return getattr(getattr(module, "config", None), "_attn_implementation", None)


def keep_hub_kernels_as_they_are(model: nn.Module) -> None:
    """A loaded Transformers model would choose its Hub kernels again in `train()`, and fail on the meta device."""
    for module in model.modules():
        if "_use_kernels" in vars(module):
            vars(module)["_use_kernels"] = False

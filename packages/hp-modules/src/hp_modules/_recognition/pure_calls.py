"""The functions and attributes that pure code may use without our looking inside them."""

import builtins
import math
from types import BuiltinFunctionType, FunctionType

import torch
from torch import Tensor

_BUILTINS = """abs all any bool dict divmod enumerate float int isinstance len list map max min pow range reversed round
    slice sorted sum tuple zip"""
_OTHERS = (Tensor, torch.Size, torch.finfo, torch.is_tensor, torch.promote_types)
_PURE = frozenset(map(id, [*(getattr(builtins, name) for name in _BUILTINS.split()), *_OTHERS]))
_OPERATOR_TABLES = ("_VariableFunctions", "_nn", "_linalg", "_special")
_OPERATOR_FILES = ("torch.nn.functional", "torch.functional")
# The delta rule of Transformers solves a system in two ways, of which one is for export.
_EXPORT_TEST = ("transformers.utils.import_utils", "is_torchdynamo_exporting")

_DTYPE_TESTS = ("is_floating_point", "is_complex")
_TENSOR_ATTRIBUTES = frozenset(
    """shape ndim dtype device T mT float double half bfloat16 long int bool type_as tolist nelement
    ndimension unique""".split()  # noqa: SIM905
)
# These operators read or change what a trial does not vary, such as a tensor's device, layout or place in the graph.
_STATEFUL = frozenset(
    """data backward retain_grad retains_grad requires_grad_ detach_ set_ resize_ record_stream stride storage_offset
    get_device cpu cuda pin_memory output_nr element_size layout name index from_file from_numpy manual_seed
    seed""".split()  # noqa: SIM905
)


def is_pure_callable(value: object) -> bool:
    """Whether this is a builtin, an exception or a function of `math`, or one of torch's operators."""
    if id(value) in _PURE or (isinstance(value, type) and issubclass(value, Exception) and _is_builtin(value)):
        return True
    if isinstance(value, FunctionType):
        file = value.__globals__.get("__name__")
        return file in _OPERATOR_FILES or (file, value.__name__) == _EXPORT_TEST
    if not isinstance(value, BuiltinFunctionType):
        return False
    tables = (getattr(torch._C, table) for table in _OPERATOR_TABLES)
    is_operator = any(getattr(table, value.__name__, None) is value for table in tables)
    return value.__self__ is math or (is_operator and _is_stateless(value.__name__))


def is_pure_attribute(name: str, is_called: bool) -> bool:
    """Whether pure code may take this attribute from a value that is not known, and so may be a tensor or a device."""
    if name == "type":  # A tensor's is a cast. A device's would let the code branch on where it runs.
        return is_called
    if name in _TENSOR_ATTRIBUTES:
        return True
    if hasattr(Tensor, name):
        return _is_stateless(name) and hasattr(torch.ops.aten, name)
    return not name.startswith("__") and name not in _STATEFUL


def _is_builtin(kind: type) -> bool:
    return getattr(builtins, kind.__name__, None) is kind


def _is_stateless(name: str) -> bool:
    return name in _DTYPE_TESTS or not (name.startswith(("_", "is_")) or name in _STATEFUL)

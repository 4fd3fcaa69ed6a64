"""Looks up a kernel's contract. One that the user has registered takes precedence over ours."""

import functools
import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, TypeVar

from hp_census._contracts import ops_transformer
from hp_census._contracts.catalog import Catalog
from hp_census._contracts.compressed_attention import METADATA
from hp_census._contracts.derivative import Derivative, with_derivative
from hp_census._contracts.mhc import add_npu_mhc
from hp_census._contracts.npu_attention import add_attention
from hp_census._contracts.npu_experts import add_grouped_matmul, add_permute, add_unpermute
from hp_census._contracts.npu_layers import add_layers
from hp_census._contracts.npu_sparse import add_sparse
from hp_census._contracts.omni import OMNI
from hp_census._contracts.releases import TORCH_NPU_VERSIONS, Release

TORCH_NPU, OPS_TRANSFORMER, OMNI_OPS = "torch_npu", "cann_ops_transformer", "omni_training_custom_ops"
LIBRARIES = (TORCH_NPU, OPS_TRANSFORMER, OMNI_OPS)
# Each module or `torch.ops` namespace in which callers find kernels, and the library that it belongs to.
NAMESPACES = {library: library for library in LIBRARIES} | {"torch.ops.npu": TORCH_NPU, "torch.ops.custom": OMNI_OPS}
NAMESPACES[f"torch.ops.{OPS_TRANSFORMER}"] = OPS_TRANSFORMER
# That library also has a module for each kernel. Later revisions keep those of mHC in a package of their own.
_SUBMODULES = ["ops", "ops.mhc", *(f"ops.{name}" for name in ops_transformer.CATALOG.contracts)]
_SUBMODULES += [f"ops.mhc.{name}" for name in ops_transformer.CATALOG.contracts if name.startswith("mhc")]
NAMESPACES |= {f"{OPS_TRANSFORMER}.{path}": OPS_TRANSFORMER for path in _SUBMODULES}

_Function = TypeVar("_Function", bound=Callable[..., Any])
_registered: dict[tuple[str, str], Callable[..., Any]] = {}


class Installation(NamedTuple):
    """What a block imitates: a CANN release, with these libraries in full and whatever else comes with it."""

    release: Release
    libraries: Collection[str]

    def has(self, library: str) -> bool:
        is_shipped = library == OPS_TRANSFORMER and self.release >= ops_transformer.SHIPPED_SINCE
        return is_shipped or library in self.libraries


@functools.cache
def npu_catalog(release: Release) -> Catalog:
    npu = Catalog("hp_contract_{}_{}".format(*release), "the torch_npu of CANN {}.{}".format(*release))
    for add in (add_layers, add_attention, add_sparse, add_permute, add_unpermute, add_grouped_matmul, add_npu_mhc):
        add(npu, release)
    return npu


def find_contract(namespace: str, name: str, installation: Installation) -> Callable[..., Any] | None:
    """The contract, or None if there is none. Raises AttributeError for a kernel that the installation lacks."""
    library = NAMESPACES[namespace]
    if (library, name) in _registered:
        return _registered[library, name]
    if library == OPS_TRANSFORMER and name in METADATA:
        return METADATA[name]
    catalog = _newest_catalog(library)
    if name not in catalog.contracts:
        return None
    if library == TORCH_NPU:
        catalog = npu_catalog(installation.release)
    elif library == OPS_TRANSFORMER:
        if library not in installation.libraries and name not in ops_transformer.SHIPPED:
            raise AttributeError(f"the {library} that comes with CANN has no {name}")
        if name in ops_transformer.FUNCTIONS and not namespace.startswith("torch.ops."):
            return ops_transformer.FUNCTIONS[name]
    contract: Callable[..., Any] = getattr(catalog, name)
    return contract


def _newest_catalog(library: str) -> Catalog:
    if library == TORCH_NPU:
        return npu_catalog(max(TORCH_NPU_VERSIONS))
    return OMNI if library == OMNI_OPS else ops_transformer.CATALOG


def contracted(library: str) -> set[str]:
    """The library's kernels that have a contract in some release."""
    return {*_newest_catalog(library).contracts, *(name for owner, name in _registered if owner == library)}


def is_registered(contract: object) -> bool:
    """Whether this contract is a user's. Unlike ours, it is no operator of torch's dispatcher."""
    return contract in _registered.values()


def register_contract(kernel: str, *, saves: Sequence[str | int] | None = None) -> Callable[[_Function], _Function]:
    """Make the decorated function a kernel's contract in every `npu_contracts` block, in place of any earlier one.

    `kernel` is spelled as callers do: `torch_npu.npu_gelu` (or just `npu_gelu`), `torch.ops.custom.npu_x`,
    `cann_ops_transformer.x`. The function takes the kernel's arguments and allocates its results. `saves` lists what
    the backward takes: parameters by name, and results by position. Each input then gets a gradient of its own shape.
    Without `saves` the function is called as it is, so it may apply a `torch.autograd.Function` of its own.
    """
    if not isinstance(kernel, str):
        raise TypeError(f'register_contract takes a name, as in @register_contract("npu_gelu"), not {kernel!r}')
    namespace, _, name = kernel.rpartition(".")
    if (namespace and namespace not in NAMESPACES) or not name.isidentifier():
        known = ", ".join(name for name in NAMESPACES if not name.startswith(f"{OPS_TRANSFORMER}."))
        raise ValueError(f"{kernel!r} does not name a kernel in {known}")

    def register(function: _Function) -> _Function:
        _registered[NAMESPACES[namespace or TORCH_NPU], name] = (
            function if saves is None else _saving(name, function, saves)
        )
        return function

    return register


def _saving(name: str, function: Callable[..., Any], saves: Sequence[str | int]) -> Callable[..., Any]:
    """Wrap a user's contract in an autograd node that saves the listed arguments and results."""
    signature = inspect.signature(function)
    if isinstance(saves, str):
        raise TypeError(f"saves is a list, as in saves=[{saves!r}]")
    for entry in saves:
        if not (entry in signature.parameters or (isinstance(entry, int) and entry >= 0)):
            raise ValueError(f"{name} cannot save {entry!r}: give a result's position, or one of {signature}")

    def run(**arguments: Any) -> Any:
        bound = inspect.BoundArguments(signature, arguments)
        return function(*bound.args, **bound.kwargs)

    names = [entry if isinstance(entry, str) else f"result{entry}" for entry in saves]
    differentiable = with_derivative(name, run, Derivative(names, differentiable=None))

    def contract(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return differentiable(**bound.arguments)

    return contract

"""Keeping the results of attention's kernel from a checkpoint's first forward, for its second.

This works below autograd, as torch's selective checkpointing does, so it serves every kernel with its own derivative.
Unlike that, it watches only the call of attention, and what it keeps can be given up at any time.
"""

import collections
import contextlib
import functools
import re
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from hp_modules._core.guards import are_plain
from hp_ops.simulation import find_custom_op

_Value = TypeVar("_Value")

# The forward kernels of torch, flash-attn and Huawei. A library's operators do not exist until it is imported.
_KERNEL = re.compile(
    r"_scaled_dot_product_(flash|efficient|cudnn)_attention(_for_cpu)?|_(flash|efficient)_attention_forward"
    r"|_flash_attn(_varlen)?_forward|npu_fusion_attention(_v\d)?|(npu_)?sparse_flash_(attention|mla)"
)
_WITHOUT_DROPOUT = {"dropout_p": 0, "keep_prob": 1}


def keepable(attention: Callable[..., _Value]) -> Callable[..., _Value]:
    """The function `attention`, whose kernels' results are kept in a layer that runs under a budget."""
    return functools.partial(_call, attention)


def is_keeping() -> bool:
    """Whether a budget may keep attention here, so that both forwards of the layer should call the same kernel."""
    return not torch.compiler.is_compiling() and _current.mode is not None


def _call(attention: Callable[..., _Value], /, *args: Any, **kwargs: Any) -> _Value:
    if not is_keeping():
        return attention(*args, **kwargs)
    assert _current.mode is not None
    with _current.mode:
        return attention(*args, **kwargs)


class _Result(NamedTuple):
    call: object
    value: Any  # the output and the statistics
    versions: list[int]


class KeptAttention:
    """What the kernels returned in one call of a layer."""

    def __init__(self) -> None:
        self.results: collections.deque[_Result] = collections.deque()

    def tensors(self) -> list[Tensor]:
        return [tensor for result in self.results for tensor in _tensors(result.value)]

    @contextlib.contextmanager
    def serving(self, is_first: bool) -> Iterator[None]:
        """The context for a forward of the layer. The first one stores results, and a later one uses them up."""
        mode = _Mode(self.results, is_first) if is_first or self.results else None
        enclosing, _current.mode = _current.mode, mode
        try:
            yield
        finally:
            _current.mode = enclosing


class _Mode(TorchDispatchMode):
    def __init__(self, results: collections.deque[_Result], is_first: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._results, self._is_first = results, is_first

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # A DTensor's attention may talk to other ranks, and a kernel with dropout must draw its numbers again.
        if not _is_kernel(func) or not are_plain(*_tensors(args)) or _has_dropout(func, args, kwargs):
            return func(*args, **kwargs)
        if self._is_first:
            value = func(*args, **kwargs)
            kept = tree_map_only(Tensor, _alias, value)
            self._results.append(_Result(_describe(func, args, kwargs), kept, _versions(kept)))
            return value
        if self._results:
            result = self._results.popleft()
            # A first forward without gradients may have called the kernel in another way, or for no statistics.
            if result.call == _describe(func, args, kwargs) and result.versions == _versions(result.value):
                return result.value
        return func(*args, **kwargs)


@functools.cache
def _is_kernel(operator: Any) -> bool:
    ours = find_custom_op(operator)
    if ours is not None:
        return ours.kind == "attention"
    return _KERNEL.fullmatch(operator.overloadpacket.__name__) is not None and not operator._schema.is_mutable


def _has_dropout(operator: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    given = dict(zip((each.name for each in operator._schema.arguments), args, strict=False)) | kwargs
    return any(given.get(name, neutral) != neutral for name, neutral in _WITHOUT_DROPOUT.items())


def _describe(operator: Any, args: Any, kwargs: dict[str, Any]) -> object:
    return operator, tree_map_only(Tensor, lambda each: (tuple(each.shape), each.dtype), (args, kwargs))


def _alias(tensor: Tensor) -> Tensor:
    """A tensor outside the graph that shares the version counter, which one made below autograd would not."""
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False):
        return tensor.detach()


def _tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def _versions(value: Any) -> list[int]:
    return [tensor._version for tensor in _tensors(value)]


class _Current(threading.local):
    mode: _Mode | None = None


_current = _Current()

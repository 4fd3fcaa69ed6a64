"""Computing a norm's output again in backward, instead of saving it for the layer that reads it.

A norm saves its input, so its output costs only one cheap kernel to make again. A fused norm calls `note_norm`, and
RoPE calls `note_rotation`. Other cheap steps call `note_result`. The layer's forward runs inside `recomputing`, whose
saved-tensor hook stores a recipe in place of a noted tensor, a cast of one, or a view of either. Every other tensor is
saved as usual.
"""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import TensorWeakRef

from hp_modules._core import saved_tensors
from hp_modules._core.guards import are_plain, has_hooks, hooks_see_inputs
from hp_modules._core.saved_tensors import Load

# For a smaller tensor, the host's time matters more than the memory.
MIN_BYTES = 2**20

_NOTHING = contextlib.nullcontext()


def recomputing(module: nn.Module, x: object) -> contextlib.AbstractContextManager[None]:
    """The context for the forward of a layer whose input is `x`.

    Changes in place are noticed by version counters, so no kernel in the layer may overwrite its input without
    advancing one. A hook could do that through `.data`, which is why hooks turn recomputation off.
    """
    if not _is_worthwhile(x) or hooks_see_inputs(module) or saved_tensors.is_checkpointed(module):
        return _NOTHING
    assert isinstance(x, Tensor)
    return _Scope().activate(x)


def note_norm(
    module: nn.Module, out: Tensor, function: Callable[..., Tensor], x: Tensor, weight: Tensor | None
) -> None:
    """Record that `out` is `function(x, weight)`, and that the norm `module` has saved `x`."""
    if not _is_worthwhile(out) or not out.requires_grad or has_hooks(module):
        return
    if _current.scope is not None:
        _current.scope.add(out, function, (x, weight))
    else:
        watched = [None if tensor is None else _Watched(tensor) for tensor in (out, x, weight)]
        _NORM_CALLS[out.untyped_storage()] = _NormCall(function, watched, _hooks_id())


def note_rotation(out: Tensor, function: Callable[..., Tensor], x: Tensor, cos: Tensor, sin: Tensor) -> None:
    """Record that `out` is `function(x, cos, sin)`. That saves memory only if `x` can be computed again too."""
    if torch.compiler.is_compiling() or _current.scope is None:
        return
    source = _current.scope.find(x)
    if source is not None and are_plain(out, cos, sin):
        _current.scope.add(out, function, (source, cos, sin))


def note_result(out: Tensor, function: Callable[..., Tensor], *inputs: Tensor | None) -> None:
    """Record that `out` is `function(*inputs)`. Each input should be small, saved in any case, or noted itself."""
    if torch.compiler.is_compiling() or _current.scope is None or not _is_worthwhile(out) or not are_plain(*inputs):
        return
    scope = _current.scope
    scope.add(out, function, [None if each is None else scope.find(each) or each for each in inputs])


def _is_worthwhile(tensor: object) -> bool:
    return (
        not torch.compiler.is_compiling()
        and isinstance(tensor, Tensor)
        and torch.is_grad_enabled()
        and tensor.numel() * tensor.itemsize >= MIN_BYTES
        and _has_storage(tensor)
        and saved_tensors.can_add_hooks()
    )


def _has_storage(tensor: Tensor) -> bool:
    return are_plain(tensor) and tensor.layout is torch.strided and not tensor.is_nested


def _hooks_id() -> int | None:
    hooks = saved_tensors.active_hooks()
    return None if hooks is None else id(hooks[0])


class _Watched:
    """A weak reference to a tensor, which also ends when the tensor is changed in place."""

    def __init__(self, tensor: Tensor) -> None:
        self._reference, self.version = TensorWeakRef(tensor), tensor._version

    def get(self) -> Tensor | None:
        tensor: Tensor | None = self._reference()
        # FSDP frees a gathered weight by emptying its storage.
        is_intact = tensor is not None and tensor._version == self.version and tensor.untyped_storage().size() > 0
        return tensor if is_intact else None


class _NormCall(NamedTuple):
    """What a norm outside any layer leaves for the layer that reads its output. It keeps no tensor alive."""

    function: Callable[..., Tensor]
    tensors: list[_Watched | None]  # the output, the input and the weight
    hooks_id: int | None


class _Recipe:
    """How to compute one tensor again. It runs once in a backward pass, however many nodes read the result."""

    def __init__(self, out: Tensor, function: Callable[..., Tensor], inputs: Sequence["Tensor | _View | None"]) -> None:
        self.original, self.dtype = _Watched(out), out.dtype
        self._shape, self._strides = out.shape, out.stride()
        self._function, self._inputs = function, inputs
        self._versions = [(each, each._version) for each in inputs if isinstance(each, Tensor)]
        self._loads: list[Load | None] = []
        self._readers = 0
        self._result: Tensor | None = None
        self._backward_id, self._reads_left = -1, 0

    def is_valid(self) -> bool:
        """Whether the inputs that are not saved yet still have the values from which the tensor was computed."""
        views = (each for each in self._inputs if isinstance(each, _View))
        return all(tensor._version == version for tensor, version in self._versions) and all(
            view.recipe.is_valid() for view in views
        )

    def add_reader(self, save: Callable[[Tensor], Load]) -> None:
        """The first reader saves the inputs, so a recipe that nobody needs costs nothing."""
        if not self._readers:
            self._loads = [
                each.saved(save) if isinstance(each, _View) else None if each is None else save(each)
                for each in self._inputs
            ]
            self._inputs, self._versions = (), []
        self._readers += 1

    def read(self) -> Tensor:
        if self._result is None or self._backward_id != saved_tensors.backward_id():
            self._result = self._compute()
            self._backward_id, self._reads_left = saved_tensors.backward_id(), self._readers
        result = self._result
        self._reads_left -= 1
        if not self._reads_left:  # A retained graph must not go on holding the result.
            self._result = None
        return result

    def _compute(self) -> Tensor:
        # These are loaded in any case, because an offloading hook may expect to unpack all that it packed.
        inputs = [None if load is None else load() for load in self._loads]
        original = self.original.get()  # The tensor is alive if a node outside the layer saved it, as a router does.
        if original is not None:
            return original.detach()
        with torch.no_grad():
            out = self._function(*inputs)
            if (out.stride(), out.storage_offset(), out.dtype) != (self._strides, 0, self.dtype):
                # An offloading hook may return an input in another layout, which the output then follows.
                return out.new_empty_strided(self._shape, self._strides, dtype=self.dtype).copy_(out)
        return out


class _View(NamedTuple):
    """A view of a recipe's result."""

    recipe: _Recipe
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int

    def saved(self, save: Callable[[Tensor], Load]) -> Load:
        self.recipe.add_reader(save)
        return lambda: self.recipe.read().as_strided(self.shape, self.strides, self.offset)


class _Scope:
    """The recipes of one call of a layer, and the saved-tensor hooks that use them."""

    def __init__(self) -> None:
        self._recipes: weakref.WeakKeyDictionary[Any, _Recipe] = weakref.WeakKeyDictionary()  # by the result's storage
        self._by_edge: dict[tuple[Any, int], TensorWeakRef] = {}  # the tensors whose casts can be computed again
        self._outer = saved_tensors.active_hooks()

    @contextlib.contextmanager
    def activate(self, x: Tensor) -> Iterator[None]:
        self._adopt(x)
        enclosing, _current.scope = _current.scope, self
        try:
            with torch.autograd.graph.saved_tensors_hooks(self._pack, _unpack):
                yield
        finally:
            _current.scope = enclosing
            # Autograd keeps the hooks, and so this object, for as long as any tensor that they packed.
            self._recipes.clear()
            self._by_edge.clear()

    def add(self, out: Tensor, function: Callable[..., Tensor], inputs: Sequence[Tensor | _View | None]) -> None:
        storage = out.untyped_storage()
        is_whole = storage.size() == out.numel() * out.itemsize
        if is_whole and not any(isinstance(each, Tensor) and each.is_inference() for each in inputs):
            self._recipes[storage] = _Recipe(out, function, inputs)
            self._watch_casts(out)

    def find(self, tensor: Tensor) -> _View | None:
        """The tensor as a view of a recipe's result, if it is one."""
        if not self._recipes or not _has_storage(tensor):
            return None
        storage = tensor.untyped_storage()
        if storage not in self._recipes:
            self._add_if_cast(tensor if tensor._base is None else tensor._base)
        recipe = self._recipes.get(storage)
        if recipe is None or tensor.dtype != recipe.dtype or tensor._version != recipe.original.version:
            return None
        return _View(recipe, tensor.shape, tensor.stride(), int(tensor.storage_offset())) if recipe.is_valid() else None

    def _adopt(self, x: Tensor) -> None:
        """Make a recipe for the layer's input, if a norm made it."""
        call = _NORM_CALLS.get(x.untyped_storage())
        # If the saved-tensor hooks have changed since the norm ran, a checkpoint may have begun between the two. Its
        # second forward would not run the norm, and so would save other tensors than its first.
        if call is None or call.hooks_id != _hooks_id():
            return
        out, source, weight = (None if each is None else each.get() for each in call.tensors)
        if out is None or source is None or (weight is None and call.tensors[2] is not None):
            return
        # The weight is copied because FSDP may hold it in another group, which is not gathered when we need it.
        self.add(out, call.function, (source, None if weight is None else weight.detach().clone()))
        self._watch_casts(x)

    def _watch_casts(self, tensor: Tensor) -> None:
        if tensor.requires_grad:
            edge = torch.autograd.graph.get_gradient_edge(tensor)
            self._by_edge[edge.node, edge.output_nr] = TensorWeakRef(tensor)

    def _add_if_cast(self, tensor: Tensor) -> None:
        """Autocast and LoRA give each projection a copy of its input in another dtype, which it then saves."""
        node = tensor.grad_fn
        if node is None or node.name() != "ToCopyBackward0" or tensor._version:
            return
        reference = self._by_edge.get(node.next_functions[0])
        source = None if reference is None else reference()
        view = None if source is None or source.device != tensor.device else self.find(source)
        if view is not None:
            self.add(tensor, functools.partial(Tensor.to, dtype=tensor.dtype), (view,))

    def _pack(self, tensor: Tensor) -> Load:
        view = self.find(tensor)
        return self._save(tensor) if view is None else view.saved(self._save)

    def _save(self, tensor: Tensor) -> Load:
        return saved_tensors.save(tensor, self._outer, (self._pack, _unpack))


def _unpack(load: Load) -> Tensor:
    return load()


class _Current(threading.local):
    scope: _Scope | None = None


_current = _Current()
_NORM_CALLS: weakref.WeakKeyDictionary[Any, _NormCall] = weakref.WeakKeyDictionary()  # by the output's storage

"""The dispatch mode that runs each operator on trace tensors, and records what the operator would allocate."""

import bisect
import contextlib
import functools
import re
import sys
import weakref
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hp_census import _internals
from hp_census._errors import UnknownCostError
from hp_census._inputs.devices import Device
from hp_census._setup.hp_packages import implementation_of
from hp_census._tensors import TensorMeta, map_leaves, tensors_in
from hp_census._trace import ascend_passes, values
from hp_census._trace.costs import Cost, CostCounter
from hp_census._trace.cpu_scratch import scratch_bytes
from hp_census._trace.memory import Allocation, CallSite, Category, MemoryTrace
from hp_census._trace.shapes import ReturnedInput, ShapeCache
from hp_census._trace.tensor import StorageHandle, TraceTensor, allocation_of, handle_of, run_view, to_real

aten = torch.ops.aten
_CPU = torch.device("cpu")
# These operators return views, although their schemas do not say so.
_UNDECLARED_VIEWS = (_internals.unsafe_view, aten.unsafe_split, aten.unsafe_split_with_sizes)
# Under a dispatch mode, torch's backward formulas call these where a real run calls the in-place variants.
_IN_PLACE_IN_A_REAL_BACKWARD = (aten.scatter, aten.scatter_add, aten.index_add, aten.index_put, aten.masked_scatter)


@dataclass(eq=False)
class SavedTensor:
    """What the tracer's saved-tensor hook gives autograd to keep in place of a tensor."""

    tensor: Tensor
    module: str
    node: int  # The sequence number of the autograd node that saved the tensor.
    by_checkpoint: bool  # A checkpoint saves its inputs without a node of its own, so `node` is then the one before.


class Tracer(_internals.DispatchMode):
    """While this mode is active, operators compute nothing. They return trace tensors, which `memory` records."""

    def __init__(self, device: Device, shapes: ShapeCache, *, most_launches: float = 0) -> None:
        """Costs are counted if `most_launches` is above 0. It bounds those in hp-ops' loops, which then run in full."""
        super().__init__()  # type: ignore[no-untyped-call]
        self.device_type, self._shapes = device.type, shapes
        self._has_hidden_passes = device.name in ascend_passes.DEVICES
        self.memory = MemoryTrace()
        self.counter = CostCounter(self._stamp) if most_launches else None
        self._launches_left = most_launches
        self.saved: weakref.WeakSet[SavedTensor] = weakref.WeakSet()  # What live autograd graphs hold.
        self.on_read: Callable[[StorageHandle], None] | None = None  # Is called for each input of each operator.
        self.accumulating_after: int | None = None  # The node whose gradients autograd is now adding to others.
        self.failed_in: str | None = None  # The innermost module that raised an error.
        # The trace tensor for each plain storage. An entry keeps its allocation alive as long as the plain storage.
        self.converted: weakref.WeakKeyDictionary[Any, Tensor] = weakref.WeakKeyDictionary()
        self._module_stack = [""]
        self._recomputing = 0  # How many of those modules the backward has called.
        # The module _node_modules[i] created the autograd nodes that are numbered from _first_nodes[i] on.
        self._first_nodes, self._node_modules = [-1], [""]
        self._custom_op: str | None = None  # The operator of hp-ops whose implementation is running.
        self._handlers: dict[Any, Callable[..., Any]] = {}

    def recording_saved_tensors(self) -> contextlib.AbstractContextManager[Any]:
        """Hooks that record which module and which autograd node save each tensor."""

        def pack(tensor: Tensor) -> SavedTensor:
            by_checkpoint = sys._getframe(1).f_globals.get("__name__") == "torch.utils.checkpoint"
            # A detached tensor has no grad_fn, so it cannot keep a graph alive that the forward has dropped.
            saved = SavedTensor(tensor.detach(), self.module, _internals.next_node_number() - 1, by_checkpoint)
            self.saved.add(saved)
            return saved

        return torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: saved.tensor)

    def saved_allocations(self, node_names: dict[int, str], skip: Container[int] = ()) -> dict[Allocation, CallSite]:
        """The allocations that the nodes hold, less those in `skip`, each with the first operator that saved it."""
        found: dict[Allocation, CallSite] = {}
        numbers = sorted(node_names)
        for saved in sorted(self.saved, key=lambda saved: saved.node):
            # On torch 2.7 a fused layer's hook saves through a node outside the graph, just after the node it serves.
            position = bisect.bisect_right(numbers, saved.node)
            if position and numbers[position - 1] not in skip:
                operator = "checkpoint" if saved.by_checkpoint else node_names[numbers[position - 1]]
                found.setdefault(allocation_of(saved.tensor), CallSite(saved.module, operator))
        return found

    def note_gradient(self, parameter: Tensor) -> None:
        """A hook that records when a parameter gets its gradient. That of a replayed layer already knows."""
        if parameter.grad is not None and (allocation := allocation_of(parameter.grad)).finished is None:
            allocation.finished = self.memory.clock

    def track_modules(self, model: nn.Module) -> None:
        """Keep `module` up to date. Forward hooks would not do: a fused module runs its stock code if it has any."""
        for name, module in model.named_modules():
            _internals.wrap_call(module, functools.partial(self._call_module, name))

    def _call_module(self, name: str, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        is_recomputed = _internals.running_node() is not None
        self._recomputing += is_recomputed
        self._module_stack.append(name)
        self._mark_nodes()
        try:
            return call(*args, **kwargs)
        except Exception:
            self.failed_in = self.failed_in or name
            raise
        finally:
            self._recomputing -= is_recomputed
            self._module_stack.pop()
            self._mark_nodes()

    def _mark_nodes(self) -> None:
        """Record that the current module creates the autograd nodes from now on."""
        self._first_nodes.append(_internals.next_node_number())
        self._node_modules.append(self._module_stack[-1])

    @property
    def module(self) -> str:
        """The name of the module whose forward or backward is running."""
        node = _internals.running_node()
        if node is not None and not torch.is_grad_enabled() and not self._recomputing:
            return self._node_modules[bisect.bisect_right(self._first_nodes, _internals.node_number(node)) - 1]
        return self._module_stack[-1]

    def _site(self, operator: str) -> CallSite:
        return CallSite(self.module, self._custom_op or operator)

    def _stamp(self, cost: Cost) -> Cost:
        self._launches_left -= self._custom_op is not None
        if self._launches_left < 0:
            raise UnknownCostError(f"{self._custom_op} has too many launches at this size to count them")
        return cost._replace(site=self._site(cost.kernel), is_recomputed=self._recomputing > 0, tick=self.memory.clock)

    def allocate(self, meta: TensorMeta, site: CallSite) -> Tensor:
        """Make a trace tensor with a new storage, and record the allocation."""
        tensor = _internals.make_wrapper_subclass(TraceTensor, meta.shape, meta.strides, dtype=meta.dtype, device=_CPU)
        storage: Any = tensor.untyped_storage()
        handle = StorageHandle(self.memory, self.memory.allocate(storage.nbytes(), meta.shape, meta.dtype, site))
        # FSDP frees and refills its gathered parameters by resizing their storages, which no dispatch mode sees.
        storage.handle, storage.size, storage.resize_ = handle, handle.size, functools.partial(self._refill, handle)
        return tensor

    def _refill(self, handle: StorageHandle, nbytes: int) -> None:
        """Record `UntypedStorage.resize_` as a new allocation that replaces the old one."""
        old = handle.allocation
        handle.allocation = self.memory.allocate(nbytes, old.shape, old.dtype, old.made_by)
        old.category = handle.allocation.category = Category.GATHERED
        handle.memory.free(old)
        handle.memory, handle.values = self.memory, None

    def from_real(self, tensor: Tensor) -> Tensor:
        """The trace tensor that stands for a plain one. Plain tensors that share a storage give views of one."""
        if type(tensor) is TraceTensor:
            return tensor
        storage = tensor.untyped_storage()
        with _internals.no_dispatch():
            if storage not in self.converted:
                flat = TensorMeta((storage.nbytes() // tensor.itemsize,), (1,), tensor.dtype)
                self.converted[storage] = base = self.allocate(flat, CallSite(self.module, "tensor"))
                allocation_of(base).shape, allocation_of(base).constant = tuple(tensor.shape), True
                if storage.device.type == "cpu" and values.is_small(flat):
                    handle_of(base).values = storage.clone()
            geometry = (tensor.shape, tensor.stride(), tensor.storage_offset())
            return run_view(torch.as_strided, (self.converted[storage], *geometry), {})  # type: ignore[no-any-return]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _internals.in_fake_mode():  # DTensor is working out a result's global shape, which allocates nothing.
            return func(*args, **kwargs)
        for kind in types:
            if kind is not TraceTensor:  # A wrapper such as DTensor calls the operator again on its inner tensors.
                return NotImplemented
        handler = self._handlers.get(func)
        if handler is None:
            handler = self._handlers[func] = self._handler_for(func)
        return handler(func, args, kwargs)

    def _handler_for(self, func: Any) -> Callable[..., Any]:
        """Choose how to trace an operator. Each handler takes `(func, args, kwargs)`."""
        if implementation := implementation_of(func):
            return functools.partial(self._run_custom_op, implementation)
        if func.name() == _internals.WAIT_TENSOR:
            return lambda func, args, kwargs: args[0]
        if func.name() == _internals.WRAP_TENSOR:
            return lambda func, args, kwargs: run_view(aten.alias.default, args, {})
        if func.namespace == "c10d":
            return self._run_collective
        if func.namespace == "profiler":
            return lambda func, args, kwargs: func(*args, **kwargs)
        has_kernel = functools.partial(_internals.has_kernel, func.name())
        if has_kernel("CompositeImplicitAutograd") and not has_kernel("CPU"):
            return functools.partial(self._decompose, "CompositeImplicitAutograd")
        if func.name() == _internals.FSDP_COPY_IN:  # It returns views, so a shape rule would count them as new.
            return functools.partial(self._decompose, "CPU")
        if func.is_view or func.overloadpacket in _UNDECLARED_VIEWS:
            return self._view
        if torch.Tag.inplace_view in func.tags:
            return self._view_in_place
        return self._compute if self.counter is None else functools.partial(self._compute_and_count, self.counter)

    def _run_custom_op(self, implementation: Callable[..., Any], func: Any, args: Any, kwargs: Any) -> Any:
        """Trace the back end behind one of hp-ops' operators, so that its scratch buffers are counted."""
        outer, self._custom_op = self._custom_op, self._custom_op or _operator_name(func)
        try:
            with self:
                return implementation(*args)
        except NotImplementedError as error:
            if self.counter is None:
                raise
            raise UnknownCostError(f"the cost of {self._custom_op} is not known") from error
        finally:
            self._custom_op = outer

    def _run_collective(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Trace a collective that writes into its first argument. The fake process group sends nothing."""
        for tensor in tensors_in(args[0]):
            handle_of(self.from_real(tensor)).values = None
        # On a CPU, Gloo works on a copy of the full-sized argument.
        copied = {_internals.ALL_GATHER: 0, _internals.REDUCE_SCATTER: 1}.get(func.name())
        if self.device_type == "cpu" and copied is not None:
            self._add_scratch(allocation_of(args[copied]).nbytes, CallSite(self.module, "gloo"))
        # The caller needs a Work object to wait on. The process group makes one, given real tensors.
        result = func(*map_leaves(lambda tensor: torch.empty(0, dtype=tensor.dtype), args), **kwargs)
        return (args[0], result[1]) if isinstance(result, tuple) else result

    def _decompose(self, key: str, func: Any, args: Any, kwargs: Any) -> Any:
        """Trace the operators that this operator's kernel calls."""
        with self:
            return _internals.run_kernel(func, key, args, kwargs)

    def _view(self, func: Any, args: Any, kwargs: Any) -> Any:
        source = self.from_real(args[0])
        if self.on_read is not None:
            self.on_read(handle_of(source))
        result = run_view(func, (source, *args[1:]), kwargs)
        if self.counter is not None:
            self.counter.follow_host(source, result)
        return result

    def _view_in_place(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Trace an operator such as `squeeze_`, which changes a tensor's shape. Only `resize_` can allocate."""
        if func.overloadpacket is aten.resize_ and type(args[0]) is TraceTensor:
            self._resize(args[0], self._shapes.infer(func, args, kwargs).meta, CallSite(self.module, "resize_"))
            return args[0]
        with _internals.no_dispatch():
            return func(*args, **kwargs)

    def _resize(self, tensor: Tensor, meta: TensorMeta, site: CallSite) -> None:
        source = tensor if torch.Size(meta.shape).numel() <= tensor.numel() else self.allocate(meta, site)
        with _internals.no_dispatch():
            tensor.set_(source.untyped_storage(), source.storage_offset(), meta.shape, meta.strides)

    def _compute_and_count(self, counter: CostCounter, func: Any, args: Any, kwargs: Any) -> Any:
        result = self._compute(func, args, kwargs)
        counter.count(func, args, kwargs, result, self._hidden_passes(func, args, kwargs, result))
        return result

    def _compute(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Trace an ordinary operator: allocate its outputs, and compute their values if they are cheap and known."""
        inputs = list(tensors_in((args, kwargs) if kwargs else args))
        handles = [handle_of(self.from_real(tensor)) for tensor in inputs]
        if self.on_read is not None:
            for handle in handles:
                self.on_read(handle)
        traits = values.traits(func)
        site = self._site(_operator_name(func))
        # hp-ops skips its kernel launches in a trace, and tells only a counter which buffers they would have written.
        follows_values = self._custom_op is None or self.counter is not None
        known = follows_values and all(handle.values is not None for handle in handles)
        constant = traits.reads_shapes_only or all(handle.allocation.constant for handle in handles)
        for tensor in traits.written(args, kwargs):
            handle = handle_of(self.from_real(tensor))
            handle.allocation.constant = constant
            if not known or traits.random:
                handle.values = None
        if traits.in_place:
            if known and not traits.random:
                self._evaluate(func, args, kwargs)
            self._add_kernel_scratch(func, args, kwargs, args[0], site)
            return args[0] if _internals.schema_of(func).returns else None
        if func.overloadpacket is _internals.foreach_sqrt:  # Its shape rule is slow on a whole model's parameters.
            return [self.allocate(TensorMeta.of(tensor), site) for tensor in args[0]]
        if known and traits.reads_values:
            return map_leaves(functools.partial(self._allocate_known, site), self._evaluate(func, args, kwargs))
        if func is aten.index.Tensor:
            args = (args[0], values.masks_as_indices(args[1]))
        result = self._allocate_outputs(self._shapes.infer(func, args, kwargs), inputs, site)
        outputs = list(tensors_in(result))
        for tensor in outputs:
            allocation_of(tensor).constant = constant
        if follows_values and (known or traits.reads_shapes_only):
            values.fill(func, outputs, functools.partial(self._evaluate, func, args, kwargs), args)
        self._add_kernel_scratch(func, args, kwargs, result, site)
        if self._is_in_place_in_a_real_run(func, args):
            self.memory.backdate_free(handles[0].allocation, allocation_of(result).start)
        return result

    def _allocate_outputs(self, inferred: Any, inputs: list[Tensor], site: CallSite) -> Any:
        """Turn what `ShapeCache.infer` returned into the operator's result."""
        if type(inferred) is TensorMeta:
            return self.allocate(inferred, site)
        if type(inferred) is ReturnedInput:
            tensor = inputs[inferred.position]
            if tensor.shape != inferred.meta.shape:
                self._resize(tensor, inferred.meta, site)
            return tensor
        if isinstance(inferred, list | tuple):
            return type(inferred)([self._allocate_outputs(part, inputs, site) for part in inferred])
        return inferred

    def _evaluate(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Really run an operator, on the known values of its inputs."""
        args, kwargs = map_leaves(lambda tensor: to_real(self.from_real(tensor)), (args, kwargs))
        return func(*args, **kwargs)

    def _allocate_known(self, site: CallSite, real: Tensor) -> Tensor:
        tensor = self.allocate(TensorMeta.of(real), site)
        handle_of(tensor).values = real.untyped_storage()
        return tensor

    def _hidden_passes(self, func: Any, args: Any, kwargs: Any, result: Any) -> ascend_passes.Passes | None:
        return ascend_passes.passes_of(func, args, kwargs, result) if self._has_hidden_passes else None

    def _add_kernel_scratch(self, func: Any, args: Any, kwargs: Any, result: Any, site: CallSite) -> None:
        if self.device_type == "cpu":
            self._add_scratch(scratch_bytes(func, args, result), site)
        elif passes := self._hidden_passes(func, args, kwargs, result):
            self._add_scratch(passes.workspace, site)

    def _add_scratch(self, nbytes: int, site: CallSite) -> None:
        """Record memory that a kernel allocates and frees within one call."""
        if nbytes:
            self.memory.free(self.memory.allocate(nbytes, (nbytes,), torch.uint8, site))

    def _is_in_place_in_a_real_run(self, func: Any, args: Any) -> bool:
        """Whether a real backward would write this result into the first argument.

        Autograd does that when it sums two gradients and in a few backward formulas, but never under a dispatch mode.
        """
        if func is not aten.add.Tensor and func.overloadpacket not in _IN_PLACE_IN_A_REAL_BACKWARD:
            return False
        node = _internals.running_node()
        if node is None or torch.is_grad_enabled() or _internals.is_view(args[0]):
            return False
        if func is aten.add.Tensor:
            dense = args[0].numel() * args[0].itemsize == args[0].untyped_storage().nbytes()
            return bool(dense and self.accumulating_after == _internals.node_number(node))
        return not isinstance(node, torch.autograd.function.BackwardCFunction)


@functools.cache
def _operator_name(func: Any) -> str:
    """The name that the report shows: `aten::add.Tensor` becomes `add`."""
    return re.sub(r"^(aten|hp_contract\w*)::|\..*", "", func.name())

"""The dispatch mode that answers every operator with hollow tensors, and books them in a ledger."""

import bisect
import contextlib
import functools
import re
import sys
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
import torch._dynamo  # torch would import it in mid-trace, and trace the tensors that it makes
from torch import Tensor, nn
from torch._C import DispatchKey
from torch.utils._python_dispatch import TorchDispatchMode

from hp_census._trace import values
from hp_census._trace.collectives import is_collective, run_collective
from hp_census._trace.cpu_scratch import scratch_bytes
from hp_census._trace.memory import Block, Ledger, Place, Role
from hp_census._trace.shapes import Argument, Shapes
from hp_census._trace.tensor import (
    Hollow,
    Layout,
    Lease,
    block_of,
    hollow,
    lease_of,
    map_leaves,
    real,
    tensors_in,
    view,
)

aten = torch.ops.aten
_VIEWS_BY_ANOTHER_NAME = (aten._unsafe_view, aten.unsafe_split, aten.unsafe_split_with_sizes)
# Under any dispatch mode, torch's backward formulas use these where a real run writes into the first argument.
_IN_PLACE_IN_A_REAL_BACKWARD = (aten.scatter, aten.scatter_add, aten.index_add, aten.index_put, aten.masked_scatter)


@dataclass(eq=False)
class Saved:
    """What autograd keeps in place of a tensor that it saves."""

    tensor: Tensor
    module: str
    node: int  # the sequence number of the node that saved it
    by_checkpoint: bool  # which saves its inputs without a node, so that `node` is the one before it


class Tracer(TorchDispatchMode):
    def __init__(self, device_type: str, shapes: Shapes) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.device_type = device_type
        self.ledger = Ledger()
        self.saved: weakref.WeakSet[Saved] = weakref.WeakSet()
        self.on_read: Callable[[Lease], None] | None = None
        self.accumulating_after: int | None = None  # the node whose results autograd is now adding up
        self.failed_in: str | None = None
        self._modules: list[str] = []
        self._first_nodes, self._node_modules = [-1], [""]
        self._kernel: str | None = None
        self._shapes = shapes
        self._handlers: dict[Any, Callable[..., Any]] = {}
        self._adopted: weakref.WeakKeyDictionary[Any, Tensor] = weakref.WeakKeyDictionary()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled here, and the wrapper would cost more than the operator

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """Also stands in for resizing a storage, which is how FSDP frees and refills its gathered parameters."""
        real_size, real_resize = torch.UntypedStorage.size, torch.UntypedStorage.resize_

        def size(storage: Any) -> Any:
            return storage.lease.block.nbytes if hasattr(storage, "lease") else real_size(storage)

        def resize(storage: Any, nbytes: int) -> Any:
            if not hasattr(storage, "lease"):
                return real_resize(storage, nbytes)
            old = storage.lease.block
            storage.lease = Lease(self.ledger, self.ledger.open(nbytes, old.shape, old.dtype, old.maker))
            old.role = storage.lease.block.role = Role.GATHERED
            return storage

        with mock.patch.multiple(torch.UntypedStorage, size=size, resize_=resize), self:
            yield

    def saving(self) -> contextlib.AbstractContextManager[Any]:
        """Note who saves what. The alias has no `grad_fn`, so it keeps no graph alive."""

        def pack(tensor: Tensor) -> Saved:
            node = torch._C._autograd._get_sequence_nr() - 1
            by_checkpoint = sys._getframe(1).f_globals.get("__name__") == "torch.utils.checkpoint"
            saved = Saved(tensor.detach(), self.module, node, by_checkpoint)
            self.saved.add(saved)
            return saved

        return torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: saved.tensor)

    def follow(self, model: nn.Module) -> None:
        """Learn which module is running. Not by hooks, because a fused module steps aside for those."""
        for name, module in model.named_modules():
            module._compiled_call_impl = functools.partial(self._call_module, name, module._call_impl)

    def _call_module(self, name: str, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._modules.append(name)
        self._mark_nodes()
        try:
            return call(*args, **kwargs)
        except Exception:
            self.failed_in = self.failed_in or name
            raise
        finally:
            self._modules.pop()
            self._mark_nodes()

    def _mark_nodes(self) -> None:
        self._first_nodes.append(torch._C._autograd._get_sequence_nr())
        self._node_modules.append(self._modules[-1] if self._modules else "")

    @property
    def module(self) -> str:
        """The module that is running, or whose backward is."""
        node = torch._C._current_autograd_node()
        if node is not None and not torch.is_grad_enabled():
            return self._node_modules[bisect.bisect_right(self._first_nodes, node._sequence_nr()) - 1]
        return self._modules[-1] if self._modules else ""

    def new(self, layout: Layout, place: Place) -> Hollow:
        tensor = hollow(layout)
        storage = tensor.untyped_storage()
        block = self.ledger.open(storage.nbytes(), layout.shape, layout.dtype, place)
        storage.lease = Lease(self.ledger, block)  # type: ignore[attr-defined]
        return tensor

    def adopt(self, tensor: Tensor) -> Tensor:
        """A hollow tensor in place of a plain one. Those that share a storage still do."""
        if type(tensor) is Hollow:
            return tensor
        storage = tensor.untyped_storage()
        with torch._C._DisableTorchDispatch():
            if storage not in self._adopted:
                flat = Layout((storage.nbytes() // tensor.itemsize,), (1,), tensor.dtype)
                self._adopted[storage] = base = self.new(flat, Place(self.module, "tensor"))
                block_of(base).shape, block_of(base).constant = tuple(tensor.shape), True
                if storage.device.type == "cpu" and values.worth_knowing(flat):
                    lease_of(base).values = storage.clone()
            whole = self._adopted[storage]
            result: Tensor = view(torch.as_strided, (whole, tensor.shape, tensor.stride(), tensor.storage_offset()), {})
        return result

    def forget_adopted(self) -> None:
        """Let what has been adopted so far die with its last hollow tensor, though the plain one lives on."""
        self._adopted.clear()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None:
            return func(*args, **kwargs)  # DTensor, working out a result's global shape
        for kind in types:
            if kind is not Hollow:
                return NotImplemented  # a wrapper, which comes back with its inner tensors
        handler = self._handlers.get(func)
        if handler is None:
            handler = self._handlers[func] = self._handler_for(func)
        return handler(func, args, kwargs)

    def _handler_for(self, func: Any) -> Callable[..., Any]:
        kernel_ops = sys.modules.get("hp_ops._core.kernel_op")
        if kernel_ops is not None and kernel_ops.find_kernel_op(func) is not None:
            return functools.partial(self._expand, kernel_ops.find_kernel_op(func).run)
        if is_collective(func):
            return functools.partial(run_collective, self)
        if func.namespace == "profiler":
            return lambda func, args, kwargs: func(*args, **kwargs)
        has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, func.name())
        if has_kernel(DispatchKey.CompositeImplicitAutograd) and not has_kernel(DispatchKey.CPU):
            return functools.partial(self._decompose, DispatchKey.CompositeImplicitAutograd)
        if func.name() == "fsdp::all_gather_copy_in":  # it returns views, which its schema does not say
            return functools.partial(self._decompose, DispatchKey.CPU)
        if func.is_view or func.overloadpacket in _VIEWS_BY_ANOTHER_NAME:
            return self._view
        if torch.Tag.inplace_view in func.tags:
            return self._restride
        return self._compute

    def _expand(self, run: Callable[..., Any], func: Any, args: Any, kwargs: Any) -> Any:
        """Run the back end inside one of hp-ops' custom ops, to see its scratch buffers."""
        outer, self._kernel = self._kernel, self._kernel or _operator_name(func)
        try:
            with self:
                return run(*args)
        finally:
            self._kernel = outer

    def _decompose(self, key: DispatchKey, func: Any, args: Any, kwargs: Any) -> Any:
        with self:
            return func._op_dk(key, *args, **kwargs)

    def _view(self, func: Any, args: Any, kwargs: Any) -> Any:
        source = self.adopt(args[0])
        if self.on_read is not None:
            self.on_read(lease_of(source))
        return view(func, (source, *args[1:]), kwargs)

    def _restride(self, func: Any, args: Any, kwargs: Any) -> Any:
        tensor = args[0]
        if func.overloadpacket is aten.resize_ and type(tensor) is Hollow:
            self._resize(tensor, self._shapes.infer(func, args, kwargs).layout, Place(self.module, "resize_"))
            return tensor
        with torch._C._DisableTorchDispatch():
            return func(*args, **kwargs)

    def _resize(self, tensor: Tensor, layout: Layout, place: Place) -> None:
        fits = torch.Size(layout.shape).numel() <= tensor.numel()
        source = tensor if fits else self.new(layout, place)
        with torch._C._DisableTorchDispatch():
            tensor.set_(source.untyped_storage(), source.storage_offset(), layout.shape, layout.strides)

    def _compute(self, func: Any, args: Any, kwargs: Any) -> Any:
        given = list(tensors_in((args, kwargs) if kwargs else args))
        leases = [lease_of(self.adopt(tensor)) for tensor in given]
        if self.on_read is not None:
            for lease in leases:
                self.on_read(lease)
        traits = values.traits(func)
        place = Place(self.module, self._kernel or _operator_name(func))
        # A dry run launches no kernel, so inside one of ours a buffer's contents are never what they seem.
        known = self._kernel is None and all(lease.values is not None for lease in leases)
        constant = traits.reads_shapes_only or all(lease.block.constant for lease in leases)
        for tensor in traits.written(args, kwargs):
            lease = lease_of(self.adopt(tensor))
            lease.block.constant = constant
            if not known or traits.random:
                lease.values = None
        if traits.in_place:
            if known and not traits.random:
                self._evaluate(func, args, kwargs)
            self._scratch(func, args, args[0], place)
            return args[0] if func._schema.returns else None
        if traits.for_each:
            return [self.new(Layout.of(tensor), place) for tensor in args[0]]
        if known and traits.reads_values:
            return map_leaves(functools.partial(self._keep, place), self._evaluate(func, args, kwargs))
        if func is aten.index.Tensor:
            args = (args[0], values.masks_as_indices(args[1]))
        plan = self._shapes.infer(func, args, kwargs)
        result = self._build(plan, given, place)
        outputs = list(tensors_in(result))
        for tensor in outputs:
            block_of(tensor).constant = constant
        if self._kernel is None and (known or traits.reads_shapes_only):
            values.fill(func, outputs, functools.partial(self._evaluate, func, args, kwargs), args)
        self._scratch(func, args, result, place)
        if self._in_place_when_real(func, args):
            self.ledger.backdate(leases[0].block, block_of(result).born)
        return result

    def _build(self, plan: Any, given: list[Tensor], place: Place) -> Any:
        if type(plan) is Layout:
            return self.new(plan, place)
        if type(plan) is Argument:
            tensor = given[plan.position]
            if tensor.shape != plan.layout.shape:
                self._resize(tensor, plan.layout, place)
            return tensor
        if isinstance(plan, list | tuple):
            return type(plan)([self._build(part, given, place) for part in plan])
        return plan

    def _evaluate(self, func: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = map_leaves(lambda tensor: real(self.adopt(tensor)), (args, kwargs))
        return func(*args, **kwargs)

    def _keep(self, place: Place, result: Tensor) -> Tensor:
        tensor = self.new(Layout.of(result), place)
        lease_of(tensor).values = result.untyped_storage()
        return tensor

    def _scratch(self, func: Any, args: Any, result: Any, place: Place) -> None:
        if self.device_type == "cpu":
            self.borrow(scratch_bytes(func, args, result), place)

    def borrow(self, nbytes: int, place: Place) -> None:
        """Book memory that a kernel takes and gives back."""
        if nbytes:
            self.ledger.close(self.ledger.open(nbytes, (nbytes,), torch.uint8, place))

    def _in_place_when_real(self, func: Any, args: Any) -> bool:
        """Autograd saves a buffer in a few places, but never under a dispatch mode."""
        if func is not aten.add.Tensor and func.overloadpacket not in _IN_PLACE_IN_A_REAL_BACKWARD:
            return False
        node = torch._C._current_autograd_node()
        if node is None or torch.is_grad_enabled() or args[0]._is_view():
            return False
        if func is aten.add.Tensor:
            dense = args[0].numel() * args[0].itemsize == args[0].untyped_storage().nbytes()
            return bool(dense and self.accumulating_after == node._sequence_nr())
        return not isinstance(node, torch.autograd.function.BackwardCFunction)

    def holders(self, names: dict[int, str]) -> dict[Block, Place]:
        """The blocks that live graphs have saved, each with the first node to save it. `names` are the nodes'."""
        found: dict[Block, Place] = {}
        for saved in sorted(self.saved, key=lambda saved: saved.node):
            if saved.node in names:
                operator = "checkpoint" if saved.by_checkpoint else names[saved.node]
                found.setdefault(block_of(saved.tensor), Place(saved.module, operator))
        return found


@functools.cache
def _operator_name(func: Any) -> str:
    return re.sub(r"^(aten|hp_contract\w*)::|\..*", "", func.name())

"""Counts what a traced step asks of the device: its launches with their FLOPs and bytes, and the host's waits."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from hp_census import _internals
from hp_census._contracts import stand_ins
from hp_census._errors import UnknownCostError
from hp_census._setup.axes import GROUP_NAMES
from hp_census._setup.collectives import collective_name
from hp_census._tensors import tensors_in
from hp_census._trace import values
from hp_census._trace.ascend_passes import Passes
from hp_census._trace.memory import CallSite
from hp_census._trace.products import gathered_bytes, is_attention, matmul_flops
from hp_census._trace.tensor import TraceTensor, handle_of

aten = torch.ops.aten
# These write their first argument without reading it.
_OVERWRITES = (aten.copy_, aten.fill_, aten.zero_, aten.normal_, aten.uniform_, aten.bernoulli_)
# These read only as much of their first argument as they return.
_GATHERS = (aten.index, aten.index_select, aten.gather, aten.embedding, aten.take)
# These change only as much of their first argument as their largest other argument holds.
_SCATTERS = (aten.index_add_, aten.index_copy_, aten.index_put_, aten.scatter_, aten.scatter_add_, aten.scatter_reduce_)
_COLLECTIVES = ("all_gather", "reduce_scatter", "all_reduce", "all_to_all")
_MAKES_CONSTANTS = (aten.scalar_tensor, aten.lift_fresh_copy)


class CoreWork(NamedTuple):
    """What one of hp-ops' Triton kernels asks of an Ascend chip's cores, by the compiler's plan."""

    vector_steps: int
    copied_bytes: int  # Repeated reads count, and so does what the cores hand each other.
    waits: int  # Of a vector core for its cube core.


class Cost(NamedTuple):
    """One kernel launch, or one wait of the host for the device."""

    site: CallSite  # Its operator is the one that the model called, which may launch several kernels.
    kernel: str
    matmul_flops: Mapping[str, int]  # By the operands' precision, such as "bfloat16".
    bytes_moved: int
    is_wait: bool = False
    group: str | None = None  # For a collective, the group. `bytes_moved` is then the size of its larger side.
    is_fused: bool = False  # The kernel does other arithmetic between its products, as attention does.
    is_recomputed: bool = False  # A checkpoint is running the forward again.
    tick: int = 0  # The memory trace's clock after the launch.
    core_work: CoreWork | None = None


class CostCounter:
    """Collects a trace's costs. It is also the `Observer` of hp-ops' simulation, which reports its own kernels.

    Every trace tensor claims to be on the CPU. Those that a real run would hold on the host, because they come from
    `Tensor.cpu()`, are remembered here: computing with them launches nothing, and reading them waits for nothing.
    """

    def __init__(self, stamp: Callable[[Cost], Cost]) -> None:
        """`stamp` fills in where and when a cost arises."""
        self.costs: list[Cost] = []
        self._stamp = stamp
        self._on_host: Any = WeakIdKeyDictionary()

    def launch(self, name: str, matmul_flops: Mapping[str, int], bytes_moved: int, written: Sequence[Tensor]) -> None:
        self._add(name, matmul_flops, bytes_moved, is_fused=True)
        for tensor in written:
            handle_of(tensor).values = None

    def core_work(self, vector_steps: int, copied_bytes: int, waits: int) -> None:
        """hp-ops adds this to the launch that it has just reported."""
        self.costs[-1] = self.costs[-1]._replace(core_work=CoreWork(vector_steps, copied_bytes, waits))

    def read(self, tensor: Tensor) -> list[int] | None:
        if handle_of(tensor).values is not None:
            return tensor.tolist()
        self._wait("tolist", tensor)
        return None

    def _wait(self, name: str, tensor: Tensor) -> None:
        if tensor not in self._on_host:
            self._add(name, {}, 0, is_wait=True)

    def _add(self, kernel: str, matmul_flops: Mapping[str, int], bytes_moved: int, **details: Any) -> None:
        self.costs.append(self._stamp(Cost(CallSite("", kernel), kernel, matmul_flops, bytes_moved, **details)))

    def follow_host(self, inputs: Any, result: Any) -> bool:
        """Whether an operator ran on the host, as it did if an input is there. Its results then are there too."""
        on_host = bool(self._on_host) and any(tensor in self._on_host for tensor in tensors_in(inputs))
        if on_host:
            self._on_host.update(dict.fromkeys(tensors_in(result)))
        return on_host

    def count(self, func: Any, args: Any, kwargs: Any, result: Any, passes: Passes | None = None) -> None:
        """Count one of torch's or a vendor's operators that is not a view, as its `passes` if it has several."""
        inputs, packet = list(tensors_in((args, kwargs))), func.overloadpacket
        if self.follow_host(inputs, result) or packet in values.UNFILLED or packet in _MAKES_CONSTANTS:
            return
        if kind := next((kind for kind in _COLLECTIVES if kind in (collective_name(func) or "")), None):
            group = args[-1] if isinstance(args[-1], str) and args[-1] in GROUP_NAMES else "tp"
            self._add(kind, {}, max(sum(map(_size, tensors_in(side))) for side in (args[0], result)), group=group)
            return
        if passes is not None:
            self._add(packet.__name__, matmul_flops(func, args, kwargs, result), passes.own)
            for kernel, moved in passes.others:
                self._add(kernel, {}, moved)
        elif moved := _bytes_moved(func, args, kwargs, result) + gathered_bytes(func, args, kwargs):
            self._add(packet.__name__, matmul_flops(func, args, kwargs, result), moved, is_fused=is_attention(func))
        if _waits(func, args):
            self._wait(packet.__name__, inputs[0])

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Watch what no dispatch mode sees: copies to and from the host, and contracts that are plain functions."""

        def waiting(read: Callable[..., Any]) -> Callable[..., Any]:
            def method(tensor: Tensor, **options: Any) -> Any:
                self._wait(read.__name__, tensor)
                return read(tensor, **options)

            return method

        def cpu(tensor: Tensor) -> Tensor:
            self._wait("cpu", tensor)
            self._on_host[copy := aten.alias(tensor)] = None
            return copy  # type: ignore[no-any-return]

        def to(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            moves = "device" in kwargs or any(isinstance(argument, torch.device | Tensor) for argument in args)
            if moves and tensor in self._on_host:
                del self._on_host[tensor := aten.alias(tensor)]
                self.launch("to", {}, _size(tensor), ())
            return Tensor.to(tensor, *args, **kwargs)

        def refuse(kernel: str) -> None:
            raise UnknownCostError(f"the cost of {kernel} is not known")

        methods = {"tolist": waiting(TraceTensor.tolist), "numpy": waiting(TraceTensor.numpy), "cpu": cpu, "to": to}
        with (
            _internals.replacing(TraceTensor, methods),
            _internals.replacing(stand_ins, {"on_plain_contract": refuse}),
        ):
            yield


def _waits(func: Any, args: Any) -> bool:
    """Whether the host needs values to go on: for a Python number, or for the size of a result."""
    if func.overloadpacket is aten.index:
        return any(index.dtype == torch.bool for index in tensors_in(args[1]))
    if func.overloadpacket in (aten.index_put, aten.index_put_):  # With one value it becomes a masked fill.
        return args[2].numel() > 1 and any(index.dtype == torch.bool for index in tensors_in(args[1]))
    return values.traits(func).reads_values or "grouped_mm_fallback" in func.name()  # That reads the groups' sizes.


def _size(tensor: Tensor) -> int:
    """A tensor's bytes, with a broadcast axis counted once."""
    sizes = (size if stride else min(size, 1) for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return math.prod(sizes) * tensor.itemsize


def _bytes_moved(func: Any, args: Any, kwargs: Any, result: Any) -> int:
    """Each operand is read once and each result written once. This is 0 only if there is nothing to launch."""
    packet, traits = func.overloadpacket, values.traits(func)
    outputs = {id(tensor): tensor for tensor in (*tensors_in(result), *traits.written(args, kwargs))}
    written = sum(map(_size, outputs.values()))
    if func is _internals.item or traits.reads_shapes_only:
        return written
    operands = tensors_in((args, [value for value in kwargs.values() if id(value) not in outputs]))
    read = list(map(_size, {id(tensor): tensor for tensor in operands}.values()))
    if packet in _OVERWRITES:
        read[0] = 0
    elif packet in _GATHERS:
        read[0] = min(read[0], written)
    elif packet in _SCATTERS:
        read[0] = written = min(written, max(read[1:]))
    elif packet in (aten.nll_loss_forward, aten.nll_loss_backward):  # Of the logits, they touch one for each label.
        read.remove(max(read))
    return sum(read) + written if written or not outputs else 0

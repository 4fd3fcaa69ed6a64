"""Traces one layer by itself, forward and backward, so that every layer of its kind can play the result back."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hp_census._trace.autograd_graph import survey
from hp_census._trace.layer_kinds import Layer, Question, watching_number
from hp_census._trace.memory import NEVER, Block, Ledger, Pattern, Place, Role
from hp_census._trace.tensor import Hollow, Layout, Lease, block_of, lease_of, map_leaves, tensors_in, view
from hp_census._trace.tracer import Tracer


class SharedStateError(Exception):
    """A layer reaches past its arguments and results. The step must be traced again, with every layer in full."""


class Port(NamedTuple):
    """A tensor that crosses the layer's edge, and the block that stood behind it in the rehearsal."""

    block: Block
    layout: Layout
    offset: int
    is_view: bool

    @classmethod
    def of(cls, tensor: Tensor) -> "Port":
        local = getattr(tensor, "_local_tensor", tensor)
        return cls(block_of(local), Layout.of(local), int(local.storage_offset()), local._is_view())

    def make(self, tracer: Tracer) -> Tensor:
        flat = Layout((self.block.nbytes // self.layout.dtype.itemsize,), (1,), self.layout.dtype)
        base = tracer.new(flat, self.block.maker)
        block_of(base).shape = self.block.shape
        where = (self.layout.shape, self.layout.strides, self.offset)
        made: Tensor = base.as_strided(*where) if self.is_view else view(torch.as_strided, (base, *where), {})
        return made


@dataclass
class Script:
    pattern: Pattern
    inputs: list[Port]
    output: Port
    result: Any  # what the layer returns, with a Port for its one tensor
    incoming: Block  # the output's gradient
    gradients: list[Port | None]  # of the inputs, then of the parameters
    constants: dict[Block, Place]  # what it saves of tensors that outlive the step
    questions: list[Question]  # it serves the layers whose numbers answer these alike


class _Source(torch.autograd.Function):
    """Gives an input a history without holding it, as the layer before would."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, make: Callable[[], Tensor], receive: Callable[[Tensor], None]) -> Tensor:
        ctx.receive = receive
        ctx.set_materialize_grads(False)
        return make()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, None]:
        ctx.receive(gradient)
        return None, None, None


class _Sink(torch.autograd.Function):
    """Hands the output a gradient without holding either, as the layer after would."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, scalar: Tensor, make: Callable[[], Tensor]) -> Tensor:
        ctx.make = make
        return scalar.detach()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None, None]:
        return ctx.make(), None, None


class Rehearsal:
    def __init__(self, tracer: Tracer, layer: Layer, forward: Callable[..., Any]) -> None:
        self._tracer, self._layer, self._forward = tracer, layer, forward
        self._parameters = trained_parameters(layer)
        own = (*layer.module.parameters(), *layer.module.buffers())
        self._own = {block_of(tensor) for tensor in own}
        self._ledger = Ledger()
        self._gradients: dict[int, Tensor] = {}
        self._incoming: Block | None = None
        self._reads_others = False
        self._questions: list[Question] = []

    def run(self, args: Any, kwargs: Any, *, may_fill_caches: bool = True) -> Script | None:
        """None if this kind of layer has to be traced in full, though the rehearsal left no mark."""
        tracer, step = self._tracer, self._tracer.ledger
        scalar = tracer.new(Layout((), (), torch.float32), Place("", ""))
        step.blocks.pop()
        tracer.ledger, tracer.on_read = self._ledger, self._check_read
        try:
            script = self._record(args, kwargs, scalar)
        finally:
            tracer.ledger, tracer.on_read = step, None
            self._gradients.clear()
            for parameter in self._parameters:
                parameter.grad = None
        survivors = [block for block in self._ledger.blocks if block.died == NEVER]
        if self._reads_others or not all(block.constant and may_fill_caches for block in survivors):
            raise SharedStateError
        if survivors:  # it filled a cache, such as a causal mask: a steady step finds that there
            for block in survivors:
                block.born, block.role = 0, Role.OTHER
            step.blocks.extend(survivors)
            return Rehearsal(tracer, self._layer, self._forward).run(args, kwargs, may_fill_caches=False)
        return script

    def _check_read(self, lease: Lease) -> None:
        block = lease.block
        if lease.ledger is not self._ledger and block not in self._own and not block.constant:
            self._reads_others |= block.role is not Role.OTHER

    def _record(self, args: Any, kwargs: Any, scalar: Tensor) -> Script | None:
        tracer, ledger = self._tracer, self._ledger
        self._own.add(block_of(scalar))
        anchor = scalar.detach().requires_grad_()
        originals = distinct_tensors((args, kwargs))
        copies = {id(tensor): self._copy(tensor, position, anchor) for position, tensor in enumerate(originals)}
        inputs = [Port.of(copy) for copy in copies.values()]
        call = map_leaves(lambda tensor: copies[id(tensor)], (args, kwargs))
        before = signature(call)
        with watching_number(self._layer, self._questions):
            result = self._forward(*call[0], **call[1])
        if signature(call) != before or any(map(_is_marked, copies.values())):
            raise SharedStateError
        outputs = list(tensors_in(result))
        if len(outputs) != 1 or type(outputs[0]) is not Hollow or not outputs[0].requires_grad:
            copies.clear()
            return None
        output, result = Port.of(outputs[0]), map_leaves(Port.of, result)
        end = _Sink.apply(outputs.pop(), scalar, lambda: self._make_incoming(output))  # type: ignore[no-untyped-call]
        del call
        copies.clear()
        turn = ledger.clock
        holders = tracer.holders(survey(tracer, end))
        for block in ledger.blocks:
            if block.died == NEVER:
                block.role, block.holder = Role.SAVED, holders.get(block)
        end.backward(scalar)
        del end
        found = [*map(self._gradients.get, range(len(inputs))), *(parameter.grad for parameter in self._parameters)]
        gradients = [None if gradient is None else Port.of(gradient) for gradient in found]
        made = [output.block, *(port.block for port in gradients if port is not None)]
        edge = {*made, self._incoming, *(port.block for port in inputs)}
        if self._incoming is None or len(edge) != len(made) + 1 + len(inputs) or any(tensors_in(result)):
            return None  # tensors at the edge share storage
        if not set(ledger.blocks) >= edge:
            return None
        inner = [replace(block, died=min(block.died, ledger.clock)) for block in ledger.blocks if block not in edge]
        pattern = Pattern(self._layer.name, inner, turn, ledger.clock)
        constants = {block: place for block, place in holders.items() if block.role is not Role.SAVED}
        constants = {block: place for block, place in constants.items() if block not in self._own}
        # Playing cannot keep alive what the layer saves of a tensor that came hidden in an object.
        self._reads_others |= any(block.role is not Role.OTHER for block in constants)
        return Script(pattern, inputs, output, result, self._incoming, gradients, constants, self._questions)

    def _copy(self, tensor: Tensor, position: int, anchor: Tensor) -> Tensor:
        port = Port.of(tensor)._replace(is_view=False)
        if tensor.requires_grad:
            copy: Tensor = _Source.apply(  # type: ignore[no-untyped-call]
                anchor, lambda: port.make(self._tracer), lambda gradient: self._gradients.update({position: gradient})
            )
        else:
            copy = port.make(self._tracer)
        vars(copy).update(vars(tensor))
        lease_of(copy).values = lease_of(tensor).values
        return copy

    def _make_incoming(self, output: Port) -> Tensor:
        gradient = torch.empty(output.layout.shape, dtype=output.layout.dtype)
        self._incoming = block_of(gradient)
        return gradient


def _is_marked(tensor: Tensor) -> bool:
    """Something is kept on the tensor, or in a cache under it, for the next layer that gets it."""
    return bool(vars(tensor) or weakref.getweakrefcount(tensor))


def trained_parameters(layer: Layer) -> list[Tensor]:
    return [parameter for parameter in layer.module.parameters() if parameter.requires_grad]


def distinct_tensors(value: Any) -> list[Tensor]:
    return list({id(tensor): tensor for tensor in tensors_in(value)}.values())


def signature(value: Any) -> Any:
    """Equal for arguments on which a layer does the same."""
    if isinstance(value, Tensor):
        known = type(value) is Hollow and lease_of(value).values is not None
        block = block_of(value)
        return Layout.of(value), value.requires_grad, block.nbytes, block if known else None
    if isinstance(value, list | tuple):
        return tuple(map(signature, value))
    if isinstance(value, dict):
        return tuple((key, signature(item)) for key, item in value.items())
    return value if value is None or isinstance(value, bool | int | float | str) else id(value)

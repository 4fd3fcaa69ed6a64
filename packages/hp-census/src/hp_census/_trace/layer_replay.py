"""Stands in for the layers of a kind that has been rehearsed.

What crosses a layer's edge is a hollow tensor like any other, so the code around the layer (the model's own, or
FSDP's) runs unchanged and decides how long each lives. All that stays inside is one entry in the ledger.
"""

import collections
import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn

from hp_census._trace.layer_kinds import Kinds, Layer, find_layers
from hp_census._trace.layer_recorder import (
    Port,
    Rehearsal,
    Script,
    SharedStateError,
    distinct_tensors,
    signature,
    trained_parameters,
)
from hp_census._trace.memory import Block, Place, Repeat, Role
from hp_census._trace.tensor import Hollow, block_of, map_leaves
from hp_census._trace.tracer import Tracer


class Playback:
    def __init__(self, tracer: Tracer, model: nn.Module) -> None:
        self.tracer = tracer
        self._holders: dict[Block, Place] = {}  # what the played layers save of the tensors at their edges
        self.token = torch.empty(0)  # saved by every played layer, to see whose hooks are in force
        self._nodes: set[int] = set()
        self._scripts: dict[Hashable, list[Script | None]] = collections.defaultdict(list)
        kinds = Kinds()
        by_kind: dict[Hashable, list[Layer]] = collections.defaultdict(list)
        for layer in find_layers(model):
            by_kind[kinds.of(layer)].append(layer)
        for kind, layers in enumerate(by_kind.values()):
            for layer in layers if len(layers) > 1 else ():
                call = layer.module._compiled_call_impl or layer.module._call_impl
                layer.module._compiled_call_impl = functools.partial(self._call, kind, layer, call)

    def _call(self, kind: int, layer: Layer, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Take the place of `forward` beneath the hooks, and only for that moment: fused modules look at it."""
        attributes = vars(layer.module)
        own = {"forward": attributes["forward"]} if "forward" in attributes else {}

        def restore() -> None:
            attributes.pop("forward", None)
            attributes.update(own)

        def forward(*args: Any, **kwargs: Any) -> Any:
            restore()
            return self._forward(kind, layer, layer.module.forward, *args, **kwargs)

        attributes["forward"] = forward
        try:
            return call(*args, **kwargs)
        finally:
            restore()

    def _forward(self, kind: int, layer: Layer, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        inputs = distinct_tensors((args, kwargs))
        recomputing = torch._C._current_autograd_node() is not None
        if recomputing or not torch.is_grad_enabled() or any(type(tensor) is not Hollow for tensor in inputs):
            return forward(*args, **kwargs)
        key = (kind, signature((args, kwargs)), len(inputs), torch.is_autocast_enabled("cpu"))
        for script in self._scripts[key]:
            if script is None or all(question.has_same_answer(layer) for question in script.questions):
                break
        else:
            script = Rehearsal(self.tracer, layer, forward).run(args, kwargs)
            self._scripts[key].append(script)
        if script is None:
            return forward(*args, **kwargs)
        tensors = (*inputs, *trained_parameters(layer))
        saved_before = len(self.tracer.saved)
        output = _Play.apply(self, script, layer.name, *tensors)  # type: ignore[no-untyped-call]
        self._nodes.add(output.grad_fn._sequence_nr())
        if len(self.tracer.saved) == saved_before:  # checkpointing or offloading around the layer took the tensors
            raise SharedStateError
        return map_leaves(lambda _: output, script.result, Port)

    def holders(self, names: dict[int, str]) -> dict[Block, Place]:
        """`Tracer.holders`, with a played layer's own operators in place of the node that plays it."""
        traced = {number: name for number, name in names.items() if number not in self._nodes}
        return {**self.tracer.holders(traced), **self._holders}

    def make(self, port: Port, repeat: Repeat, start: int) -> Tensor:
        """A tensor that the layer allocated, in a pass whose tick 0 is `start`."""
        tensor = port.make(self.tracer)
        block = block_of(tensor)
        block.born, block.maker = start + port.block.born, repeat.rename(port.block.maker)
        return tensor


class _Play(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, playback: Playback, script: Script, name: str, *tensors: Tensor) -> Tensor:
        ledger = playback.tracer.ledger
        repeat = Repeat(script.pattern, name, ledger.advance(script.pattern.turn))
        ledger.repeats.append(repeat)
        output = playback.make(script.output, repeat, repeat.forward)
        edge = [*zip(script.inputs, tensors, strict=False), (script.output, output)]
        kept = [(port, tensor) for port, tensor in edge if port.block.role is Role.SAVED]
        for port, tensor in kept:
            if port.block.holder is not None:
                playback._holders.setdefault(block_of(tensor), repeat.rename(port.block.holder))
        for block, holder in script.constants.items():
            playback._holders.setdefault(block, holder)
        ctx.save_for_backward(playback.token, *(tensor for _, tensor in kept))
        ctx.playback, ctx.script, ctx.repeat = playback, script, repeat
        ctx.releases = [(block_of(tensor), port.block.died) for port, tensor in kept]
        ctx.specs = [getattr(tensor, "_spec", None) for tensor in tensors]
        return output

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        script, repeat, ledger = ctx.script, ctx.repeat, ctx.playback.tracer.ledger
        repeat.backward = ledger.advance(script.pattern.length - script.pattern.turn)
        start = repeat.backward - script.pattern.turn
        gradients = [
            None if port is None else _distribute(ctx.playback.make(port, repeat, start), spec)
            for port, spec in zip(script.gradients, ctx.specs, strict=True)
        ]
        for block, died in (*ctx.releases, (block_of(incoming), script.incoming.died)):
            ledger.backdate(block, start + died)
        return None, None, None, *gradients


def _distribute(local: Tensor, spec: Any) -> Tensor:
    """A distributed parameter's gradient is distributed in the same way."""
    if spec is None:
        return local
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(local, spec.mesh, spec.placements, shape=spec.shape, stride=spec.stride)

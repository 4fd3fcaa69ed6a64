"""The column-wise linear layers of a block under sequence parallelism, as Megatron and Nanotron run them.

The block gathers its tokens once, and one reduce-scatter sums the gradients that all its layers give them. The layers
save only the rank's own tokens, and the backward gathers those again for the weights' gradients.
"""

import functools
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from hp_census._setup.collectives import Group, all_gather


def as_computed(x: Tensor) -> Tensor:
    """Under autocast a linear layer casts its input, so the tokens are cast before they are sent."""
    return x.to(torch.get_autocast_dtype("cpu")) if torch.is_autocast_enabled("cpu") else x


class _Input:
    """One call's gathered tokens. The layers that read them share one gather in the backward."""

    def __init__(self, own: Tensor, gathered: Tensor, size: int) -> None:
        self._own, self._storage = weakref.ref(own), weakref.ref(gathered.untyped_storage())
        self._group = Group("tp again", size)
        self._again: Tensor | None = None
        self.readers = 0

    def own_part_of(self, x: Tensor) -> Tensor | None:
        """The rank's own tokens, if `x` is a view of the gathered ones."""
        own = self._own()
        is_whole = own is not None and x.numel() == own.numel() * self._group.size
        return own if is_whole and x.untyped_storage() is self._storage() else None

    def gather_again(self, own: Tensor) -> Tensor:
        gathered = all_gather(own, self._group, sums_gradients=True) if self._again is None else self._again
        self.readers -= 1
        self._again = gathered if self.readers else None
        return gathered


class Block:
    def __init__(self, mesh: DeviceMesh, regathers: bool) -> None:
        self.mesh, self._regathers = mesh, regathers
        self.input: _Input | None = None

    def gather(self, own: Tensor) -> Tensor:
        """`[..., S / tp, H]` to `[..., S, H]`. Trainers put the tokens first, so that this needs no copy."""
        gathered = all_gather(own, Group("tp", self.mesh.size()), sums_gradients=True)
        self.input = _Input(own, gathered, self.mesh.size()) if self._regathers else None
        return gathered.view(*own.shape[:-2], -1, own.shape[-1])


class SequenceColwise(NamedTuple):
    """The style of such a layer. Its input's gradient stays a partial sum, until the block's reduce-scatter."""

    block: Block
    gathers_output: bool

    def split(self, layer: nn.Module) -> None:
        for name, weight in list(layer.named_parameters()):
            shard = distribute_tensor(weight, self.block.mesh, [Shard(0)], src_data_rank=None)
            setattr(layer, name, nn.Parameter(shard, weight.requires_grad))
        vars(layer)["forward"] = functools.partial(self._forward, layer)

    def _forward(self, layer: Any, x: Tensor) -> Tensor:
        weight, source = layer.weight.to_local(), self.block.input
        bias = None if layer.bias is None else layer.bias.to_local()
        own = source.own_part_of(x) if source is not None and weight.requires_grad else None
        if own is None:
            result = nn.functional.linear(x, weight, bias)
        else:
            bias = None if bias is None else as_computed(bias)
            result = _Linear.apply(x, as_computed(weight), bias, own.detach(), source)  # type: ignore[no-untyped-call]
        if not self.gathers_output:
            return result
        split = DTensor.from_local(result, self.block.mesh, [Shard(result.dim() - 1)])
        return split.redistribute(placements=[Replicate()]).to_local()


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, own: Tensor, source: _Input) -> Tensor:
        ctx.save_for_backward(own, weight)
        ctx.source = source
        source.readers += 1
        return nn.functional.linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        own, weight = ctx.saved_tensors
        rows = gradient.reshape(-1, len(weight))
        x = ctx.source.gather_again(own).view(len(rows), -1)
        of_input = gradient @ weight if ctx.needs_input_grad[0] else None
        return of_input, rows.t() @ x, rows.sum(0) if ctx.needs_input_grad[2] else None, None, None

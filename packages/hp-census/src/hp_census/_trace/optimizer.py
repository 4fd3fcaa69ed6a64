"""The optimizer's step. Of the layers whose parameters are alike it updates one, and books the rest as copies."""

import collections
from typing import Any

import torch
from torch import Tensor, nn

from hp_census._trace.layer_kinds import find_layers
from hp_census._trace.memory import Block, Role
from hp_census._trace.tensor import block_of, tensors_in
from hp_census._trace.tracer import Tracer


def count_copies(model: nn.Module) -> dict[Tensor, int]:
    """For each parameter in a layer, how many it stands for: 0 if one in an earlier layer stands for it."""
    first: dict[Any, list[nn.Parameter]] = {}
    copies: dict[Tensor, int] = {}
    for layer in find_layers(model):
        own = [tensor for tensor in layer.module.parameters() if tensor.grad is not None and tensor not in copies]
        leaders = first.setdefault(tuple((tensor.shape, tensor.dtype, type(tensor)) for tensor in own), own)
        for tensor, leader in zip(own, leaders, strict=True):
            copies[tensor] = 0
            copies[leader] += 1
    return copies


def run_optimizer(tracer: Tracer, optimizer: torch.optim.Optimizer, copies: dict[Tensor, int]) -> None:
    blocks, begin = tracer.ledger.blocks, len(tracer.ledger.blocks)
    for group in optimizer.param_groups:
        group["params"] = [tensor for tensor in group["params"] if copies.get(tensor, 1)]
    optimizer.step()
    # An update of all parameters at once has a temporary for each of them.
    at_once: dict[Any, Block] = {}
    for block in blocks[begin:]:
        if block.maker.operator.startswith("_foreach"):
            at_once.setdefault((block.maker.operator, block.nbytes), block)
    left_out: collections.Counter[int] = collections.Counter()
    for parameter, state in optimizer.state.items():
        more = copies.get(parameter, 1) - 1
        for name, value in state.items():
            for block in map(block_of, tensors_in(value)):
                block.role = Role.OPTIMIZER
                blocks += [block] * more
                if name == "step" and tracer.device_type != "cpu":
                    block.nbytes = 0  # it stays on the host
                elif name == "exp_avg_sq":
                    left_out[block.nbytes] += more
    for block in at_once.values():
        blocks += [block] * left_out[block.nbytes]

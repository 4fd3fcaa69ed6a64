"""One steady training step, from a model whose tensors are hollow to a finished ledger."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hp_census._trace.autograd_graph import survey
from hp_census._trace.layer_replay import Playback
from hp_census._trace.memory import NEVER, Block, Ledger, Place, Role
from hp_census._trace.optimizer import count_copies, run_optimizer
from hp_census._trace.tensor import Layout, block_of, map_leaves, tensors_in
from hp_census._trace.tracer import Tracer


@dataclass
class Step:
    """A finished trace. Its forward runs from tick `start`, its backward from `turn`, its optimizer from `update`."""

    ledger: Ledger
    start: int
    turn: int
    update: int
    saved: list[Block]
    gradients: list[Block]


def hollow_out(tracer: Tracer, model: nn.Module) -> None:
    """Replace every tensor of the model, keeping tied ones tied."""
    replaced: dict[int, tuple[Tensor, Tensor]] = {}
    for name, module in model.named_modules():
        for attributes in (module._parameters, module._buffers, vars(module)):
            for key, tensor in attributes.items():
                if isinstance(tensor, Tensor):
                    if id(tensor) not in replaced:
                        replaced[id(tensor)] = tensor, _hollow_twin(tracer, tensor, Place(name, key))
                    attributes[key] = replaced[id(tensor)][1]


def _hollow_inputs(tracer: Tracer, inputs: Any) -> Any:
    twins = {id(tensor): _hollow_twin(tracer, tensor, Place("", "input")) for tensor in tensors_in(inputs)}
    tracer.forget_adopted()
    return map_leaves(lambda tensor: twins[id(tensor)], inputs)


def _hollow_twin(tracer: Tracer, tensor: Tensor, place: Place) -> Tensor:
    if isinstance(tensor, nn.Parameter):
        twin: Tensor = tracer.new(Layout.of(tensor), place)
        twin.requires_grad_(tensor.requires_grad)._is_param = True
    else:
        twin = tracer.adopt(tensor).requires_grad_(tensor.requires_grad)
    block = block_of(twin)
    block.maker, block.constant = place, False
    return twin


def trace_step(
    tracer: Tracer,
    model: nn.Module,
    examples: Any,
    compute_loss: Callable[[Any], Tensor],
    optimizers: list[torch.optim.Optimizer],
    *,
    play_back: bool,
    on_phase: Callable[[str], None],
) -> Step:
    """Trace `compute_loss(examples).backward()`, then each optimizer's step, inside `tracer.tracing()`."""
    ledger = tracer.ledger
    tracer.follow(model)
    playback = Playback(tracer, model) if play_back else None
    inputs = _hollow_inputs(tracer, examples)
    given = {block_of(tensor) for tensor in tensors_in(inputs)}
    for block in ledger.blocks:
        block.role = Role.OTHER
    for parameter in model.parameters():
        block_of(parameter).role = Role.PARAMETER
    weights = {block_of(tensor) for tensor in (*model.parameters(), *model.buffers())}
    start = ledger.advance(1)

    on_phase("forward")
    with tracer.saving():
        loss = compute_loss(inputs)
    # Letting go of the inputs shows which of them the graph saves. It holds a leaf for its gradient in any case.
    inputs = [tensor for tensor in tensors_in(inputs) if tensor.requires_grad]
    turn = ledger.advance(1)
    holders = (playback or tracer).holders(survey(tracer, loss))
    for parameter in model.parameters():  # FSDP leaves the outermost module's gathered
        if block_of(parameter) not in weights:
            block_of(parameter).role = Role.GATHERED
    alive = [block for block in ledger.blocks if block.died == NEVER and block not in weights]

    on_phase("backward")
    loss.backward()
    update = ledger.advance(1)
    gradients = [block_of(parameter.grad) for parameter in model.parameters() if parameter.grad is not None]
    for block in gradients:
        block.role = Role.GRADIENT
    # Saved tensors that pass no hook (a checkpoint's keyword arguments, a function's attributes) die with the graph.
    loss = loss.detach()
    saved = [
        block
        for block in alive
        if block.nbytes and block.role is not Role.GATHERED and (block in holders or block.died != NEVER)
    ]
    for block in saved:
        block.holder = holders.get(block)
        if block.role is Role.TEMPORARY:
            block.role = Role.SAVED

    on_phase("optimizer")
    copies = count_copies(model) if optimizers else {}
    for optimizer in optimizers:
        run_optimizer(tracer, optimizer, copies)
    model.zero_grad()
    del loss
    _make_steady(ledger, given)
    saved += [block for repeat in ledger.repeats for block in repeat.alive_at(turn)]
    return Step(ledger, start, turn, update, saved, list(dict.fromkeys(gradients)))


def _make_steady(ledger: Ledger, inputs: set[Block]) -> None:
    """What the first step leaves behind, a steady one finds there from its beginning."""
    for block in ledger.blocks:
        if block.died == NEVER or block in inputs:
            block.born, block.died = 0, ledger.clock
            if block.role in (Role.TEMPORARY, Role.SAVED):
                block.role = Role.OTHER

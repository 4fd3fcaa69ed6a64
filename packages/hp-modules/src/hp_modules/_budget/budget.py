"""The hooks of a decoder that has a budget. For the length of its forward, they stand in for its layers' checkpoints.

So it does not matter when checkpointing is turned on or by whom, and the layers carry nothing of ours between steps.
"""

import contextlib
import functools
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from hp_modules._budget.checkpoints import checkpoints_of_decoder, find_decoder
from hp_modules._budget.layer_call import LayerCall
from hp_modules._budget.ledger import Ledger
from hp_modules._budget.limit import Limit
from hp_modules._budget.memory import memory_of
from hp_modules._budget.ranks import Peers, has_other_ranks
from hp_modules._budget.spare import Allowance, Batch, Spare
from hp_modules._core import saved_tensors
from hp_ops.simulation import is_dry_run


def set_budget(model: nn.Module, limit: Limit) -> bool:
    """Give the model's decoder this budget, in place of any other. Returns False if the model has no list of layers."""
    remove_budget(model)
    decoder = find_decoder(model)
    if decoder is not None and limit != 0:
        budget = Budget(limit)
        decoder.register_forward_pre_hook(budget.begin)
        decoder.register_forward_hook(budget.end, always_call=True)
    return decoder is not None


def budgets_in(model: nn.Module) -> list["Budget"]:
    owners = (getattr(hook, "__self__", None) for part in model.modules() for hook in part._forward_pre_hooks.values())
    return [owner for owner in owners if isinstance(owner, Budget)]


def remove_budget(model: nn.Module) -> None:
    for module in model.modules():
        for table in (module._forward_pre_hooks, module._forward_hooks):
            for number, hook in list(table.items()):
                if isinstance(budget := getattr(hook, "__self__", None), Budget):
                    budget.restore()
                    del table[number]
                    module._forward_hooks_always_called.pop(number, None)


class Budget:
    """Stored models name `begin` and `end`. They hold nothing else of it but the limit, and so does a copy."""

    def __init__(self, limit: Limit) -> None:
        self.limit = limit
        self._ledger, self._peers = Ledger(), Peers()
        self._spare: Spare | None = None
        self._watched: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # the layers whose collectives are known
        # The allowance of each forward whose backward is to come, by the forward's number.
        self._waiting: weakref.WeakValueDictionary[int, Allowance] = weakref.WeakValueDictionary()
        self._replaced: list[tuple[nn.Module, str, Callable[..., Any]]] = []
        self._running: tuple[Allowance, torch.device] | None = None

    def begin(self, decoder: nn.Module, args: object) -> None:
        # The compiler decides what its graph saves. DataParallel's replicas would share one ledger between threads.
        if torch.compiler.is_compiling() or getattr(decoder, "_is_replica", False) or is_dry_run():
            return
        self.restore()  # An interrupt skips `end`.
        if torch.is_grad_enabled() and saved_tensors.can_add_hooks() and saved_tensors.backward_id() == -1:
            self._replaced = [
                (module, name, vars(module)[name]) for module, name in dict.fromkeys(checkpoints_of_decoder(decoder))
            ]
            for module, name, stock in self._replaced:
                vars(module)[name] = functools.partial(self._checkpoint, decoder, module, stock)

    def end(self, decoder: nn.Module, args: object, output: object) -> None:
        if torch.compiler.is_compiling():
            return
        running = self._running
        self.restore()
        if running is not None and output is not None:  # After an error there is no output, and nobody to wait for.
            self._ledger.follow(self._peers.greatest(self._ledger.dropped, running[1]))

    def restore(self) -> None:
        for module, name, stock in self._replaced:
            vars(module)[name] = stock
        self._replaced, self._running = [], None

    def _checkpoint(
        self, decoder: nn.Module, holder: nn.Module, stock: Callable[..., Any], function: Any, /, *args: Any,
        **kwargs: Any,
    ) -> Any:  # fmt: skip
        if torch.compiler.is_compiling():
            return stock(function, *args, **kwargs)
        hidden = _first_tensor((args, kwargs, getattr(function, "keywords", None)))
        if hidden is None or not torch.is_grad_enabled():
            return stock(function, *args, **kwargs)
        if self._running is None:
            number = self._ledger.begin_forward(self._waiting)
            self._running = self._allowance(decoder, hidden), hidden.device
            self._waiting[number] = self._running[0]
            self._shrink()
        allowance = self._running[0]
        bound_to = getattr(getattr(function, "func", function), "__self__", None)
        layer = bound_to if holder is decoder and isinstance(bound_to, nn.Module) else holder
        is_new = has_other_ranks() and layer not in self._watched
        call = LayerCall(layer, functools.partial(self._peers.watch, layer) if is_new else contextlib.nullcontext)
        output = call.run(stock, function, *args, **kwargs)
        if is_new:
            self._watched.add(layer)
        self._ledger.add(call)
        self._shrink()
        result = _first_tensor(output)
        if result is not None and result.grad_fn is not None:
            result.grad_fn.register_prehook(functools.partial(self._await_end_of_backward, allowance))
        return output

    def _allowance(self, decoder: nn.Module, hidden: Tensor) -> Allowance:
        if self.limit != "auto":
            return Allowance(self.limit)
        memory = memory_of(hidden.device)
        devices = {weight.device for weight in decoder.parameters()} - {torch.device("cpu"), torch.device("meta")}
        if memory is None or len(devices) > 1:
            reason = "the layers are on several devices" if memory else f"{hidden.device} does not report its memory"
            warnings.warn(f"activation_budget='auto' keeps nothing, because {reason}: give a size", stacklevel=1)
            return Allowance(0)
        self._spare = self._spare or Spare(memory)
        batch, waiting = Batch.of(decoder, hidden), list(self._waiting.values())
        return self._spare.allowance(batch, waiting, self._ledger.bytes, lambda: self._ledger.shrink(0))

    def _shrink(self) -> None:
        tightest = min(self._waiting.values(), key=lambda each: each.bytes)
        if self._ledger.shrink(tightest.bytes) and tightest.is_rough and self._spare is not None:
            self._spare.wants_measurement = True

    def _await_end_of_backward(self, allowance: Allowance, gradients: object) -> None:
        torch.autograd.Variable._execution_engine.queue_callback(functools.partial(self._finish, allowance))

    def _finish(self, allowance: Allowance) -> None:
        if allowance.finish is not None:
            allowance.finish()
            allowance.finish = None
        # An older forward that is still waiting was one whose result somebody holds and never differentiates.
        waiting = list(self._waiting.items())
        last = next((number for number, each in waiting if each is allowance), 0)
        self._waiting = weakref.WeakValueDictionary({number: each for number, each in waiting if number > last})


def _first_tensor(value: object) -> Tensor | None:
    return next((leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor) and leaf.is_floating_point()), None)

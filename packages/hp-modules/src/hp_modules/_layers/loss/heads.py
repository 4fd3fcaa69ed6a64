"""Having the head's own call compute the loss, so that its hooks gather, cast and reduce as they always do."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hp_modules._core.forwards import has_accelerate_wrapper, has_known_forward
from hp_modules._core.guards import (
    belongs_to_fsdp,
    can_skip_call,
    hooks_of,
    is_linear_patched,
    is_linear_with_placement_hooks,
    own_class,
)
from hp_modules._core.zero3 import is_zero3_hook
from hp_modules._recognition.structure import qualified_name

# Takes `F.linear`'s arguments and the device mesh, if any, across which the weight's rows are split. Returns the loss,
# or each token's, and any other tensors whose gradients must pass through the head's hooks.
LossOf = Callable[[Tensor, Tensor, Tensor | None, Any], tuple[Tensor, ...]]

_TORCH_STYLE = "torch.distributed.tensor.parallel.style.ColwiseParallel."
_TRANSFORMERS_STYLE = "transformers.distributed.tensor_parallel.ColwiseParallel"


def can_hold_loss(head: nn.Module, backend: str) -> bool:
    """Whether the head's call is one matrix product, and whatever it takes to bring the operands together."""
    if is_linear_patched():
        return False
    if can_skip_call(head, nn.Linear) or is_linear_with_placement_hooks(head):
        return True
    if torch.compiler.is_compiling():  # Hooks that compile whole today would become a break in the graph.
        return False
    return _is_zero3_linear(head) or (backend != "eager" and _vocabulary_mesh(head) is not None)


def is_split(head: nn.Module) -> bool:
    return _vocabulary_mesh(head) is not None


def keeps_weight_until_backward(head: nn.Module, model: nn.Module) -> bool:
    """Whether the weight that the head's call saw keeps its memory. FSDP may free it, where ZeRO-3 only lets go."""
    if not vars(head).get("_is_fsdp_managed_module"):
        return True
    for unit in (head, model):
        if belongs_to_fsdp(type(unit)):
            state = unit._get_fsdp_state()  # type: ignore[operator]
            groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
            return not any(getattr(group, "_reshard_after_forward", True) for group in groups)
    return False


def loss_in_head(head: Any, hidden: Tensor, loss_of: LossOf) -> tuple[Tensor, ...]:
    """What `loss_of` gives for the operands of `head(hidden)`."""
    if can_skip_call(head, nn.Linear):
        return loss_of(hidden, head.weight, head.bias, None)
    # torch.compile stops at FSDP's hooks in any case.
    loss, *rest = torch.compiler.disable(_call)(head, hidden, loss_of)
    # FSDP may have cast the loss, as it would logits. The model's hooks go on copies, so that in backward they run
    # before the head's, as they do on a rank that computes the logits.
    return loss.to(torch.promote_types(loss.dtype, torch.float32), copy=True), *(each.view_as(each) for each in rest)


def _call(head: Any, hidden: Tensor, loss_of: LossOf) -> Any:
    if _is_zero3_linear(head):  # DeepSpeed replaces `F.linear` with a function that no mode can see.
        with _forward_replaced(head, lambda states: loss_of(states, head.weight, head.bias, None)):
            return head(hidden)
    mesh = _vocabulary_mesh(head)
    if mesh is not None:
        return _call_split(head, hidden, loss_of, mesh)
    with _LinearReplaced(lambda states, weight, bias: loss_of(states, weight, bias, None)):
        return head(hidden)


def _call_split(head: nn.Module, hidden: Tensor, loss_of: LossOf, mesh: Any) -> tuple[Tensor, ...]:
    """The head's hooks expect a tensor that is split along its last axis, so each rank's loss is one piece of it."""
    from torch.distributed.tensor import DTensor, Partial, Shard

    results: list[Tensor] = []

    def linear(states: Tensor, *parameters: Tensor | None) -> Tensor:
        states = states.to_local(grad_placements=[Partial()]) if isinstance(states, DTensor) else states
        weight, bias = (each.to_local() if isinstance(each, DTensor) else each for each in parameters)
        assert weight is not None
        results[:] = loss_of(states, weight, bias, mesh)
        piece = results[0].reshape(*[1] * (states.dim() - 1), -1)
        return DTensor.from_local(piece, mesh, [Shard(states.dim() - 1)], run_check=False)

    with _LinearReplaced(linear):
        losses = head(hidden)
    losses = (losses.to_local() if isinstance(losses, DTensor) else losses).flatten()
    if len(losses) > results[0].numel():
        losses = losses.chunk(mesh.size())[mesh.get_local_rank()]
    return losses.view(results[0].shape), *results[1:]


class _LinearReplaced(TorchFunctionMode):
    def __init__(self, linear: Callable[..., Any]) -> None:
        super().__init__()
        self._linear = linear

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._linear if func is nn.functional.linear else func)(*args, **(kwargs or {}))


@contextlib.contextmanager
def _forward_replaced(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    state = vars(module)
    before = {"forward": state["forward"]} if "forward" in state else {}
    state["forward"] = forward
    try:
        yield
    finally:
        del state["forward"]
        state.update(before)


def _is_zero3_linear(head: nn.Module) -> bool:
    """Whether this is a Linear with only the hooks by which ZeRO-3 gathers and releases its weight."""
    return (
        type(head) is nn.Linear
        and hasattr(head.weight, "ds_id")
        and has_known_forward(head)
        and not has_accelerate_wrapper(head)
        and all(is_zero3_hook(hook) for hook in hooks_of(head))
    )


def _vocabulary_mesh(head: nn.Module) -> Any:
    """The device mesh across which torch's or Transformers' `ColwiseParallel` has split a Linear, or None."""
    tensors = sys.modules.get("torch.distributed.tensor")
    if tensors is None or own_class(head) is not nn.Linear:
        return None
    # Where FSDP shards the weight too, tensor parallelism has the innermost dimension of the mesh.
    if not isinstance(head.weight, tensors.DTensor) or head.weight.placements[-1] != tensors.Shard(0):
        return None
    meshes = [_mesh_of_hook(hook) for hook in hooks_of(head) if not belongs_to_fsdp(hook)]
    if not has_known_forward(head):
        meshes.append(_mesh_of_wrapper(head))
    if not meshes or any(mesh is None or mesh.ndim != 1 for mesh in meshes) or has_accelerate_wrapper(head):
        return None
    classes, ranks = head.weight.shape[0], meshes[0].size()
    return meshes[0] if -(-classes // ranks) * (ranks - 1) < classes else None  # The last rank must have a class.


def _mesh_of_hook(hook: object) -> Any:
    """torch's hooks are closures over the mesh and a partial function of the style."""
    held = _closure(hook)
    function = held.get("input_fn") or held.get("output_fn")
    is_colwise = isinstance(function, functools.partial) and qualified_name(function.func).startswith(_TORCH_STYLE)
    return held.get("device_mesh") if is_colwise else None


def _mesh_of_wrapper(head: nn.Module) -> Any:
    """Transformers' wrapper is a closure over the mesh, the style and the forward that it calls."""
    held = _closure(vars(head).get("forward"))
    is_colwise = qualified_name(type(held.get("self"))) == _TRANSFORMERS_STYLE
    wraps_linear = getattr(held.get("original_forward"), "__func__", None) is nn.Linear.forward
    return held.get("mesh") if is_colwise and wraps_linear else None


def _closure(function: object) -> dict[str, Any]:
    if not inspect.isfunction(function):
        return {}
    cells = function.__closure__ or ()
    return {name: cell.cell_contents for name, cell in zip(function.__code__.co_freevars, cells, strict=True)}

"""Saving a tensor for backward from inside a saved-tensor hook, as autograd would have saved it without that hook.

Autograd calls only the innermost pair of hooks, and checks no version counter for them. Ours must therefore pass
tensors on to the hooks around it (an offload, a profiler), or else check the version counters itself.
"""

import functools
import traceback
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import _autograd

Load = Callable[[], Tensor]  # returns a saved tensor during backward
Hooks = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]

_CHECKPOINT = "torch.utils.checkpoint"
_CAN_READ_HOOKS = hasattr(_autograd, "_top_saved_tensors_default_hooks")  # torch 2.7 cannot.
_ONCE_CHECKPOINTED: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def active_hooks() -> Hooks | None:
    """The innermost pack and unpack hooks. None if there are none, and always on torch 2.7."""
    return _autograd._top_saved_tensors_default_hooks(True) if _CAN_READ_HOOKS else None


def has_hooks_outside() -> bool:
    """Whether another pair of hooks lies around the innermost. Always False on torch 2.7."""
    innermost = active_hooks()
    if innermost is None:
        return False
    _autograd._pop_saved_tensors_default_hooks()
    try:
        return active_hooks() is not None
    finally:
        _autograd._push_saved_tensors_default_hooks(*innermost)


def can_add_hooks() -> bool:
    """torch.func's transforms forbid saved-tensor hooks, or pass tensors that have no storage."""
    is_forbidden = _autograd._saved_tensors_hooks_get_disabled_error_message() is not None
    return not is_forbidden and not torch._C._are_functorch_transforms_active()


def backward_id() -> int:
    """A number for the backward pass that is running, or -1."""
    return torch._C._current_graph_task_id()


def is_checkpointed(module: nn.Module) -> bool:
    """Whether this call is under activation checkpointing. A forward and its repetition must get the same answer."""
    if _CAN_READ_HOOKS:
        hooks = active_hooks()
        # A reentrant checkpoint sets no hooks, and repeats the forward during backward.
        return backward_id() != -1 if hooks is None else getattr(hooks[0], "__module__", None) == _CHECKPOINT
    # The call stack shows a non-reentrant checkpoint only in the first forward, so the answer is remembered.
    if module not in _ONCE_CHECKPOINTED and any(
        frame.f_code.co_name in ("checkpoint", "backward") and frame.f_globals.get("__name__") == _CHECKPOINT
        for frame, _ in traceback.walk_stack(None)
    ):
        _ONCE_CHECKPOINTED.add(module)
    return module in _ONCE_CHECKPOINTED


def save(tensor: Tensor, outer: Hooks | None, own: Hooks) -> Load:
    """Save `tensor` from inside the pack hook of `own`. `outer` was `active_hooks()` before `own` was set."""
    if outer is not None:
        return functools.partial(outer[1], outer[0](tensor))
    # A node that held its own output would never be freed.
    tensor = tensor if tensor.is_leaf else tensor.detach()
    if _CAN_READ_HOOKS:
        return functools.partial(_unchanged, tensor, tensor._version)
    # torch 2.7 cannot show the outer hooks, so ours are popped while a dummy node saves the tensor through them.
    _autograd._pop_saved_tensors_default_hooks()
    try:
        with torch.enable_grad():
            holder = _Holder.apply(torch.empty(0, device="cpu", requires_grad=True), [tensor])  # type: ignore[no-untyped-call]
    finally:
        _autograd._push_saved_tensors_default_hooks(*own)
    return lambda: holder.grad_fn.saved_tensors[0]


def _unchanged(tensor: Tensor, version: int) -> Tensor:
    if tensor._version != version:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace operation: "
            f"[{tensor.dtype} {list(tensor.shape)}] is at version {tensor._version}; expected version {version} instead"
        )
    return tensor


def require_unchanged(saved: Sequence[Tensor], out: Tensor, message: str) -> None:
    """Make the backward of `out` raise `message` if a tensor that it has saved has been changed in place.

    Stock code often saves a copy, and so allows that. Autograd's own error would not say what to do, and under a
    checkpoint autograd would not notice.
    """
    if torch.compiler.is_compiling() or out.grad_fn is None:
        return
    counters = [(_counter_of(each), each._version) for each in saved if type(each) is Tensor]
    if counters:
        out.grad_fn.register_prehook(functools.partial(_refuse_changed, counters, message))


def _counter_of(tensor: Tensor) -> Tensor:
    """An empty tensor that shares the version counter, and so keeps no memory from a checkpoint."""
    counter = tensor.detach()
    counter.data = tensor.new_empty(0)
    return counter


def _refuse_changed(counters: Sequence[tuple[Tensor, int]], message: str, gradients: object) -> None:
    if any(counter._version != version for counter, version in counters):
        raise RuntimeError(message)


class _Holder(torch.autograd.Function):
    """A node outside the model's graph that only holds a saved tensor. Its backward never runs."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, tensors: list[Tensor]) -> Tensor:
        ctx.save_for_backward(*tensors)
        return anchor.detach()

"""The last hidden states on their way from a split decoder to the fused loss, which needs only this rank's."""

from typing import Any

import torch
from torch import Tensor
from torch._C import DisableTorchFunctionSubclass, _DisableTorchDispatch
from torch.utils._pytree import tree_leaves, tree_map_only

from hp_modules._parallel.split import Split
from hp_ops.simulation import is_dry_run

# What a stretch answers as the whole tensor would. FSDP hooks its units' outputs.
_UNCHANGED = (
    *(getattr(Tensor, name).__get__ for name in ("requires_grad", "grad_fn", "dtype", "device", "ndim", "is_meta")),
    *(Tensor.dim, Tensor.register_hook, Tensor.is_floating_point, torch.is_floating_point),
)


class Stretch(Tensor):
    """Stands for whole `[B, S, H]` states, and holds this rank's. Any other use than the fused loss's gathers them.

    That is a collective, so a stretch lives only within the model's forward, which all ranks run alike.
    """

    _base = None  # FSDP warns of views, but a change in place goes to the gathered states and drops no hook.
    token_split: Split
    _whole: Tensor | None
    _traced: Tensor | None = None  # A dry run's states have a class of their own, which `as_subclass` would lose.

    @staticmethod
    def of(states: Tensor, split: Split) -> "Stretch":
        if is_dry_run():
            with _DisableTorchDispatch():
                stretch = states.as_subclass(Stretch)
            stretch._traced = states
        else:
            stretch = states.as_subclass(Stretch)
        stretch.token_split, stretch._whole = split, None
        return stretch

    @property
    def is_gathered(self) -> bool:
        """From then on only the whole states count, because they may have been changed in place."""
        return self._whole is not None

    def own(self) -> Tensor:
        if self._traced is not None:
            return self._traced
        with DisableTorchFunctionSubclass():
            return self.as_subclass(Tensor)

    def whole(self) -> Tensor:
        if self._whole is None:
            # The first reader may want no gradient, but the loss takes the same tensor after it.
            with torch.enable_grad():
                self._whole = self.token_split.gather(self.own())
        return self._whole

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        stretch = args[0] if args else None
        if isinstance(stretch, Stretch) and not stretch.is_gathered:
            if func == Tensor.shape.__get__:  # type: ignore[attr-defined]
                return torch.Size((stretch.token_split.rows, stretch.token_split.length, *stretch.own().shape[2:]))
            if func is Tensor.__getitem__ and _takes_all(args[1]):
                return stretch
            if func in _UNCHANGED:
                with DisableTorchFunctionSubclass():
                    return func(*args, **(kwargs or {}))
        args, kwargs = gathered((args, kwargs or {}))
        return func(*args, **kwargs)


def whole_states(hidden: Any) -> Any:
    return hidden.whole() if isinstance(hidden, Stretch) else hidden


def gathered(value: Any) -> Any:
    """`value`, with each stretch in it made whole."""
    has_stretch = any(isinstance(leaf, Stretch) for leaf in tree_leaves(value))
    return tree_map_only(Stretch, Stretch.whole, value) if has_stretch else value


def _takes_all(index: object) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    return all(isinstance(part, slice) and part in (slice(None), slice(0, None)) for part in parts)

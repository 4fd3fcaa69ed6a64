"""Pickling fused modules. A pickle holds the stock module, plain data, and two names of ours.

Loading runs the factory again, so a stored model depends on no private function. Users' files name this module,
`restore` and `budget`, so none may move, and the functions may only gain arguments that have defaults.
"""

import copyreg
import functools
import warnings
from collections.abc import Mapping
from types import MethodType
from typing import Any

from torch import nn

from hp_modules._budget.budget import Budget
from hp_modules._budget.limit import Limit
from hp_modules._core.binding import PickleHook, unbind
from hp_modules._core.errors import LeftAlone
from hp_modules._core.factory import builtins
from hp_modules._core.forwards import call_stock, forward_attribute, has_known_forward
from hp_modules._core.fusion import Fusion, apply_again, find_fusion, fused_function, fusion_of


def restore(module: nn.Module, factory: str, request: Mapping[str, Any], stock_attributes: Mapping[str, Any]) -> None:
    """Have `factory(module=module, **request)` applied once pickle has given the module its attributes.

    Pickle calls this while it loads those attributes, when `module` is still empty.
    """
    # Pickle looks both of these up on the instance. It stores a bound method as `getattr(module, "forward")`.
    vars(module)["forward"] = MethodType(forward, module)
    vars(module)["__setstate__"] = functools.partial(_set_state, module, factory, request, stock_attributes)


def budget(limit: Limit) -> Budget:
    """A stored or copied model's budget starts afresh: what it had measured need not hold where it runs now."""
    return Budget(limit)


def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """What a loaded wrapper holds in place of the fused forward, which does not exist yet when the wrapper is built."""
    fusion = find_fusion(module)
    return (fused_function(module) if fusion and fusion.has_forward else call_stock)(module, *args, **kwargs)


vars(forward)["is_fused"] = True


def _set_state(
    module: nn.Module, factory: str, request: Mapping[str, Any], stock_attributes: Mapping[str, Any], state: Any
) -> None:
    vars(module).clear()
    module.__setstate__(state)
    vars(module).update(stock_attributes)
    vars(module).pop("_hp_fusion", None)
    unbind(module)
    attribute = forward_attribute(module)
    if has_known_forward(module):
        vars(module).pop(attribute, None)
        if attribute != "forward":
            vars(module)[attribute] = MethodType(type(module).forward, module)
    try:
        apply_again(module, builtins()[factory].factory, request)
    except LeftAlone as refusal:
        warnings.warn(f"a stored {type(module).__name__} is no longer fused: {refusal}", stacklevel=1)


def _reduce_hook(hook: PickleHook) -> tuple[Any, ...]:
    module = hook.owner()
    fusion = fusion_of(module)
    return restore, (module, fusion.factory, fusion.request, fusion.stock_attributes)


def _reduce_fusion(fusion: Fusion) -> tuple[Any, ...]:
    """A fusion holds private functions, so it is stored as an empty tuple, which `_set_state` discards."""
    return tuple, ()


copyreg.pickle(PickleHook, _reduce_hook)
copyreg.pickle(Fusion, _reduce_fusion)
copyreg.pickle(Budget, lambda each: (budget, (each.limit,)))

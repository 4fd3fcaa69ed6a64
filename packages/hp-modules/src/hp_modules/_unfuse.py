"""`unfuse`."""

from torch import nn

from hp_modules._budget.budget import remove_budget
from hp_modules._core.forwards import has_accelerate_wrapper
from hp_modules._core.fusion import find_fusion, uninstall
from hp_modules._core.guards import are_plain
from hp_modules._core.originals import ORIGINAL, original_of
from hp_modules._core.swap import all_or_nothing, put_in_place_of, replaced_by, structure
from hp_modules._layers.loss.lazy import forget_demand
from hp_modules._parallel.state import set_parallel
from hp_modules._trainers.service import stop_serving


def unfuse(model: nn.Module) -> None:
    """Make the model stock again, in place. Its parameters, hooks, adapters and wrappers stay.

    A module that a user's own factory made gives way to the one that it replaced. If that cannot be done, this raises
    ValueError and changes nothing.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
    with all_or_nothing(model):
        # An original may itself have come from a factory, so the model is searched again after each one.
        while found := next(((name, each) for name, each in model.named_modules() if replaced_by(each)), None):
            _bring_back(model, *found)
        for module in model.modules():
            if find_fusion(module):
                uninstall(module)
            forget_demand(module)
            stop_serving(module)
        remove_budget(model)
    for module in model.modules():
        set_parallel(module, None)


def _bring_back(model: nn.Module, name: str, module: nn.Module) -> None:
    refusal = f"cannot undo {replaced_by(module)} at {name or 'the model'}"
    if ORIGINAL not in vars(module):
        raise ValueError(f"{refusal}: a release before 0.3.0 made it, and did not keep the module that it replaced")
    before, factory = structure(module), replaced_by(module)
    if find_fusion(module):
        uninstall(module)
    original = original_of(module)
    if original is not module:
        if module is model:
            raise ValueError(f"{refusal}: pass the model that holds this module")
        # FSDP, ZeRO and Accelerate keep the module's identity, and would go on serving the one that was removed.
        is_sharded = not are_plain(*before.values()) or any(hasattr(each, "ds_id") for each in before.values())
        if is_sharded or has_accelerate_wrapper(module) != has_accelerate_wrapper(original):
            raise ValueError(f"{refusal}: it has been sharded or dispatched since, so unfuse before that")
        put_in_place_of(model, module, original)
    if differing := sorted(before.keys() ^ structure(original).keys()):
        raise ValueError(f"{refusal}: the module that {factory} replaced would differ in {differing}")

"""Which modules of a model a plan's rules name."""

import re
from collections import defaultdict
from fnmatch import fnmatchcase

from torch import nn

from hp_modules._core.guards import WRAPPED_CHILDREN
from hp_modules._core.swap import replaced_by
from hp_modules._plans.load import Plan, Rule
from hp_modules._recognition.structure import qualified_name

# Wrappers insert these into the qualified names of the modules that they wrap. The last three are PEFT's.
_INSERTS = (*WRAPPED_CHILDREN, r"base_model\.model", "original_module", r"modules_to_save(\.[^.]+)?")
_WRAPPING = re.compile(rf"\.({'|'.join(_INSERTS)})(?=\.|$)")


def match_rules(model: nn.Module, plan: Plan) -> dict[nn.Module, Rule]:
    """The rule for each module that has one. Raises if the plan does not fit the model."""
    names = modules_by_name(model)
    matched: dict[nn.Module, Rule] = {}
    for rule in plan.rules:
        for pattern in rule.patterns:
            found = {
                module: name for name, modules in names.items() if fnmatchcase(name, pattern) for module in modules
            }
            if not found:
                raise ValueError(f"{rule.origin}: the pattern {pattern!r} matches no module of the model")
            for module, name in found.items():
                if matched.setdefault(module, rule) is not rule:
                    raise ValueError(f"{rule.origin} and {matched[module].origin} both match {name or 'the model'}")
                _check_type(module, name, rule)
    return matched


def modules_by_name(model: nn.Module) -> dict[str, list[nn.Module]]:
    """Modules by each of their names, with and without wrapping. A wrapper's name stands for what it wraps."""
    names = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        if not _is_wrapper(name, module):
            for spelling in {name, _unwrapped(name)}:
                names[spelling].append(module)
    return names


def _unwrapped(name: str) -> str:
    return _WRAPPING.sub("", f".{name}").removeprefix(".")


def _is_wrapper(name: str, module: nn.Module) -> bool:
    prefix = f"{name}." if name else ""
    inner = [
        *module._modules,
        *(f"base_model.{child}" for child in getattr(module._modules.get("base_model"), "_modules", ())),
    ]
    return any(_unwrapped(prefix + child) == _unwrapped(name) for child in inner)


def _check_type(module: nn.Module, name: str, rule: Rule) -> None:
    if rule.source_type is None or replaced_by(module) == qualified_name(rule.factory):
        return
    classes = [type(module)] if rule.exact_type else type(module).__mro__
    if not any(_is_named(candidate, rule.source_type) for candidate in classes):
        wanted = f"exactly {rule.source_type}" if rule.exact_type else rule.source_type
        raise TypeError(f"{rule.origin}: {name or 'the model'} is a {qualified_name(type(module))}, not {wanted}")


def _is_named(candidate: type, dotted: str) -> bool:
    """Whether `dotted` names the class, perhaps through a parent package as `torch.nn.Linear` does."""
    package, _, name = dotted.rpartition(".")
    exported = candidate.__name__ == name and f"{candidate.__module__}.".startswith(f"{package}.")
    return exported or qualified_name(candidate) == dotted

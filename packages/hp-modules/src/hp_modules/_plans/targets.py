"""From a plan's `_target_` to a factory, importing only what the caller allowed."""

import importlib
from collections.abc import Collection

from hp_modules._core.factory import Factory, builtins, is_factory


class ImportNotAllowed(ValueError):
    """A plan names a factory in a module that `allow_imports` does not cover. `module` is that module's name."""

    def __init__(self, message: str, module: str = "") -> None:
        super().__init__(message)
        self.module = module


def resolve_target(target: str, allowed: Collection[str]) -> Factory:
    path, _, name = target.rpartition(".")
    package = path.partition(".")[0]
    if package in ("hp_modules", "hyper_parallel"):
        for own_name, entry in builtins().items():
            if name == own_name or (package == "hyper_parallel" and name in entry.targets):
                return entry.factory
    if not any(f"{path}.".startswith(f"{prefix}.") for prefix in ("transformers", *allowed)):
        if package in ("hp_modules", "hyper_parallel"):
            raise ValueError(f"no factory of ours stands for {target}; ours are {', '.join(sorted(builtins()))}")
        raise ImportNotAllowed(
            f"{target} would import {path}. If you trust it, pass allow_imports=[{path!r}] to load_plan", path
        )
    if "__main__" in path.split(".")[1:]:
        raise ValueError(f"{target} would run the program {path}")
    try:
        factory: Factory = getattr(importlib.import_module(path), name)
    except (ImportError, AttributeError) as error:
        raise ValueError(f"{target} could not be imported: {error}") from error
    if not is_factory(factory):
        raise ValueError(f"{target} is not marked with @hp_modules.module_replacement")
    return factory

"""From a plan's `_target_` to a factory, importing only what the caller allowed."""

import importlib
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from typing import Any

from hp_modules._core.factory import Factory, builtins, is_builtin, is_factory

# HyperParallel's modules have moved many times within the first of these packages, and were once in the second.
_HYPER_PARALLEL = ("hyper_parallel", "hyper_models")
# These options of its modules choose among its own kernels and layouts, which compute the same.
_KERNEL_OPTIONS = ("conv_backend", "use_fused_ops", "indexer_paged_k", "fuse_qkv", "overlap", "chunk_size")
_OWN_BACKENDS = ("cann", "omni")


class ImportNotAllowed(ValueError):
    """A plan names a factory in a module that `allow_imports` does not cover. `module` is that module's name."""

    def __init__(self, message: str, module: str = "") -> None:
        super().__init__(message)
        self.module = module


def resolve_target(target: str, allowed: Collection[str]) -> Factory:
    path, _, name = target.rpartition(".")
    package = path.partition(".")[0]
    if package in ("hp_modules", *_HYPER_PARALLEL):
        for own_name, entry in builtins().items():
            patterns = entry.targets if package in _HYPER_PARALLEL else ()
            if name == own_name or any(fnmatchcase(name, pattern) for pattern in patterns):
                return entry.factory
    if not any(f"{path}.".startswith(f"{prefix}.") for prefix in ("transformers", *allowed)):
        if package in ("hp_modules", *_HYPER_PARALLEL):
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


def options_for(factory: Factory, target: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """A target's options, without those that mean nothing where a factory of ours stands for HyperParallel's."""
    if target.partition(".")[0] not in _HYPER_PARALLEL or not is_builtin(factory):
        return dict(options)
    return {name: value for name, value in options.items() if not _is_moot(name, value)}


def _is_moot(option: str, value: object) -> bool:
    text = str(value).strip().lower()
    if option == "ulysses_degree":  # None stands for the degree of context parallelism, which a plan does not set.
        return text in ("none", "1")
    return option in _KERNEL_OPTIONS or (option == "backend" and text in _OWN_BACKENDS)

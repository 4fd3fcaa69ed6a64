"""Run an unchanged script that imports omni_training_custom_ops."""

import argparse
import importlib.util
import os
import runpy
import sys
from importlib.machinery import ModuleSpec

from hp_omni_compat import install


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m hp_omni_compat",
        usage="%(prog)s [-h] [-m] script [argument ...]",
        description="Run a script with hp-ops standing in for omni_training_custom_ops, unless Omni is installed.",
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="script names a module, as for python -m")
    parser.add_argument("script", help="what to run; all that follows it is its own")
    # Split by hand: argparse would take a `--` out of the script's arguments.
    own = next((place for place, word in enumerate(sys.argv) if place and not word.startswith("-")), len(sys.argv))
    options = parser.parse_args(sys.argv[1 : own + 1])
    sys.argv[:] = sys.argv[own:]
    if options.is_module:
        install()  # finding a submodule imports its package, which may import Omni
        if options.script.endswith(".py") and os.path.isfile(options.script):
            parser.error(f"{options.script!r} is a file: leave out -m")
        spec = _find_module(options.script)
        if spec is None:
            parser.error(f"no module named {options.script!r}")
        if spec.submodule_search_locations is not None and _find_module(f"{options.script}.__main__") is None:
            parser.error(f"the package {options.script!r} has no __main__.py")
        runpy.run_module(options.script, run_name="__main__", alter_sys=True)
        return
    if not os.path.exists(options.script):
        parser.error(f"no such file: {options.script!r}")
    if os.path.isdir(options.script) and not os.path.exists(os.path.join(options.script, "__main__.py")):
        parser.error(f"the folder {options.script!r} has no __main__.py")
    # Python puts a script's folder where `-m` has put the working directory.
    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        sys.path[0] = os.path.dirname(os.path.realpath(options.script))
    install()
    runpy.run_path(os.path.abspath(options.script), run_name="__main__")


def _find_module(name: str) -> ModuleSpec | None:
    """`find_spec` raises for a missing package, which could not be told from a package whose own imports fail."""
    package, dot, _ = name.rpartition(".")
    if dot:
        spec = _find_module(package)
        if spec is None or spec.submodule_search_locations is None:
            return None
    return importlib.util.find_spec(name) if name else None


if __name__ == "__main__":
    main()

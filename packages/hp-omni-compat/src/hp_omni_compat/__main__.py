"""Run an unchanged script that imports omni_training_custom_ops."""

import argparse
import importlib.util
import os
import runpy
import sys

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
        if not _is_module(options.script):
            parser.error(f"no module named {options.script!r}")
        runpy.run_module(options.script, run_name="__main__", alter_sys=True)
        return
    if not os.path.exists(options.script):
        parser.error(f"no such file: {options.script!r}")
    # Python puts a script's folder where `-m` has put the working directory.
    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        sys.path[0] = os.path.dirname(os.path.realpath(options.script))
    install()
    runpy.run_path(os.path.abspath(options.script), run_name="__main__")


def _is_module(name: str) -> bool:
    package = name.rpartition(".")[0]
    return (not package or _is_module(package)) and importlib.util.find_spec(name) is not None


if __name__ == "__main__":
    main()

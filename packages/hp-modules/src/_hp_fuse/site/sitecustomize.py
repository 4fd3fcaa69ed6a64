"""`hp-fuse` puts this folder first on PYTHONPATH, so that each Python of the command runs this file as it starts.

That Python may belong to another environment, which has neither hp-modules nor Transformers.
"""

import os
import sys
from importlib.machinery import PathFinder, SourceFileLoader

_FOLDER = os.path.dirname(os.path.abspath(__file__))


def _fuse_on_load() -> None:
    try:
        import json

        import hp_modules

        options = json.loads(os.environ.get("HP_FUSE_OPTIONS", "{}"))
        if "plan" in options:
            options["plan"] = hp_modules.load_plan(options["plan"], allow_imports=options.pop("allow_imports"))
        hp_modules.fuse_on_load(**options)
    except Exception as error:
        print(f"hp-fuse: {sys.executable} will fuse nothing: {error!r}", file=sys.stderr)


def _wait_for_transformers() -> None:
    hook = type(sys)("_hp_fuse_import_hook")
    SourceFileLoader(hook.__name__, os.path.join(os.path.dirname(_FOLDER), "import_hook.py")).exec_module(hook)
    hook.after_import("transformers.modeling_utils", _fuse_on_load)


def _run_hidden_sitecustomize() -> None:
    """Python imports only the first `sitecustomize` on its path, so the next one takes this module's place."""
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _FOLDER]
    if PathFinder.find_spec("sitecustomize") is not None:
        del sys.modules["sitecustomize"]
        __import__("sitecustomize")


_wait_for_transformers()
_run_hidden_sitecustomize()

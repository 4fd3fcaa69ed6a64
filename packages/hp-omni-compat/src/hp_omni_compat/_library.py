"""Which `omni_training_custom_ops` there is: Omni's, our shim, or none."""

import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

_MODULE = "omni_training_custom_ops"
_SHIM_FOLDER = Path(__file__).parent / "_shim" / "importable"
_ADVICE = (
    "Build and install Omni's training operators (omni-ops, folder training/ascendc) and source their set_env.bash, "
    "or call hp_omni_compat.install() to have hp-ops stand in for them."
)


def install() -> bool:
    """Make `import omni_training_custom_ops` work, with hp-ops computing the operators in `torch.ops.custom`.

    Returns True, or False after changing nothing if Omni itself is installed, even if it fails to import.
    Calling it again does no harm. Processes started by `multiprocessing` can import the module too.
    """
    if _omni_is_installed():
        return False
    # On the path and not only in sys.modules, because spawned workers inherit the path.
    if str(_SHIM_FOLDER) not in sys.path:
        sys.path.append(str(_SHIM_FOLDER))
    if not is_shim(sys.modules.get(_MODULE)):
        sys.modules.pop(_MODULE, None)
    importlib.import_module(_MODULE)
    return True


def _omni_is_installed() -> bool:
    module = sys.modules.get(_MODULE)
    if module is not None:
        return not is_shim(module)
    spec = importlib.util.find_spec(_MODULE)
    # A folder that an uninstall left behind is found as a namespace package, which has no origin.
    return spec is not None and spec.origin is not None and Path(spec.origin).parent != _SHIM_FOLDER


def is_shim(module: ModuleType | None) -> bool:
    return getattr(module, "_HP_OMNI_COMPAT_SHIM", False) is True


def import_omni() -> ModuleType:
    try:
        return importlib.import_module(_MODULE)
    except (ImportError, OSError, RuntimeError) as error:  # A half-installed Omni raises any of these.
        raise ImportError(f"{_MODULE} could not be imported ({error}). {_ADVICE}") from error


def custom_ops() -> Any:
    """`torch.ops.custom`, with Omni's operators or the shim's in it."""
    import_omni()
    return torch.ops.custom

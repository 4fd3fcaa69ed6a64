"""Optional libraries, loaded on first use."""

import importlib
from types import ModuleType


def require(module: str, advice: str) -> ModuleType:
    """Import a library, or raise an ImportError that gives `advice` and chains the cause."""
    try:
        return importlib.import_module(module)
    except (ImportError, OSError, RuntimeError) as error:  # vendor packages raise all three when half installed
        raise ImportError(f"{module} could not be imported ({error}). {advice}") from error


def require_triton(device_type: str) -> None:
    if device_type == "npu":
        advice = "Uninstall triton, then install the triton-ascend that matches your CANN (hp-ops' extra `ascend`)."
        require("triton.backends.ascend", advice)
    require("triton", "Install triton (hp-ops' extra `triton`), or triton-ascend on an NPU (the extra `ascend`).")


def triton_is_interpreting() -> bool:
    """Triton reads TRITON_INTERPRET while it is imported, so its own functions tell, and the variable does not."""
    return type(importlib.import_module("triton.language").zeros).__name__ == "InterpretedFunction"

"""Optional libraries, loaded on first use."""

import importlib
import importlib.util
import os
import shutil
from pathlib import Path
from types import ModuleType

# Later releases of triton-ascend may bring their own compiler, in this place within the `triton` package.
_BUNDLED_COMPILER = "backends/ascend/bishengir*/bin/bishengir-compile"


def require(module: str, advice: str) -> ModuleType:
    """Import a library, or raise an ImportError that gives `advice` and chains the cause."""
    try:
        return importlib.import_module(module)
    except (ImportError, OSError, RuntimeError) as error:  # A half-installed package raises any of these.
        raise ImportError(f"{module} could not be imported ({error}). {advice}") from error


def require_triton(device_type: str) -> None:
    if device_type == "npu":
        advice = "Uninstall triton, then install the triton-ascend that matches your CANN (hp-ops' extra `ascend`)."
        require("triton.backends.ascend", advice)
        problem = None if triton_is_interpreting() else triton_ascend_compiler_problem()
        if problem is not None:
            raise ImportError(problem)
    require("triton", "Install triton (hp-ops' extra `triton`), or triton-ascend on an NPU (the extra `ascend`).")


def triton_ascend_compiler_problem() -> str | None:
    """A message that names the compilers which triton-ascend needs and would not find, or None. Imports no Triton."""
    root = Path(os.environ.get("TRITON_NPU_COMPILER_PATH", ""))
    triton = importlib.util.find_spec("triton")
    bundled = Path(triton.origin).parent.glob(_BUNDLED_COMPILER) if triton and triton.origin else ()
    places: dict[str, list[str | Path]] = {
        "g++ or clang++": [os.environ["CC"]] if "CC" in os.environ else ["clang++", "g++"],
        "bisheng": ["bisheng", root / "ccec"],
        "bishengir-compile": ["bishengir-compile", root / "npuc", *bundled],
    }
    missing = [name for name, commands in places.items() if not any(map(shutil.which, commands))]
    if not missing:
        return None
    return (
        f"triton-ascend compiles kernels at run time, and finds no {', no '.join(missing)}. "
        "It needs a C++ compiler (CC, if that is set), and CANN's toolkit with its set_env.sh sourced."
    )


def triton_is_interpreting() -> bool:
    """Whether Triton runs its interpreter. TRITON_INTERPRET cannot tell, because Triton reads it only on import."""
    return type(importlib.import_module("triton.language").zeros).__name__ == "InterpretedFunction"

"""One variant, one chip, every fault."""

import importlib

from tools.compile_check.variants import Outcome, Variant

MAX_GRID = 65_535


def check_variant(variant: Variant, chip: str) -> Outcome:
    # Imported here because the two compilers cannot be installed together.
    compiler = importlib.import_module(f"{__package__}.{'cuda' if chip == 'cuda' else 'ascend'}")
    from triton.compiler.errors import CompilationError

    try:
        outcome: Outcome = compiler.compile_variant(variant, chip)
    except (CompilationError, RuntimeError) as error:
        outcome = Outcome(faults=[f"not compiled: {_innermost(error)}"])
    if chip != "cuda" and variant.launch.programs > MAX_GRID:
        outcome.faults.append(f"a grid of {variant.launch.programs:,}, over {MAX_GRID:,}")
    return outcome


def _innermost(error: BaseException) -> str:
    """Triton wraps an error once for each function on the way to it; the last wrapper shows the line."""
    while error.__cause__ is not None and hasattr(error.__cause__, "src"):
        error = error.__cause__
    return str(error)[-700:]

"""One variant, one chip, one compiler, every fault."""

from tools.compile_check.variants import Outcome, Variant

MAX_GRID = 65_535


def check_variant(variant: Variant, chip: str, cann: str | None) -> Outcome:
    """`cann` picks the compiler of an Ascend chip, and is None for a GPU."""
    # These are imported here because Triton and triton-ascend cannot be installed together.
    from triton.compiler.errors import CompilationError

    try:
        if cann is None:
            from tools.compile_check import cuda

            outcome = cuda.compile_variant(variant)
        else:
            from tools.compile_check import ascend

            outcome = ascend.compile_variant(variant, chip, cann)
    except (CompilationError, RuntimeError) as error:
        outcome = Outcome(faults=[f"not compiled: {_innermost(error)}"])
    programs = max(launch.programs for launch in variant.launches)
    if chip != "cuda" and programs > MAX_GRID:
        outcome.faults.append(f"a grid of {programs:,}, over {MAX_GRID:,}")
    return outcome


def _innermost(error: BaseException) -> str:
    """Triton wraps an error once for each function on the way to it; the last wrapper shows the line."""
    while error.__cause__ is not None and hasattr(error.__cause__, "src"):
        error = error.__cause__
    return str(error)[-700:]

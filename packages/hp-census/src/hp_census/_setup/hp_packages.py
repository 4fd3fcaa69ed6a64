"""All of the census's contact with hp-modules and hp-ops. Neither is imported unless the job uses it."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from torch import nn

from hp_census._errors import CensusError
from hp_census._inputs.job import STOCK, Job, Plan

if TYPE_CHECKING:
    from hp_ops.simulation import CustomOp, Observer

# Which factory replaced each module, why each other candidate was left alone, and the plan's notes.
Outcome = tuple[Mapping[str, str], Mapping[str, str], list[str]]


def load_plan(plan: Plan, backend: str) -> Callable[[nn.Module], Outcome]:
    """Returns a function that applies the plan to a model. hp-modules reads a plan's file, and alone judges it."""
    if plan == STOCK:
        return lambda model: ({}, {}, [])
    import hp_modules

    with _explaining_errors(plan):
        rules = None if plan.path is None else hp_modules.load_plan(plan.path)

    def apply(model: nn.Module) -> Outcome:
        with _explaining_errors(plan):
            if rules is None:
                report = hp_modules.fuse(model, backend, quiet=True)
            else:
                report = hp_modules.apply_plan(model, rules, backend=backend, quiet=True)
        return report.replaced, report.skipped, list(report.notes)

    return apply


@contextlib.contextmanager
def _explaining_errors(plan: Plan) -> Iterator[None]:
    """Turn hp-modules' refusal of a plan into a CensusError."""
    import hp_modules

    try:
        yield
    except hp_modules.ImportNotAllowed as error:
        advice = "apply the plan yourself, with allow_imports, and give hp_census.census the module"
        raise CensusError(f"the plan {plan.name} imports {error.module}, and a census does not: {advice}") from error
    except (ValueError, TypeError, ImportError, OSError) as error:
        raise CensusError(f"cannot apply the plan {plan.name}: {error}") from error


@contextlib.contextmanager
def operators_as_on(job: Job, observer: "Observer | None" = None) -> Iterator[dict[str, set[str]]]:
    """Make hp-ops choose back ends and tiles as on the job's device. Yields each operator's back ends as they run."""
    if sys.modules.get("hp_ops"):
        from hp_ops.simulation import simulate

        with simulate(job.device.name, dry_run=True, cann=job.cann, observer=observer) as record:
            yield record.choices
        return
    yield {}
    if sys.modules.get("hp_ops") and job.device.type != "cpu":  # Its operators have just been traced as on a CPU.
        raise CensusError("the model imports hp_ops in its forward: import hp_ops before you take the census")


def implementation_of(operator: Any) -> Callable[..., Any] | None:
    """The function that runs the back end of one of hp-ops' operators. None for any other operator."""
    return None if (custom_op := _find_custom_op(operator)) is None else custom_op.run


def is_attention(operator: Any) -> bool:
    """Whether hp-ops declares this operator to be a fused attention."""
    return (custom_op := _find_custom_op(operator)) is not None and custom_op.kind == "attention"


def _find_custom_op(operator: Any) -> "CustomOp | None":
    """If hp-ops is loaded but lacks this lookup, the ImportError ends the census. Scratch memory would go uncounted."""
    if not sys.modules.get("hp_ops"):
        return None
    from hp_ops.simulation import find_custom_op

    return find_custom_op(operator)

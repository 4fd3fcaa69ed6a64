"""All of the census's contact with hp-modules and hp-ops. Neither is imported unless the job uses it."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import nn

from hp_census._errors import CensusError
from hp_census._inputs.job import STOCK, Job, Plan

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
def operators_as_on(job: Job) -> Iterator[dict[str, set[str]]]:
    """Make hp-ops choose back ends and tiles as on the job's device. Yields each operator's back ends as they run."""
    if sys.modules.get("hp_ops") is None:  # The model cannot be using hp-ops.
        yield {}
        return
    from hp_ops._core.chips import CHIPS
    from hp_ops._core.simulation import Simulation, simulate

    with simulate(Simulation(CHIPS[job.device.name], dry_run=True, cann=job.cann)) as simulation:
        yield simulation.choices


def implementation_of(operator: Any) -> Callable[..., Any] | None:
    if operator.namespace != "hp":
        return None
    from hp_ops._core.kernel_op import find_kernel_op

    return find_kernel_op(operator).run  # type: ignore[union-attr]


def is_attention(operator: Any) -> bool:
    return operator.namespace == "hp" and "attention" in operator.name() and "residuals" not in operator.name()

"""The census's use of hp-modules and hp-ops, which it imports only when a job needs them."""

import contextlib
import sys
from collections.abc import Iterator, Mapping
from unittest import mock

from torch import nn

from hp_census._errors import CensusError
from hp_census._inputs.job import STOCK, Job
from hp_census._trace.tensor import Hollow


def apply_plan(model: nn.Module, job: Job) -> tuple[Mapping[str, str], Mapping[str, str], list[str]]:
    """What was replaced and by which factory, what was left alone and why, and the plan's notes."""
    if job.plan == STOCK:
        return {}, {}, []
    import hp_modules

    try:
        if job.plan.document is None:
            report = hp_modules.fuse(model, job.backend, quiet=True)
        else:
            plan = hp_modules.load_plan(job.plan.document)
            report = hp_modules.apply_plan(model, plan, backend=job.backend, quiet=True)
    except (ValueError, TypeError, ImportError) as error:
        imports = "allow_imports" in str(error)
        advice = ", apply the plan yourself and give hp_census.census the module" if imports else ""
        raise CensusError(f"cannot apply the plan {job.plan.name}: {error}{advice}") from error
    return report.replaced, report.skipped, report.notes


@contextlib.contextmanager
def operators_as_on(job: Job) -> Iterator[dict[str, set[str]]]:
    """Have hp-ops choose and tile as on the job's device. Yields each operator's back ends, filled in as they run."""
    if sys.modules.get("hp_ops") is None:  # then the model cannot be using it
        yield {}
        return
    from hp_ops._core.chips import CHIPS
    from hp_ops._core.simulation import Simulation, simulate

    with contextlib.ExitStack() as stack:
        guards = sys.modules.get("hp_modules._guards")
        if guards is not None:  # fused modules step aside for tensor subclasses that they do not know
            stack.enter_context(mock.patch.object(guards, "_PLAIN_TENSORS", (*guards._PLAIN_TENSORS, Hollow)))
        yield stack.enter_context(simulate(Simulation(CHIPS[job.device.name], dry_run=True, cann=job.cann))).choices

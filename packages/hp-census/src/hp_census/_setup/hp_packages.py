"""All of the census's contact with hp-modules and hp-ops. Neither is imported unless the job uses it."""

import contextlib
import re
import sys
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from hp_census._errors import CensusError, LayoutError
from hp_census._inputs.files import read_mapping
from hp_census._inputs.job import STOCK, VENDOR, Job, Plan
from hp_census._inputs.train_plan import replacement_of
from hp_census._setup.structure import decoder_layers
from hp_census._setup.vendor_patches import patch_as_trainers

if TYPE_CHECKING:
    from hp_ops.simulation import CustomOp, Observer


@dataclass
class PlanResult:
    """What a plan did to a model."""

    replaced: dict[str, str] = field(default_factory=dict)  # The factory that replaced each module.
    left_alone: dict[str, str] = field(default_factory=dict)  # Why each other candidate was not replaced.
    partly: dict[str, str] = field(default_factory=dict)  # Why the main work of each other fused module runs stock.
    notes: list[str] = field(default_factory=list)
    unpriced: list[str] = field(default_factory=list)
    pinned: dict[str, Any] = field(default_factory=dict)  # Under a budget, each layer's `PinnedCheckpoint`.

    @property
    def has_fused_loss(self) -> bool:
        return any(factory.endswith("CausalLMLoss") for factory in self.replaced.values())

    def add(self, report: Any) -> "PlanResult":
        self.replaced |= report.replaced
        self.left_alone |= report.skipped
        self.partly |= report.partly
        self.notes += report.notes
        return self


def load_plan(plan: Plan, backend: str) -> Callable[[nn.Module], PlanResult]:
    """Returns a function that applies the plan to a model. hp-modules alone judges whether a plan is well formed."""
    if plan == STOCK:
        return lambda model: PlanResult()
    if plan == VENDOR:
        return lambda model: PlanResult(replaced=patch_as_trainers(model))
    import hp_modules

    entries = read_mapping(plan.path).get("plan_overrides") if plan.path and plan.is_part_of_job else None
    if isinstance(entries, list) and all(isinstance(entry, Mapping) for entry in entries):
        return _plan_of_job(plan, entries, backend)
    with _explaining_errors(plan):
        rules = None if plan.path is None else hp_modules.load_plan(plan.path)

    def apply(model: nn.Module) -> PlanResult:
        with _explaining_errors(plan):
            if rules is None:
                return PlanResult().add(hp_modules.fuse(model, backend, quiet=True))
            return PlanResult().add(hp_modules.apply_plan(model, rules, backend=backend, quiet=True))

    return apply


def _plan_of_job(plan: Plan, entries: list[Any], backend: str) -> Callable[[nn.Module], PlanResult]:
    """A train.yaml's own plan. A replacement that we lack is listed as unpriced, and the others are applied."""
    import hp_modules

    ours: dict[int, Any] = {}
    lacking = {}
    for index, entry in enumerate(entries):
        if (target := replacement_of(entry)) is not None and entry.get("when") is None:
            lacking[index] = f"plan_overrides[{index}]: {target.get('_target_')}"
            if (translated := _in_our_terms(entry, target)) is not None:
                ours[index] = translated

    def apply_entries(model: nn.Module, chosen: Container[int]) -> Any:
        # The other entries keep their places, so that an error gives the right index.
        kept = [ours[index] if index in chosen else {"match": "", "params": None} for index in range(len(entries))]
        try:
            rules = hp_modules.load_plan({"plan_overrides": kept})
        except ValueError:
            hp_modules.load_plan(str(plan.path))  # If it refuses the file too, its message names the file.
            raise
        report = hp_modules.apply_plan(model, rules, backend=backend, quiet=True)
        report.notes = [note for note in report.notes if note not in rules.notes]
        return report

    def apply(model: nn.Module) -> PlanResult:
        outcome, applied = PlanResult(), set(ours)
        with _explaining_errors(plan):
            try:
                outcome.add(apply_entries(model, ours))
            except TypeError:  # Our factory does not know the class that some entry matches.
                for index in ours:
                    try:
                        outcome.add(apply_entries(model, [index]))
                    except TypeError:
                        applied.remove(index)
        outcome.unpriced = [entry for index, entry in lacking.items() if index not in applied]
        return outcome

    return apply


def _in_our_terms(entry: Mapping[str, Any], target: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """The entry as hp-modules can apply it, or None if it names a factory or a model class that we do not have."""
    import hp_modules

    name, action = str(target.get("_target_")).strip(), entry.get("replace", entry)
    if name.startswith("hp_modules.") or not re.fullmatch(r"\w+(\.\w+)+", name):
        return entry
    if not str(action.get("source_type") or action.get("module_type") or "torch.").startswith(
        ("torch.", "transformers.")
    ):
        return None
    # Context parallelism is priced apart from the module that asks for it.
    options = {key: value for key, value in target.items() if key != "ulysses_degree"} | {"_target_": name}
    try:
        hp_modules.load_plan({"plan_overrides": [{"match": "", "replace_module": options}]})
    except ValueError:
        return None
    if action is entry:
        return {**entry, "replace_module": options}
    return {**entry, "replace": {**action, "implementation": options}}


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


def budget_of(model: nn.Module) -> int | str | None:
    """The activation budget that a module was fused with."""
    if not sys.modules.get("hp_modules"):
        return None
    from hp_modules import simulation

    return simulation.budget_of(model)


def splits_itself(model: nn.Module, job: Job) -> bool:
    """Whether the job's context parallelism is hp-modules' own. A trainer's file runs that trainer's wrappers."""
    has_wrappers = job.trainer is not None and job.trainer.name != "torchrun"
    if job.cp == 1 or has_wrappers or not sys.modules.get("hp_modules"):
        return False
    from hp_modules import simulation

    return simulation.is_fused(model)


def split_context(model: nn.Module, group: Any, scheme: str) -> None:
    import hp_modules

    try:
        hp_modules.context_parallel(model, group, scheme=scheme)
    except ValueError as error:
        raise LayoutError(f"--cp {group.size()}: {error}") from error


def pin_layers(model: nn.Module, job: Job, outcome: PlanResult) -> None:
    """Make each checkpointed layer keep what the job's budget has decided, or nothing before it has."""
    from hp_modules import simulation

    for layer in decoder_layers(model):
        keeps: Any = job.kept[layer.number].keeps if job.kept else "nothing"
        if pinned := simulation.pin(layer.module, keeps):
            outcome.pinned[layer.name] = pinned
    if not outcome.pinned:
        outcome.notes.append("the activation budget is priced as keeping nothing, since it finds no checkpointed layer")


def share_budget(sizes: Sequence[tuple[int, int]], budget: int) -> Sequence[tuple[str, int, int]]:
    """For each layer: what it keeps, those bytes, and what earlier layers hold during its forward and give up later."""
    from hp_modules import simulation

    return simulation.share_budget([simulation.LayerSize(*size) for size in sizes], budget)


def linear_log_probs(hidden: Tensor, weight: Tensor, labels: Tensor, logged: Sequence[str], backend: str) -> Tensor:
    """`logged` may name the entropy and the operator's metrics, which are computed and dropped."""
    import hp_ops

    metrics = tuple(name for name in logged if name != "entropy")
    results = hp_ops.linear_log_probs(
        hidden, weight, labels, return_entropy="entropy" in logged, metrics=metrics, backend=_head_backend(backend)
    )
    return results if isinstance(results, Tensor) else results[0]


def linear_divergence(hidden: Tensor, weight: Tensor, other: Tensor, other_weight: Tensor, backend: str) -> Tensor:
    """With TRL's defaults."""
    import hp_ops

    operands = hidden, weight, other, other_weight
    results = hp_ops.linear_divergence(*operands, beta=1.0, return_entropy=True, backend=_head_backend(backend))
    divergence: Tensor = results[0]
    return divergence


def _head_backend(backend: str) -> str:
    """The vendor's libraries have no heads."""
    return backend if backend in ("eager", "torch", "triton") else "auto"


@contextlib.contextmanager
def operators_as_on(job: Job, observer: "Observer | None" = None) -> Iterator[dict[str, set[str]]]:
    """Make hp-ops choose back ends and tiles as on the job's device. Yields each operator's back ends as they run."""
    if sys.modules.get("hp_ops"):
        from hp_ops.simulation import simulate

        chip = "cuda" if job.device.type == "cuda" else job.device.name
        with simulate(chip, dry_run=True, cann=job.cann, observer=observer) as record:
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

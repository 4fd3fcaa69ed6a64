"""Finding the back ends that make a fused step wrong, by running the step again with others."""

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from hp_modules._check.errors import Errors


class Attempt(NamedTuple):
    """One fused step."""

    problems: list[str]
    backends: dict[str, set[str]]  # those that ran
    errors: Errors | None  # None if the step raised an error


class Blame(NamedTuple):
    culprits: list[str]  # such as "rms_norm=ascendc"
    switch: dict[str, str]  # operator -> a back end; with these alone changed, the step was right


def find_blame(
    failed: Attempt, asked: Mapping[str, Collection[str]], attempt: Callable[[dict[str, str]], Attempt]
) -> Blame | None:
    """None if the step is wrong whatever the back ends.

    `asked` has the back ends named for each operator of the model. `attempt(changes)` runs the step with those
    operators on other back ends. All of them go to a plain one first. Then each in turn gets its own again, and keeps
    it if the step stays right. So several faults are found at once, and the switch has itself been run.
    """
    for plain in ("torch", "eager"):
        right = attempt(dict.fromkeys(asked, plain))
        if not right.problems:
            break
    else:
        return None
    switch = {operator: plain for operator in asked if operator in right.backends or operator in failed.backends}
    culprits = []
    # An operator that never ran may be standing in for another, as the paired rotation does, so it goes back first.
    for operator in sorted(switch, key=lambda name: (name in failed.backends or bool(asked[name]), name)):
        rest = {name: backend for name, backend in switch.items() if name != operator}
        trial = attempt(rest)
        if not trial.problems:
            switch = rest
        else:  # A back end that refuses the call, or cannot be loaded, has not run.
            names = trial.backends.get(operator) or set(asked[operator]) or {"auto"}
            culprits += [f"{operator}={name}" for name in sorted(names - {plain} or names)]
    return Blame(sorted(culprits), switch)


def find_factories(factories: Collection[str], is_right_without: Callable[[list[str]], bool]) -> list[str]:
    """The factories without which the step is right, by the same search. Empty if taking them all out does not help."""
    without = sorted(factories)
    if not is_right_without(without):
        return []
    for factory in sorted(factories):
        rest = [name for name in without if name != factory]
        if is_right_without(rest):
            without = rest
    return without

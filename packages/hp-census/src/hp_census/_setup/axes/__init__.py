"""The table of parallel axes. Each takes its ranks from those that the ones before it leave."""

from hp_census._inputs.layout import Layout
from hp_census._setup.axes.axis import Axis, Ranks
from hp_census._setup.axes.context import ContextParallel
from hp_census._setup.axes.expert import ExpertParallel
from hp_census._setup.axes.pipeline import PipelineParallel
from hp_census._setup.axes.tensor import TensorParallel

__all__ = ["AXES", "GROUP_NAMES", "Axis", "Ranks", "axes_of", "axis_groups", "traced_degrees"]

AXES = (PipelineParallel(), TensorParallel(), ContextParallel(), ExpertParallel())


def axes_of(layout: Layout) -> list[Axis]:
    return [axis for axis in AXES if getattr(layout, axis.name) > 1]


def traced_degrees(layout: Layout) -> list[int]:
    """The degrees that change a trace. A pipeline only cuts one."""
    return [getattr(layout, axis.name) for axis in AXES if not isinstance(axis, PipelineParallel)]


def axis_groups(layout: Layout) -> dict[str, Ranks]:
    return {name: ranks for axis in AXES for name, ranks in axis.groups(layout).items()}


GROUP_NAMES = tuple(axis_groups(Layout()))  # Any other group in a trace is torch's, for tensor parallelism.

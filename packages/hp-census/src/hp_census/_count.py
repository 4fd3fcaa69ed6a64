"""Lists a step's launches and host syncs one by one, for the benchmarks. A report has only their sums."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from hp_census._census import from_config, from_module
from hp_census._run import Runner
from hp_census._setup.models import FromConfig
from hp_census._trace.costs import Cost


def count_step(
    model: str | nn.Module,
    inputs: Any = None,
    *,
    set: Mapping[str, object] | None = None,
    loss: Callable[[Any], Tensor] | None = None,
    **flags: object,
) -> list[Cost]:
    """The costs of the forward and the backward. The arguments are those of `census`, but `precision` is `pure`.

    A model that is given by name takes `inputs` too, as a dict. Small inputs keep their values, so that a padded or a
    packed batch takes its real path.
    """
    flags = {"precision": "pure", **flags, "optimizer": "none"}
    if isinstance(model, str):
        source, job = from_config(model, flags, set or {}, False, lambda stage: None)
        assert isinstance(source, FromConfig)
        source.inputs = inputs
    else:
        source, job = from_module(model, inputs, loss, flags)
    return Runner(source, lambda stage: None).count(job)

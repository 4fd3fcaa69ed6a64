"""What a rank may hold beyond the priced peak under expert parallelism, because real routers are not balanced.

UltraEP (arXiv 2606.04101) measured that the busiest rank gets 1.30 to 4.01 times its share of the routed rows. That
rank differs from layer to layer, so the margin takes the highest figure for one layer and the lowest for all others.
"""

import collections
import itertools
from collections.abc import Iterable, Sequence

from hp_census._inputs.job import Job
from hp_census._setup.weights import Weight
from hp_census._trace.memory import Allocation, Category, MemoryTrace

_IN_EVERY_LAYER, _IN_ONE_LAYER = 1.30, 4.01


def routed(allocations: Iterable[Allocation], weights: Sequence[Weight]) -> list[Allocation]:
    """Those that grow with the rows that arrive: what the experts make, and the buffers of their exchanges."""
    experts = {weight.name.rpartition(".")[0] for weight in weights if weight.is_expert}
    return [
        each
        for each in (allocations if experts else ())
        if each.category in (Category.SAVED, Category.TEMPORARY) and len(each.shape) <= 2
        if {each.made_by.module, each.made_by.module.rpartition(".")[0]} & experts
        or "all_to_all" in each.made_by.operator
    ]


def most_routed_in_a_layer(memory: MemoryTrace, weights: Sequence[Weight]) -> int:
    recordings = {id(layer.recorded): layer.recorded.allocations for layer in memory.replayed}
    layers = {weight.layer for weight in weights if weight.is_expert and weight.layer}
    # The ticks and sizes of what each layer allocates and frees. A recorded layer has a clock of its own.
    changes: dict[object, list[tuple[int, int]]] = collections.defaultdict(list)
    for clock, allocations in enumerate([memory.allocations, *recordings.values()]):
        for each in routed(allocations, weights):
            layer = next((name for name in layers if each.made_by.module.startswith(f"{name}.")), None)
            changes[clock, layer] += [(each.start, each.nbytes), (each.end, -each.nbytes)]
    return max(
        (max(itertools.accumulate(nbytes for _, nbytes in sorted(each))) for each in changes.values()), default=0
    )


def imbalance_margin(job: Job, saved: float, in_one_layer: int) -> int:
    """The arguments are routed bytes under balanced routing: all that the rank holds saved, and one layer's most."""
    if job.ep == 1 or job.ep_imbalance is not None:
        return 0
    return round((_IN_EVERY_LAYER - 1) * saved + (min(_IN_ONE_LAYER, job.ep) - 1) * in_one_layer)

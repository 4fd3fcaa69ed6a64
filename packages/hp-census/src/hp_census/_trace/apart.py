"""Traces work that is no part of a micro-batch, such as generation, for its peak alone."""

from collections.abc import Callable, Iterable

from torch import nn

from hp_census._trace.memory import MemoryTrace
from hp_census._trace.step import convert_model
from hp_census._trace.tracer import Tracer


def convert_uncounted(tracer: Tracer, model: nn.Module) -> None:
    """Like `convert_model`, for a second model whose weights the schedule counts, since it shards them."""
    first = len(tracer.memory.allocations)
    convert_model(tracer, model)
    del tracer.memory.allocations[first:]


def peak_of_calls(tracer: Tracer, calls: Iterable[Callable[[], object]], rounded: Callable[[int], int]) -> int:
    """The most bytes that are alive during a call. What `calls` allocates between two counts only if it lives on."""
    step, tracer.memory = tracer.memory, (memory := MemoryTrace())
    costs = [] if tracer.counter is None else tracer.counter.costs
    first_cost, spans = len(costs), []
    try:
        for call in calls:
            start = memory.clock
            call()
            spans.append(slice(start, memory.clock))
    finally:
        tracer.memory = step
        del costs[first_cost:]
    totals = memory.totals(rounded)
    return max((total for span in spans for total in totals[span]), default=0)

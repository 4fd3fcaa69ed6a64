"""The measures of accuracy, each with its target."""

import collections
import json
import math
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tools.census_accuracy.pricing import Priced

_SMALLEST_RANKED_SET, _LARGEST_SERVER = 8, 16


class Measure(NamedTuple):
    name: str
    value: float
    least: float = -math.inf
    most: float = math.inf
    style: str = ".1%"

    @property
    def is_met(self) -> bool:
        return self.least <= self.value <= self.most

    def __str__(self) -> str:
        if self.least == -self.most:
            target = f"within {self.most:.0%}"
        else:
            target = f"at least {self.least:{self.style}}" if self.least > 0 else f"at most {self.most:{self.style}}"
        return f"{self.name:<66}{format(self.value, self.style):>8}  {target}{'' if self.is_met else '  MISSED'}"


def spearman(first: Sequence[float], second: Sequence[float]) -> float:
    """Equal values share the mean of their ranks."""

    def ranks(values: Sequence[float]) -> list[float]:
        return [sum(other < each for other in values) + (values.count(each) - 1) / 2 for each in values]

    return statistics.correlation(ranks(first), ranks(second))


def of_times(priced: Sequence[Priced]) -> Iterator[Measure]:
    timed = [each for each in priced if "seconds" in each.run]
    errors = [abs(each.time_error) for each in timed]
    yield Measure(f"Median time error of {len(timed)} runs", statistics.median(errors), most=0.1)
    yield Measure("Share within 25%", statistics.mean(error <= 0.25 for error in errors), least=0.9)
    sets = collections.defaultdict(list)
    pairs: dict[tuple[str, str], dict[bool, Priced]] = collections.defaultdict(dict)
    for each in (each for each in timed if "set" in each.run):
        sets[each.run["set"]].append(each)
        options = dict(each.run["options"])
        is_on = options.pop("sequence_parallel", False)
        pairs[each.run["set"], json.dumps(options, sort_keys=True)][is_on] = each
    for name, runs in sets.items():
        if len(runs) >= _SMALLEST_RANKED_SET:
            modelled = [each.seconds / each.run["options"]["global_batch"] for each in runs]
            measured = [each.run["seconds"] / each.run["options"]["global_batch"] for each in runs]
            yield Measure(f"Spearman of {name}, {len(runs)} runs", spearman(modelled, measured), 0.85, style=".2f")
    faster = [
        pair for pair in pairs.values() if len(pair) == 2 and pair[True].run["seconds"] < pair[False].run["seconds"]
    ]
    agreeing = statistics.mean(pair[True].seconds < pair[False].seconds for pair in faster)
    yield Measure(f"Sequence parallelism is faster, of {len(faster)} pairs in which it was", agreeing, least=0.8)
    for each in timed:
        if each.run["options"].get("ep", 1) > 1 and each.run["options"]["world_size"] > _LARGEST_SERVER:
            yield Measure(f"Time of multi-node MoE job {each.run['name']}", each.time_error, -0.4, 0.4, "+.1%")


def of_peaks(priced: Sequence[Priced]) -> Iterator[Measure]:
    for each in priced:
        name = f"Ascend peak of {each.run['name']}, {each.peak_gib:.2f} for {each.run['peak_gib']:.2f} GiB"
        yield Measure(name, each.peak_error, -0.07, 0.07, "+.1%")

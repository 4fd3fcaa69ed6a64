"""python -m tools.bench.counts: launches, host waits, FLOPs and bytes from dry runs, with a modelled time."""

import argparse
import collections
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from hp_census._trace.costs import Cost
from tools.bench import dry_runs
from tools.bench.dry_runs import MODELS, SETUPS
from tools.bench.operators import SUITES
from tools.bench.peers import TOKEN_LOOPS
from tools.bench.report import number
from tools.bench.roofline import LAUNCH_SECONDS, ROOFLINES, WAIT_SECONDS

_OPERATOR_TOKENS = 8192
_COLUMNS = ("launches", "waits", "TFLOP", "of which fp32", "GB", "modelled ms", "without overheads")
_HALF = ("bfloat16", "float16")


def launches(costs: Sequence[Cost]) -> int:
    return sum(not cost.is_wait for cost in costs)


def matmul_flops(costs: Sequence[Cost], *, wide_only: bool = False) -> int:
    each = [item for cost in costs for item in cost.matmul_flops.items()]
    return sum(flops for precision, flops in each if not (wide_only and precision in _HALF))


def _cells(costs: Sequence[Cost], device: str) -> list[str]:
    amounts = [
        matmul_flops(costs) / 1e12,
        matmul_flops(costs, wide_only=True) / 1e12,
        sum(cost.bytes_moved for cost in costs) / 1e9,
        *(1000 * ROOFLINES[device].seconds(costs, overheads=overheads) for overheads in (True, False)),
    ]
    return [str(launches(costs)), str(len(costs) - launches(costs)), *map(number, amounts)]


def _row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def _header(title: str, columns: Sequence[str]) -> Iterator[str]:
    yield from (f"### {title}", "", _row("", *columns), "|---|" + "--:|" * len(columns))


def _beside(label: str, device: str, *sides: Sequence[Cost] | None) -> str:
    cells = [["-"] * len(_COLUMNS) if costs is None else _cells(costs, device) for costs in sides]
    return _row(label, *map(" / ".join, zip(*cells, strict=True)))


def operator_table(names: Sequence[str], device: str) -> Iterator[str]:
    yield from _header(f"Operators on the {ROOFLINES[device].title}: reference / ours", _COLUMNS)
    for name in names:
        layer: Any = SUITES[name].realistic
        count = functools.partial(
            dry_runs.operator_costs, SUITES[name], replace(layer, tokens=_OPERATOR_TOKENS), device
        )
        yield _beside(f"`{name}`", device, None if name in TOKEN_LOOPS else count("eager"), count("auto"))


@functools.cache
def _step(name: str, device: str, plan: str, kind: str, setup: str) -> list[Cost]:
    return dry_runs.step_costs(MODELS[name], device, plan=plan, kind=kind, setup=setup)


def step_table(names: Sequence[str], device: str) -> Iterator[str]:
    """On an NPU, the baseline that counts is the one with the vendor's patches."""
    plans = {"stock": "none", "vendor": "vendor", "fused": "fused"}
    if device == "cuda":
        del plans["vendor"]
    yield from _header(f"Steps on the {ROOFLINES[device].title}: {' / '.join(plans)}", _COLUMNS)
    for name in names:
        for kind, setup in [("plain", "plain"), ("plain", "checkpointed"), ("padded", "plain"), ("packed", "plain")]:
            sides = (_step(name, device, plan, kind, setup) for plan in plans.values())
            yield _beside(f"`{name}`, {kind if setup == 'plain' else setup}", device, *sides)


def flops_table(names: Sequence[str], device: str) -> Iterator[str]:
    yield from _header(f"Matmul FLOPs on the {ROOFLINES[device].title}: fused over stock", list(SETUPS))
    for name in names:
        flops = [
            [matmul_flops(_step(name, device, plan, "plain", setup)) for plan in ("none", "fused")] for setup in SETUPS
        ]
        yield _row(f"`{name}`", *(f"{fused / stock:.4f}" for stock, fused in flops))


def profile_table(names: Sequence[str], device: str) -> Iterator[str]:
    """Where the modelled time of a fused step goes."""
    yield from _header(f"The costliest kernels of a fused step on the {ROOFLINES[device].title}", _COLUMNS)
    for name in names:
        by_kernel = collections.defaultdict(list)
        for cost in _step(name, device, "fused", "plain", "plain"):
            by_kernel[cost.site.operator, cost.kernel].append(cost)
        ranked = sorted(by_kernel.items(), key=lambda item: -ROOFLINES[device].seconds(item[1], overheads=True))
        for (operator, kernel), costs in ranked[:12]:
            yield _row(f"`{name}`: " + ", ".join(dict.fromkeys((operator, kernel))), *_cells(costs, device))


_TABLES: dict[str, Callable[[Sequence[str], str], Iterator[str]]] = {
    "operators": operator_table,
    "steps": step_table,
    "flops": flops_table,
    "profile": profile_table,
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.bench.counts", description=__doc__)
    add = parser.add_argument
    add("--devices", nargs="+", choices=list(ROOFLINES), default=list(ROOFLINES), help="default: both")
    add("--tables", nargs="+", choices=list(_TABLES), default=list(_TABLES), help="default: all")
    add("--operators", nargs="+", choices=sorted(SUITES), default=[], metavar="NAME", help="only these operators")
    add("--models", nargs="+", choices=list(MODELS), default=[], help="only these training steps")
    options = parser.parse_args(argv)
    if not options.operators and not options.models:
        options.operators, options.models = sorted(SUITES), list(MODELS)
    print(
        "Counts are from dry runs, and no device was used. Times are modelled by a roofline. The overheads are "
        f"assumptions: {LAUNCH_SECONDS * 1e6:.0f} us at least for a launch, {WAIT_SECONDS * 1e6:.0f} us for a wait."
    )
    for table in options.tables:
        names = options.operators if table == "operators" else options.models
        for device in options.devices if names else ():
            print()
            for line in _TABLES[table](names, device):
                print(line, flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())

"""Count what one call of an operator asks of an Ascend chip, kernel by kernel, in the compiler's planned modules.

The call is forward and backward, on fake tensors. Work that it leaves to torch is not counted. Needs triton-ascend.
"""

import argparse
import importlib
import os
import pkgutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from hp_ops import _ops
from hp_ops._conformance.cases import Suite
from hp_ops._conformance.launches import planned_launches
from hp_ops._core.cann import DEFAULT_RELEASE
from hp_ops._core.chips import CHIPS
from hp_ops._core.launch import Launch
from tools.compile_check.check import check_variant
from tools.compile_check.compilers import COMPILERS, TARGETS
from tools.compile_check.variants import Outcome, Variant
from tools.compile_check.walk.program import Work

_HEADINGS = ("launches", "on chip", "steps", "GB", "copies", "waits")


@dataclass(frozen=True)
class Count:
    variant: Variant
    outcome: Outcome
    works: list[Work]  # one for each launch, or none if the kernel could not be compiled and walked


class _Onlooker:
    """With an observer, a dry run skips no trip of the launch code's loops."""

    def launch(self, *arguments: Any, **keywords: Any) -> None:
        return None

    def read(self, tensor: torch.Tensor) -> None:
        return None


def count(launches: Iterable[Launch], chip: str, cann: str) -> Iterator[Count]:
    """Compile each distinct kernel among `launches` once, and walk it once for each distinct size."""
    found: dict[str, tuple[Variant, list[int]]] = {}
    for launch in launches:
        variant = Variant(launch, "")
        variant, places = found.setdefault(variant.key, (variant, []))
        places.append(variant.add(launch))
    for variant, places in found.values():
        outcome = check_variant(variant, chip, cann)
        yield Count(variant, outcome, [outcome.works[place] for place in places] if outcome.works else [])


def _row(works: Sequence[Work], on_chip: int | None, name: str) -> str:
    steps = [work.vector_steps for work in works if work.vector_steps is not None]
    cells = (
        f"{len(works):,}",
        "" if on_chip is None else f"{on_chip:,}",
        f"{sum(steps):,}" if len(steps) == len(works) else "-",
        f"{sum(work.global_bytes for work in works) / 1e9:.2f}",
        f"{sum(work.copies for work in works):,}",
        f"{sum(work.waits for work in works):,}",
    )
    return f"{''.join(cell.rjust(12) for cell in cells)}  {name}".rstrip()


def _suites() -> dict[str, tuple[Suite, dict[str, Any]]]:
    """Each operator's suite, and the names in its `cases.py`."""
    folders = pkgutil.iter_modules(_ops.__path__, f"{_ops.__name__}.")
    modules = [importlib.import_module(f"{folder.name}.cases") for folder in folders]
    return {suite.operator: (suite, vars(module)) for module in modules for suite in module.SUITES}


def main(argv: list[str] | None = None) -> int:
    os.environ["TRITON_INTERPRET"] = "0"
    suites = _suites()
    parser = argparse.ArgumentParser(prog="python -m tools.compile_check.count", description=__doc__)
    parser.add_argument("operator", choices=suites, metavar="OPERATOR")
    parser.add_argument("case", help="the name of one of its model sizes, or an expression for a case in its cases.py")
    parser.add_argument("--chip", choices=TARGETS, default="910b3")
    parser.add_argument("--cann", choices=COMPILERS, default=DEFAULT_RELEASE)
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--kernel", default="", help="only the kernels with this text in their name")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="write the planned modules there")
    options = parser.parse_args(argv)
    suite, names = suites[options.operator]
    try:
        case = suite.model_sizes.get(options.case) or eval(options.case, dict(names))
    except (NameError, SyntaxError) as error:
        parser.error(f"{options.case!r} is not among {list(suite.model_sizes)}, nor an expression for a case: {error}")
    chip, dtype = CHIPS[options.chip], getattr(torch, options.dtype)
    launches = planned_launches(suite, case, chip, dtype, cann=options.cann, observer=_Onlooker())
    launches = [launch for launch in launches if options.kernel in launch.name]
    if not launches:
        parser.error(f"the call launches no kernel with {options.kernel!r} in its name")

    print(f"{''.join(heading.rjust(12) for heading in _HEADINGS)}  kernel")
    works: list[Work] = []
    failed = False
    for number, each in enumerate(count(launches, options.chip, options.cann)):
        variant, outcome = each.variant, each.outcome
        tile = " ".join(f"{name}={value}" for name, value in variant.launch.constants.items())
        verdict = "FAIL " + "; ".join(outcome.faults) if outcome.faults else outcome.remark
        print(_row(each.works, outcome.on_chip_bytes, f"{variant.kernel_name}({tile})  {verdict}"), flush=True)
        if options.keep is not None and outcome.planned is not None:
            options.keep.mkdir(parents=True, exist_ok=True)
            (options.keep / f"{number:02}-{variant.launch.name}.mlir").write_text(outcome.planned)
        works += each.works
        failed = failed or bool(outcome.faults)
    print(_row(works, None, "in all, but some kernels failed" if failed else "in all"))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())

"""Compile every kernel as the operators launch it at real model sizes, and print what it takes on chip.

The Ascend chips need triton-ascend, and their compilers are downloaded; `--chip cuda` needs plain Triton.
"""

import argparse
import os
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

from hp_ops._conformance.cases import all_suites
from hp_ops._core.chips import CHIPS
from hp_ops._core.operator import OPERATORS
from tools.compile_check import ratios
from tools.compile_check.check import check_variant
from tools.compile_check.compilers import COMPILERS, TARGETS
from tools.compile_check.variants import Outcome, Variant, all_kernel_names, collect_variants

_WIDTHS = {"on chip": 9, "grid": 6, "steps": 12, "MiB": 8, "waits": 8}


def _parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m tools.compile_check", description=__doc__)
    parser.add_argument("--chip", action="append", choices=[*TARGETS, "cuda"], help="default: the Ascend chips")
    parser.add_argument("--cann", action="append", choices=COMPILERS, help="whose compiler to use; default: all")
    parser.add_argument(
        "--dtype", action="append", choices=["bfloat16", "float16", "float32"], help="default: bfloat16"
    )
    parser.add_argument("--operator", action="append", help="default: all")
    parser.add_argument("--case", default="", help="only the model sizes with this text in their name")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument(
        "--write-counts", action="store_true", help="store the counts by which a census prices the kernels"
    )
    options = parser.parse_args(argv)
    if options.write_counts:
        if options.chip or options.cann or options.dtype or options.case:
            parser.error(f"--write-counts is for {ratios.CHIP}, CANN {ratios.CANN}, {ratios.DTYPE} and every case")
        options.chip, options.cann = [ratios.CHIP], [ratios.CANN]
        if not ratios.SHARING_KERNELS.isdisjoint(options.operator or ()):
            options.operator += ratios.SHARING_KERNELS
    return options


def _columns(cells: Iterable[str]) -> str:
    return "".join(cell.rjust(width) for cell, width in zip(cells, _WIDTHS.values(), strict=True))


def _row(label: str, variant: Variant, outcome: Outcome) -> str:
    work = outcome.work
    counts = (None, None, None) if work is None else (work.vector_steps, round(work.global_bytes / 2**20), work.waits)
    figures = (outcome.on_chip_bytes, variant.launch.programs, *counts)
    tile = " ".join(f"{name}={value}" for name, value in variant.launch.constants.items())
    verdict = "FAIL " + "; ".join(outcome.faults) if outcome.faults else outcome.remark
    kernel = f"{variant.kernel_name}({tile})  [{variant.origin}]"
    cells = ["-" if figure is None else f"{figure:,}" for figure in figures]
    return f"{label}{_columns(cells)}  {kernel}  {verdict}".rstrip()


def _keep_counts(label: str, checked: list[tuple[Variant, Outcome]], options: argparse.Namespace) -> int:
    """Write the stored counts, or compare them. Returns how many kernels' are out of date."""
    found = ratios.ratios_of(each for each in checked if each[0].origin.endswith(ratios.DTYPE))
    if options.write_counts:
        # A kernel that does not compile today keeps its counts.
        ratios.write(found, complete=not options.operator and all(outcome.works for _, outcome in checked))
        return 0
    stale = ratios.stale_kernels(found, complete=not options.operator)
    for kernel in stale:
        print(f"{label}FAIL the stored counts of {kernel} are out of date: run `{ratios.COMMAND}`")
    return len(stale)


def main(argv: list[str] | None = None) -> int:
    options = _parse(argv)
    os.environ["TRITON_INTERPRET"] = "0"
    suites = [suite for suite in all_suites() if "triton" in OPERATORS[suite.operator].backends]
    suites = [suite for suite in suites if not options.operator or suite.operator in options.operator]
    dtypes = [getattr(torch, name) for name in options.dtype or [ratios.DTYPE]]
    passed = failed = refused = 0
    print(f"{'chip':6}{'CANN':6}{_columns(_WIDTHS)}  kernel  [first launched by]")
    for chip in options.chip or TARGETS:
        for cann in [None] if chip == "cuda" else options.cann or COMPILERS:
            label = f"{chip:6}{cann or '-':6}"
            if cann is not None and chip not in COMPILERS[cann].chips:
                print(f"{label}not checked: this CANN does not support this chip")
                continue
            found = collect_variants(suites, CHIPS[chip], dtypes, options.case, cann)
            for origin, reason in found.refusals.items():
                print(f"{label}refused [{origin}]: {reason}")
                refused += 1
            checked = []
            with ThreadPoolExecutor(options.jobs) as pool:
                outcomes = pool.map(partial(check_variant, chip=chip, cann=cann), found.variants)
                for variant, outcome in zip(found.variants, outcomes, strict=True):
                    print(_row(label, variant, outcome), flush=True)
                    passed, failed = passed + (not outcome.faults), failed + bool(outcome.faults)
                    checked.append((variant, outcome))
            if (chip, cann, dtypes[0]) == (ratios.CHIP, ratios.CANN, getattr(torch, ratios.DTYPE)) and not options.case:
                failed += _keep_counts(label, checked, options)
            if not options.operator and not options.case and chip != "cuda":
                for name in sorted(all_kernel_names() - {variant.kernel_name for variant in found.variants}):
                    if found.refusals:
                        print(f"{label}not checked: {name} is not launched under this CANN")
                    else:
                        print(f"{label}FAIL {name} is launched by none of its operator's model sizes")
                        failed += 1
    print(f"{passed} passed, {failed} failed, {refused} calls refused")
    return 1 if failed or not passed else 0


if __name__ == "__main__":
    sys.exit(main())

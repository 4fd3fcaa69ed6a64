"""Prices the published runs, prints each and then the measures of accuracy, and fails if a target is missed.

python -m tools.census_accuracy [PATTERN]

With a pattern, only the runs whose names match it are priced, and no target is checked.
"""

import argparse
import re
import sys

from tools.census_accuracy import targets
from tools.census_accuracy.pricing import Priced, price, read_runs


def _line(each: Priced) -> str:
    run = each.run
    time = f"{run['seconds']:9.3f}{each.time_error:+7.0%}" if "seconds" in run else ""
    peak = f"{run['peak_gib']:9.2f}{each.peak_error:+7.0%}" if "peak_gib" in run else ""
    if "out_of_memory" in run:
        peak = f"  ran out{', though it fits' if each.fits else ''}"
    return f"{run['name']:<58}{each.seconds:9.3f}{time:<16}{each.peak_gib:9.2f}{peak}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pattern", nargs="?", default="", type=re.compile)
    pattern = parser.parse_args().pattern
    print(f"{'Run':<58}{'Model, s':>9}{'Measured':>9}{'':7}{'GiB':>9}{'Measured':>9}")
    priced: dict[str, list[Priced]] = {"layouts": [], "peaks": []}
    for name, done in priced.items():
        for each in price([run for run in read_runs(name) if pattern.search(run["name"])]):
            print(_line(each), flush=True)
            done.append(each)
    if pattern.pattern:
        return 0
    measures = [*targets.of_times(priced["layouts"]), *targets.of_peaks(priced["peaks"])]
    print("", *measures, sep="\n")
    return 0 if all(measure.is_met for measure in measures) else 1


if __name__ == "__main__":
    sys.exit(main())

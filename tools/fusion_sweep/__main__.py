"""Checks and prices each causal and vision-language type of the installed Transformers, fused against stock.

A check runs a tiny model on the host. A price is the census of the default config. The sweep fails if a fused model is
wrong or crashes, if its report lists a module as replaced whose work ran stock, or if only the stock one can be priced.
A sweep of every type also fails if fewer than 90% of those that Transformers can build are priced.
"""

import argparse
import gc
import logging
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

import transformers

from tools.fusion_sweep import render, results
from tools.fusion_sweep.check import check
from tools.fusion_sweep.models import CAUSAL, TYPES, VISION_LANGUAGE
from tools.fusion_sweep.price import price
from tools.fusion_sweep.results import Price, Result

ROOT = Path(__file__).parents[2]
PAGE = ROOT / "docs/coverage.md"
REQUIRED_SHARE = 0.9


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m tools.fusion_sweep", description=__doc__)
    parser.add_argument("types", nargs="*", metavar="TYPE", help="by default, all")
    parser.add_argument("--only", choices=("causal", "vision-language"), help="keep the types of this kind")
    parser.add_argument(
        "--columns",
        choices=("checks", "prices", "all"),
        help="what to work out for these types (default: checks, and with --write-docs all)",
    )
    parser.add_argument("--no-generate", action="store_true", help="do not compare greedy text")
    parser.add_argument("--seconds", type=float, default=60, help="of CPU time for one type's check, and for its price")
    parser.add_argument(
        "--results",
        type=Path,
        default=ROOT / f"build/fusion-sweep-{transformers.__version__}.jsonl",
        help="the JSON-lines file to append to, where a type's last check and price count (default: %(default)s)",
    )
    parser.add_argument("--resume", action="store_true", help="work out only what that file lacks")
    parser.add_argument(
        "--write-docs",
        action="store_true",
        help="then write docs/coverage.md from that file, after working out whatever it still lacks for any type",
    )
    return parser


class _Sweep:
    """Each type's latest check and price, kept in step with the results file."""

    def __init__(self, options: argparse.Namespace, earlier: Sequence[Result | Price]) -> None:
        self._options = options
        current = [record for record in earlier if record.transformers == transformers.__version__]
        self.checks = {record.model_type: record for record in current if isinstance(record, Result)}
        self.prices = {record.model_type: record for record in current if isinstance(record, Price)}

    def check(self, name: str, again: bool = False) -> Result:
        if again or name not in self.checks:
            self.checks[name] = check(name, generate=not self._options.no_generate, seconds=self._options.seconds)
            self._keep(self.checks[name])
        return self.checks[name]

    def price(self, name: str, again: bool = False) -> Price:
        if again or name not in self.prices:
            self.prices[name] = price(name, seconds=self._options.seconds)
            self._keep(self.prices[name])
        return self.prices[name]

    def _keep(self, record: Result | Price) -> None:
        results.append(self._options.results, record)
        print(render.line(record), flush=True)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    if unknown := sorted({*options.types} - {*TYPES}):
        parser.error(f"Transformers {transformers.__version__} has no causal or vision-language type {unknown}")
    if not options.seconds > 0:
        parser.error("--seconds must be positive")
    kind = {"causal": CAUSAL, "vision-language": VISION_LANGUAGE, None: TYPES}[options.only]
    types = [name for name in dict.fromkeys(options.types or TYPES) if name in kind]
    reads = (options.resume or options.write_docs) and options.results.exists()
    try:
        sweep = _Sweep(options, results.read(options.results) if reads else [])
    except (ValueError, TypeError, KeyError) as error:
        parser.error(f"{options.results} is not a results file of the sweep: {error}")
    options.results.parent.mkdir(parents=True, exist_ok=True)
    columns, again = options.columns or ("all" if options.write_docs else "checks"), not options.resume
    checks = [] if columns == "prices" else [sweep.check(name, again) for name in types]
    # The page has no row for a type whose tiny model does not build.
    rowless = {result.model_type for result in checks if options.write_docs and not result.builds}
    prices = [] if columns == "checks" else [sweep.price(name, again) for name in types if name not in rowless]
    if options.write_docs:
        checks = [sweep.check(name) for name in TYPES]
        prices = [sweep.price(result.model_type) for result in checks if result.builds]
        PAGE.write_text(render.page(checks, sweep.prices), encoding="utf-8")
    print(f"\n{render.summary(checks, prices)}\nReasons and notes are in {options.results}")
    priced, built = sum(each.outcome == "priced" for each in prices), sum(each.builds for each in prices)
    has_too_few = not options.types and priced < REQUIRED_SHARE * built
    return int(has_too_few or any(each.failed for each in checks) or any(each.failed for each in prices))


if __name__ == "__main__":
    transformers.logging.set_verbosity(logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    gc.freeze()  # Otherwise each full collection walks all of torch and Transformers.
    sys.exit(main())

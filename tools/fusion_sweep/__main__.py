"""Shrinks each causal and vision-language type of the installed Transformers, fuses it, and compares it with stock.

Fails if a fused model is wrong or crashes.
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

ROOT = Path(__file__).parents[2]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m tools.fusion_sweep", description=__doc__)
    parser.add_argument("types", nargs="*", metavar="TYPE", help="by default, all")
    parser.add_argument("--only", choices=("causal", "vision-language"), help="keep the types of this kind")
    parser.add_argument("--no-generate", action="store_true", help="do not compare greedy text")
    parser.add_argument("--seconds", type=float, default=60, help="of CPU time for one type")
    parser.add_argument(
        "--results",
        type=Path,
        default=ROOT / f"build/fusion-sweep-{transformers.__version__}.jsonl",
        help="the JSON-lines file to append to, where a type's last line counts (default: %(default)s)",
    )
    parser.add_argument("--resume", action="store_true", help="run only the types that have no result in that file")
    parser.add_argument("--write-docs", action="store_true", help="write the table to docs/coverage.md")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    if unknown := sorted({*options.types} - {*TYPES}):
        parser.error(f"Transformers {transformers.__version__} has no causal or vision-language type {unknown}")
    if options.write_docs and (options.types or options.only):
        parser.error("--write-docs needs every type; add --resume to use the results that exist")
    if not options.seconds > 0:
        parser.error("--seconds must be positive")
    kind = {"causal": CAUSAL, "vision-language": VISION_LANGUAGE, None: TYPES}[options.only]
    types = [name for name in dict.fromkeys(options.types or TYPES) if name in kind]
    try:
        earlier = results.read(options.results) if options.resume and options.results.exists() else []
    except (ValueError, TypeError, KeyError) as error:
        parser.error(f"{options.results} is not a results file of the sweep: {error}")
    done = {result.model_type: result for result in earlier if result.transformers == transformers.__version__}
    options.results.parent.mkdir(parents=True, exist_ok=True)
    for name in types:
        if name not in done:
            done[name] = check(name, generate=not options.no_generate, seconds=options.seconds)
            results.append(options.results, done[name])
            print(render.line(done[name]), flush=True)
    chosen = [done[name] for name in types]
    print(f"\n{render.summary(chosen)}\nReasons and notes are in {options.results}")
    if options.write_docs:
        (ROOT / "docs/coverage.md").write_text(render.page(chosen), encoding="utf-8")
    return int(any(result.failed for result in chosen))


if __name__ == "__main__":
    transformers.logging.set_verbosity(logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    gc.freeze()  # Otherwise each full collection walks all of torch and Transformers.
    sys.exit(main())

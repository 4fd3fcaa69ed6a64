"""python -m tools.bench: measure, print the tables, and write them with the figures and a plot."""

import argparse
import contextlib
import importlib.metadata
import importlib.util
import json
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import torch

from hp_ops._cli.environment import inspect_environment
from tools.bench import report
from tools.bench.models import MODELS
from tools.bench.operators import SUITES
from tools.bench.runner import CONTENDERS, PARTS, Settings, run

# With fewer, an accelerator finishes a kernel sooner than Python can launch the next.
_ACCELERATOR_TOKENS = 8192
_THEIRS = ("compiled", "transformers", "liger", "fla", "ascendc", "omni")


def _tokens(text: str) -> int:
    if not text.isdigit() or int(text) == 0 or int(text) % 32:
        raise argparse.ArgumentTypeError(f"expected a positive multiple of 32, not {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m tools.bench", description=__doc__)
    add = parser.add_argument
    add("--device", help="default: an NPU, else a GPU, else the CPU")
    add("--parts", nargs="+", choices=PARTS, help="default: all, but no traffic on an accelerator")
    add("--operators", nargs="+", choices=sorted(SUITES), default=[], metavar="NAME", help="only these operators")
    add("--models", nargs="+", choices=list(MODELS), default=[], help="only these training steps")
    add("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS, help="default: all that can run")
    add("--tokens", type=_tokens, help=f"default: each subject's own on a CPU, else {_ACCELERATOR_TOKENS}")
    add("--traffic-tokens", type=_tokens, default=64, help="tokens in the interpreter (default: %(default)s)")
    add("--timeout", type=float, default=180, help="seconds for one measurement (default: %(default)s)")
    add("--out", type=Path, default=Path("build/bench"), help="folder for the results (default: %(default)s)")
    return parser


def _peer_versions() -> dict[str, str]:
    versions = {}
    for name in ("liger-kernel", "fla-core", "transformers"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 1 if one of our own contenders has no figure."""
    parser = _parser()
    options = parser.parse_args(argv)
    try:
        environment = inspect_environment(options.device)
        options.out.mkdir(parents=True, exist_ok=True)
    except (ValueError, OSError) as error:
        parser.error(str(error))
    on_host = torch.device(environment.device).type == "cpu"
    settings = Settings(
        environment.device,
        options.parts or [part for part in PARTS if on_host or part != "traffic"],
        [*options.operators, *options.models] or [*sorted(SUITES), *MODELS],
        options.contenders,
        options.tokens or (None if on_host else _ACCELERATOR_TOKENS),
        options.traffic_tokens,
        options.timeout,
    )
    header = {"environment": asdict(environment), "peers": _peer_versions(), "settings": asdict(settings)}
    rows = []
    for row in run(settings):  # written as they come, so that a run that is cut short keeps what it has
        rows.append(row)
        (options.out / "bench.json").write_text(json.dumps({**header, "rows": list(map(asdict, rows))}) + "\n")
        (options.out / "bench.md").write_text(report.tables(rows))
    if not rows:
        parser.error(f"none of these contenders takes part in {' or '.join(settings.parts)} for these subjects here")
    print(report.tables(rows))
    if importlib.util.find_spec("matplotlib") is None:
        print("No plot: matplotlib is not installed.", file=sys.stderr)
    elif any(row.problem is None for row in rows):
        report.plot(rows, options.out / "bench.png")
    return int(any(row.problem is not None and row.contender not in _THEIRS for row in rows))


if __name__ == "__main__":
    sys.exit(main())

import argparse
import sys

from hp_ops._cli.build import build
from hp_ops._cli.check import check
from hp_ops._cli.doctor import doctor
from hp_ops._cli.environment import inspect_environment
from hp_ops._core.backends import names
from hp_ops._core.operator import OPERATORS
from hp_ops._core.text import one_line

_DTYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}


def _dtype(text: str) -> str:
    return next((name for name, short in _DTYPES.items() if text.lower() in (name, short)), text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="hp-ops", description="Inspect, test and build hp's fused operators.")
    commands = parser.add_subparsers(dest="command", required=True)
    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument("--device", help="such as npu:0, cuda or cpu (default: the accelerator, if there is one)")
    shared.add_argument("--json", action="store_true", help="print JSON, fit for a bug report")
    commands.add_parser("doctor", parents=[shared], help="what is installed, and which back end each operator gets")
    checks = commands.add_parser(
        "check", parents=[shared], help="run every operator and back end against the reference"
    )
    checks.add_argument(
        "--operator",
        action="append",
        default=[],
        choices=sorted(OPERATORS),
        metavar="NAME",
        help="only this one; may be repeated",
    )
    checks.add_argument(
        "--backend", action="append", default=[], choices=names(), help="only this one; may be repeated"
    )
    checks.add_argument(
        "--dtype", action="append", type=_dtype, choices=list(_DTYPES), help="default: bfloat16; may be repeated"
    )
    checks.add_argument("--all-cases", action="store_true", help="on a CPU too, where the interpreter makes it slow")
    commands.add_parser("build", help="compile the Ascend C kernels of backend ascendc_bundled with your CANN")
    return parser


def main(argv: list[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    if options.command == "build":
        return build()
    try:
        environment = inspect_environment(options.device)
    except ValueError as error:
        print(f"hp-ops: {one_line(str(error))}", file=sys.stderr)
        return 2
    if options.command == "doctor":
        return doctor(environment, options.json)
    return check(
        environment, options.operator, options.backend, options.dtype or ["bfloat16"], options.all_cases, options.json
    )

import argparse
import sys

from hp_ops._cli.build import build
from hp_ops._cli.check import check
from hp_ops._cli.doctor import doctor
from hp_ops._cli.environment import inspect_environment
from hp_ops._cli.tune import forget, tune
from hp_ops._core.backends import names
from hp_ops._core.operator import OPERATORS
from hp_ops._core.text import one_line

_DTYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}
_LEAST_TOKENS, _MOST_TOKENS = 128, 1 << 20  # With fewer, some operators' calls are empty, and their times are noise.


def _dtype(text: str) -> str:
    return next((name for name, short in _DTYPES.items() if text.lower() in (name, short)), text)


def _tokens(text: str) -> int:
    if not text.isdecimal() or not _LEAST_TOKENS <= int(text) <= _MOST_TOKENS:
        raise argparse.ArgumentTypeError(
            f"expected a whole number from {_LEAST_TOKENS} to {_MOST_TOKENS}, not {text!r}"
        )
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="hp-ops", description="Inspect, test, tune and build hp's fused operators.")
    commands = parser.add_subparsers(dest="command", required=True)
    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument("--device", help="such as npu:0, cuda or cpu (default: the accelerator, if there is one)")
    shared.add_argument("--json", action="store_true", help="print JSON, fit for a bug report")
    commands.add_parser("doctor", parents=[shared], help="what is installed, and which back end each operator gets")
    some = argparse.ArgumentParser(add_help=False, parents=[shared])
    some.add_argument(
        "--operator", action="append", default=[], choices=sorted(OPERATORS), metavar="NAME",
        help="only this one; may be repeated",
    )  # fmt: skip
    checks = commands.add_parser("check", parents=[some], help="run every operator and back end against the reference")
    checks.add_argument(
        "--backend", action="append", default=[], choices=names(), help="only this one; may be repeated"
    )
    checks.add_argument(
        "--dtype", action="append", type=_dtype, choices=list(_DTYPES), help="default: bfloat16; may be repeated"
    )
    checks.add_argument("--all-cases", action="store_true", help="on a CPU too, where the interpreter makes it slow")
    tunes = commands.add_parser("tune", parents=[some], help="time the back ends here, and have auto take the fastest")
    tunes.add_argument(
        "--also", action="append", default=[], choices=[name for name in names() if name != "eager"],
        help="let a back end compete that otherwise runs only when it is named; may be repeated",
    )  # fmt: skip
    tunes.add_argument("--dtype", type=_dtype, choices=list(_DTYPES), default="bfloat16", help="default: bfloat16")
    tunes.add_argument("--tokens", type=_tokens, metavar="N", help="in a call (default: 8192, or 1024 on a CPU)")
    tunes.add_argument("--reset", action="store_true", help="forget what was stored for this device")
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
    if options.command == "tune":
        try:
            if options.reset:
                return forget(environment, options.operator, options.json)
            return tune(environment, options.operator, options.also, options.dtype, options.tokens, options.json)
        except OSError as error:
            print(f"hp-ops: cannot store the tuning: {one_line(str(error))}", file=sys.stderr)
            return 2
    return check(
        environment, options.operator, options.backend, options.dtype or ["bfloat16"], options.all_cases, options.json
    )

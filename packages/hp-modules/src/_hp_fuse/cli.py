"""`hp-fuse COMMAND...` becomes the command, which so gets its signals and gives its exit status."""

import argparse
import json
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

_SITE = str(Path(__file__).absolute().with_name("site"))
_NOT_EXECUTABLE, _NOT_FOUND = 126, 127  # A shell's exit statuses.


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """A plan's text may be part of the message, and must not steer the terminal."""
        super().error("".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in message))


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="hp-fuse",
        usage="%(prog)s [--backend TEXT] [--plan FILE] [--skip NAME]... [--activation-budget SIZE] COMMAND...",
        description="Run a command so that every model that Transformers loads in it, or in its children, is fused.",
        epilog="Example: hp-fuse llamafactory-cli train job.yaml",
    )
    add = parser.add_argument
    add("--backend", default="auto", metavar="TEXT", help="such as triton, or ascendc,rms_norm=torch (default: auto)")
    add("--plan", metavar="FILE", help="replace only what this plan names")
    add("--allow-import", action="append", default=[], metavar="MODULE", help="a module that the plan may import")
    add("--skip", action="append", default=[], metavar="NAME", help="a factory or a pattern of modules to leave alone")
    add(
        "--activation-budget",
        metavar="SIZE",
        help="where checkpointing is on, how much the peak may rise so that less is recomputed: such as 20GiB, or auto",
    )
    add("command", nargs=argparse.REMAINDER, metavar="COMMAND", help="a program and its arguments")
    return parser


def _options(arguments: argparse.Namespace) -> dict[str, Any]:
    """What the command's Pythons are told. A mistake raises ValueError here, since they would only train unfused."""
    for source, text in (
        ("--backend", arguments.backend),
        ("HP_OPS_BACKEND", os.environ.get("HP_OPS_BACKEND", "").strip() or "auto"),
    ):
        if text != "auto":
            from hp_ops.backends import check_backend_text

            try:
                check_backend_text(text)
            except ValueError as error:
                raise ValueError(f"{source}: {error}") from error
    if not all(name.strip() for name in arguments.skip):
        raise ValueError("--skip takes a factory's name or a pattern of modules, not an empty text")
    options = {"backend": arguments.backend, "skip": arguments.skip}
    if arguments.activation_budget is not None:
        _check_budget(arguments.activation_budget)
        options["activation_budget"] = arguments.activation_budget
    if arguments.plan is None:
        if arguments.allow_import:
            raise ValueError("--allow-import is for the factories of a --plan")
        return options
    path = os.path.realpath(os.path.expanduser(arguments.plan))
    _check_plan(arguments.plan, path, arguments.allow_import)
    return options | {"plan": path, "allow_imports": arguments.allow_import}


def _check_budget(text: str) -> None:
    from hp_modules._budget.limit import parse_limit

    try:
        parse_limit(text)
    except ValueError as error:
        raise ValueError(str(error).replace("activation_budget", "--activation-budget", 1)) from error


def _check_plan(name: str, path: str, allowed: list[str]) -> None:
    if not os.path.isfile(path):  # A pipe would not do, because every process of the command reads the plan.
        raise ValueError(f"--plan: {name!r} is not a file")
    import hp_modules

    try:
        plan = hp_modules.load_plan(path, allow_imports=allowed)
    except hp_modules.ImportNotAllowed as error:
        raise ValueError(
            f"{name} would import {error.module}: if you trust it, add --allow-import {error.module}"
        ) from error
    except OSError as error:
        raise ValueError(f"--plan: cannot read {name!r}: {error.strerror}") from error
    if not plan.rules:
        raise ValueError("; ".join([f"--plan: {name!r} replaces no module", *plan.notes]))


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments = parser.parse_args(argv)
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command or not command[0]:
        parser.error("give the command to run")
    environment = dict(os.environ)  # Importing torch for the checks may set variables of its own.
    try:
        environment["HP_FUSE_OPTIONS"] = json.dumps(_options(arguments))
    except ValueError as error:
        parser.error(str(error))

    inherited = os.environ["PYTHONPATH"].split(os.pathsep) if os.environ.get("PYTHONPATH") else []
    path = os.pathsep.join([_SITE, *(entry for entry in inherited if entry != _SITE)])
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):  # The command would inherit that.
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, {**environment, "PYTHONPATH": path})
    except OSError as error:
        advice = "; for a script, put python before it" if command[0].endswith(".py") else ""
        print(f"hp-fuse: cannot run {command[0]!r}: {error.strerror}{advice}", file=sys.stderr)
        return _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE

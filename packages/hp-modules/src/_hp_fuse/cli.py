"""`hp-fuse COMMAND...` becomes the command, which so gets its signals and gives its exit status."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

_SITE = str(Path(__file__).absolute().with_name("site"))
_NOT_EXECUTABLE, _NOT_FOUND = 126, 127  # A shell's exit statuses.


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="hp-fuse",
        usage="%(prog)s [--backend NAME] COMMAND...",
        description="Run a command so that every model that Transformers loads in it, or in its children, is fused.",
        epilog="Example: hp-fuse llamafactory-cli train job.yaml",
    )
    parser.add_argument("--backend", default="auto", metavar="NAME", help="the operators' back end (default: auto)")
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND", help="a program and its arguments")
    arguments = parser.parse_args(argv)
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command or not command[0]:
        parser.error("give the command to run")
    if arguments.backend != "auto":
        from hp_ops.backends import check_backend_name

        try:
            check_backend_name(arguments.backend)
        except ValueError as error:
            parser.error(str(error))

    inherited = os.environ["PYTHONPATH"].split(os.pathsep) if os.environ.get("PYTHONPATH") else []
    path = os.pathsep.join([_SITE, *(entry for entry in inherited if entry != _SITE)])
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):  # The command would inherit that.
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, {**os.environ, "PYTHONPATH": path, "HP_FUSE_BACKEND": arguments.backend})
    except OSError as error:
        advice = "; for a script, put python before it" if command[0].endswith(".py") else ""
        print(f"hp-fuse: cannot run {command[0]!r}: {error.strerror}{advice}", file=sys.stderr)
        return _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE

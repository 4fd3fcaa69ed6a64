"""The `hp-census` command."""

import argparse
import contextlib
import gc
import importlib.metadata
import io
import json
import logging
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

from hp_census._census import OPTIONS, census
from hp_census._errors import CensusError
from hp_census._inputs.options import flag_of
from hp_census._reading import IMPORTING
from hp_census._report import page_file
from hp_census._report.wording import printable

_QUIET_SECONDS = 15  # When standard error is not a terminal, progress is printed at most this often.
_SECTIONS = (
    "source",
    "model",
    "device",
    "precision",
    "training",
    "objective",
    "parallelism",
    "details of FSDP",
    "answer",
)
_EXAMPLES = """examples:
  hp-census HuggingFaceTB/SmolLM2-135M-Instruct --seq-len 1k --compare
  hp-census qwen3_moe --fsdp 8 --recompute full --fit seq-len
  hp-census deepseek_v3 --precision master --world-size 1024 --fsdp 128 --ep 64 --pp 8
  hp-census qwen3_moe --precision master --world-size 16 --global-batch 64 --search
  hp-census qwen3 --world-size 8 --search --trainer llamafactory --write job.yaml
  hp-census train.yaml --device 910b4 --html census.html

The exit status is 0 when the job was priced, whether or not it fits; else 2."""


class _Parser(argparse.ArgumentParser):
    """Reports a mistake in one line, without the usage text."""

    def error(self, message: str) -> NoReturn:
        raise CensusError(f"{message} (see --help)")

    def print_help(self, file: Any = None) -> None:
        """argparse's own hides a closed pipe from `main`, once the text is longer than the stream's buffer."""
        print(self.format_help(), end="", file=file)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="hp-census",
        usage="%(prog)s MODEL [options]",
        description="The memory and the modelled time of a training step, found without weights or a device.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("model", metavar="MODEL", help="a Hub id, folder, config.json, model type, or a trainer's YAML or script")
    add("--version", action="version", version=f"%(prog)s {_version()}")

    sections = {title: parser.add_argument_group(title) for title in _SECTIONS}
    for name, option in OPTIONS.items():
        metavar: dict[str, Any] = {"metavar": option.kind.metavar} if option.kind.metavar else {}
        help_text = option.help.replace("%", "%%")
        sections[option.section].add_argument(flag_of(name), action=option.kind.action, help=help_text, **metavar)
    add = sections["answer"].add_argument
    add("--json", action="store_true", help="print JSON instead of tables")
    add("--html", metavar="FILE", help="also write a page with the memory timeline")
    return parser


def _version() -> str:
    try:
        return importlib.metadata.version("hp-census")
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        try:
            _run(_parser().parse_args(arguments))
        finally:
            sys.stdout.flush()
    except CensusError as error:
        print(f"hp-census: {printable(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # The reader has left, as `head` does. Python's last flush would fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0


def _run(arguments: argparse.Namespace) -> None:
    options = vars(arguments)
    as_json, page = options.pop("json"), options.pop("html")
    options["set"] = dict(map(_assignment, options["set"] or ()))
    if page is not None:
        page = page_file.checked(page)
        job = options["write"] and Path(os.path.expanduser(options["write"]))
        if job and os.path.realpath(page) == os.path.realpath(job):
            raise CensusError("--html and --write name the same file")
        if job and page.name.startswith(f"{job.stem}.") and page.suffix in (".json", ".yaml", ".py"):
            raise CensusError(f"--html: {page} is named as a launcher file of --write, so end it in .html")
    with _progress() as progress, _libraries_silenced(), _no_full_collections():
        report = census(**options, progress=progress)
    if page is not None:
        page_file.write(page, report.to_html())
    if as_json:
        print(json.dumps(report.to_dict(), indent=2))
    else:
        from rich.console import Console

        from hp_census._report.terminal import print_report

        console = Console(highlight=False)
        with console.capture() as tables:  # If rich wrote to a closed pipe itself, it would exit with status 1.
            print_report(report, console)
        print(tables.get(), end="")


def _assignment(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not key.strip() or not equals:
        raise CensusError(f"--set takes KEY=VALUE, as in num_hidden_layers=4, not {text!r}")
    return key, value


@contextlib.contextmanager
def _progress() -> Iterator[Callable[[str], None]]:
    """Yields a function that shows a stage: beside a spinner in a terminal, or else as an occasional line."""
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.text import Text

        with Console(stderr=True).status("") as status:
            yield lambda stage: status.update(Text(stage))
        return
    last: float | None = None

    def log(stage: str) -> None:
        nonlocal last
        if stage is IMPORTING:  # A slow import must not put a line of progress before a one-line error.
            last = None
        elif last is None:
            last = time.monotonic()
        elif time.monotonic() - last > _QUIET_SECONDS:
            last = time.monotonic()
            print(f"hp-census: {stage}", file=sys.stderr, flush=True)

    yield log


@contextlib.contextmanager
def _libraries_silenced() -> Iterator[None]:
    """Keep all other libraries' output out of the command's. A print in a model's own code would break the JSON."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)


@contextlib.contextmanager
def _no_full_collections() -> Iterator[None]:
    """Keep Python from searching all of torch's and Transformers' objects for garbage, again and again as they load."""
    thresholds = gc.get_threshold()
    gc.set_threshold(*thresholds[:2], 1 << 30)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)

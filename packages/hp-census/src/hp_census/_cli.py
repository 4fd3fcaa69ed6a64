"""The `hp-census` command."""

import argparse
import contextlib
import importlib.metadata
import io
import json
import logging
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import NoReturn

from hp_census._census import IMPORTING, census
from hp_census._errors import CensusError
from hp_census._inputs import job
from hp_census._inputs.devices import DEVICES
from hp_census._report import page_file
from hp_census._report.wording import printable

_QUIET_SECONDS = 15  # When standard error is not a terminal, progress is printed at most this often.
_Switch = argparse.BooleanOptionalAction
_EXAMPLES = """examples:
  hp-census HuggingFaceTB/SmolLM2-135M-Instruct --seq-len 1k --compare
  hp-census qwen3_moe --fsdp 8 --recompute full --fit seq-len
  hp-census deepseek_v3 --precision master --world-size 1024 --fsdp 128 --ep 64 --pp 8
  hp-census qwen3_moe --precision master --world-size 16 --global-batch 64 --search
  hp-census train.yaml --device 910b4 --html census.html

The exit status is 0 when the job was priced, whether or not it fits; else 2."""


class _Parser(argparse.ArgumentParser):
    """Reports a mistake in one line, without the usage text."""

    def error(self, message: str) -> NoReturn:
        raise CensusError(f"{message} (see --help)")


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
    add("model", metavar="MODEL", help="a Hub id, folder, config.json, model type, or a trainer's YAML")
    add("--version", action="version", version=f"%(prog)s {_version()}")

    add = parser.add_argument_group("model").add_argument
    add("--seq-len", metavar="N", help="tokens in a sequence, as 32768 or 32k (default 4096)")
    add("--batch-size", metavar="N", help="sequences on one rank at once (default 1)")
    add("--dtype", help=_choices(job.DTYPES))
    add("--set", metavar="KEY=VALUE", action="append", default=[], help="change the config; may be repeated")
    add("--plan", help="fused (default), none, or a file with plan_overrides")
    add("--backend", help=_choices(job.BACKENDS))
    add("--config", metavar="MODEL", help="the model to price in place of the one that a job's file names")
    add("--vision", action=_Switch, help="train a multimodal model's encoders too")
    add("--freeze", metavar="PARTS", help=f"of a multimodal model, do not train: {', '.join(job.PARTS)}")
    add("--images", metavar="N", help="images in each sequence (default 0)")
    add("--image-pixels", metavar="N", help="pixels in an image (default 262144, which is 512 x 512)")
    add("--dense-mask", action=_Switch, help="the batch brings a mask of every token by every token")
    add("--trust-remote-code", action="store_true", help="run the code that the config's auto_map names")

    add = parser.add_argument_group("device").add_argument
    add("--device", help=_choices(list(DEVICES)))
    add("--memory", metavar="SIZE", help="the memory for tensors, as 58GiB (default: what a job can use of the chip's)")
    add("--node-size", metavar="N", help="devices that the fast links join (default: the chip's usual server)")
    add("--speed", metavar="KEY=VALUE", action="append", help="change a figure of the chip, as network_gbps=50")
    add("--measured-step", metavar="SECONDS", help="scale all times so that the job as given takes this long")
    add("--cann", metavar="VERSION", help="the CANN release (default: installed, else 9.0.0)")

    add = parser.add_argument_group("training").add_argument
    add("--precision", help="pure (default): all in --dtype; mixed: fp32 weights; master: an fp32 main copy")
    add("--global-batch", metavar="N", help="sequences in a step, on all ranks; more than one pass accumulates")
    add("--recompute", metavar="MODE", help=_choices(job.RECOMPUTE))
    add("--recompute-layers", metavar="N", help="only the first N layers, or a list such as 0,2,8-11")
    add("--optimizer", metavar="NAME", help=_choices(job.OPTIMIZERS))
    add("--optimizer-kernel", metavar="KIND", help=_choices(job.OPTIMIZER_KERNELS))
    add("--momentum", action=_Switch, help="SGD with momentum")
    add("--amsgrad", action=_Switch, help="AdamW with a third moment")
    add("--loss-chunk", metavar="N", help="build the logits of N positions at a time")
    add("--offload", metavar="WHAT", action="append", help=f"keep on the host: {', '.join(job.OFFLOADS)}")
    add("--lora", metavar="RANK", help="freeze the model, and train adapters on its linear layers")
    add("--lora-targets", metavar="LIST", help="adapt only these, such as q_proj,v_proj")
    add("--lora-dropout", metavar="P", help="dropout before each adapter (default 0)")
    add("--fp32-frozen", action=_Switch, help="--precision mixed keeps frozen weights in fp32 too (default: on)")
    add("--dpo", action=_Switch, help="each sample is a pair, and a frozen reference model scores it too")

    add = parser.add_argument_group("parallelism").add_argument
    add("--world-size", metavar="N", help="all ranks (default: the fewest that the degrees need)")
    add("--fsdp", metavar="N", help="shard over N ranks with FSDP2; the ranks left over replicate")
    add("--zero", metavar="STAGE", help="shard over all ranks with DeepSpeed's ZeRO: 1, 2 or 3")
    add("--deepspeed", metavar="FILE", help="read ZeRO's settings from this JSON")
    add("--accelerate", metavar="FILE", help="read the ranks and their sharding from this accelerate config")
    add("--tp", metavar="N", help="split the weights over N ranks with tensor parallelism")
    add("--ep", metavar="N", help="split the experts over N ranks")
    add("--cp", metavar="N", help="split each sequence over N ranks")
    add("--pp", metavar="N", help="split the layers over N pipeline stages")

    add = parser.add_argument_group("details of parallelism").add_argument
    add("--fsdp-units", metavar="LIST", help="units beside the layers: embedding, head, classes or names")
    add("--reshard-after-forward", action=_Switch, help="free a layer's gathered weights (default: on)")
    add("--reshard-after-backward", action=_Switch, help="free them between micro-batches (default: on without --pp)")
    add("--grad-sync", metavar="WHEN", help="reduce after every micro-batch (default), or the last (default with --pp)")
    add("--prefetch", metavar="N", help="units that FSDP gathers ahead (default 1)")
    add("--comm-fusion", action=_Switch, help="one collective for a unit, not for each weight (default: on)")
    add("--reduce-dtype", metavar="DTYPE", help="of FSDP's reduction (default: that of the gradients)")
    add("--sequence-parallel", action=_Switch, help="split the tokens between TP's blocks")
    add("--loss-parallel", action=_Switch, help="leave the logits split over TP's ranks")
    add("--expert-fsdp", metavar="N", help="shard a rank's experts over N ranks (default: what --ep leaves of FSDP)")
    add("--ep-imbalance", metavar="X", help="the rank's experts get X times their share of tokens (default 1)")
    add("--cp-scheme", metavar="NAME", help=_choices(job.CP_SCHEMES))
    add("--ulysses-degree", metavar="N", help="Ulysses within N ranks, and gathered K and V across the rest")
    add("--pp-schedule", metavar="NAME", help=_choices(job.PP_SCHEDULES))
    add("--pp-split", metavar="LIST", help="the first layer of each stage after the first (default: even)")
    add("--pp-chunks", metavar="N", help="stages on each rank of an interleaved pipeline (default 2)")
    add("--pp-buffers", metavar="KIND", help="receive buffers for all micro-batches (default), or those in-flight")

    add = parser.add_argument_group("answer").add_argument
    add("--compare", action="store_true", help="show the stock model beside the plan")
    add("--fit", metavar="WHAT", help="find the longest seq-len, the largest batch-size or the fewest devices")
    add("--search", action="store_true", help="find the fastest layouts that fit on --world-size ranks")
    add("--remedy", action=_Switch, default=True, help="find the cheapest change for a job that does not fit")
    add("--json", action="store_true", help="print JSON instead of tables")
    add("--html", metavar="FILE", help="also write a page with the memory timeline")
    return parser


def _choices(names: Sequence[str]) -> str:
    return f"{names[0]} (default), {', '.join(names[1:])}"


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
    options["set"] = dict(map(_assignment, options["set"]))
    if page is not None:
        page = page_file.checked(page)
    with _progress() as progress, _libraries_silenced():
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

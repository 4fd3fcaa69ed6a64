"""`hp-modules check MODEL`. The status is 0 if the model is ok, 1 if it is not, and 2 if it could not be checked."""

import argparse
import contextlib
import importlib
import importlib.util
import json
import os
import sys
from collections.abc import Iterator, Sequence

import torch

from hp_modules._check.inputs import ROWS, default_length, find_tokenizer, longest_row, text_batch
from hp_modules._check.result import CheckResult
from hp_modules._check.run import auto_setting, check
from hp_modules._cli.loading import load_model
from hp_modules._core.backend_text import entries
from hp_modules._fuse import apply_plan, fuse
from hp_modules._plans.load import load_plan
from hp_modules._report import printable
from hp_ops.backends import check_backend_text

_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="hp-modules", description="Test fusing on your own model and device.")
    commands = parser.add_subparsers(dest="command", required=True)
    add = commands.add_parser("check", help="compare one training step, stock against fused").add_argument
    add("model", metavar="MODEL", help="a folder or a Hub id")
    add("--backend", default="auto", metavar="TEXT", help="such as triton, or ascendc,rms_norm=torch (default: auto)")
    add("--layers", type=int, metavar="N", help="load only the first N layers")
    add("--seq-len", type=int, metavar="N", help=f"tokens in each of the {ROWS} rows (default: 512, or 64 on a CPU)")
    add("--dtype", type=str.lower, choices=[*_DTYPES.values(), *_DTYPES], default="bfloat16", help="default: bfloat16")
    add("--device", help="such as npu:0, cuda or cpu (default: the accelerator, if there is one)")
    add("--plan", metavar="FILE", help="replace only what this plan names")
    add("--skip", action="append", default=[], metavar="NAME", help="a factory or a pattern of modules to leave alone")
    add("--trust-remote-code", action="store_true", help="run the model's own code")
    add("--json", action="store_true", help="print JSON, and nothing else, to standard output")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    try:
        with _stdout_to_stderr():
            title, result = _check(options)
    except Exception as error:  # Status 1 must mean a mismatch, and a fault of the fused step is never raised.
        print(printable([f"hp-modules: {_one_line(error)}"]), file=sys.stderr)
        return 2
    if options.json:
        print(json.dumps({**title, **result.to_dict()}, indent=2, allow_nan=False))
    else:
        heading = "{model}: {layers} layers, {dtype}, {rows} x {seq_len} tokens, on {device}".format(**title)
        print(printable([heading]), result, sep="\n")
    return 0 if result.ok else 1


def _check(options: argparse.Namespace) -> tuple[dict[str, object], CheckResult]:
    options.dtype = _DTYPES.get(options.dtype, options.dtype)
    check_backend_text(options.backend)
    named = {*entries(options.backend).values(), *entries(auto_setting()).values()}
    for flag, value, least in (("--layers", options.layers, 1), ("--seq-len", options.seq_len, 2)):
        if value is not None and value < least:
            raise ValueError(f"{flag} must be at least {least}, not {value}")
    plan = None if options.plan is None else load_plan(options.plan)
    for rule in plan.rules if plan else ():
        named |= {*entries(rule.options.get("backend") or "auto").values()}
    device = _device(options.device)
    is_interpreted = device.type == "cpu" and "triton" in named
    if is_interpreted:  # Triton reads this as it is imported, which Transformers may do.
        os.environ.setdefault("TRITON_INTERPRET", "1")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler, which measures a CPU's peak, would log each start.
    model = load_model(options.model, options.layers, getattr(torch, options.dtype), options.trust_remote_code).to(
        device
    )
    length = options.seq_len or min(default_length(device), longest_row(model) or sys.maxsize)
    tokenizer = find_tokenizer(model, download=True, trust_remote_code=options.trust_remote_code)
    if plan is None:
        report = fuse(model, options.backend, skip=options.skip, quiet=True)
    else:
        report = apply_plan(model, plan, backend=options.backend, skip=options.skip, quiet=True)
    result = check(model, text_batch(model, length, tokenizer))
    result.notes += [f"left alone: {reason}" for reason in dict.fromkeys(report.skipped.values())]
    result.notes += dict.fromkeys(report.partly.values())
    result.notes += [note for note in report.notes if note.startswith("skip ")]
    if result.blame and plan and any(rule.options.get("backend") for rule in plan.rules):
        result.notes.append("an entry of the plan that names a back end comes before the switch, so change it there")
    if is_interpreted:
        result.notes.append("Triton ran in its interpreter, so the fused step's time says nothing of a device's")
    layers = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    title = {"model": options.model, "layers": layers, "dtype": options.dtype, "rows": ROWS, "seq_len": length}
    return title | {"device": str(device)}, result


def _device(name: str | None) -> torch.device:
    if name != "cpu" and importlib.util.find_spec("torch_npu") is not None:
        try:
            importlib.import_module("torch_npu")  # This is what gives torch the device.
        except (ImportError, OSError, RuntimeError) as error:
            advice = "source CANN's set_env.sh, or pass --device cpu"
            raise ValueError(f"torch_npu could not be imported ({_one_line(error)}): {advice}") from error
    if name is None:
        name = next(
            (kind for kind in ("npu", "cuda") if hasattr(torch, kind) and getattr(torch, kind).is_available()), "cpu"
        )
    try:
        device = torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"device {name!r} cannot be used: {_one_line(error)}") from error
    if device.type in ("npu", "cuda"):  # Triton launches on the current device.
        torch.get_device_module(device).set_device(device)
    return device


def _one_line(error: Exception) -> str:
    text = " ".join(str(error).split())[:600]
    if isinstance(error, torch.OutOfMemoryError):
        return f"the stock step does not fit, so lower --layers or --seq-len: {text}"
    return text if isinstance(error, (ValueError, OSError)) else f"{type(error).__name__}: {text}"


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Vendors' libraries and compilers write to the file descriptor itself."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)

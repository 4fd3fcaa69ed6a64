"""python -m tools.bench.host_time: what a call costs the host, beside Liger, with every kernel launch skipped."""

import argparse
import contextlib
import importlib
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import hp_ops
from hp_ops._core import operator, simulation
from hp_ops._core.chips import CHIPS
from hp_ops._self_check import trial, verdicts
from hp_ops._self_check.cache import Verdict
from tools.bench import idle_torch_npu

# The chip on which `auto` takes each of our paths.
PATHS = {"triton": "cuda", "vendor": "910b3"}
_TOKENS, _WIDTH, _HEADS, _KEY_HEADS, _HEAD_SIZE = 16, 64, 4, 2, 16
_LAYERS = 36

Call = Callable[[], object]


@contextlib.contextmanager
def launches_skipped(verdict_folder: str | None = None) -> Iterator[None]:
    """Replace the launch itself, for every Triton kernel alike. All the Python code before it still runs.

    A skipped kernel would fail its self-check, so each passes untried, and the verdicts stay out of the user's cache.
    """
    interface = importlib.import_module("triton.runtime.jit").KernelInterface
    with (
        tempfile.TemporaryDirectory() as scratch,
        mock.patch.dict(os.environ, HP_OPS_CHECK_CACHE=verdict_folder or scratch),
        mock.patch.object(trial, "run_trial", lambda *_: Verdict(None)),
        mock.patch.object(verdicts, "_faults", {}),
        mock.patch.object(interface, "__getitem__", lambda kernel, grid: lambda *args, **kwargs: None),
        mock.patch.object(operator, "_triton_device_refusal", lambda device_type: None),
        mock.patch.object(operator, "require_triton", lambda device_type: None),
    ):
        yield


@contextlib.contextmanager
def on_path(contender: str) -> Iterator[None]:
    """Make the CPU pass for a path's chip. A simulation would not do, because no choice is remembered under one."""
    if contender not in PATHS:
        yield
        return
    chip = CHIPS[PATHS[contender]]
    with (
        mock.patch.object(operator, "detect_chip", lambda device: chip),
        mock.patch.object(simulation, "detect_chip", lambda device: chip),
        contextlib.ExitStack() as stack,
    ):
        sys.modules["torch_npu"] = idle_torch_npu
        stack.callback(sys.modules.pop, "torch_npu")
        for each in operator.OPERATORS.values():
            stack.enter_context(mock.patch.object(each, "_resolved", {}))
        yield


def _leaf(*shape: int) -> Tensor:
    return torch.zeros(shape, requires_grad=True)


def _with_backward(function: Callable[..., Any], *leaves: Tensor) -> Call:
    """The incoming gradients are laid out as the inputs are, which is how a model sends them."""
    gradients = [torch.zeros_like(leaf) for leaf in leaves]

    def call() -> object:
        result = function(*leaves)
        outputs = result if isinstance(result, tuple) else (result,)
        return torch.autograd.grad(outputs, leaves, gradients[: len(outputs)])

    return call


def _liger() -> Any:
    return importlib.import_module("liger_kernel.transformers.functional")


def _norm(contender: str) -> Call:
    function = _liger().liger_rms_norm if contender == "liger" else hp_ops.rms_norm
    return _with_backward(lambda x, weight: function(x, weight, 1e-6), _leaf(1, _TOKENS, _WIDTH), _leaf(_WIDTH))


def _swiglu(contender: str) -> Call:
    function = _liger().liger_swiglu if contender == "liger" else hp_ops.silu_mul
    return _with_backward(function, _leaf(1, _TOKENS, _WIDTH), _leaf(1, _TOKENS, _WIDTH))


def _rope(contender: str) -> Call:
    function = _liger().liger_rope if contender == "liger" else hp_ops.rotary_mul_qk
    table = torch.zeros(1, _TOKENS, _HEAD_SIZE) if contender == "liger" else torch.zeros(1, 1, _TOKENS, _HEAD_SIZE)
    heads = [_leaf(1, _TOKENS, count, _HEAD_SIZE).transpose(1, 2) for count in (_HEADS, _KEY_HEADS)]
    return _with_backward(lambda query, key: function(query, key, table, table), *heads)


def training_step(contender: str, **sizes: int) -> Call:
    """A toy Qwen3's, unless `sizes` replace those of its config."""
    import transformers

    toy = {
        "num_hidden_layers": _LAYERS, "hidden_size": _WIDTH, "intermediate_size": 2 * _WIDTH, "vocab_size": 128,
        "num_attention_heads": _HEADS, "num_key_value_heads": _KEY_HEADS, "head_dim": _HEAD_SIZE,
    }  # fmt: skip
    config = transformers.AutoConfig.for_model("qwen3", **{**toy, **sizes})
    model = transformers.AutoModelForCausalLM.from_config(config).train()
    if contender != "stock":
        importlib.import_module("hp_modules").fuse(model, quiet=True)
    tokens, parameters = torch.zeros(1, _TOKENS, dtype=torch.int64), list(model.parameters())
    return lambda: torch.autograd.grad(model(input_ids=tokens, labels=tokens, use_cache=False).loss, parameters)


# Each subject's builder, the contender that it is compared with, and the calls in one turn.
SUBJECTS: dict[str, tuple[Callable[[str], Call], str, int]] = {
    "norm": (_norm, "liger", 100),
    "swiglu": (_swiglu, "liger", 100),
    "rope": (_rope, "liger", 100),
    "step": (training_step, "stock", 1),
}


def _turn(contender: str, call: Call, count: int) -> float:
    """Microseconds of this thread's CPU time for each call. On a CPU, autograd runs the backward in this thread too."""
    with on_path(contender):
        call()
        start = time.thread_time()
        for _ in range(count):
            call()
        return (time.thread_time() - start) / count * 1e6


def measure(subject: str, rounds: int) -> dict[str, tuple[float, float]]:
    """Each contender's median time, and the median of its ratio to the baseline's time in the same round."""
    build, baseline, count = SUBJECTS[subject]
    calls = {contender: build(contender) for contender in (baseline, *PATHS)}
    with launches_skipped():
        times = [{contender: _turn(contender, call, count) for contender, call in calls.items()} for _ in range(rounds)]
    return {
        contender: (
            statistics.median(turns[contender] for turns in times),
            statistics.median(turns[contender] / turns[baseline] for turns in times),
        )
        for contender in calls
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.bench.host_time", description=__doc__)
    parser.add_argument("--subjects", nargs="+", choices=list(SUBJECTS), default=list(SUBJECTS))
    parser.add_argument("--rounds", type=int, default=31, help="turns for each contender (default: %(default)s)")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    torch.set_num_threads(1)
    # A skipped kernel leaves its output unfilled, and denormals there would slow the products.
    torch.set_flush_denormal(True)
    print("| Subject | Baseline | µs | Triton path | Vendor path |\n|---|---|---|---|---|")
    for subject in options.subjects:
        results, baseline = measure(subject, options.rounds), SUBJECTS[subject][1]
        ratios = " | ".join(f"{results[path][1]:.2f}" for path in PATHS)
        print(f"| {subject} | {baseline} | {results[baseline][0]:.0f} | {ratios} |", flush=True)


if __name__ == "__main__":
    main()

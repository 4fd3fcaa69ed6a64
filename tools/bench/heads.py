"""python -m tools.bench.heads: post-training heads. Our peak beside Liger's, and our modelled time beside TRL's."""

import argparse
import functools
import importlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

import hp_ops
from hp_ops._conformance.cases import Draw
from hp_ops._conformance.compare import with_leaves
from tools.bench import dry_runs
from tools.bench.objectives import OBJECTIVES, batch, loss_and_peak
from tools.bench.report import number
from tools.bench.roofline import ROOFLINES

_QWEN3_8B = (151_936, 4096)
_TOKENS = 8192


def peak_table(sizes: Sequence[int], compiled: bool) -> Iterator[str]:
    inputs = batch(Draw(torch.bfloat16), *sizes)
    yield from ("| | Liger, MiB | ours, MiB | ours over Liger | Liger's loss | ours |", "|---|--:|--:|--:|--:|--:|")
    for name, objective in OBJECTIVES.items():
        liger = functools.partial(objective.liger, compiled=compiled)
        if compiled:  # Compiling allocates too.
            loss_and_peak(liger, inputs)
        (their_loss, theirs), (our_loss, ours) = (loss_and_peak(each, inputs) for each in (liger, objective.ours))
        figures = (theirs / 2**20, ours / 2**20, ours / theirs, their_loss, our_loss)
        yield f"| {name} | {' | '.join(map(number, figures))} |"


def _trl_head(hidden: Tensor, weight: Tensor, labels: Tensor) -> Any:
    """As TRL's trainers call it."""
    utils = importlib.import_module("trl.trainer.utils")
    function, size = utils._ChunkedLogProbFunction, utils._CHUNKED_LOGPROB_CHUNK_SIZE
    return function.apply(hidden, weight, None, labels, 1.0, size, None, 1.0, ("entropy",))[:2]


def _modelled_ms(head: Callable[..., Any], results: int, frozen: Sequence[str]) -> float:
    """The first `results` of the log-probabilities and the entropy get a gradient."""
    draw = dry_runs.Unfilled()
    labels = draw.integers(0, _QWEN3_8B[0], _TOKENS)
    arguments = with_leaves(
        {"hidden": draw(_TOKENS, _QWEN3_8B[1]), "weight": draw(*_QWEN3_8B), "labels": labels}, frozen
    )
    costs = dry_runs.call_costs(lambda **leaves: head(**leaves)[:results], arguments, "910b3")
    return 1000 * ROOFLINES["910b3"].seconds(costs, overheads=True)


def time_table() -> Iterator[str]:
    ours = functools.partial(hp_ops.linear_log_probs, return_entropy=True)
    heads = (_trl_head, ours, functools.partial(ours, backend="torch"))
    yield from ("| Modelled ms | TRL | ours | ours over TRL | ours on `torch` |", "|---|--:|--:|--:|--:|")
    rows = {"entropy logged": (1, ()), "entropy in the loss": (2, ()), "entropy logged, frozen head": (1, ("weight",))}
    for name, (results, frozen) in rows.items():
        theirs, fused, on_torch = (_modelled_ms(head, results, frozen) for head in heads)
        yield f"| {name} | {' | '.join(map(number, (theirs, fused, fused / theirs, on_torch)))} |"


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.bench.heads", description=__doc__)
    parser.add_argument("table", choices=("peaks", "times"), help="peaks needs liger-kernel, and times needs trl")
    parser.add_argument(
        "--sizes", nargs=4, type=int, default=(4, 256, 576, 49_152),
        metavar=("SEQUENCES", "LENGTH", "WIDTH", "CLASSES"),
        help="for peaks; default: 4 sequences of 256 tokens on SmolLM2-135M's head",
    )  # fmt: skip
    parser.add_argument("--compiled", action="store_true", help="for peaks: let Liger use torch.compile")
    options = parser.parse_args(argv)
    for line in peak_table(options.sizes, options.compiled) if options.table == "peaks" else time_table():
        print(line, flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())

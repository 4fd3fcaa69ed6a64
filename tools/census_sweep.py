"""Takes a census of every causal language model type of the installed Transformers, from its default config.

python -m tools.census_sweep [TYPE ...] [--seq-len 128] [--device 910b3] [--plan none] [--seconds 120]

Fails if fewer than 90% of the types that Transformers can build get a census.
"""

import argparse
import collections
import gc
import importlib
import logging
import multiprocessing
import resource
import sys
import time
import warnings
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any

from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import hp_census
from hp_census._errors import BuildError

REQUIRED_SHARE = 0.9


def _price(model_type: str, options: dict[str, Any], seconds: int, parent: Connection) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
    logging.disable(logging.ERROR)
    warnings.simplefilter("ignore")
    try:
        report = hp_census.census(model_type, remedy=False, **options)
        parent.send(("priced", f"peak {report.peak_bytes / 2**30:.2f} GiB, {time.process_time():.1f} CPU seconds"))
    except hp_census.CensusError as error:
        parent.send(("unbuilt" if isinstance(error, BuildError) else "refused", str(error)))


def price_apart(model_type: str, options: dict[str, Any], seconds: int) -> tuple[str, str]:
    """The outcome and its detail. A process for each type limits its time and contains a crash."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_price, args=(model_type, options, seconds, sender))
    child.start()
    sender.close()
    try:
        outcome: tuple[str, str] = receiver.recv()
    except EOFError:
        outcome = "failed", f"it crashed, or took more than {seconds} CPU seconds"
    child.join()
    return outcome


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("types", nargs="*", default=sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    parser.add_argument("--seq-len", default="128")
    parser.add_argument("--device", default="910b3")
    parser.add_argument("--plan", default="none")
    parser.add_argument("--seconds", type=int, default=120, help="of CPU time for one type")
    options = vars(parser.parse_args(arguments))
    types, seconds = options.pop("types"), options.pop("seconds")
    for shared in ("hp_census._run", "transformers.models.llama.modeling_llama"):  # once, and not in each child
        importlib.import_module(shared)
    gc.freeze()
    counts: collections.Counter[str] = collections.Counter()
    for model_type in types:
        outcome, detail = price_apart(model_type, options, seconds)
        counts[outcome] += 1
        print(f"{model_type:<28}{outcome:<9}{detail}", flush=True)
    gc.unfreeze()
    built = len(types) - counts["unbuilt"]
    print(
        f"\n{len(types)} types, {built} build from their default config: {counts['priced']} priced, "
        f"{counts['refused']} refused with a reason, {counts['failed']} failed"
    )
    return 0 if counts["priced"] >= REQUIRED_SHARE * built and not counts["failed"] else 1


if __name__ == "__main__":
    sys.exit(main())

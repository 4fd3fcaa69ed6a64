"""Real gloo ranks for the tests of context parallelism, and the comparison of their step with one rank's.

The ranks are forked from one server that has imported everything, so a launch costs little more than its jobs. A job
travels by pickle: it must come from a module that can be imported by name, which a test file cannot.
"""

import dataclasses
import datetime
import functools
import multiprocessing
import os
import sys
import tempfile
import traceback
from collections.abc import Callable
from multiprocessing.connection import wait
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from modules_support import VOCABULARY, assert_same_results, tiny_config, tiny_model
from torch.distributed.tensor import DTensor

import hp_modules
from hp_modules._parallel import decoder

_PRELOADED = ["context_ranks", "torch.distributed.fsdp", "transformers.modeling_utils"]
_IMAGE_TOKEN, _IMAGE_START = VOCABULARY - 1, VOCABULARY - 2
_IMAGE_GRID = (1, 4, 6)  # patches, which merge into six tokens


class Failure(NamedTuple):
    """What `on_ranks` gives for a job that raised."""

    traceback: str


def on_ranks(jobs, ranks=2):
    """Call each `job(group)` on every rank, in one launch. Returns, for each job, the list of its ranks' results."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    environment = {
        "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
    }
    with tempfile.TemporaryDirectory() as folder:
        processes = [context.Process(target=_rank, args=(jobs, rank, ranks, Path(folder))) for rank in range(ranks)]
        try:
            with mock.patch.dict(os.environ, environment):
                for process in processes:
                    process.start()
            while (running := [each for each in processes if each.exitcode is None]) and not any(
                each.exitcode for each in processes
            ):
                wait([each.sentinel for each in running])
            assert [each.exitcode for each in processes] == [0] * ranks
        finally:
            for process in processes:
                if process.is_alive():
                    process.kill()
        by_rank = [torch.load(Path(folder) / f"{rank}.pt", weights_only=False) for rank in range(ranks)]
    return [list(results) for results in zip(*by_rank, strict=True)]


def _rank(jobs, rank, ranks, folder):
    os.chdir(folder)  # The ranks' jobs share this folder.
    store, timeout = dist.FileStore(str(folder / "store"), ranks), datetime.timedelta(minutes=3)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks, timeout=timeout)
    results = []
    for job in jobs:
        # A job that fails on one rank leaves its group out of step, so each has its own.
        group = dist.new_group(timeout=timeout)
        try:
            results.append(job(group))
        except Exception:
            results.append(Failure(traceback.format_exc()))
        dist.barrier()
    torch.save(results, folder / f"{rank}.pt")
    dist.destroy_process_group()


def succeeded(results):
    """The ranks' results of one job, or a failed test with their tracebacks."""
    if failures := [f"rank {rank}: {each.traceback}" for rank, each in enumerate(results) if isinstance(each, Failure)]:
        pytest.fail("\n".join(failures), pytrace=False)
    return results


@dataclasses.dataclass(frozen=True, eq=False)
class Case:
    """One training step of a tiny model."""

    family: str
    batch: str = "plain"  # or "padded", "packed", "packed-padded" or "stated", which is packed by `cu_seq_lens_q`
    length: int = 24
    settings: dict = dataclasses.field(default_factory=dict)  # of the config
    scheme: str = "auto"
    arguments: dict = dataclasses.field(default_factory=dict)  # further ones of the call
    # `prepare(model, group)` is given the fused model, which is split unless `group` is None. It may return another.
    prepare: Callable | None = None
    cut: int | None = None  # where a packed batch takes the first rank's stretch to end, if a layer lengthens it

    def __str__(self):
        options = [f"{name}={value}" for name, value in (self.settings | self.arguments).items()]
        prepared = [getattr(self.prepare, "__name__", "prepared")] if self.prepare else []
        return " ".join([self.family, self.batch, str(self.length), self.scheme, *options, *prepared])

    def model(self, group=None):
        model = stock_model(self.family, **self.settings)
        hp_modules.fuse(model, quiet=True)
        if group is not None:
            hp_modules.context_parallel(model, group, scheme=self.scheme)
        prepared = self.prepare(model, group) if self.prepare else None
        return model if prepared is None else prepared

    def inputs(self, ranks):
        cut = self.cut or -(-self.length // (2 * ranks)) * 2
        inputs = _batch(self.batch, self.length, cut)
        return (_with_images(inputs, cut) if self.family == "qwen3_vl" else inputs) | self.arguments


def stock_model(family, **settings):
    if family not in ("gpt_oss", "qwen3_vl"):
        return tiny_model(family, **settings)
    shared = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    shared += ("num_key_value_heads", "head_dim", "initializer_range", "pad_token_id", "bos_token_id", "eos_token_id")
    text = {name: getattr(tiny_config("qwen3"), name) for name in shared}
    torch.manual_seed(0)
    if family == "gpt_oss":
        text |= {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 5}
        return transformers.AutoModelForCausalLM.from_config(transformers.GptOssConfig(**text | settings)).train()
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
    vision = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    vision |= {"patch_size": 2, "num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]}
    config = transformers.Qwen3VLConfig(
        text_config=text | settings,
        vision_config=vision | {"initializer_range": 0.15},
        image_token_id=_IMAGE_TOKEN,
        vision_start_token_id=_IMAGE_START,
    )
    return transformers.AutoModelForImageTextToText.from_config(config).train()


def _batch(kind, length, cut):
    """Three rows. Packed ones have a sample that begins on, just before and just after `cut`, and a few others."""
    tokens = torch.randint(1, _IMAGE_START, (3, length), generator=torch.Generator().manual_seed(1))
    inputs, places = {"input_ids": tokens, "labels": tokens.clone()}, torch.arange(length)
    if kind != "plain" and kind != "padded":
        starts = torch.zeros(3, length, dtype=torch.bool)
        for row, firsts in enumerate([(0, cut), (0, 2, cut - 1, length - 1), (0, cut + 1, cut + 3)]):
            starts[row, [first for first in firsts if first < length]] = True
        inputs["labels"][starts] = -100
        if kind == "stated":
            inputs["cu_seq_lens_q"] = torch.cat((starts.flatten().nonzero()[:, 0], torch.tensor([3 * length]))).int()
        else:
            inputs["position_ids"] = places - (places * starts).cummax(1).values
    if "padded" in kind:  # One row ends before the first cut, and one begins after it.
        real = torch.stack((places < max(cut - 1, 2), places > min(cut, length - 3), places < length - 1))
        if kind != "padded":
            real = torch.stack((places < length - 3, places >= 0, places != cut + 5))
        inputs |= {"attention_mask": real.long(), "labels": inputs["labels"].masked_fill(~real, -100)}
    return inputs


def _with_images(inputs, cut):
    """The last row has an image that crosses `cut`, so from three ranks on some rank has none."""
    image, count = slice(cut - 3, cut + 3), _IMAGE_GRID[1] * _IMAGE_GRID[2]
    inputs["input_ids"][2, image.start - 1], inputs["input_ids"][2, image] = _IMAGE_START, _IMAGE_TOKEN
    inputs["labels"][2, image] = -100
    return inputs | {
        "pixel_values": torch.randn(count, 24, generator=torch.Generator().manual_seed(2)),
        "image_grid_thw": torch.tensor([_IMAGE_GRID]),
        "mm_token_type_ids": (inputs["input_ids"] == _IMAGE_TOKEN).int(),
    }


def step(case, ranks, group=None):
    """The loss, the outputs that are tensors, and the gradients. Those that FSDP has sharded are made whole."""
    model = case.model(group)
    with mock.patch.object(decoder, "run_split", wraps=decoder.run_split) as run_split:
        output = model(**case.inputs(ranks))
    assert run_split.called == (group is not None)  # Ranks that each ran the whole batch would match one rank too.
    output.loss.backward()
    outputs = {name: value.detach() for name, value in output.items() if isinstance(value, torch.Tensor)}
    named = getattr(model, "module", model).named_parameters()
    gradients = {name: weight.grad for name, weight in named if weight.grad is not None}
    return outputs, {
        name: each.full_tensor() if isinstance(each, DTensor) else each for name, each in gradients.items()
    }


class Outcome(NamedTuple):
    case: Case
    results: list  # each rank's

    def check(self, tolerance=1e-4):
        """Every rank's outputs, and the mean of their gradients, against the fused model's on one rank."""
        results = succeeded(self.results)
        outputs, gradients = step(self.case, len(results))
        for own_outputs, own_gradients in results:
            assert_same_results(own_outputs, outputs, tolerance)
            assert own_gradients.keys() == gradients.keys()
        means = {name: torch.stack([own[name] for _, own in results]).mean(0) for name in gradients}
        assert_same_results(means, gradients, tolerance)


def compare(cases, ranks=2):
    """The `Outcome` of each case, by the case, from one launch."""
    results = on_ranks([functools.partial(step, case, ranks) for case in cases], ranks)
    return {case: Outcome(case, each) for case, each in zip(cases, results, strict=True)}

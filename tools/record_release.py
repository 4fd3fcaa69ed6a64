"""Compare fused models with stock on the installed release of Transformers, and record the code of those that pass.

The factories here take only code whose fingerprint is in `tested_code.json`. During the comparison they take any.
"""

import argparse
import copy
import inspect
import json
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import transformers
from packaging.version import Version
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

import hp_modules
from hp_modules._core.factory import builtins
from hp_modules._layers.packing.samples import read_samples
from hp_modules._recognition import versions
from tools.fusion_sweep.compare import TOLERANCE, differences, greedy_tokens, training_step
from tools.fusion_sweep.models import TYPES, reloaded, tiny_model
from tools.fusion_sweep.shrink import FIRST_SPECIAL_TOKEN

SAMPLES = [13, 1, 23]
TOKENS = torch.randint(4, FIRST_SPECIAL_TOKEN, (3, sum(SAMPLES)), generator=torch.Generator().manual_seed(1))
REAL = torch.ones_like(TOKENS)
REAL[0, :5] = REAL[1, -6:] = REAL[2, 9:12] = 0
# At this length they take DeepSeek-V3.2's three routes: absorbed, masked and causal.
TOP_KS = (4, 28, 64)
_SPARSE_OPS = ("sparse_attention_forward", "lightning_indexer")
_RESIDUAL_OPS = ("gated_mean_forward", "mhc_add_forward")
_MASKED_OPS = ("attention_forward",)
# Packed samples stay apart in a hybrid model only if its linear attention is fused too.
_HELPED_BY = {"SparseAttention": ("GatedDeltaNet",)}


class Case(NamedTuple):
    factory: str
    model_type: str
    classes: tuple[str, ...]  # The factory must take every module whose class's name ends so.
    operators: tuple[str, ...]  # A training step must run these.
    since: str = "0"  # Earlier releases have other code, which the factory is not written for.


CASES = (
    Case("SparseAttention", "deepseek_v4", ("Attention", "V4Model"), _SPARSE_OPS),
    Case("SparseAttention", "deepseek_v32", ("Attention", "V32Model"), _SPARSE_OPS),
    Case("SparseAttention", "glm_moe_dsa", ("Attention", "DsaModel"), _SPARSE_OPS),
    Case("SparseAttention", "axk2", ("Attention", "K2Model"), _SPARSE_OPS, "5.26"),
    Case("SparseAttention", "dots3_note_text", (), _SPARSE_OPS, "5.26"),
    Case("SparseAttention", "glm5_next", ("TextAttention", "TextModel"), _SPARSE_OPS, "5.26"),
    Case("SparseAttention", "hy_v4", ("Attention", "V4Model"), _SPARSE_OPS, "5.26"),
    Case("SparseAttention", "hy_v4_vl", ("VLAttention", "TextModel"), _SPARSE_OPS, "5.26"),
    Case("SparseAttention", "mistral_large4", ("TextAttention", "TextModel"), _SPARSE_OPS, "5.26"),
    Case("SparseAttention", "qwen4_text", ("TextAttention", "TextModel"), _MASKED_OPS, "5.26"),
    Case("SparseAttention", "qwen4_exp_text", ("TextAttention", "TextModel"), _MASKED_OPS, "5.26"),
    Case("SparseAttention", "qwen4_moe_text", ("TextAttention", "TextModel"), _MASKED_OPS, "5.26"),
    Case("HyperConnections", "deepseek_v4", ("DecoderLayer",), ("mhc_post_forward",)),
    Case("HyperConnections", "glm5_next", ("DecoderLayer",), ("mhc_post_forward",), "5.24"),
    Case("HyperConnections", "hy_v4", ("DecoderLayer",), ("mhc_add_forward",), "5.26"),
    Case("HyperConnections", "hy_v4_vl", ("DecoderLayer",), ("mhc_add_forward",), "5.26"),
    *(
        Case("GatedResiduals", model_type, ("GatedResidual", "DecoderLayer", "PLELayer"), _RESIDUAL_OPS, "5.26")
        for model_type in ("qwen4_text", "qwen4_exp_text", "qwen4_moe_text")
    ),
    Case("GroupedExperts", "llama4_text", ("TextMoe", "TextExperts"), ("experts_forward",)),
    Case("AttentionResiduals", "inkling2_text", ("AttentionResidual",), ("attention_residuals_forward",)),
    Case("AttentionResiduals", "inkling2_loop_text", ("AttentionResidual",), ("attention_residuals_forward",)),
)


class Mismatch(Exception):
    """The fused model is not what it should be."""


def models_of(case: Case) -> tuple[Any, Any, list[str]]:
    """A stock model, a copy with only the case's factory applied, and the modules that it should have taken as well."""
    stock = tiny_model(case.model_type)
    if case.factory == "GatedResiduals" and hasattr(stock.config, "ple_layer_ids"):
        stock = _with_ngrams(stock)
    for module in stock.modules():
        if hasattr(module, "limit"):  # Rounding may carry a value across an MLP's clamp, where the gradient jumps.
            module.limit = 1e6
    fused = copy.deepcopy(stock)
    used = (case.factory, *_HELPED_BY.get(case.factory, ()))
    report = hp_modules.fuse(fused, skip=[name for name in builtins() if name not in used], quiet=True)
    wanted = [name for name, module in stock.named_modules() if type(module).__name__.endswith(case.classes)]
    return stock, fused, [name for name in wanted if report.replaced.get(name) != case.factory]


def _with_ngrams(model: Any) -> Any:
    """Qwen4's default config has no n-gram embeddings."""
    settings = {**model.config.to_dict(), "ple_layer_ids": [1], "eos_token_id": FIRST_SPECIAL_TOKEN}
    settings.pop("number_of_conv_states", None)  # The config works this out anew.
    larger = type(model)(type(model.config).from_dict(settings))
    larger.load_state_dict(model.state_dict(), strict=False)
    for weight in larger.model.layers[0].ple.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    return reloaded(larger)


def compare(case: Case, stock: Any, fused: Any) -> None:
    """Raise `Mismatch` unless the factory's operators run, and every result is stock's."""
    with _Operators() as ran:
        fused.train()(input_ids=TOKENS, use_cache=False)
    if missing := set(case.operators) - ran.names:
        raise Mismatch(f"a training step does not run {', '.join(sorted(missing))}")
    if case.factory != "SparseAttention":
        compare_training(stock, fused)
        _compare_inference(stock, fused)
        _compare_packed_ngrams(stock, fused)
        return
    for top_k in TOP_KS[:1] if case.model_type == "deepseek_v4" else TOP_KS:
        for indexer in (*_indexers(stock), *_indexers(fused)):
            setattr(indexer, "token_budget" if hasattr(indexer, "token_budget") else "index_topk", top_k)
        _compare_selections(stock, fused)
        compare_training(stock, fused)
        _compare_inference(stock, fused)
        _compare_packed(stock, fused)


def compare_training(stock: Any, fused: Any) -> None:
    for name, mask in (("no padding", None), ("padding", REAL)):
        inputs: Any = {"input_ids": TOKENS, "attention_mask": mask, "labels": TOKENS, "use_cache": False}
        wrong, _ = differences(training_step(fused, inputs), training_step(stock, inputs), stock, inputs)
        if wrong:
            raise Mismatch(f"with {name}, these differ: {', '.join(wrong)}")


def _compare_inference(stock: Any, fused: Any) -> None:
    _require_close("the logits of a cached prompt", _cached_logits(fused), _cached_logits(stock))
    prompt: Any = {"input_ids": TOKENS[::2], "attention_mask": REAL[::2]}
    if greedy_tokens(fused, prompt) != greedy_tokens(stock, prompt):
        raise Mismatch("the generated text differs")


def _cached_logits(model: Any) -> Tensor:
    """Two prefills, and then a step of decoding. Without gradients, prompts this short would run the stock forwards."""
    for module in model.modules():
        if hasattr(module, "rope_deltas"):  # A multimodal model keeps these from its last prompt.
            module.rope_deltas = None
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    cache, logits = {name: transformers.DynamicCache(config=model.config)}, []
    for start, end in ((0, 22), (22, 36), (36, 37)):
        with torch.set_grad_enabled(end - start > 1):
            out = model.eval()(TOKENS[:, start:end], attention_mask=REAL[:, :end], use_cache=True, **cache)
        logits.append(out.logits.detach())
    return torch.cat(logits, 1)[REAL == 1]


def _compare_packed(stock: Any, fused: Any) -> None:
    row, positions = TOKENS[:1], torch.cat([torch.arange(length) for length in SAMPLES])[None]
    alone = torch.cat([stock.train()(sample, use_cache=False).logits for sample in row.split(SAMPLES, 1)], 1)
    packed = fused.train()(row, position_ids=positions, use_cache=False).logits
    _require_close("the logits of packed samples", packed, alone)
    _require_close("the gradients of packed samples", _gradient(fused, packed), _gradient(stock, alone))


def _compare_packed_ngrams(stock: Any, fused: Any) -> None:
    """The fused layer relies on its stock code to start afresh after padding."""
    row, starts = TOKENS[:1], torch.cat([torch.arange(length) for length in SAMPLES])[None] == 0
    starts[0, 0] = False
    for name, layer in stock.named_modules():
        if name.endswith(".ple"):
            streams = torch.randn(*row.shape, layer.conv1d.in_channels)
            samples = zip(streams.split(SAMPLES, 1), row.split(SAMPLES, 1), strict=True)
            alone = torch.cat([layer(*sample, None) for sample in samples], 1)
            packed = fused.get_submodule(name)(streams, row, None, hp_samples=read_samples(starts, None, row.device))
            _require_close("the n-gram embeddings of packed samples", packed, alone)


def _gradient(model: Any, logits: Tensor) -> Tensor:
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    gradients = torch.autograd.grad(logits.square().mean(), weights, materialize_grads=True)
    return torch.cat([gradient.flatten() for gradient in gradients])


def _compare_selections(stock: Any, fused: Any) -> None:
    actual, expected = _selections(fused), _selections(stock)
    if not expected or len(actual) != len(expected) or not all(map(torch.equal, actual, expected)):
        raise Mismatch("the indexers select other keys")


@torch.no_grad()
def _selections(model: Any) -> list[Tensor]:
    """Each indexer's list, sorted, less any later tokens. A hook would make some fused layers run the stock indexer."""
    lists = []

    def call(indexer: Any, *args: Any, **kwargs: Any) -> Any:
        indices = torch.nn.Module.__call__(indexer, *args, **kwargs)
        lists.append(indices.masked_fill(indices > torch.arange(indices.shape[1])[:, None], -1).sort().values)
        return indices

    with ExitStack() as patches:
        for kind in {type(indexer) for indexer in _indexers(model)}:
            patches.enter_context(mock.patch.object(kind, "__call__", call))
        model.eval()(TOKENS, use_cache=False)
    return lists


def _indexers(model: Any) -> list[Any]:
    return [module for name, module in model.named_modules() if name.endswith(".indexer")]


def _require_close(what: str, actual: Tensor, expected: Tensor) -> None:
    if not (actual - expected).norm() <= TOLERANCE * expected.norm():
        raise Mismatch(f"{what} differ")


class _Operators(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.names: set[str] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.names.add(func.__name__.removesuffix(".default"))
        return func(*args, **(kwargs or {}))


@contextmanager
def _taking_any_code(factory: str) -> Iterator[set[tuple[str, str]]]:
    """Yields the parts and fingerprints that the factory asks about."""
    seen: set[tuple[str, str]] = set()

    def is_recorded(part: str, digest: str) -> bool:
        if part.startswith(f"{factory}."):
            seen.add((part, digest))
        return (part, digest) in seen

    with mock.patch.object(versions, "is_recorded", is_recorded):
        yield seen


def passing_code(case: Case) -> set[tuple[str, str]]:
    """The parts and fingerprints of the case's code. Whatever keeps it from passing is raised."""
    with _taking_any_code(case.factory) as seen:
        stock, fused, left_alone = models_of(case)
        if left_alone:
            raise Mismatch(f"the factory does not take {left_alone[0]}")
        compare(case, stock, fused)
    return seen


def record(path: Path, release: str, code: set[tuple[str, str]]) -> None:
    parts = json.loads(path.read_text(encoding="utf-8"))
    for part, digest in sorted(code):
        releases = parts.setdefault(part, {}).setdefault(digest, [])
        releases[:] = sorted({*releases, release}, key=Version)
    entries = []
    for part, digests in sorted(parts.items()):
        ordered = sorted(digests.items(), key=lambda pair: (Version(pair[1][0]), pair[0]))
        lines = ",\n".join(f'    "{digest}": {json.dumps(releases)}' for digest, releases in ordered)
        entries.append(f'  "{part}": {{\n{lines}\n  }}')
    path.write_text("{\n" + ",\n".join(entries) + "\n}\n", encoding="utf-8")


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.record_release", description=__doc__)
    parser.add_argument("--only", choices=sorted({case.model_type for case in CASES}), help="test one model type")
    only, failed = parser.parse_args(argv).only, False
    transformers.logging.disable_progress_bar()
    for case in CASES:
        if case.model_type not in TYPES or only not in (None, case.model_type):
            continue
        if Version(transformers.__version__) < Version(case.since):
            continue
        try:
            code = passing_code(case)
        except Exception as error:  # Untested code may fail in any way.
            outcome, failed = f"FAILED, not recorded ({type(error).__name__}: {error})", True
        else:
            record(versions.TESTED_CODE, transformers.__version__, code)
            outcome = "passed and recorded"
        print(f"Transformers {transformers.__version__}, {case.factory} on {case.model_type}: {outcome}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())

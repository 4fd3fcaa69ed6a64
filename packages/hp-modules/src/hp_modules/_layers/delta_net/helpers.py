"""What the forward of a gated delta net finds in place of its chunk rule and its convolution."""

import copy
import functools
import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

import hp_ops
from hp_modules._core.guards import are_plain
from hp_modules._layers.packing.samples import SAMPLES, Samples, has_boundaries, padded_cu_seqlens, stated_starts
from hp_modules._recognition.classes import transformers_classes

FAMILIES = ("qwen3_next", "qwen3_5", "qwen3_5_moe")
LAYERS = transformers_classes("GatedDeltaNet", *FAMILIES)
RULE = "chunk_gated_delta_rule"
RULE_GLOBALS = frozenset({RULE, f"torch_{RULE}"})
SILU = ("silu", "swish")
_NO_DECODER = (
    "This gated delta net keeps packed samples apart, but its decoder is not fused, so the attention layers may not. "
    "Use hp_modules.fuse or a plan, or pass position_ids that restart, use_cache=False and no attention_mask."
)

# The rule ignores unknown keywords, since layers pass on all of theirs. These options of FLA's would change its result.
_REFUSED_OPTIONS = (
    "use_gate_in_kernel",
    "use_beta_sigmoid_in_kernel",
    "allow_neg_eigval",
    "state_v_first",
    "transpose_state_layout",
    "head_first",
    "cp_context",
    "return_intermediate_states",
)
_OPTIONS = ("scale", "initial_state", "output_final_state", "use_qk_l2norm_in_kernel", "cu_seqlens")
_OPERANDS = ("q", "k", "v", "g", "beta")
_SHORT_NAMES = {"query": "q", "key": "k", "value": "v"}


@dataclass(frozen=True)
class RuleAttribute:
    """Our chunk rule, for a module that keeps its rule in an attribute. A pickle holds the stock rule instead."""

    backend: str
    stock: Callable[..., Any]

    def __call__(self, *operands: Tensor, **options: Any) -> tuple[Tensor, Tensor | None]:
        return _rule(self.backend, *operands, **options)

    def __deepcopy__(self, memo: object) -> "RuleAttribute":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return copy.copy, (self.stock,)


def rule_attribute(module: nn.Module, backends: Mapping[str, str]) -> dict[str, RuleAttribute]:
    return {RULE: RuleAttribute(backends[RULE], vars(module)[RULE])}


def rule_globals(backends: Mapping[str, str]) -> dict[str, object]:
    return dict.fromkeys(RULE_GLOBALS, functools.partial(_rule, backends[RULE]))


def layer_globals(backends: Mapping[str, str]) -> dict[str, object]:
    backend = backends["causal_conv1d"]
    return rule_globals(backends) | {
        "causal_conv1d_fn": functools.partial(_convolve, backend),
        "causal_conv1d_forward": functools.partial(_convolve_with_cache, backend),
    }


def with_samples(hidden_states: Tensor, options: dict[str, Any]) -> dict[str, Any]:
    """A layer's keywords, with `Samples` in place of `cu_seq_lens_q` and `seq_idx`."""
    if not has_boundaries(options):
        return options
    if SAMPLES in options:
        samples = options[SAMPLES]
    else:
        if not torch.compiler.is_compiling():
            warnings.warn(_NO_DECODER, stacklevel=1)
        samples = Samples(stated_starts(options, *hidden_states.shape[:2]))
    return options | {"cu_seq_lens_q": None, "seq_idx": None, SAMPLES: samples}


def _samples_in(options: Mapping[str, Any], x: Tensor) -> Samples | None:
    """A user's own layer may pass `seq_idx` straight to the rule. `x` has the batch on its first axis."""
    if options.get("seq_idx") is not None:
        return Samples(stated_starts({"seq_idx": options["seq_idx"]}, len(x), options["seq_idx"].shape[-1]))
    return options.get(SAMPLES)


def can_convolve(layer: Any, hidden_states: Tensor) -> bool:
    """Whether our convolution serves this call. A single token, as in generation, keeps Transformers' own code."""
    plain = are_plain(hidden_states, layer.conv1d.weight, layer.conv1d.bias, layer.A_log)
    return plain and layer.activation in SILU and hidden_states.shape[1] > 1


def _rule(backend: str, /, *operands: Tensor, **options: Any) -> tuple[Tensor, Tensor | None]:
    """Our chunk rule, with the arguments of either Transformers' function or FLA's."""
    if len(operands) > len(_OPERANDS):  # The sixth is chunk_size in Transformers, but scale in FLA.
        raise TypeError(f"{RULE} takes its arguments after beta by keyword")
    for name in _REFUSED_OPTIONS:
        if options.get(name):
            raise ValueError(f"{RULE} has no {name} option here")
    named = {_SHORT_NAMES.get(name, name): value for name, value in options.items()}
    arguments: dict[str, Any] = {_OPERANDS[index]: operand for index, operand in enumerate(operands)}
    arguments.update({name: named[name] for name in (*_OPERANDS, *_OPTIONS) if name in named})
    if (samples := _samples_in(options, arguments["g"])) is not None:
        # A decay to zero starts the state afresh. With speculative decoding the last few tokens come separately.
        g = arguments["g"]
        arguments["g"] = g.masked_fill(samples.starts[:, : g.shape[1], None].to(g.device), -math.inf)
    return hp_ops.chunk_gated_delta_rule(**arguments, backend=backend)


def _convolve(backend: str, /, x: Tensor, weight: Tensor, bias: Tensor | None = None, **options: Any) -> Tensor:
    """x is `[B, H, S]`, perhaps with a cache's last tokens before it; weight is `[H, K]`."""
    tokens, cu_seqlens = x.mT, None
    if (samples := _samples_in(options, x)) is not None:
        cached = x.shape[2] - samples.starts.shape[1]
        cu_seqlens = samples.cu_seqlens
        if cu_seqlens is None or cached:
            cu_seqlens = padded_cu_seqlens(nn.functional.pad(samples.starts, (cached, 0)))
        tokens, cu_seqlens = tokens.flatten(0, 1)[None], cu_seqlens.to(x.device)
    out = hp_ops.causal_conv1d(tokens, weight.T, bias, activation="silu", cu_seqlens=cu_seqlens, backend=backend)
    return out.reshape(x.mT.shape).mT


def _convolve_with_cache(
    backend: str, /, conv1d: nn.Conv1d, x: Tensor, cache: Any, layer_idx: int, **options: Any
) -> Tensor:
    weight = conv1d.weight.squeeze(1)
    if cache is None:
        return _convolve(backend, x, weight, conv1d.bias, **options)
    with_history = cache.update_conv_state(x, layer_idx, conv_kernel_size=weight.shape[1])
    return _convolve(backend, with_history, weight, conv1d.bias, **options)[..., -x.shape[2] :]

"""Other libraries' kernels behind our operators' arguments. Each gets the layout that it prefers, free of charge."""

import contextlib
import importlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor

Arguments = dict[str, Any]
PACKAGES = {"liger": "liger_kernel", "fla": "fla", "transformers": "transformers"}
# Their references are Python loops over tokens, which are no baseline.
TOKEN_LOOPS = ("chunk_gated_delta_rule", "chunk_kimi_delta_attention")


@dataclass(frozen=True)
class Peer:
    """Only `call` is measured. `finish(call(**prepare(...)))` is checked, outputs and gradients."""

    call: Callable[..., Any]
    prepare: Callable[..., Arguments] = dict
    finish: Callable[[Any], Any] = lambda result: result


def _liger() -> Any:
    return importlib.import_module("liger_kernel.transformers.functional")


def _fla(module: str) -> Any:
    return importlib.import_module(f"fla.{module}")


def _halves(x: Tensor) -> Arguments:
    gate, up = x.chunk(2, -1)
    return {"gate": gate.contiguous(), "up": up.contiguous()}


def _token_major(x: Tensor) -> Tensor:
    return x.transpose(1, 2).contiguous()


def _queries_and_keys(x: Tensor, cos: Tensor, sin: Tensor) -> Arguments:
    """Liger rotates both in one launch, so the heads are divided between them."""
    q, k = x.tensor_split([3 * x.shape[1] // 4], 1)
    return {"q": _token_major(q), "k": _token_major(k), "cos": cos[0], "sin": sin[0]}


def _liger_rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    return tuple(out.transpose(1, 2) for out in _liger().liger_rope(q.transpose(1, 2), k.transpose(1, 2), cos, sin))


def _half_tables(x: Tensor, cos: Tensor, sin: Tensor) -> Arguments:
    cos, sin = (table[0, 0].chunk(2, -1)[0].contiguous() for table in (cos, sin))
    return {"x": _token_major(x), "cos": cos, "sin": sin}


def _stacked_blocks(prefix: Tensor, history: Tensor, **others: Any) -> Arguments:
    return {"blocks": torch.cat([history.transpose(0, 1), prefix[None]])[:, None].contiguous(), **others}


def _listed_blocks(prefix: Tensor, history: Tensor, **others: Any) -> Arguments:
    return {f"block {n}": block.contiguous() for n, block in enumerate([*history.unbind(1), prefix])} | others


def _fla_attention_residuals(projection: Tensor, norm_weight: Tensor, norm_eps: float, **blocks: Tensor) -> Any:
    function = _fla("ops.attnres").fused_attnres
    # Its launch code asks for CUDA tensors, although Triton's interpreter can run its kernels.
    with mock.patch.object(Tensor, "is_cuda", True) if projection.is_cpu else contextlib.nullcontext():
        return function(projection, list(blocks.values()), norm_weight, rms_eps=norm_eps)


def _liger_mhc_parameters(
    x: Tensor, phi: Tensor, alpha: Tensor, bias: Tensor, gamma: None, sinkhorn_iters: int
) -> Arguments:
    scales = {name: scale.clone() for name, scale in zip(("alpha_pre", "alpha_post", "alpha_res"), alpha, strict=True)}
    return {"x": x, "phi": phi.T.to(x.dtype).contiguous(), "b": bias, "tmax": sinkhorn_iters, **scales}


def _liger_mhc_pre(x: Tensor, **parameters: Any) -> tuple[Tensor, Tensor, Tensor]:
    gates, h_post, h_res = _liger().liger_mhc_coeffs(x, **parameters, pre_eps=1e-6)
    return _liger().liger_mhc_pre(x, gates), h_post, h_res


def _streams(x: Tensor, residual: Tensor, h_post: Tensor, h_res: Tensor, num_stream: int) -> Arguments:
    """Both peers index the mixing matrix by output stream first."""
    return {"streams": residual.unflatten(-1, (num_stream, -1)), "x": x, "post": h_post, "mix": h_res.mT.contiguous()}


def _mhc_post(function: Callable[[], Any]) -> Peer:
    return Peer(lambda streams, x, post, mix: function()(streams, x, post, mix), _streams, lambda out: out.flatten(-2))


def _fla_aggregate(x: Tensor, weight: Tensor, mask: Tensor) -> Any:
    return _fla("modules.causal_conv1d").causal_conv1d(x, weight)[0] * mask


def _transformers_rule(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: None, **others: Any) -> Any:
    modeling = importlib.import_module("transformers.models.qwen3_next.modeling_qwen3_next")
    return inspect.unwrap(modeling.torch_chunk_gated_delta_rule)(q, k, v, **others)


def _transformers_kda(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: None, **others: Any) -> Any:
    modeling = importlib.import_module("transformers.models.kimi_linear.modeling_kimi_linear")
    return inspect.unwrap(modeling.chunk_kimi_delta_attention)(q, k, v, **others)


def _liger_swiglu(gate: Tensor, up: Tensor) -> Any:
    return _liger().liger_swiglu(gate, up)


def _fla_swiglu(gate: Tensor, up: Tensor) -> Any:
    return _fla("modules.activations").swiglu(gate, up)


PEERS: dict[str, dict[str, Peer]] = {
    "liger": {
        "rms_norm": Peer(lambda x, weight: _liger().liger_rms_norm(x, weight, 1e-6)),
        "silu_mul": Peer(_liger_swiglu),
        "swiglu": Peer(_liger_swiglu, _halves),
        "rotary_mul": Peer(_liger_rope, _queries_and_keys, lambda outs: torch.cat(outs, 2).transpose(1, 2)),
        "linear_cross_entropy": Peer(
            lambda hidden, weight, labels: _liger().liger_fused_linear_cross_entropy(hidden, weight, labels)
        ),
        "block_attention_residuals": Peer(
            lambda blocks, projection, norm_weight, norm_eps: _liger().liger_attn_res(
                blocks, projection, norm_weight, norm_eps
            ),
            _stacked_blocks,
            lambda out: out[0],
        ),
        "mhc_pre": Peer(_liger_mhc_pre, _liger_mhc_parameters),
        "mhc_post": _mhc_post(lambda: _liger().liger_mhc_post_res),
    },
    "fla": {
        "rms_norm": Peer(lambda x, weight: _fla("modules.norm.layernorm").rms_norm(x, weight, None, eps=1e-6)),
        "gated_rms_norm": Peer(
            lambda x, gate, weight: _fla("modules.norm.fused_norm_gate").rms_norm_gated(x, gate, weight, None)
        ),
        "silu_mul": Peer(_fla_swiglu),
        "swiglu": Peer(_fla_swiglu, _halves),
        "rotary_mul": Peer(
            lambda x, cos, sin: _fla("modules.rotary").rotary_embedding(x, cos, sin),
            _half_tables,
            lambda out: out.transpose(1, 2),
        ),
        "linear_cross_entropy": Peer(
            lambda hidden, weight, labels: _fla("modules").FusedLinearCrossEntropyLoss()(hidden, labels, weight)
        ),
        "block_attention_residuals": Peer(_fla_attention_residuals, _listed_blocks),
        "sinkhorn": Peer(lambda logits: _fla("ops.utils.sinkhorn.ops").SinkhornFunction.apply(logits, 20)),
        "mhc_post": _mhc_post(lambda: _fla("ops.hc").fused_hc_post),
        "causal_conv1d": Peer(
            lambda **arguments: _fla("modules.causal_conv1d").causal_conv1d(**arguments)[0],
            lambda weight, **others: {"weight": weight.T.contiguous(), **others},
        ),
        "aggregate_hidden": Peer(
            _fla_aggregate,
            lambda input_tensor, weight, mask: {
                "x": input_tensor.transpose(0, 1).contiguous(),
                "weight": weight.T.contiguous(),
                "mask": mask[..., None],
            },
            lambda out: out.transpose(0, 1),
        ),
        "chunk_gated_delta_rule": Peer(
            lambda **arguments: _fla("ops.gated_delta_rule").chunk_gated_delta_rule(**arguments)
        ),
        "chunk_kimi_delta_attention": Peer(lambda **arguments: _fla("ops.kda").chunk_kda(**arguments)),
        "attention": Peer(
            lambda q, k, v: _fla("ops.attn").parallel_attn(q, k, v),
            lambda query, key, value, **_: {"q": _token_major(query), "k": _token_major(key), "v": _token_major(value)},
            lambda out: out.transpose(1, 2),
        ),
    },
    "transformers": {
        "chunk_gated_delta_rule": Peer(_transformers_rule),
        "chunk_kimi_delta_attention": Peer(_transformers_kda),
    },
}

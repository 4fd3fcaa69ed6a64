"""Jobs for the ranks in the tests of delta nets under context parallelism."""

import contextlib
import functools
import math
import sys
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from context_ranks import Case, step, stock_model
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import hp_eager
import hp_modules
from hp_modules._trainers.own_tokens import shared_log_probs
from hp_ops import parallel


def remembering(model, group):
    """At its usual first weights a delta net forgets within a few tokens, which would hide a lost state."""
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            torch.nn.init.constant_(weight, 0.0 if "forget_gate" in name else -4.0)
        if name.endswith("forget_gate.dt_bias"):
            torch.nn.init.constant_(weight, -5.0)


def checkpointed(model, group, reentrant=False):
    remembering(model, group)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})


def reentrant(model, group):
    checkpointed(model, group, reentrant=True)


def sharded(model, group):
    checkpointed(model, group)
    only_sharded(model, group)


def budgeted(model, group):
    checkpointed(model, group)
    hp_modules.fuse(model, quiet=True, activation_budget="1GiB")


def only_sharded(model, group):
    remembering(model, group)
    for module in () if group is None else (*model.model.layers, model):
        fully_shard(module, mesh=DeviceMesh.from_group(group, "cpu"))


def recomputing_step(case, group):
    """With small tensors computed again in backward, as large ones are."""
    with mock.patch("hp_modules._core.recompute.MIN_BYTES", 1):
        return step(case, group.size(), group)


def compiled(model, group):
    remembering(model, group)
    if group is not None:
        model.model.layers[0].linear_attn.compile(backend="aot_eager")


def hybrid(batch, family="qwen3_next", prepare=remembering, **options):
    return Case(family, batch, prepare=prepare, **options)


def operands(length, dtype):
    """Of both rules and the convolution, for three rows. Samples begin on, just before and just after some cuts."""
    generator = torch.Generator().manual_seed(0)
    shapes = {"q": (2, 8), "k": (2, 8), "v": (4, 6), "g": (4,), "beta": (4,), "x": (5,)}
    tensors = {name: torch.randn(3, length, *shape, generator=generator) for name, shape in shapes.items()}
    tensors |= {"g": -0.02 * tensors["g"].abs(), "beta": 0.3 * tensors["beta"].sigmoid()}
    tensors |= {"weight": torch.randn(4, 5, generator=generator), "bias": torch.randn(5, generator=generator)}
    tensors |= {"feature_g": -0.02 * torch.randn(3, length, 4, 8, generator=generator).abs()}
    starts = torch.zeros(3, length, dtype=torch.bool)
    starts[:, 0] = starts[1, length // 2] = starts[2, [length // 2 - 1, min(length // 2 + 1, length - 1)]] = True
    return {name: each if name.endswith("g") else each.to(dtype) for name, each in tensors.items()}, starts


def operator_step(length, dtype, group, backend="auto"):
    """Outputs and gradients: with a group this rank's, and otherwise those of the references in float64."""
    tensors, starts = operands(length, dtype)
    stretch = length if group is None else length // group.size()
    own = slice(None) if group is None else slice(group.rank() * stretch, (group.rank() + 1) * stretch)
    tensors = {name: each[:, own] if each.dim() > 2 else each for name, each in tensors.items()}
    leaves = {name: (each.double() if group is None else each).requires_grad_() for name, each in tensors.items()}
    q, k, v, g, beta, x, weight, bias, feature_g = leaves.values()
    kimi = (q, k, v, feature_g.masked_fill(starts[:, own, None, None], -math.inf), beta)
    g = g.masked_fill(starts[:, own, None], -math.inf)
    options = {"activation": "silu", "cu_seqlens": functional.pad(starts.flatten(), (0, 1), value=True).nonzero()[:, 0]}
    if group is None:
        out = hp_eager.chunk_gated_delta_rule(q, k, v, g, beta, use_qk_l2norm_in_kernel=True)[0]
        kda = hp_eager.chunk_kimi_delta_attention(*kimi, use_qk_l2norm_in_kernel=True)[0]
        filtered = hp_eager.causal_conv1d(x.flatten(0, 1)[None], weight, bias, **options).view(x.shape)
    else:
        out = parallel.chunk_gated_delta_rule(q, k, v, g, beta, group, use_qk_l2norm_in_kernel=True, backend=backend)
        kda = parallel.chunk_kimi_delta_attention(*kimi, group, use_qk_l2norm_in_kernel=True, backend=backend)
        filtered = parallel.causal_conv1d(x, weight, bias, group, **options, backend=backend)
    generator = torch.Generator().manual_seed(1)
    for each in (out, filtered, kda):
        each.backward(torch.randn(3, length, *each.shape[2:], generator=generator).to(dtype)[:, own].to(each.dtype))
    results = {"out": out.detach(), "filtered": filtered.detach(), "kda": kda.detach()}
    return results | {name: each.grad for name, each in leaves.items()}


class Watch(TorchDispatchMode):
    """Each collective's name and count of elements, and each operator that brings a value to the host."""

    def __init__(self):
        super().__init__()
        self.sent, self.reads = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        if func.namespace == "_c10d_functional" and name != "wait_tensor":
            self.sent.append((name, args[0].numel()))
        if name in ("_local_scalar_dense", "nonzero", "masked_select", "equal", "is_nonzero"):
            self.reads.append(name)
        return func(*args, **kwargs or {})


def layer_traffic(length, group):
    """What one delta net sends and reads in forward and backward, on a packed batch."""
    case, calls = hybrid("packed", length=length), []
    model = case.model(group)
    layer = model.model.layers[0].linear_attn
    with layer.register_forward_pre_hook(lambda _, args, kwargs: calls.append((args, kwargs)), with_kwargs=True):
        model(**case.inputs(group.size()))
    (args, kwargs), refusal = calls[0], AssertionError("a layer has read a tensor")
    with Watch() as watch, mock.patch.object(torch.Tensor, "cpu", side_effect=refusal):
        layer(*args, **kwargs).sum().backward()
    return watch.sent, watch.reads


def saved_bytes(group, length=512):
    """What a step of two delta nets and an attention layer keeps for backward, besides the weights."""
    settings = {"num_hidden_layers": 3, "layer_types": ["linear_attention"] * 2 + ["full_attention"]}
    case, storages = hybrid("packed", length=length, settings=settings), {}
    model = case.model(group)

    def pack(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        model(**case.inputs(2), use_cache=False)
    weights = {weight.untyped_storage().data_ptr() for weight in model.parameters()}
    return sum(storage.nbytes() for address, storage in storages.items() if address not in weights)


def bf16_step(group):
    case = hybrid("packed", "qwen3_5", length=160)
    model = case.model(group).bfloat16()
    model(**case.inputs(2)).loss.backward()
    return {name: weight.grad.float() for name, weight in model.named_parameters()}


def _fragment_call(group, length=24):
    own = torch.arange(length).chunk(group.size())[group.rank()]
    return {"input_ids": own[None] + 1, "position_ids": own[None], "use_cache": False}


@contextlib.contextmanager
def _torchs(group, call):
    from torch.distributed.tensor.experimental import context_parallel

    with context_parallel(DeviceMesh.from_group(group, "cpu"), buffers=[torch.zeros(1, 8)], buffer_seq_dims=[1]):
        yield


def _flas(group, call):
    call["cp_context"] = SimpleNamespace(group=group)
    return contextlib.nullcontext()


def _unknown(group, call):
    stock = ALL_ATTENTION_FUNCTIONS["sdpa"]
    return mock.patch.dict(ALL_ATTENTION_FUNCTIONS._local_mapping, sdpa=lambda *args, **kwargs: stock(*args, **kwargs))


CUTTERS = {"torch": _torchs, "fla": _flas, "unknown": _unknown, "nobody": lambda *_: contextlib.nullcontext()}


def refusal_under(cutter, group):
    """The error of a fused model that is given this rank's part of a row, or None."""
    model, call = hybrid("plain").model(), _fragment_call(group)
    try:
        with CUTTERS[cutter](group, call):
            model(**call)
    except ValueError as error:
        return str(error)
    return None


def under_wrapped_helpers(wraps, group):
    """A library that swaps the layer's two helpers for each call, as HyperParallel's `gdn_ulysses` does.

    Returns this rank's part of the fused layer's output, and the same part of a stock layer's on the whole row.
    """
    stock, fused = (stock_model("qwen3_next") for _ in range(2))
    hp_modules.fuse(fused, quiet=True)
    scope = vars(sys.modules[type(stock).__module__])

    def whole(x, dim):
        parts = [torch.empty_like(x, memory_format=torch.contiguous_format) for _ in range(group.size())]
        dist.all_gather(parts, x.contiguous(), group)
        return torch.cat(parts, dim)

    def own(x, dim):
        return x.chunk(group.size(), dim)[group.rank()]

    def swapped():
        convolve, rule = scope["causal_conv1d_fn"], scope["torch_chunk_gated_delta_rule"]

        def convolve_whole(x, *args, **kwargs):
            return own(convolve(whole(x, 2), *args, **kwargs), 2)

        def rule_whole(q, k, v, g, beta, **kwargs):
            return own(rule(*(whole(x, 1) for x in (q, k, v, g, beta)), **kwargs)[0], 1), None

        if wraps:
            convolve_whole, rule_whole = functools.wraps(convolve)(convolve_whole), functools.wraps(rule)(rule_whole)
        return mock.patch.dict(scope, causal_conv1d_fn=convolve_whole, torch_chunk_gated_delta_rule=rule_whole)

    x = torch.randn(2, 24, 32, generator=torch.Generator().manual_seed(0))
    for model in (stock, fused):
        remembering(model, None)
    with torch.no_grad():
        expected = own(stock.model.layers[0].linear_attn(x), 1)
        for _ in range(2):
            with swapped():
                found = fused.model.layers[0].linear_attn(own(x, 1))
    return found, expected


def refusal_of_a_patched_convolution(group):
    model = hybrid("plain").model()
    model.model.layers[0].linear_attn.activation = "relu"
    try:
        hp_modules.context_parallel(model, group)
    except ValueError as error:
        return str(error)
    return None


def head_step(count, group):
    """A trainer's head on `count` tokens that all ranks have: its results, its gradients, and the rows it saved."""
    generator, saved = torch.Generator().manual_seed(0), []
    hidden, weight = (torch.randn(rows, 6, generator=generator).requires_grad_() for rows in (count, 11))
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        results = shared_log_probs(
            group, hidden, weight, torch.arange(count), return_entropy=True, metrics=("is_top1",)
        )
    (results[0].square() + results[1]).sum().backward()
    held = max(
        (each.untyped_storage().nbytes() for each in saved if each.shape[1:] == (6,) and len(each) != 11), default=0
    )
    return [each.detach() for each in results], (hidden.grad, weight.grad), held // (4 * 6)


def check_operators(results, length, dtype, tolerance):
    expected = operator_step(length, dtype, None)
    for name, value in expected.items():
        parts = [each[name].double() for each in results]
        found = sum(parts) if name in ("weight", "bias") else torch.cat(parts, 1)
        assert (found - value).norm() <= tolerance * value.norm(), name

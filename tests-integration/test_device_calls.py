"""What an operator asks of a device, read from the dry run."""

import sys
import traceback
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import pytest
import torch
from modules_support import batch, fused_copy, tiny_model
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hp_census._contracts.block import standing_in
from hp_ops._conformance.cases import Draw, all_suites
from hp_ops._conformance.compare import evaluate
from hp_ops._core import tiling
from hp_ops._core.chips import CHIPS
from hp_ops._core.kernel_op import ExpandKernelOps
from hp_ops._core.operator import OPERATORS
from hp_ops._core.simulation import Simulation, simulate
from hp_ops._ops.attention.cases import _case as attention
from hp_ops._ops.gated_delta_rule.cases import rule_case

SUITES = {suite.operator: suite for suite in all_suites()}
HALF = {torch.float16, torch.bfloat16}
FLOATS = {*HALF, torch.float32}
# From the operators' source in CANN's ops-math and ops-nn. An A2 runs these on its AI CPU, which is far slower than
# its cores.
AI_CPU = {"linalg_solve_triangular", "triangular_solve", "searchsorted", "bucketize", "cummax", "cummin"}
AI_CPU_FOR_INT64 = {"cumsum", "floor_divide"}
AI_CPU_EXCEPT_FOR = {
    "flip": {torch.float32, torch.float16, torch.int16, torch.int32, torch.int64},
    "sort": FLOATS,
    "scatter": {*FLOATS, torch.int32, torch.int8, torch.uint8},
    "scatter_add": {*FLOATS, torch.int32, torch.int8, torch.uint8},
    "masked_fill": {*FLOATS, torch.int32, torch.int8, torch.bool},
    "constant_pad_nd": {*FLOATS, torch.int32, torch.int8, torch.bool},
}
# Under a dispatch mode that expands custom ops, torch does not always reduce these to the calls above.
ALIASES = {"argsort": "sort", "pad": "constant_pad_nd"}


class Call(NamedTuple):
    name: str
    keywords: dict
    operands: list  # the dtypes of its positional tensors
    results: list


def call_of(func, args, kwargs, result):
    operands, results = ([leaf.dtype for leaf in tree_leaves(tree) if torch.is_tensor(leaf)] for tree in (args, result))
    return Call(func.overloadpacket.__name__, kwargs or {}, operands, results)


def dry_run_calls(suite, case, chip, backend="auto", frozen=()):
    """Each Triton launch and each torch or vendor call that computes, forward and backward, in bf16."""
    calls = []

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
            made = [leaf for leaf in tree_leaves(result) if torch.is_tensor(leaf)]
            may_alias = func.is_view or name == "_unsafe_view"  # `to` and `contiguous` are views that may copy
            if made and "empty" not in name and not (may_alias and torch._C._is_alias_of(made[0], args[0])):
                calls.append(call_of(func, args, kwargs, result))
            return result

    def record_launch(launch):
        calls.append(Call(launch.name, {}, [], []))

    simulation = Simulation(CHIPS[chip], dry_run=True, on_launch=record_launch)
    full_loops = mock.patch.object(tiling, "is_dry_run", lambda: False)
    with standing_in(None, ["torch_npu"]), simulate(simulation), full_loops, FakeTensorMode():
        arguments = {**case(Draw(torch.bfloat16, values=False)), "backend": backend}
        with Record(), ExpandKernelOps():
            evaluate(suite.function, arguments, frozen=frozen, gradient=lambda output: output.new_empty(output.shape))
    return calls


def runs_on_ai_cpu(call):
    name = "floor_divide" if call.keywords.get("rounding_mode") == "floor" else call.name.removesuffix("_")
    name = ALIASES.get(name, name)
    if name in AI_CPU_EXCEPT_FOR and call.operands:
        return call.operands[0] not in AI_CPU_EXCEPT_FOR[name]
    # A running sum's result has the dtype that it is computed in.
    return name in AI_CPU or (name in AI_CPU_FOR_INT64 and call.results[0] == torch.int64)


def passes_of(call):
    """How often an A2 goes over the tensor for a product of half precision and fp32, by CANN's `aclnn_mul.cpp`.

    Its kernel takes the pair but writes fp32, which a second pass narrows. `mul_` also widens its operand first.
    """
    if call.name in ("mul", "mul_") and torch.float32 in call.operands and call.results[0] in HALF:
        return 3 if call.name == "mul_" else 2
    return 1


def with_wide_dtypes(case):
    """Users' boundaries and indices are often int64, and their routers' weights fp32."""

    def build(draw):
        arguments = case(draw)
        narrow = [name for name, value in arguments.items() if getattr(value, "dtype", None) == torch.int32]
        if arguments.get("probs") is not None:
            arguments["probs"] = arguments["probs"].float()
        return arguments | {name: arguments[name].long() for name in narrow}

    return build


def on_an_a2():
    for name, operator in OPERATORS.items():
        for backend in ("auto", "triton", "torch"):
            if name in SUITES and backend in ("auto", *operator.backends):
                yield pytest.param(name, backend, marks=[pytest.mark.exhaustive] * (backend != "auto"))


def is_given(value):
    return torch.is_tensor(value) or value is True


def one_of_each_kind(suite):
    """A case for each set of tensors and switches, since sizes alone rarely change which calls are made."""
    kinds = {}
    for case in suite.cases.values():
        arguments = case(Draw(torch.bfloat16))
        kinds.setdefault(frozenset(name for name, value in arguments.items() if is_given(value)), case)
    return kinds.values()


@pytest.mark.parametrize(("operator", "backend"), list(on_an_a2()))
def test_nothing_runs_on_the_ai_cpu_or_takes_three_passes(operator, backend):
    suite = SUITES[operator]
    calls = [
        call
        for case in one_of_each_kind(suite)
        for frozen in ([(), ("cos", "sin")] if operator.startswith("rotary") else [()])
        for call in dry_run_calls(suite, with_wide_dtypes(case), "910b3", backend, frozen)
    ]
    assert calls
    assert not {call.name for call in calls if runs_on_ai_cpu(call)}
    assert max(map(passes_of, calls)) < 3


@pytest.mark.parametrize("operator", ["linear_cross_entropy", "moe_experts"])
def test_gradients_take_their_fp32_factors_in_one_pass(operator):
    suite = SUITES[operator]
    assert max(map(passes_of, dry_run_calls(suite, with_wide_dtypes(suite.cases["typical"]), "910b3"))) == 1


def test_rescaling_for_sinks_takes_two_passes():
    case = attention(8, 8, causal=True, sinks=True)
    assert max(map(passes_of, dry_run_calls(SUITES["attention"], case, "950"))) == 2


@pytest.mark.parametrize(
    ("compute", "expected"),
    [
        (lambda x: x.cumsum(0), True),
        (lambda x: x.cumsum(0, dtype=torch.int32), False),
        (lambda x: x.long() // 3, True),
        (lambda x: x.long().div(3, rounding_mode="floor"), True),
        (lambda x: x // 3, False),
        (lambda x: x.long().sort()[0], True),
        (lambda x: x.argsort(), True),
        (lambda x: x.float().sort()[0], False),
        (lambda x: x.float().argsort(), False),
        (lambda x: x.bfloat16().flip(0), True),
        (lambda x: x.half().flip(0), False),
        (lambda x: x.long().scatter_(0, x.long(), 1), True),
        (lambda x: x.scatter(0, x.long(), 1), False),
        (lambda x: x.long().masked_fill_(x > 0, 1), True),
        (lambda x: x.masked_fill(x > 0, 1), False),
        (lambda x: torch.nn.functional.pad(x.long(), (0, 1)), True),
        (lambda x: torch.nn.functional.pad(x > 0, (0, 1)), False),
        (lambda x: torch.searchsorted(x, x), True),
    ],
)
def test_planted_calls_are_told_apart(compute, expected):
    suite = SimpleNamespace(function=lambda x, backend: compute(x))
    calls = dry_run_calls(suite, lambda draw: {"x": torch.empty(4, dtype=torch.int32)}, "910b3")
    assert any(map(runs_on_ai_cpu, calls)) == expected


@pytest.mark.parametrize(
    ("family", "variant"),
    [
        *((family, "padded") for family in ("qwen3_moe", "qwen3_next", "deepseek_v4", "glm_moe_dsa", "inkling2")),
        ("deepseek_v4", "packed"),
        ("deepseek_v4", "bf16"),
        ("glm_moe_dsa", "short"),
        ("glm_moe_dsa", "hooked"),
        ("glm5_next", "packed"),
    ],
)
def test_no_code_of_a_fused_layer_needs_the_ai_cpu_or_takes_three_passes(family, variant):
    calls = []

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe(1)))
            caller = next(file for file in files if "/torch/" not in file)
            # The decoder finds packed samples once a step, outside every layer.
            if (
                "/hp_modules/" in caller
                and not caller.endswith("samples.py")
                and torch.is_tensor(tree_leaves(result)[0])
            ):
                calls.append(call_of(func, args, kwargs, result))
            return result

    length = 4 if variant == "short" else 24  # An indexer scores nothing when it may choose every key.
    model, inputs = fused_copy(tiny_model(family)), batch(length=length)
    if variant == "bf16":
        model.bfloat16()
    if variant == "packed":
        inputs |= {"position_ids": (torch.arange(length) % 16).expand(2, -1), "use_cache": False}
    else:
        inputs["attention_mask"] = torch.arange(length) >= torch.tensor([[0], [3]])
    if variant == "hooked":
        model.model.layers[0].self_attn.indexer.register_forward_hook(lambda module, args, indices: indices.long())
    with Record():
        model(**inputs).loss.backward()
    assert calls
    assert not {call.name for call in calls if runs_on_ai_cpu(call)}
    assert max(map(passes_of, calls)) < 3


QWEN3 = {"batch": 1, "heads": (32, 8), "features": (128, 128), "causal": True, "sinks": True}
LAYERS = {
    "padded attention": ("attention", attention(8192, 8192, mask=(1, 1, 1, 8192), window=128, **QWEN3)),
    "packed attention": ("attention", attention(8192, 8192, ends=[*range(256, 8193, 256)], **QWEN3)),
    "delta rule": ("chunk_gated_delta_rule", rule_case(2, 4096, (16, 32), (128, 128))),
    "packed delta rule": ("chunk_gated_delta_rule", rule_case(1, 8192, (16, 32), (128, 128), bounds=[0, 99, 8192])),
    "KDA": ("chunk_kimi_delta_attention", SUITES["chunk_kimi_delta_attention"].model_sizes["K 128"]),
    "mhc_pre": ("mhc_pre", SUITES["mhc_pre"].model_sizes["n 4, D 7168"]),
}


@pytest.mark.parametrize("chip", ["910b3", "950", "cuda"])
@pytest.mark.parametrize("layer", LAYERS)
def test_a_real_layer_makes_at_most_60_launches(layer, chip):
    operator, case = LAYERS[layer]
    assert len(dry_run_calls(SUITES[operator], case, chip)) <= 60


@pytest.mark.parametrize(
    ("rule", "kernel"),
    [
        ({"mask": (1, 1, 1, 8192)}, "efficient_attention"),
        ({"ends": [3, 8192]}, "flash_attention"),
        ({"window": 128}, "flash_attention"),
    ],
    ids=["padded", "packed", "window"],
)
def test_attention_on_a_gpu_is_one_kernel_each_way_and_no_other_product(rule, kernel):
    calls = dry_run_calls(SUITES["attention"], attention(8192, 8192, **rule, **QWEN3), "cuda")
    products = [call.name for call in calls if "attention" in call.name or "mm" in call.name]
    assert [kernel in name for name in products] == [True, True]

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
# From the operators' source in CANN's ops-math. An A2 runs these on its AI CPU, which is far slower than its cores.
AI_CPU = {"linalg_solve_triangular", "triangular_solve", "searchsorted", "bucketize", "cummax", "cummin"}
AI_CPU_FOR_INT64 = {"cumsum", "sort", "argsort", "floor_divide"}


class Call(NamedTuple):
    name: str
    keywords: dict
    dtypes: list  # of its results


def dry_run_calls(suite, case, chip, backend="auto"):
    """Each Triton launch and each torch or vendor call that computes, forward and backward, in bf16."""
    calls = []

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
            made = [leaf for leaf in tree_leaves(result) if torch.is_tensor(leaf)]
            may_alias = func.is_view or name == "_unsafe_view"  # `to` and `contiguous` are views that may copy
            if made and "empty" not in name and not (may_alias and torch._C._is_alias_of(made[0], args[0])):
                calls.append(Call(name, kwargs or {}, [leaf.dtype for leaf in made]))
            return result

    simulation = Simulation(CHIPS[chip], dry_run=True, on_launch=lambda launch: calls.append(Call(launch.name, {}, [])))
    full_loops = mock.patch.object(tiling, "is_dry_run", lambda: False)
    with standing_in(None, ["torch_npu"]), simulate(simulation), full_loops, FakeTensorMode():
        arguments = {**case(Draw(torch.bfloat16, values=False)), "backend": backend}
        with Record(), ExpandKernelOps():
            evaluate(suite.function, arguments, gradient=lambda output: output.new_empty(output.shape))
    return calls


def runs_on_ai_cpu(call):
    name = "floor_divide" if call.keywords.get("rounding_mode") == "floor" else call.name.removesuffix("_")
    # A sort's indices are always int64, and a running sum's result has the dtype that it is computed in.
    return name in AI_CPU or (name in AI_CPU_FOR_INT64 and call.dtypes[0] == torch.int64)


def with_int64(case):
    """Users' boundaries and indices often are."""

    def build(draw):
        arguments = case(draw)
        narrow = [name for name, value in arguments.items() if getattr(value, "dtype", None) == torch.int32]
        return arguments | {name: arguments[name].long() for name in narrow}

    return build


def on_an_a2():
    for name, operator in OPERATORS.items():
        for backend in ("auto", "triton", "torch"):
            if name in SUITES and backend in ("auto", *operator.backends):
                yield pytest.param(name, backend, marks=[pytest.mark.exhaustive] * (backend != "auto"))


def one_of_each_kind(suite):
    """A case for each set of tensor arguments, since sizes alone rarely change which calls are made."""
    kinds = {}
    for case in suite.cases.values():
        kinds.setdefault(
            frozenset(name for name, value in case(Draw(torch.bfloat16)).items() if torch.is_tensor(value)), case
        )
    return kinds.values()


@pytest.mark.parametrize(("operator", "backend"), list(on_an_a2()))
def test_nothing_runs_on_the_ai_cpu(operator, backend):
    suite = SUITES[operator]
    calls = [
        call for case in one_of_each_kind(suite) for call in dry_run_calls(suite, with_int64(case), "910b3", backend)
    ]
    assert calls
    assert not {call.name for call in calls if runs_on_ai_cpu(call)}


@pytest.mark.parametrize(
    ("compute", "expected"),
    [
        (lambda x: x.cumsum(0), True),
        (lambda x: x.cumsum(0, dtype=torch.int32), False),
        (lambda x: x.long() // 3, True),
        (lambda x: x.long().div(3, rounding_mode="floor"), True),
        (lambda x: x // 3, False),
        (lambda x: x.long().sort()[0], True),
        (lambda x: x.float().sort()[0], False),
        (lambda x: torch.searchsorted(x, x), True),
    ],
)
def test_planted_calls_are_told_apart(compute, expected):
    suite = SimpleNamespace(function=lambda x, backend: compute(x))
    calls = dry_run_calls(suite, lambda draw: {"x": torch.empty(4, dtype=torch.int32)}, "910b3")
    assert any(map(runs_on_ai_cpu, calls)) == expected


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_next", "deepseek_v4", "glm_moe_dsa", "inkling2"])
def test_no_code_of_a_fused_layer_needs_the_ai_cpu(family):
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
                calls.append(Call(func.overloadpacket.__name__, kwargs or {}, [tree_leaves(result)[0].dtype]))
            return result

    model, inputs = fused_copy(tiny_model(family)), batch(length=24)
    with Record():
        model(**inputs, attention_mask=torch.arange(24) >= torch.tensor([[0], [3]]))
    assert calls
    assert not {call.name for call in calls if runs_on_ai_cpu(call)}


QWEN3 = {"batch": 1, "heads": (32, 8), "features": (128, 128), "causal": True, "sinks": True}
LAYERS = {
    "padded attention": ("attention", attention(8192, 8192, mask=(1, 1, 1, 8192), window=128, **QWEN3)),
    "packed attention": ("attention", attention(8192, 8192, ends=[*range(256, 8193, 256)], **QWEN3)),
    "sparse attention": ("sparse_attention_with_sink", SUITES["sparse_attention_with_sink"].model_sizes["DeepSeek-V4"]),
    "delta rule": ("chunk_gated_delta_rule", rule_case(2, 4096, (16, 32), (128, 128))),
    "packed delta rule": ("chunk_gated_delta_rule", rule_case(1, 8192, (16, 32), (128, 128), bounds=[0, 99, 8192])),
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

"""The census's contracts against each release's real torch_npu: its schemas, shape rules and backward nodes."""

import ast
import contextlib
import dataclasses
import functools
import math
import zipfile
from unittest import mock

import pytest
import torch
from contracts_support import CALLS, RELEASES, backward, exists, kernel_of, layouts, saved_names
from torch.utils._python_dispatch import TorchDispatchMode

from hp_census import npu_contracts
from hp_census._contracts.registry import TORCH_NPU, contracted
from hp_census._contracts.releases import TORCH_NPU_VERSIONS, release_of
from hp_ops._core import cann as supported
from tools import torch_npu_wheels

each_release = pytest.mark.parametrize("cann", RELEASES)
_RULES = "torch_npu/op_plugin/meta/_meta_registrations.py"
# Shape rules that Huawei corrected in later wheels. They ignore a narrower value, lack group_type 2, give dgamma in
# half precision, or give Sinkhorn's caches the shape of its input. A contract must then agree with the newest rule.
_EARLY = {"npu_fusion_attention", "npu_fusion_attention_grad", "npu_grouped_matmul", "npu_rms_norm_backward"}
_ONE_RESULT = {"npu_sparse_flash_attention", "npu_lightning_indexer"}  # These refused to return any more.
CORRECTED_LATER = {
    "8.3.RC1": _EARLY,
    "8.5.0": _EARLY | _ONE_RESULT,
    "9.0.0": {"npu_fusion_attention", "npu_mhc_sinkhorn", *_ONE_RESULT},
    "9.1.0": {"npu_fusion_attention"},
}


def wheel_for(cann):
    """The contracts go back one release further than hp-ops does."""
    pinned = dataclasses.replace(supported.RELEASES["8.5.0"], torch_npu=TORCH_NPU_VERSIONS[release_of(cann)])
    with mock.patch.dict(supported.RELEASES, {cann: supported.RELEASES.get(cann, pinned)}):
        return torch_npu_wheels.wheel_for(cann)


@functools.cache
def rules_of(cann):
    """The wheel's meta kernels by op. Its function definitions and constants are run, and none of its imports."""
    with zipfile.ZipFile(torch_npu_wheels.download(wheel_for(cann).version)) as archive:
        tree = ast.parse(archive.read(_RULES))
    rules = {}

    def impl(_library, name, *_):
        return lambda rule: rules.setdefault(name, rule)

    scope = {"torch": torch, "math": math, "impl": impl, "m": None, "ops_error": str, "get_soc_version": lambda: 0}
    scope |= {name: mock.MagicMock() for name in ("torch_npu", "ErrCode", "warnings", "os")}
    for node in tree.body:
        if isinstance(node, ast.FunctionDef | ast.Assign):
            with contextlib.suppress(NameError, AttributeError):  # what belongs to other ops, and needs an import
                exec(compile(ast.Module([node], []), _RULES, "exec"), scope)
    return rules


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        results = func(*args, **kwargs or {})
        if func.namespace.startswith("hp_contract"):
            self.seen.append((func.overloadpacket.__name__, args, kwargs or {}, layouts(results)))
        return results


def calls_under(cann):
    """Every contract that the cases reach, forward and backward, with its arguments and its results' layouts."""
    with npu_contracts(cann) as torch_npu, Calls() as calls:
        for case in filter(lambda case: exists(case, cann), CALLS):
            results = getattr(torch_npu, kernel_of(case))(**CALLS[case]())
            if wheel_for(cann).saved(kernel_of(case)) is not None:
                backward(results)
    return calls.seen


def agrees(rule, args, kwargs, ours):
    try:
        return layouts(rule(*args, **kwargs)) == ours
    except RuntimeError:  # the rule refuses the call
        return False


@each_release
def test_the_contracts_follow_the_pinned_wheel(cann):
    with npu_contracts(cann) as torch_npu:
        assert torch_npu.__version__ == wheel_for(cann).version
    assert set(supported.RELEASES) <= set(RELEASES)
    assert {release_of(name) for name in RELEASES} == set(TORCH_NPU_VERSIONS)


@each_release
def test_a_contract_exists_where_its_kernel_does_and_has_its_schema(cann):
    with npu_contracts(cann) as torch_npu:
        for op in contracted(TORCH_NPU):
            real = sorted(str(schema).partition("::")[2] for schema in wheel_for(cann).schemas(op))
            assert hasattr(torch_npu, op) == hasattr(torch.ops.npu, op) == bool(real), op
            if real:
                packet = getattr(torch.ops.npu, op)
                ours = [getattr(packet, overload)._schema for overload in packet.overloads()]
                assert sorted(str(schema).partition("::")[2] for schema in ours) == real


@each_release
def test_a_contract_saves_what_the_real_backward_node_holds(cann):
    held = {}
    with npu_contracts(cann) as torch_npu:
        for case in filter(lambda case: exists(case, cann), CALLS):
            op, arguments = kernel_of(case), CALLS[case]()
            real = wheel_for(cann).saved(op)
            results, saved = saved_names(getattr(torch_npu, op), arguments)
            held.setdefault(op, set()).update(saved)
            if real is None:
                with pytest.raises(RuntimeError, match="no derivative"):
                    backward(results)
            wanted = {name for name in real or () if name in arguments or name.startswith("result")}
            # This one is a variable of the wheel's own, which is empty unless there are probs.
            if "permuted_tokens_for_backward" in (real or ()) and "probs" in arguments:
                wanted.add("permuted_tokens")
            assert saved == sorted(wanted), case
    for op, names in held.items():  # the calls, between them, give every optional tensor
        assert names == {name.removesuffix("_for_backward") for name in wheel_for(cann).saved(op) or ()}


@each_release
def test_results_have_the_shapes_and_dtypes_of_the_real_rules(cann):
    rules, corrected, without_rule = rules_of(cann), set(), set()
    for op, args, kwargs, ours in calls_under(cann):
        if op not in rules:
            without_rule.add(op)
        elif not agrees(rules[op], args, kwargs, ours):
            corrected.add(op)
            assert layouts(rules_of(RELEASES[-1])[op](*args, **kwargs))[: len(ours)] == ours, op
    assert corrected == CORRECTED_LATER.get(cann, set())
    assert without_rule == (
        {f"npu_mhc_{op}_backward" for op in ("pre", "sinkhorn", "post")} if cann >= "9.1" else set()
    )

"""`hp_ops.simulation`, used as another package would use it."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import hp_ops
from hp_ops.simulation import find_custom_op, is_dry_run, simulate


class SeeInside(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        op = find_custom_op(func)
        if op is None:
            return func(*args, **(kwargs or {}))
        with self:
            return op.run(*args)


@pytest.mark.parametrize(("chip", "backend"), [("cuda", "triton"), ("cpu", "torch")])
def test_a_dry_run_records_the_back_ends_of_its_chip(chip, backend):
    with simulate(chip, dry_run=True) as record, FakeTensorMode():
        assert is_dry_run()
        hp_ops.silu_mul(torch.empty(4, 8), torch.empty(4, 8))
    assert record.choices == {"silu_mul": {backend}}
    assert not is_dry_run()


def test_an_unknown_chip_is_refused():
    with pytest.raises(ValueError, match=r"unknown chip '910'.*910b3"), simulate("910"):
        pass


def test_a_mode_sees_the_calls_inside_an_op():
    with simulate("cpu", dry_run=True), FakeTensorMode(), SeeInside() as mode:
        hp_ops.rms_norm(torch.empty(4, 8), None)
    inside = mode.seen[mode.seen.index(torch.ops.hp.rms_norm_forward.default) + 1 :]
    assert any("rsqrt" in func.name() for func in inside)


def test_only_attention_declares_that_kind():
    kinds = {name: find_custom_op(getattr(torch.ops.hp, name).default).kind for name in list(torch.ops.hp)}
    assert {name for name, kind in kinds.items() if kind == "attention"} == {
        "attention_forward", "attention_backward", "sparse_attention_forward", "sparse_attention_backward"
    }  # fmt: skip
    assert kinds["attention_residuals_forward"] is None


def test_a_strange_op_in_our_namespace_is_an_error():
    assert find_custom_op(torch.ops.aten.mm.default) is None
    with torch.library._scoped_library("hp", "FRAGMENT") as library:
        library.define("strange(Tensor x) -> Tensor")
        with pytest.raises(LookupError, match="strange"):
            find_custom_op(torch.ops.hp.strange.default)

"""DeepSeek-V4.1's attention and selection."""

import contextlib
import sys
from types import ModuleType

import pytest
import torch
from contracts_support import HALF, backward, fp32, integers, layouts, saving, trained
from torch._subclasses.fake_tensor import FakeTensorMode

from hp_census import npu_sparse_attention_with_scalar_sink, v41_attention_contract, v41_indexer_contract

DEFAULT = "hyper_parallel.components.modules.shared_compressed_dsa_attention"


def inputs(keys=7, listed=4):
    return trained(2, 3, 5, 16), trained(2, 1, keys, 16), integers(2, 5, listed, dtype=torch.int64), fp32(3)


def module_with(**functions):
    module = ModuleType("attention")
    vars(module).update(functions)
    return module


@pytest.mark.parametrize("tensors", [contextlib.nullcontext, FakeTensorMode, lambda: torch.device("meta")])
@pytest.mark.parametrize(("keys", "listed", "rows"), [(7, 4, 8), (7, 6, 8), (7, 9, 11)])
def test_nine_tensors_are_saved_and_gradients_have_the_callers_shapes(tensors, keys, listed, rows):
    with tensors():
        query, key_value, _, sinks = arguments = inputs(keys, listed)
        out, saved = saving(npu_sparse_attention_with_scalar_sink, *arguments, 6, 0.25)
        backward(out)
    assert layouts(saved) == [
        ([10, 3, 16], HALF), ([2 * rows, 1, 16], HALF), ([10, 3, 6], HALF), ([2 * rows, 1, 6], HALF),
        ([10, 1, listed + 1], torch.int32), ([10, 3, 1], torch.float32), ([10, 3, 1], torch.float32),
        ([2, 5, 3, 16], HALF), ([2, 5, 3], torch.float32),
    ]  # fmt: skip
    assert saved[7].untyped_storage() is out.untyped_storage()
    assert layouts([query.grad, key_value.grad, sinks.grad]) == layouts([query, key_value, sinks])


def test_wrong_shapes_and_widths_are_refused():
    query, key_value, indices, sinks = inputs()
    with pytest.raises(ValueError, match=r"key_value \[B,1,L,D\].*\[2, 7, 1, 16\]"):
        npu_sparse_attention_with_scalar_sink(query, key_value.transpose(1, 2), indices, sinks, 6, 0.25)
    with pytest.raises(ValueError, match="rope_head_dim"), v41_attention_contract(None):
        pass


def test_both_attention_functions_are_bound_and_restored(monkeypatch):
    module = module_with(npu_sparse_attention_with_scalar_sink=abs, _reference_sparse_attention=len)
    before = dict(vars(module))
    monkeypatch.setitem(sys.modules, DEFAULT, module)
    with pytest.raises(KeyError), v41_attention_contract(6) as applied:  # noqa: PT012
        assert applied is True
        _, by_kernel = saving(module.npu_sparse_attention_with_scalar_sink, *inputs(), 6, 0.25)
        _, by_reference = saving(module._reference_sparse_attention, *inputs(), scale=0.25)
        assert layouts(by_kernel) == layouts(by_reference) != []
        raise KeyError
    assert vars(module) == before


def test_a_module_with_one_of_the_two_is_left_alone():
    module = module_with(_reference_sparse_attention=len)
    with v41_attention_contract(6, module=module) as applied:
        assert applied is False
        assert module._reference_sparse_attention is len


def test_selection_runs_without_a_graph():
    def select(x):
        return x.exp()

    module = module_with(compressed_causal_topk=select, compressed_candidate_topk=select, other=select)
    before = dict(vars(module))
    with v41_indexer_contract(module=module) as applied:
        assert applied is True
        assert saving(module.compressed_causal_topk, fp32(2))[1] == []
        assert torch.equal(module.compressed_candidate_topk(fp32(2)), torch.ones(2).exp())
        assert module.other is select
    assert vars(module) == before


def test_a_missing_module_does_not_apply_and_a_broken_one_is_an_error(tmp_path, monkeypatch):
    with v41_attention_contract(6) as attention, v41_indexer_contract() as indexer:
        assert (attention, indexer) == (False, False)
    (tmp_path / "broken_attention.py").write_text("import its_missing_dependency")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ImportError, match="its_missing_dependency"), v41_indexer_contract("broken_attention"):
        pass

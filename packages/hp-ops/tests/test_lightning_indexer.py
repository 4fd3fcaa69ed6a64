import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from ops_support import SUITES, draw_for
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import hp_ops
from hp_ops._conformance.compare import outputs_of
from hp_ops._core.chips import CHIPS
from hp_ops._core.kernel_op import ExpandKernelOps
from hp_ops._core.simulation import Simulation, simulate

SELECTIONS = [name for name in SUITES if name.startswith("compressed_")]
BY_QUERY = ("query", "merge_weight", "candidate_blocks", "minimum_key_indices", "visible_key_counts")
selections = pytest.mark.parametrize("operator", SELECTIONS)


def typical(operator):
    return SUITES[operator].cases["typical"](draw_for())


def chosen(operator, arguments, backend="torch"):
    """Each result as lists, without the padding, whose width follows the number of keys."""
    results = outputs_of(getattr(hp_ops, operator)(**arguments, backend=backend))
    return [[[[j for j in row if j >= 0] for row in sample] for sample in result.tolist()] for result in results]


def of_queries(arguments, span):
    return {name: value[:, span] if name in BY_QUERY else value for name, value in arguments.items()}


@selections
@settings(derandomize=True, deadline=None, max_examples=25, database=None)
@given(sizes=st.lists(st.integers(1, 9), min_size=5, max_size=5), offset=st.integers(0, 20), keys=st.integers(1, 13))
def test_any_sizes_choose_as_the_reference_does(operator, sizes, offset, keys):
    arguments = typical(operator)
    names = ("compress_ratio", "query_chunk_size", "sparse_count", "topk_blocks", "block_size")
    arguments |= {name: size for name, size in zip(names, sizes, strict=True) if name in arguments}
    arguments |= {"query_offset": offset, "key": arguments["key"][:, :keys]}
    function = getattr(hp_ops, operator)
    torch.testing.assert_close(function(**arguments, backend="torch"), function(**arguments, backend="eager"))


@selections
@pytest.mark.parametrize("backend", ["eager", "torch"])
@pytest.mark.parametrize("future", ["cut off", 1e4, torch.nan])
def test_later_tokens_never_change_earlier_choices(operator, backend, future):
    arguments, prefix = typical(operator), 19
    expected = [[sample[:prefix] for sample in result] for result in chosen(operator, arguments, backend)]
    if future == "cut off":
        arguments = {**of_queries(arguments, slice(prefix)), "key": arguments["key"][:, : prefix // 2]}
    else:
        arguments["key"][:, prefix // 2 :] = future
        arguments["query"][:, prefix:] = future
    assert [[sample[:prefix] for sample in result] for result in chosen(operator, arguments, backend)] == expected


@selections
def test_a_shard_of_the_sequence_chooses_as_the_whole_does(operator):
    arguments = typical(operator)
    shard = chosen(operator, {**of_queries(arguments, slice(11, None)), "query_offset": 11})
    assert shard == [[sample[11:] for sample in result] for result in chosen(operator, arguments)]


@selections
def test_ranks_that_share_the_heads_choose_as_one_does(operator):
    arguments, sent = typical(operator), []

    def rank(heads, reduce_sum):
        own = {name: arguments[name][:, :, heads] for name in ("query", "merge_weight")}
        return chosen(operator, {**arguments, **own, "reduce_sum": reduce_sum})

    rank(slice(1), lambda scores: sent.append(scores.clone()) or scores)
    assert len(sent) == 2  # one exchange for each chunk
    assert rank(slice(1, None), lambda scores: scores.add_(sent.pop(0))) == chosen(operator, arguments)


class _LargestBuffer(TorchDispatchMode):
    bytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not func.is_view:
            sizes = [leaf.numel() * leaf.element_size() for leaf in tree_leaves(result) if torch.is_tensor(leaf)]
            self.bytes = max([self.bytes, *sizes])
        return result


def test_at_128k_tokens_no_buffer_outgrows_the_result():
    with simulate(Simulation(CHIPS["910b3"], dry_run=True)), FakeTensorMode():
        tensors = torch.empty(1, 2**17, 64, 128), torch.empty(1, 2**15, 128), torch.empty(1, 2**17, 64)
        with _LargestBuffer() as largest, ExpandKernelOps():
            indices = hp_ops.compressed_causal_topk(*tensors, compress_ratio=4, sparse_count=512, backend="torch")
    assert largest.bytes == indices.numel() * 4

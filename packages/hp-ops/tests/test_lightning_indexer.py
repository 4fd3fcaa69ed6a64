from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from ops_support import DEVICE, INTERPRETING, SUITES, assert_matches_reference, draw_for, guarded_memory
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import hp_ops
from hp_ops._conformance.cases import Draw
from hp_ops._conformance.compare import outputs_of
from hp_ops._core.chips import CHIPS
from hp_ops._core.kernel_op import ExpandKernelOps
from hp_ops._core.simulation import Simulation, simulate
from hp_ops._ops.lightning_indexer import triton_backend
from tools.traffic import watch_accesses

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


def long_sequence(operator, **changes):
    """Queries and keys fill several tiles, some of which causality hides. Scores are exact, and many tie."""
    draw = draw_for(torch.bfloat16)
    arguments = {
        "query": draw.integers(-1, 2, 2, 70, 2, 4, dtype=draw.dtype),
        "key": draw.integers(-1, 2, 2, 530, 4, dtype=draw.dtype),
        "merge_weight": draw.integers(-2, 3, 2, 70, 2, dtype=torch.float32),
        "minimum_key_indices": draw.integers(0, 9, 2, 70),
        "visible_key_counts": draw.integers(400, 800, 2, 70),
        "compress_ratio": 1,
        "query_offset": 448,
        "sparse_count": 300,
        "topk_blocks": 20,
        "candidate_blocks": draw.integers(-1, 180, 2, 70, 4),
    }
    known = typical(operator)
    return (
        known | {name: value for name, value in arguments.items() if name in known or name == "query_offset"} | changes
    )


@pytest.mark.parametrize(
    "scratch",
    [pytest.param(triton_backend._SCRATCH, marks=pytest.mark.exhaustive), 2**16],
    ids=["one span", "several spans"],
)
@pytest.mark.parametrize("operator", ["compressed_causal_topk_and_candidates", "compressed_candidate_topk"])
def test_triton_breaks_ties_across_tiles_as_the_reference_does(operator, scratch):
    with guarded_memory(), mock.patch.object(triton_backend, "_SCRATCH", scratch):
        assert_matches_reference(SUITES[operator], "triton", long_sequence(operator))


@pytest.mark.skipif(not INTERPRETING, reason="loads are counted in the interpreter")
def test_triton_scores_no_tile_that_causality_hides():
    def operand_loads(query_offset):
        arguments = of_queries(long_sequence("compressed_causal_topk"), slice(65))
        accesses = []
        with watch_accesses(accesses.append):
            hp_ops.compressed_causal_topk(**{**arguments, "query_offset": query_offset}, backend="triton")
        return sum(access.item_bytes == 2 for access in accesses)

    # A tile has 64 queries and 256 keys, and loads its keys and two heads in each of two samples. The first 64 queries
    # reach the 257th key only at the second offset.
    assert (operand_loads(192), operand_loads(193)) == (3 * 6, 4 * 6)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's arithmetic on NaN
@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("operator", ["compressed_causal_topk_and_candidates", "compressed_candidate_topk"])
def test_a_score_that_is_not_finite_is_never_chosen(operator, backend):
    arguments = typical(operator)
    arguments["key"][:, 2, 0], arguments["key"][:, 4, 0] = torch.nan, torch.inf
    assert_matches_reference(SUITES[operator], backend, arguments)


@selections
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("backend", ["eager", "torch", "triton"])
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
@pytest.mark.parametrize("backends", [("torch", "torch"), ("torch", "triton"), ("triton", "torch")], ids="+".join)
def test_ranks_that_share_the_heads_choose_as_one_does(operator, backends):
    arguments, sent = typical(operator), []

    def rank(backend, heads, reduce_sum):
        own = {name: arguments[name][:, :, heads] for name in ("query", "merge_weight")}
        return chosen(operator, {**arguments, **own, "reduce_sum": reduce_sum}, backend)

    rank(backends[0], slice(1), lambda scores: sent.append(scores.clone()) or scores)
    assert len(sent) == 2  # one exchange for each chunk
    assert rank(backends[1], slice(1, None), lambda scores: scores.add_(sent.pop(0))) == chosen(operator, arguments)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="Dynamo in torch 2.7 cannot trace the allocation of the results")
def test_reduce_sum_compiles_to_one_graph_where_auto_prefers_triton():
    suite = SUITES["compressed_causal_topk"]
    arguments = suite.cases["summed over ranks"](draw_for())
    with simulate(Simulation(CHIPS["cuda"])):
        assert hp_ops.explain_backend(suite.function, **arguments).backend == "triton"
        compiled = torch.compile(hp_ops.compressed_causal_topk, fullgraph=True, backend="eager")
        torch.testing.assert_close(compiled(**arguments), suite.function(**arguments, backend="eager"))


def test_triton_leaves_reduce_sum_on_fake_tensors_to_torch():
    with simulate(Simulation(CHIPS["cuda"])), FakeTensorMode():
        arguments = SUITES["compressed_causal_topk"].cases["summed over ranks"](
            Draw(torch.float32, DEVICE, values=False)
        )
        assert "reduce_sum" in hp_ops.explain_backend(hp_ops.compressed_causal_topk, **arguments).passed_over["triton"]


@pytest.mark.parametrize(("keys", "width", "limit"), [(4, 257, "at most 256"), (2**24, 8, r"2\^24")])
def test_triton_refuses_sizes_beyond_its_tiles(keys, width, limit):
    tensors = (torch.empty(shape, device="meta") for shape in ((1, 4, 2, width), (1, keys, width), (1, 4, 2)))
    with pytest.raises(ValueError, match=limit):
        hp_ops.compressed_causal_topk(*tensors, compress_ratio=1, sparse_count=2, backend="triton")


class _LargestBuffer(TorchDispatchMode):
    bytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not func.is_view:
            sizes = [leaf.numel() * leaf.element_size() for leaf in tree_leaves(result) if torch.is_tensor(leaf)]
            self.bytes = max([self.bytes, *sizes])
        return result


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_at_128k_tokens_no_buffer_outgrows_the_result(backend):
    with simulate(Simulation(CHIPS["910b3"], dry_run=True)), FakeTensorMode():
        tensors = torch.empty(1, 2**17, 64, 128), torch.empty(1, 2**15, 128), torch.empty(1, 2**17, 64)
        with _LargestBuffer() as largest, ExpandKernelOps():
            indices = hp_ops.compressed_causal_topk(*tensors, compress_ratio=4, sparse_count=512, backend=backend)
    assert largest.bytes == indices.numel() * 4

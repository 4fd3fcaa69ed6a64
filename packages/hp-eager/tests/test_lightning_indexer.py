import pytest
import torch

import hp_eager


def select(function, scores, *candidates, **options):
    """The choice of one query, which sees all the keys unless `options` say otherwise, given their scores."""
    key = torch.tensor(scores, dtype=torch.float32)[None, :, None]
    options = {"compress_ratio": 1, "query_offset": len(scores) - 1, **options}
    blocks = [torch.tensor([[listed]]) for listed in candidates]
    result = function(torch.ones(1, 1, 1, 1), key, torch.ones(1, 1, 1), *blocks, **options)
    assert result.dtype == torch.int32
    return result[0, 0].tolist()


@pytest.mark.parametrize(
    ("scores", "options", "expected"),
    [
        ([1, 5, 2, 4, 9], {}, [1, 3, 4]),
        ([-1, 0, -7, 2, -3], {}, [0, 1, 3]),  # the ReLU makes four of them tie
        ([1, 2], {}, [0, 1]),
        ([1, 5, 2, 4, 9], {"compress_ratio": 4, "query_offset": 10}, [0, 1, -1]),
        ([1, 5, 2, 4, 9], {"compress_ratio": 4, "query_offset": 11}, [0, 1, 2]),
        ([1, 5, 2, 4, 9], {"compress_ratio": 4, "query_offset": 2}, [-1, -1, -1]),
        ([1, 5, 2, 4, 9], {"minimum_key_indices": torch.tensor([[3]])}, [3, 4, -1]),
        ([1, 5, 2, 4, 9], {"visible_key_counts": torch.tensor([[4]])}, [1, 2, 3]),
        ([torch.inf, 5, torch.nan, 4], {}, [1, 3, -1]),
        ([1, 5, 2, 4, 9], {"reduce_sum": torch.neg}, [0, 2, 3]),
    ],
)
def test_topk(scores, options, expected):
    assert select(hp_eager.compressed_causal_topk, scores, sparse_count=3, **options) == expected


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [1, 3]),  # block 1 has the best key, though not the best sum; block 3 holds the last key
        ({"query_offset": 4}, [1, 2]),
        ({"query_offset": 1}, [0, -1]),
        ({"query_offset": 0, "compress_ratio": 2}, [-1, -1]),
        ({"minimum_key_indices": torch.tensor([[4]])}, [2, 3]),
    ],
)
def test_candidates(options, expected):
    scores = [7, 7, 0, 8, 1, 2, 0]
    assert select(hp_eager.compressed_causal_candidates, scores, topk_blocks=2, block_size=2, **options) == expected


@pytest.mark.parametrize(
    ("blocks", "count", "expected"),
    [([2, -1, 0], 2, [1, 4]), ([1, 1], 3, [2, 3, -1]), ([2, 9, -1], 8, [4, -1, -1, -1, -1, -1])],
)
def test_candidate_topk(blocks, count, expected):
    scores = [1, 3, 8, 9, 2]
    assert select(hp_eager.compressed_candidate_topk, scores, blocks, sparse_count=count, block_size=2) == expected


def test_heads_are_rectified_before_they_are_weighted():
    query, key = torch.eye(2)[None, None], torch.tensor([[[3.0, 4.0], [1.0, -9.0], [2.0, 0.0]]])
    options = {"compress_ratio": 1, "query_offset": 2, "sparse_count": 1}
    assert hp_eager.compressed_causal_topk(query, key, torch.tensor([[[1.0, -1.0]]]), **options).item() == 2


def test_the_combined_selection_gives_both_results():
    tensors, blocks = (torch.randn(2, 30, 3, 4), torch.randn(2, 15, 4), torch.randn(2, 30, 3)), {"block_size": 4}
    options = {"compress_ratio": 2, "query_chunk_size": 7}
    both = hp_eager.compressed_causal_topk_and_candidates(*tensors, sparse_count=5, topk_blocks=2, **blocks, **options)
    assert torch.equal(both[0], hp_eager.compressed_causal_topk(*tensors, sparse_count=5, compress_ratio=2))
    assert torch.equal(both[1], hp_eager.compressed_causal_candidates(*tensors, topk_blocks=2, **blocks, **options))

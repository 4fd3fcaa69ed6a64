from typing import Any

import torch

from hp_ops._conformance.cases import Case, Draw, Suite
from hp_ops._conformance.layer import Layer
from hp_ops._ops.lightning_indexer.small_case import UNTIED

_LAYER_COUNTS = {"sparse_count": 64, "topk_blocks": 8, "block_size": 16}


def untied(base: Case) -> Case:
    def build(draw: Draw) -> dict[str, Any]:
        arguments = base(draw)
        return arguments | {name: make(draw, arguments[name].shape).to(draw.dtype) for name, make in UNTIED.items()}

    return build


def _suite(operator: str, **counts: int) -> Suite:
    def case(batch: int, sequence: int, keys: int, heads: int = 3, width: int = 8, **options: Any) -> Case:
        def whole_numbers(draw: Draw, *shape: int) -> torch.Tensor:
            """Their scores are exact in fp32, so every device must make the same choice. Many scores tie."""
            return draw.integers(-2, 3, *shape, dtype=draw.dtype)

        def build(draw: Draw) -> dict[str, Any]:
            arguments = {
                "query": whole_numbers(draw, batch, sequence, heads, width),
                "key": whole_numbers(draw, batch, keys, width),
                "merge_weight": whole_numbers(draw, batch, sequence, heads),
                "minimum_key_indices": draw.integers(-1, 3, batch, sequence),
                "visible_key_counts": draw.integers(0, 3 * keys + 1, batch, sequence, dtype=torch.int32),
            }
            if operator == "compressed_candidate_topk":
                arguments["candidate_blocks"] = draw.integers(-2, keys // 3 + 2, batch, sequence, 4, dtype=torch.int32)
            return {**arguments, "compress_ratio": 2, "query_chunk_size": 16, **counts, **options}

        return build

    unbounded: dict[str, Any] = {"minimum_key_indices": None, "visible_key_counts": None}
    sizes = {name: _LAYER_COUNTS[name] for name in counts}

    def layer(tokens: int, heads: int = 32, bounded: bool = False, **options: Any) -> Case:
        settings = {"compress_ratio": 4, "query_chunk_size": 256, **sizes, **({} if bounded else unbounded), **options}
        whole = case(1, tokens, tokens // 4, heads, 128, **settings)
        if operator == "compressed_causal_topk":
            return untied(whole)
        if operator != "compressed_candidate_topk":
            return whole
        return lambda draw: {**whole(draw), "candidate_blocks": draw.integers(0, max(tokens // 64, 1), 1, tokens, 8)}

    def huge(draw: Draw) -> dict[str, Any]:
        tensors = {"query": draw(1025, 64, 128, 256), "key": draw(1025, 2, 256), "merge_weight": draw(1025, 64, 128)}
        return {**tensors, "compress_ratio": 2, **counts}

    deepseek: dict[str, Any] = {"sparse_count": 512} if "sparse_count" in counts else {}
    invalid: dict[str, Case] = {
        "query: rank": lambda draw: {"query": draw(2, 27, 8)},
        "key: width": lambda draw: {"key": draw(2, 13, 7)},
        "merge_weight: heads": lambda draw: {"merge_weight": draw(2, 27, 2)},
        "minimum_key_indices: floating": lambda draw: {"minimum_key_indices": draw(2, 27)},
        "visible_key_counts: length": lambda draw: {"visible_key_counts": draw.integers(0, 9, 2, 26)},
        "compress_ratio: zero": lambda draw: {"compress_ratio": 0},
        "query_offset: negative": lambda draw: {"query_offset": -1},
        "reduce_sum: no function": lambda draw: {"reduce_sum": 2},
        f"{next(iter(counts))}: zero": lambda draw: {next(iter(counts)): 0},
    }
    if operator == "compressed_candidate_topk":
        invalid["candidate_blocks: rank"] = lambda draw: {"candidate_blocks": draw.integers(0, 3, 2, 27)}
    real_width = {
        f"128 features, ratio {ratio}": untied(case(1, 25, 25 // ratio, 2, 128, compress_ratio=ratio, **unbounded))
        for ratio in (1, 4)
    }
    return Suite(
        operator,
        cases={
            "typical": case(2, 27, 13),
            "one element": case(1, 1, 1, 1, 1, compress_ratio=1, **unbounded),
            "fewer keys than places": case(2, 9, 2, **unbounded),
            "chunks that see nothing": case(1, 40, 2, compress_ratio=20, **unbounded),
            "a later shard of the sequence": case(2, 5, 50, query_offset=70),
            "summed over ranks": case(2, 27, 13, reduce_sum=torch.neg),
            **(real_width if operator == "compressed_causal_topk" else {}),
        },
        empty={"no queries": case(2, 0, 4), "no batch": case(0, 5, 4), "no keys": case(2, 5, 0)},
        invalid=invalid,
        realistic=Layer(layer),
        model_sizes={
            "DeepSeek-V4": layer(4096, 64, **deepseek),
            "short and packed": layer(1024, 64, bounded=True),
        },
        huge={"queries": huge} if operator == "compressed_causal_topk" else {},
        constants=("query", "key", "merge_weight"),
    )


SUITES = [
    _suite("compressed_causal_topk", sparse_count=5),
    _suite("compressed_causal_candidates", topk_blocks=2, block_size=3),
    _suite("compressed_causal_topk_and_candidates", sparse_count=5, topk_blocks=2, block_size=3),
    _suite("compressed_candidate_topk", sparse_count=5, block_size=3),
]

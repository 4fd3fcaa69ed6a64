"""Contracts: shape-only operators that return a vendor kernel's outputs and save what its backward takes."""

from hp_census._contracts.block import npu_contracts, standing_in
from hp_census._contracts.registry import register_contract
from hp_census._contracts.v41 import npu_sparse_attention_with_scalar_sink, v41_attention_contract, v41_indexer_contract

__all__ = [
    "npu_contracts",
    "npu_sparse_attention_with_scalar_sink",
    "register_contract",
    "standing_in",
    "v41_attention_contract",
    "v41_indexer_contract",
]

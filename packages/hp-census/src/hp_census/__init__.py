"""The memory of a training step, counted on fake tensors."""

import importlib
from typing import TYPE_CHECKING, Any

from hp_census._census import census
from hp_census._errors import CensusError
from hp_census._report import Report

if TYPE_CHECKING:
    from hp_census._contracts import (
        npu_contracts,
        npu_sparse_attention_with_scalar_sink,
        register_contract,
        v41_attention_contract,
        v41_indexer_contract,
    )

__all__ = [
    "CensusError",
    "Report",
    "census",
    "npu_contracts",
    "npu_sparse_attention_with_scalar_sink",
    "register_contract",
    "v41_attention_contract",
    "v41_indexer_contract",
]


def __getattr__(name: str) -> Any:
    """The contracts need torch, which `hp-census --help` should not wait for."""
    if name in __all__:
        return getattr(importlib.import_module("hp_census._contracts"), name)
    raise AttributeError(f"module 'hp_census' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

"""The memory and the time of a training step, counted on fake tensors.

A census passes through six stages, each a folder: `_inputs`, `_setup`, `_trace`, `_schedule`, `_cost` and `_report`.
`_run` takes one job through them, and `_search` prices several. `_write` writes one for a trainer.
`_contracts` stands in for vendor kernels.
"""

import importlib
from typing import TYPE_CHECKING, Any

from hp_census._census import census
from hp_census._errors import CensusError
from hp_census._report import Report

if TYPE_CHECKING:
    from hp_census._contracts.block import npu_contracts
    from hp_census._contracts.device_checks import passing_npu_checks
    from hp_census._contracts.registry import register_contract
    from hp_census._contracts.v41 import (
        npu_sparse_attention_with_scalar_sink,
        v41_attention_contract,
        v41_indexer_contract,
    )

__all__ = [
    "CensusError",
    "Report",
    "census",
    "npu_contracts",
    "npu_sparse_attention_with_scalar_sink",
    "passing_npu_checks",
    "register_contract",
    "v41_attention_contract",
    "v41_indexer_contract",
]


def __getattr__(name: str) -> Any:
    """Import the contracts on first use. They need torch, which `hp-census --help` should not wait for."""
    if name in __all__:
        modules = {"npu_contracts": "block", "passing_npu_checks": "device_checks", "register_contract": "registry"}
        module = modules.get(name, "v41")
        return getattr(importlib.import_module(f"hp_census._contracts.{module}"), name)
    raise AttributeError(f"module 'hp_census' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

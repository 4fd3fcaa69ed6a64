"""The memory of a training step, counted on fake tensors."""

from hp_census._census import census
from hp_census._errors import CensusError
from hp_census._report import Report

__all__ = ["CensusError", "Report", "census"]

"""Whether kernels may add with atomics, whose order varies from run to run."""

import torch

from hp_ops._core.compiling import constant_when_compiled


@constant_when_compiled
def must_repeat_exactly() -> bool:
    return torch.are_deterministic_algorithms_enabled() and not torch.is_deterministic_algorithms_warn_only_enabled()

"""The settings of DeepSpeed's ZeRO that change memory or time."""

from typing import NamedTuple


class ZeroConfig(NamedTuple):
    """The fields are keys of `zero_optimization`, less `stage3_`, with DeepSpeed's defaults. Sizes count elements.

    A size of None is "auto", which Transformers works out from the model's width.
    """

    reduce_bucket_size: int | None = 500_000_000
    prefetch_bucket_size: int | None = 50_000_000
    param_persistence_threshold: int | None = 100_000
    max_live_parameters: int = 1_000_000_000
    max_reuse_distance: int = 1_000_000_000
    sub_group_size: int = 1_000_000_000
    overlap_comm: bool | None = None
    round_robin_gradients: bool = False

    def overlaps(self, stage: int) -> bool:
        """Whether transfers run beside kernels. Unless it is told, DeepSpeed has that on in stage 3 alone."""
        return stage == 3 if self.overlap_comm is None else self.overlap_comm

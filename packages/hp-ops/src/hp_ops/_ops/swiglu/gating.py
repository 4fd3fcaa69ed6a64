from typing import NamedTuple


class Gating(NamedTuple):
    """How gate and up are combined: the keywords of `swiglu`, in the order in which the custom ops take them."""

    limit: float | None
    activation: str
    alpha: float = 1.0
    up_offset: float = 0.0
    interleaved: bool = False

"""How the kernels of all heads read logits."""

import triton.language as tl

from hp_ops._core.triton_language import device_function, widen
from hp_ops._ops.linear_log_probs import softmax

LOWEST = tl.constexpr(softmax.LOWEST)


@device_function
def at_least(values: tl.tensor, floor: tl.tensor) -> tl.tensor:
    """This keeps a NaN. The plain `tl.maximum` drops it, for which Ascend takes four more passes."""
    return tl.maximum(values, floor, propagate_nan=tl.PropagateNan.ALL)


@device_function
def _tanh(values: tl.tensor) -> tl.tensor:
    """Near zero the exponential form cancels, and a cap would magnify its error, so there the series is used."""
    squares = values * values
    series = 1.0 + squares * (-1 / 3 + squares * (2 / 15 + squares * (-17 / 315 + squares * (62 / 2835))))
    return tl.where(squares < 0.0625, values * series, 1.0 - 2.0 / (1.0 + tl.exp(2.0 * values)))


@device_function
def load_logits(pointers: tl.tensor, live: tl.tensor, scale: tl.tensor, softcap: tl.tensor) -> tl.tensor:
    """Logits in fp32, after their scale and cap. Masked lanes get -inf, or `-softcap` if there is a cap."""
    values = widen(tl.load(pointers, mask=live, other=float("-inf")))
    if scale is not None:
        values *= scale
    if softcap is not None:
        values = softcap * _tanh(values * (1.0 / softcap))
    return values


@device_function
def without_tail(values: tl.tensor, columns: tl.tensor, width: tl.tensor, filler: tl.constexpr) -> tl.tensor:
    return tl.where(columns.to(tl.float32)[None, :] < width, values, filler)


@device_function
def cap_slopes(values: tl.tensor, softcap: tl.tensor) -> tl.tensor:
    """The derivative of the cap, from the values that it gave."""
    return 1.0 - values * values * (1.0 / (softcap * softcap))

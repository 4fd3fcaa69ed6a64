import torch
from torch import Tensor

from hp_eager._checks import check_choice, check_floating, check_has_features, check_same_device, check_shape
from hp_eager.precision import compute_dtype


def rotary_mul(x: Tensor, cos: Tensor, sin: Tensor, rotary_mode: str = "half") -> Tensor:
    """Rotary position embedding: `x * cos + turned(x) * sin`, where a pair (a, b) turns to (-b, a).

    x is `[..., D]`. cos and sin are `[..., R]`, with R even and at most D, and broadcast over x's other axes.
    Features past R pass through. "half" pairs feature i with i + R/2, "interleave" 2i with 2i + 1.
    Returns x's shape and dtype.
    """
    check_rotary_mul(x, cos, sin, rotary_mode)
    dtype, width = compute_dtype(x, cos, sin), cos.shape[-1]
    leading = x[..., :width].to(dtype)
    pairs, axis = ((2, width // 2), -2) if rotary_mode == "half" else ((width // 2, 2), -1)
    a, b = leading.unflatten(-1, pairs).unbind(axis)
    turned = torch.stack((-b, a), axis).flatten(-2)
    rotated = leading * cos.to(dtype) + turned * sin.to(dtype)
    if width < x.shape[-1]:
        rotated = torch.cat((rotated, x[..., width:].to(dtype)), -1)
    return rotated.to(x.dtype)


def rotary_mul_qk(
    query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, rotary_mode: str = "half"
) -> tuple[Tensor, Tensor]:
    """`rotary_mul` of query and of key, with the same tables. The two may differ in shape, as in their head counts."""
    check_rotary_mul_qk(query, key, cos, sin, rotary_mode)
    return rotary_mul(query, cos, sin, rotary_mode), rotary_mul(key, cos, sin, rotary_mode)


def check_rotary_mul_qk(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, rotary_mode: str) -> None:
    check_rotary_mul(query, cos, sin, rotary_mode, "query")
    check_rotary_mul(key, cos, sin, rotary_mode, "key")


def check_rotary_mul(x: Tensor, cos: Tensor, sin: Tensor, rotary_mode: str, name: str = "x") -> None:
    check_floating(**{name: x}, cos=cos, sin=sin)
    check_has_features(name, x)
    check_has_features("cos", cos)
    check_shape("sin", sin, cos.shape)
    check_same_device(**{name: x}, cos=cos, sin=sin)
    check_choice("rotary_mode", rotary_mode, ("half", "interleave"))
    if cos.shape[-1] % 2 or cos.shape[-1] > x.shape[-1]:
        raise ValueError(f"cos must have an even width of at most {name}'s {x.shape[-1]}, not {cos.shape[-1]}")
    broadcasts = cos.dim() <= x.dim()
    for axis in range(2, min(cos.dim(), x.dim()) + 1):
        broadcasts = broadcasts and (cos.shape[-axis] == 1 or cos.shape[-axis] == x.shape[-axis])
    if not broadcasts:
        raise ValueError(f"cos of shape {list(cos.shape)} does not broadcast over {name} of shape {list(x.shape)}")

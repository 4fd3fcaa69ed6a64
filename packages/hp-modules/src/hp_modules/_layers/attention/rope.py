"""What an attention layer's own forward finds in place of its RoPE helper."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

import hp_ops
from hp_modules._core.forwards import by_name
from hp_modules._core.guards import are_plain
from hp_modules._core.recompute import note_rotation
from hp_modules._recognition.rope import RopeForm


def rotate(form: RopeForm, stock: Callable[..., Any], backends: Mapping[str, str], /, *args: Any, **kwargs: Any) -> Any:
    """Takes the helper's arguments. A call unlike those on which the helper was recognised goes to the helper."""
    call = {name: value for name, value in {**by_name(form.parameters, args), **kwargs}.items() if value is not None}
    tensors = [value for value in call.values() if isinstance(value, Tensor)]
    ranks = [4] * form.tensors + ([3] if form.tables == "complex" else [3 + ("mrope_section" in call)] * 2)
    has_known_axes = call.get("unsqueeze_dim", 1) in (1, 2)
    is_known = has_known_axes and len(call) - ("unsqueeze_dim" in call) - ("mrope_section" in call) == len(ranks)
    if not is_known or [tensor.dim() for tensor in tensors] != ranks or not are_plain(*tensors):
        return stock(*args, **kwargs)
    if not all(form.serves(x, tensors[-1]) for x in tensors[: form.tensors]):
        return stock(*args, **kwargs)
    heads, cos, sin = form.prepare(call)
    backend, paired = backends["rotary_mul"], backends["rotary_mul_qk"]
    rotate_one = functools.partial(hp_ops.rotary_mul, rotary_mode=form.mode, backend=backend)
    rotated: tuple[Tensor, ...]
    if form.tensors == 1 or (paired == "auto" and backend != "auto"):  # A plug-in may have only the single rotation.
        rotated = tuple(rotate_one(x, cos, sin) for x in heads)
    else:
        rotated = hp_ops.rotary_mul_qk(heads[0], heads[1], cos, sin, form.mode, backend=paired)
    for out, x in zip(rotated, heads, strict=True):
        note_rotation(out, rotate_one, x, cos, sin)
    return rotated[0] if form.tensors == 1 else rotated

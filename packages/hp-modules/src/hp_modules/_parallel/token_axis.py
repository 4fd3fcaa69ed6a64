"""A dispatch mode that tells, of each operator, whether each token's result depends on that token alone."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# These make the same for every token.
_FILLS = frozenset(
    "empty empty_strided zeros ones full new_empty new_empty_strided new_zeros new_ones new_full rand randn "  # noqa: SIM905
    "expand repeat".split()
)
# These treat all elements, or all rows, alike, though torch does not tag them as pointwise.
_TOKENWISE = frozenset(
    "_to_copy clone copy detach alias empty_like zeros_like ones_like full_like rand_like randn_like fill zero "  # noqa: SIM905
    "bernoulli uniform normal native_dropout masked_fill where floor_divide gelu silu softplus mish hardtanh hardswish "
    "leaky_relu elu log_sigmoid_forward _prelu_kernel polar complex view_as_real view_as_complex embedding "
    "native_layer_norm _fused_rms_norm mm bmm addmm baddbmm mv expand t transpose permute unsqueeze squeeze "
    "diag_embed".split()
)
_RESHAPES = frozenset(("view", "_unsafe_view", "reshape"))
_PRODUCTS = frozenset(("mm", "bmm", "addmm", "baddbmm", "mv"))
_AXIS_ARGUMENTS = ("dim", "dims")


class TokenAxisWatch(TorchDispatchMode):
    """Every axis whose size `count` divides is taken for that of the tokens.

    `note` gets each operator's name, the numbers that it computes with, and whether it takes each token alone.
    """

    def __init__(self, count: int, note: Callable[[str, list[object], bool], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._count, self._note, self._is_paused = count, note, False

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if not self._is_paused and func.namespace != "prim":
            # Other operators' integers are sizes and axes.
            kinds = (int, float) if torch.Tag.pointwise in func.tags else float
            numbers: list[object] = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, kinds)]
            self._note(func.overloadpacket.__name__, numbers, self._is_tokenwise(func, args, kwargs, result))
        return result

    def _axes(self, value: object) -> list[int]:
        shape = value.shape if isinstance(value, Tensor) else ()
        return [axis for axis, size in enumerate(shape) if size and size % self._count == 0]

    def _is_tokenwise(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> bool:
        name = func.overloadpacket.__name__.removesuffix("_")
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if self._axes(leaf)]
        outputs = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        if not inputs:  # `arange`, or a slice of a table, would count from the start of the stretch.
            return name in _FILLS or not any(self._axes(each) for each in outputs)
        if name.startswith("new_"):
            return True
        # The tokens are neither summed over, nor cut short, nor paired with each other.
        if not outputs or any(len(self._axes(each)) != 1 for each in outputs):
            return False
        if name in _PRODUCTS:
            return bool(args[-2].shape[-1] % self._count)
        if name in ("index", "embedding"):  # Tokens may choose from a table, but not from each other.
            table, indices = args[0], args[1] if name == "index" else [args[1]]
            return all(axis >= len(indices) or indices[axis] is None for axis in self._axes(table))
        if name == "repeat":
            return bool(args[1][self._axes(args[0])[0] - args[0].dim()] == 1)
        if name in _RESHAPES:
            return self._keeps_axis(args[0], result)
        if name in _TOKENWISE or torch.Tag.pointwise in func.tags:
            return True
        if name == "constant_pad_nd":
            padding = args[1][2 * (args[0].dim() - 1 - self._axes(args[0])[0]) :]
            return not any(padding[:2])
        return self._avoids_tokens(name, func, args, kwargs, outputs)

    def _keeps_axis(self, before: Tensor, after: Tensor) -> bool:
        """An axis that holds more than the tokens can be undone only by a reshape, so its order need not be known."""
        (old,), (new,) = self._axes(before), self._axes(after)
        is_joined = before.shape[old] != self._count or after.shape[new] != self._count
        return is_joined or math.prod(before.shape[:old]) == math.prod(after.shape[:new])

    def _avoids_tokens(self, name: str, func: Any, args: Any, kwargs: dict[str, Any], outputs: list[Tensor]) -> bool:
        """Whether the operator names the axes along which it works, and none is the tokens'."""
        schema = func._schema.arguments
        given = {each.name: each.default_value for each in schema} | kwargs
        given |= dict(zip((each.name for each in schema), args, strict=False))
        named = [axis for key in _AXIS_ARGUMENTS for axis in tree_leaves(given.get(key)) if axis is not None]
        if name == "slice" and outputs[0].shape == args[0].shape:
            return True
        operands = outputs if name == "stack" else args[0] if name == "cat" else args[:1]
        return bool(named) and not any(axis % each.dim() in self._axes(each) for each in operands for axis in named)

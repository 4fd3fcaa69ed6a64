"""Defining an operator in `torch.ops.custom`. `torch.library.custom_op` cannot: Omni has keyword-only tensors."""

from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor

from hp_eager.precision import without_autocast
from hp_omni_compat._backend.mhc import needs_gradient
from hp_omni_compat._shim.arguments import check_no_tangents, check_tensors

_Kernel = TypeVar("_Kernel", bound=Callable[..., Any])

_LIBRARY = torch.library.Library("custom", "FRAGMENT")


def define(
    schema: str, fake: Callable[..., Any], differentiable: Callable[..., Any] | None = None
) -> Callable[[_Kernel], _Kernel]:
    """Make the decorated function the operator's kernel on every device, unless another library has defined it.

    `differentiable` takes the calls that need a gradient. All three get every argument by keyword, in order.
    """
    parsed = torch._C.parse_schema(schema)
    name = schema.partition("(")[0]
    names = [argument.name for argument in parsed.arguments]
    defaults = {argument.name: argument.default_value for argument in parsed.arguments if argument.has_default_value()}

    def by_keyword(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            given = defaults | dict(zip(names, args, strict=False)) | kwargs  # the dispatcher leaves defaults out
            return function(**{name: given[name] for name in names})

        return call

    def register(kernel: _Kernel) -> _Kernel:
        if hasattr(getattr(torch.ops.custom, parsed.name, None), parsed.overload_name or "default"):
            return kernel
        _LIBRARY.define(schema)
        op = getattr(getattr(torch.ops.custom, parsed.name), parsed.overload_name or "default")

        def compute(**arguments: Any) -> Any:
            check_tensors(arguments)
            # Untracked, a result that is a view of a scratch tensor can be changed in place like any other.
            with without_autocast(arguments[names[0]]), torch._C._AutoDispatchBelowADInplaceOrView():
                return kernel(**arguments)

        def outputs(**arguments: Any) -> Any:
            check_tensors(arguments)
            return fake(**arguments)

        def with_autograd(**arguments: Any) -> Any:
            check_no_tangents(op, arguments)
            if not needs_gradient(*arguments.values()):
                return _below_autograd(op, arguments)
            if differentiable is not None:
                return differentiable(**arguments)
            return _NoDerivative.apply(op, arguments, *arguments.values())  # type: ignore[no-untyped-call]

        _LIBRARY.impl(name, by_keyword(compute), "CompositeExplicitAutograd")
        _LIBRARY.impl(name, by_keyword(with_autograd), "Autograd")
        torch.library.register_fake(f"custom::{name}", by_keyword(outputs), lib=_LIBRARY)
        return kernel

    return register


def _below_autograd(op: Any, arguments: dict[str, Any]) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return op(**arguments)


class _NoDerivative(torch.autograd.Function):
    """Fails a backward that reaches the operator, where torch would warn and leave its inputs untrained."""

    @staticmethod
    def forward(ctx: Any, op: Any, arguments: dict[str, Any], *_: Any) -> Any:
        ctx.op = op
        return _below_autograd(op, arguments)

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> NoReturn:
        raise RuntimeError(f"{ctx.op} has no derivative: call it inside a torch.autograd.Function, or under no_grad")

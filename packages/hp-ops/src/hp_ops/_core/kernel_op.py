"""The custom-op pattern: one fake rule and one autograd formula, shared by all our own back ends."""

import functools
import importlib
import inspect
import typing
from collections.abc import Callable, Sequence
from operator import itemgetter
from types import ModuleType
from typing import Any, Generic, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch._C._functorch import is_gradtrackingtensor
from torch.compiler import is_compiling
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from hp_eager.precision import without_autocast
from hp_ops._core.first_order import first_order_only
from hp_ops._core.routes import direct_apply, is_plain_call
from hp_ops._core.simulation import run_as_on
from hp_ops._core.tuning import tuned_chip

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

_FLOATS, _TENSORS = ("float", "Optional[float]"), ("Tensor", "Optional[Tensor]")
_KERNEL_OPS: dict[object, "KernelOp[..., Any]"] = {}
# torch 2.7 lacks this test in C++, which takes the host a fraction of the time.
_any_requires_grad: Callable[..., bool] = getattr(
    torch._C, "_any_requires_grad", lambda *values: any(getattr(value, "requires_grad", False) for value in values)
)


class KernelOp(Generic[_Parameters, _Result]):
    """A decorator that defines the custom op `torch.ops.hp.<name>` from a function that allocates its outputs.

    The decorated function returns an empty tensor or a tuple of them, with None for an output that is not wanted. Its
    last parameter is `backend: str`. It serves both as the op's rule for fake tensors and as the allocator for real
    runs, so the two cannot disagree.

    The work is done by the function of the same name in the folder's `<backend>_backend.py`. That function gets the
    other arguments and then the outputs, and fills the outputs. If the first argument is empty it is not called, and
    the outputs are zeros.

    A custom op costs the host several times what a launch does. So a plain eager call bypasses the dispatcher, and
    runs the same allocator, back end and autograd formula in an `autograd.Function`.
    """

    def __init__(self, allocate: Callable[_Parameters, _Result], kind: str | None = None) -> None:
        self.kind = kind
        self._allocate: Callable[..., _Result] = allocate
        self._name = allocate.__name__
        self._folder = allocate.__module__.rpartition(".")[0]
        self._definition = torch.library.custom_op(
            f"hp::{self._name}", self.run, mutates_args=(), schema=_schema(allocate)
        )
        self._definition.register_fake(allocate)
        self._definition.register_vmap(self._map_over_batch)
        self.overload = getattr(torch.ops.hp, self._name).default
        _KERNEL_OPS[self.overload] = self
        types = [str(argument.type) for argument in self.overload._schema.arguments]
        self._float_positions = [position for position, name in enumerate(types) if name in _FLOATS]
        tensors = [position for position, name in enumerate(types) if name in _TENSORS]
        self._tensors_of = itemgetter(*tensors) if len(tensors) > 1 else itemgetter(slice(1))
        # An autograd.Function does not look inside lists, so an op that takes a list of tensors has no direct route.
        self._has_direct_route = not any("List" in name and "Tensor" in name for name in types)
        self._apply: Callable[..., _Result] | None = None
        self._modules: dict[str, ModuleType] = {}

    def __call__(self, *args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        if not (kwargs or is_compiling()) and self._has_direct_route and is_plain_call(self._tensors_of(args)):
            # Without a formula, only the dispatcher makes the node that refuses a second derivative.
            direct = self._apply if torch.is_grad_enabled() and _any_requires_grad(*args) else self._run_below
            if direct is not None:
                arguments: list[Any] = list(args)
                for position in self._float_positions:  # The dispatcher would convert an int, and kernels rely on that.
                    if arguments[position] is not None:
                        arguments[position] = float(arguments[position])
                return direct(*arguments)
        if is_under_func_transform() and torch.is_grad_enabled():
            self._refuse_func_gradients(args)
        result: _Result = self.overload(*args, **kwargs)
        return result

    def _refuse_func_gradients(self, arguments: Sequence[object]) -> None:
        """torch.func cannot use a custom op's autograd formula, and its own error names neither the op nor a remedy."""
        for argument in arguments:
            if isinstance(argument, Tensor) and argument.requires_grad and is_gradtrackingtensor(argument):
                raise RuntimeError(
                    f"torch.func.grad, vjp and jacrev cannot differentiate the custom op hp::{self._name}: "
                    'use backend="eager", or take the gradient with torch.autograd'
                )

    def _map_over_batch(self, info: Any, in_dims: Sequence[Any], *arguments: Any) -> tuple[Any, Any]:
        """Serve `torch.vmap` with one call for each sample. torch's own fallback cannot handle optional outputs."""
        call: Callable[..., Any] = self
        pairs = list(zip(arguments, in_dims, strict=True))
        results = [
            call(*(value.select(dim, sample) if isinstance(dim, int) else value for value, dim in pairs))
            for sample in range(info.batch_size)
        ]
        stacked = tree_map(lambda *outputs: None if outputs[0] is None else torch.stack(outputs), *results)
        return stacked, tree_map(lambda output: None if output is None else 0, stacked)

    def run(self, *arguments: Any) -> _Result:
        """Allocate the outputs and have the back end fill them. This is the op's implementation, without autograd."""
        result = self._allocate(*arguments)
        outputs: tuple[Any, ...] = result if isinstance(result, tuple) else (result,)
        first, backend = arguments[0], arguments[-1]
        if first.numel() == 0:
            for output in outputs:
                if output is not None:
                    output.zero_()
            return result
        if backend not in self._modules:
            self._modules[backend] = importlib.import_module(f"{self._folder}.{backend}_backend")
        fill = getattr(self._modules[backend], self._name)
        if backend == "triton" and (chip := tuned_chip(self._folder, first.device)) is not None:
            fill = functools.partial(run_as_on, chip, fill)
        if torch._C._is_any_autocast_enabled() or first.is_mps:  # torch's quick test leaves out Apple's GPUs.
            with without_autocast(first):
                fill(*arguments[:-1], *outputs)
        else:
            fill(*arguments[:-1], *outputs)
        return result

    def _run_below(self, *arguments: Any) -> _Result:
        """`run` with autograd's bookkeeping of views and writes switched off, as it is inside a custom op."""
        with torch._C._AutoDispatchBelowADInplaceOrView():
            return self.run(*arguments)

    def differentiate(
        self, save: Callable[[Any, tuple[Any, ...], Any], None], backward: Callable[..., Sequence[Tensor | None]]
    ) -> None:
        """Set the autograd formula: `save(ctx, inputs, output)`, and `backward(ctx, *output_gradients)`.

        An output that nothing used has None for its gradient. `backward` returns the gradients of the leading
        arguments; the rest get None. `ctx.backend` is the back end of the forward. `save` must save what
        `first_order_only` needs.
        """

        def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            ctx.set_materialize_grads(False)
            ctx.backend, ctx.argument_count = inputs[-1], len(inputs)
            save(ctx, inputs, output)

        @first_order_only
        def padded_backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
            for gradient in gradients:
                if gradient is not None:
                    leading = backward(ctx, *gradients)
                    return (*leading, *[None] * (ctx.argument_count - len(leading)))
            return (None,) * int(ctx.argument_count)

        def forward(ctx: Any, *inputs: Any) -> _Result:
            with torch._C._AutoDispatchBelowADInplaceOrView():
                output = self.run(*inputs)
            setup_context(ctx, inputs, output)
            return output

        self._definition.register_autograd(padded_backward, setup_context=setup_context)
        methods = {"forward": staticmethod(forward), "backward": staticmethod(padded_backward)}
        function: Any = type(f"hp::{self._name}", (torch.autograd.Function,), methods)
        self._apply = direct_apply(function)


def attention_op(allocate: Callable[_Parameters, _Result]) -> KernelOp[_Parameters, _Result]:
    """A `KernelOp` that declares itself to be attention, whose result selective recomputation keeps."""
    return KernelOp(allocate, kind="attention")


def is_under_func_transform() -> bool:
    """Whether a `torch.func` transform is running, outside `torch.compile`."""
    return not is_compiling() and torch._C._are_functorch_transforms_active()


def _schema(allocate: Callable[..., Any]) -> str:
    """The op's schema. torch infers the parameters, but cannot infer optional outputs, so those are written here."""
    signature = inspect.signature(allocate)

    def prototype() -> None: ...

    prototype.__signature__ = signature.replace(return_annotation=Tensor)  # type: ignore[attr-defined]
    parameters = torch.library.infer_schema(prototype, mutates_args=()).rpartition(" -> ")[0]
    if signature.return_annotation is Tensor:
        return f"{parameters} -> Tensor"
    outputs = ["Tensor" if output is Tensor else "Tensor?" for output in typing.get_args(signature.return_annotation)]
    return f"{parameters} -> ({', '.join(outputs)})"


def find_kernel_op(overload: object) -> KernelOp[..., Any] | None:
    """The `KernelOp` that defined this overload in `torch.ops.hp`, or None for any other overload."""
    return _KERNEL_OPS.get(overload)


class ExpandKernelOps(TorchDispatchMode):
    """A dispatch mode for dry runs: it runs our ops' back ends on fake tensors, instead of only their fake rules."""

    def __init__(self) -> None:  # torch's __init__ has no annotations, which mypy would report in each caller.
        super().__init__()  # type: ignore[no-untyped-call]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op = find_kernel_op(func)
        if op is None:
            return func(*args, **(kwargs or {}))
        with self:
            return op.run(*args)


def contiguous_like(tensor: Tensor) -> Tensor:
    """The same as `tensor.new_empty(tensor.shape)`, in half the host's time."""
    return torch.empty_like(tensor, memory_format=torch.contiguous_format)


def gradient_like(tensor: Tensor | None, wanted: bool = True) -> Tensor | None:
    """An empty contiguous gradient for `tensor`, or None if `tensor` is None or its gradient is not wanted."""
    return contiguous_like(tensor) if tensor is not None and wanted else None

"""Showing that code computes a formula, by running it on small random tensors while watching what it does.

Agreeing on random inputs proves nothing about a clamp or a branch that those inputs never reach. So the run is
watched. It may use only operators that are smooth in their floating-point inputs, and it may not branch on a value or
on the number of tokens. What remains is one analytic function, and two of those that agree at random points agree
everywhere. Clamps are the exception: their bounds are recorded, and a form must account for each.
"""

import contextlib
import functools
import math
import sys
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from hp_modules._core.binding import rebind, unbind
from hp_modules._core.errors import LeftAlone
from hp_modules._core.fusion import TABLES, find_fusion
from hp_modules._recognition.structure import children_of, weight_shapes

_Form = TypeVar("_Form")
Shapes = Mapping[str, Sequence[int]]

_SMOOTH = frozenset(
    """add sub rsub mul div neg reciprocal pow sqrt rsqrt exp erf tanh sigmoid silu gelu sum mean linalg_vector_norm
    _fused_rms_norm mm bmm addmm baddbmm addcmul cat stack clone copy _to_copy _unsafe_view repeat flip roll index
    index_select index_add index_put gather scatter_add where masked_fill constant_pad_nd zeros_like new_zeros
    new_empty empty_like zero fill""".split()  # noqa: SIM905
)
_CLAMPS = ("clamp", "clamp_min", "clamp_max")
_VALUE_TOLERANCE = 2e-5  # The exact GELU and its tanh approximation differ by more than this.
_GRADIENT_TOLERANCE = 1e-3
_MAX_VALUES = 2**22  # in any one tensor of a trial


@contextlib.contextmanager
def on_the_host() -> Iterator[None]:
    """Real fp32 host tensors and a fixed seed, even if the caller is building a model on fake or meta tensors.

    The caller may also be in the middle of a step, whose checkpoint or offloading must not see what a trial saves.
    """
    with (
        _disable_current_modes(),
        torch.device("cpu"),
        torch.random.fork_rng([]),
        torch.inference_mode(False),
        torch.autocast("cpu", enabled=False),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore", UserWarning)  # They would be about inputs that the user never gave.
        torch.default_generator.manual_seed(0)
        yield


def random(*shape: int, scale: float | Tensor = 1.0) -> Tensor:
    _require_small(shape)
    return (torch.randn(shape, dtype=torch.float32) * scale).requires_grad_()


def _require_small(shape: Sequence[int]) -> None:
    if math.prod(map(int, shape)) > _MAX_VALUES:
        raise LeftAlone(f"a trial would need a tensor of the shape {list(shape)}, which is too large")


def trial_copy(module: nn.Module, children: Collection[str] | None = None, shapes: Shapes | None = None) -> Any:
    """A copy of the module that runs its class's own forward on random weights, with no hooks.

    It has the named `children`, and weights of the given `shapes`; by default, the module's own. Its other attributes
    are the module's, so only code that is known to be pure may run on it.
    """
    if isinstance(module, torch.jit.ScriptModule):
        raise LeftAlone("it holds a TorchScript module")
    # FSDP and parametrizations make subclasses that need state of their own.
    trial: Any = object.__new__(next(kind for kind in type(module).__mro__ if not _is_made_by_torch(kind)))
    fusion, blank = find_fusion(module), vars(nn.Module())
    state = {name: value for name, value in vars(module).items() if not isinstance(value, Tensor)}
    vars(trial).update(state | (fusion.stock_attributes if fusion else {}) | {name: blank[name] for name in TABLES})
    for name in ("forward", "_old_forward", "_compiled_call_impl", "_hp_fusion", "_hf_hook"):
        vars(trial).pop(name, None)
    unbind(trial)
    rebind(trial, module)
    vars(trial)["_call_impl"] = trial.forward  # Global hooks, such as a profiler's, must not see a trial.
    trial._parameters.update({name: None for name, weight in module._parameters.items() if weight is None})
    trial._buffers.update({name: None for name, buffer in module._buffers.items() if buffer is None})
    trial._modules.update({name: None for name, child in module._modules.items() if child is None})
    for name, shape in (weight_shapes(module) if shapes is None else shapes).items():
        trial._parameters[name] = nn.Parameter(random(*shape, scale=0.5))
    for name, child in children_of(module).items():
        if children is None or name in children:
            trial._modules[name] = trial_copy(child)
    return trial


def set_training(trial: nn.Module, training: bool) -> None:
    """A class's own `train` is not known to be pure, so it is not called."""
    for part in trial.modules():
        vars(part)["training"] = training


def _is_made_by_torch(kind: type) -> bool:
    return kind.__module__.startswith(("torch.distributed", "torch.nn.utils.parametrize")) or kind.__name__.startswith(
        ("FSDP", "Parametrized")
    )


class Watch(TorchDispatchMode):
    """Refuses operators that are not smooth, and records the constants that the code uses."""

    def __init__(
        self,
        also_allowed: Collection[str] = (),
        may_branch_on_sizes: bool = False,
        has_real_width: bool = True,
        tried_sizes: Collection[int] = (),
    ) -> None:
        """The code may branch on `tried_sizes`, which are those of an axis whose sizes get trials of their own."""
        super().__init__()  # type: ignore[no-untyped-call]
        self.numbers: set[float] = set()  # every Python number that met a floating-point tensor
        self.bounds: set[float] = set()  # those of them that were a clamp's bounds
        self._allowed = _SMOOTH.union(also_allowed)
        self._sizes = contextlib.nullcontext() if may_branch_on_sizes else _OpaqueSizes(has_real_width, tried_sizes)

    def run(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call the function under watch. Whatever goes wrong in it becomes `LeftAlone`."""
        try:
            with self, self._sizes:
                return function(*args, **kwargs)
        except _Stop as stop:
            raise LeftAlone(str(stop)) from None
        except LeftAlone:
            raise
        except Exception as error:
            raise TrialFailed(f"a trial run fails with {type(error).__name__}: {error}".splitlines()[0]) from error

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, leaves = func.overloadpacket.__name__.removesuffix("_"), tree_leaves((args, kwargs))
        for sizes in args[:2]:
            if isinstance(sizes, list) and not func.is_view and all(isinstance(size, int) for size in sizes):
                _require_small(sizes if name.removeprefix("new_") in ("zeros", "ones", "empty", "full") else ())
        result = func(*args, **(kwargs or {}))
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise _Stop("it draws random numbers")
        if func.is_view or not any(isinstance(leaf, Tensor) and _is_continuous(leaf) for leaf in leaves):
            return result
        numbers = {float(leaf) for leaf in leaves if type(leaf) in (int, float) and math.isfinite(leaf)}
        self.numbers |= numbers
        if name in _CLAMPS and not any(isinstance(leaf, Tensor) for leaf in leaves[1:]):
            self.bounds |= numbers
        elif name not in self._allowed or (name == "_to_copy" and not _is_continuous(result)):
            raise _Stop(f"it uses torch's {name}, which no fused form has")
        return result


class _Stop(BaseException):
    """Ends a watched run. Neither the code's own `except` nor torch's fallback between operators can swallow it."""


class TrialFailed(LeftAlone):
    """The code raised an error on the trial inputs."""


def _is_continuous(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


class _Size(int):
    """A size that may differ from call to call. Code may compute with it, but only torch itself may compare it."""


def _opaque(method: Callable[..., Any]) -> Callable[..., Any]:
    def apply(*operands: Any) -> Any:
        result = method(*operands)
        if type(result) is bool and not sys._getframe(1).f_globals.get("__name__", "").startswith("torch."):
            raise _Stop("it branches on the size of its input")
        return _Size(result) if type(result) is int else result

    return apply


for _name in "add radd sub rsub mul rmul floordiv rfloordiv mod rmod lt le gt ge eq ne bool".split():  # noqa: SIM905
    setattr(_Size, f"__{_name}__", _opaque(getattr(int, f"__{_name}__")))


class _OpaqueSizes(TorchFunctionMode):
    """Returns an activation's sizes as `_Size`s, so that a branch on one stops the trial."""

    def __init__(self, has_real_width: bool, tried: Collection[int]) -> None:
        super().__init__()
        self._tried = tried
        self._has_real_width = has_real_width  # The last size is then that of every call, and stays an int.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(getattr(func, "__self__", None) if func.__name__ == "__get__" else func, "__name__", "")
        result = func(*args, **(kwargs or {}))
        if not args or not isinstance(args[0], Tensor) or isinstance(args[0], nn.Parameter):
            return result
        if name == "__getitem__":  # A bound that the trial's small sizes do not reach would cut a real input short.
            parts = [part for part in (args[1] if isinstance(args[1], tuple) else args[1:]) if isinstance(part, slice)]
            for bound in (end for part in parts for end in (part.start, part.stop) if type(end) is int):
                if abs(bound) > max(map(int, args[0].shape)):
                    raise _Stop(f"it cuts a tensor at {bound}")
        if name in ("__len__", "size") and type(result) is int and result in self._tried:
            return result
        if name in ("__len__", "is_cuda", "is_cpu"):
            raise _Stop(f"it reads its input's {name.strip('_')}, on which it may branch")
        if isinstance(result, torch.Size):
            fixed = 1 if len(result) > 1 and self._has_real_width else 0
            varying = [size if size in self._tried else _Size(size) for size in result[: len(result) - fixed]]
            return torch.Size([*varying, *result[len(result) - fixed :]])
        is_width = name == "size" and args[0].dim() > 1 and args[1:] in ((-1,), (args[0].dim() - 1,))
        is_fixed = is_width and self._has_real_width
        return _Size(result) if name in ("size", "numel", "dim", "ndim") and not is_fixed else result


class Outcome:
    """What watched code returned for `inputs`, in evaluation and in training, and its gradients."""

    def __init__(self, run: Callable[[], Any], inputs: Sequence[Tensor], trial: nn.Module, watch: Watch) -> None:
        """`run` calls the code. `inputs` are the tensors to differentiate by, besides the trial's parameters."""
        self._leaves, self._results = [*inputs, *trial.parameters()], []
        before = [leaf._version for leaf in self._leaves]
        for training in (False, True):
            set_training(trial, training)
            with torch.enable_grad():
                self._results.append(tree_leaves(watch.run(run)))
        if before != [leaf._version for leaf in self._leaves]:
            raise LeftAlone("its forward writes to its input")
        if not all(isinstance(each, Tensor) and each.dtype == torch.float32 for each in tree_leaves(self._results)):
            raise LeftAlone("its forward does not return fp32 tensors for fp32 inputs")
        self._d_outs = [torch.randn_like(result) for result in self._results[1]]

    @functools.cached_property
    def _gradients(self) -> list[list[Tensor]]:
        return [self._differentiate(results) for results in self._results]

    def _differentiate(self, results: Sequence[Tensor]) -> list[Tensor]:
        with torch.enable_grad():
            # The zeros give every leaf a gradient, even one that the results do not depend on.
            terms = [*(leaf.sum() * 0 for leaf in self._leaves), *map(_dot, results, self._d_outs)]
            total = torch.stack(terms).sum()
            return list(torch.autograd.grad(total, self._leaves, retain_graph=True))

    def matches(self, reference: Callable[[], Any]) -> bool:
        """Whether the reference gives the same values, row by row, and the same gradients."""
        try:
            with torch.enable_grad():
                expected = tree_leaves(reference())
        except (ValueError, RuntimeError):  # This form does not even fit the shapes.
            return False
        for results in self._results:
            if len(results) != len(expected) or not all(map(is_close, results, expected)):
                return False
        gradients = self._differentiate(expected)
        pairs = (pair for found in self._gradients for pair in zip(found, gradients, strict=True))
        return all(is_close(ours.flatten(), theirs.flatten(), _GRADIENT_TOLERANCE) for ours, theirs in pairs)

    def find(self, forms: Iterable[_Form], reference: Callable[[_Form], Any], what: str) -> _Form:
        """The first form that matches. `what` names them all, for the reason if none does."""
        for form in forms:
            if self.matches(lambda: reference(form)):  # noqa: B023
                return form
        raise LeftAlone(f"it does not compute {what}")


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum()


def is_close(actual: Tensor, expected: Tensor, tolerance: float = _VALUE_TOLERANCE) -> bool:
    """Whether each row, along the last axis, is within a relative error. Empty tensors prove nothing."""
    if not isinstance(actual, Tensor) or actual.shape != expected.shape or not actual.numel():
        return False
    actual, expected = actual.detach().double(), expected.detach().double()
    return bool(((actual - expected).norm(dim=-1) <= tolerance * expected.norm(dim=-1)).all())

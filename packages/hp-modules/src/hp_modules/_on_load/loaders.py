"""The one place where we hook Transformers: its three ways to make a model."""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

from torch import nn

from _hp_fuse import after_import
from hp_modules._budget.limit import parse_limit
from hp_modules._core.first_step import after_first_step
from hp_modules._core.skips import Skips, skip_names
from hp_modules._fuse import apply_plan, fuse
from hp_modules._layers.loss.lazy import demand_on, give_lazy_logits
from hp_modules._on_load.first_call import watch_first_calls
from hp_modules._on_load.journal import Journal
from hp_modules._plans.load import Plan, load_plan
from hp_modules._plans.matching import modules_by_name
from hp_modules._report import Report
from hp_modules._trainers.accelerate_cp import switch_context_parallel
from hp_modules._trainers.replacing import install
from hp_modules._trainers.service import Service, serve
from hp_modules._trainers.table import ENTRIES
from hp_ops.backends import check_backend_text

_MODULE = "transformers.modeling_utils"
_LOSS = "CausalLMLoss"
_requests: list["_Request"] = []  # The last one is in force.
_hooked: dict[str, tuple[Any, Any]] = {}  # a method's name -> (Transformers' function, ours)
_thread = threading.local()


def fuse_on_load(
    backend: str = "auto",
    *,
    plan: Plan | str | os.PathLike[str] | None = None,
    skip: str | Iterable[str] = (),
    activation_budget: int | str | None = None,
) -> contextlib.AbstractContextManager[None]:
    """From this call on, or inside it as a `with` block, fuse each model that Transformers loads or builds.

    `backend`, `skip` and `activation_budget` are those of `fuse`.
    A `plan`, from `load_plan` or as a file's path, is applied in its place.
    A model that cannot be fused stays stock. Unlike after `fuse`, a call with labels still returns logits, which are
    computed only if they are read. Trainers that we know get their log-probabilities and divergences from our
    operators. Rank 0 prints the report to standard error.
    """
    check_backend_text(backend)
    options: dict[str, Any] = {"backend": backend, "skip": skip_names(skip), "quiet": True}
    parse_limit(activation_budget)  # A mistake must raise here, and not leave each model stock.
    options["activation_budget"] = activation_budget
    request = _Request(plan if plan is None or isinstance(plan, Plan) else load_plan(plan), options)
    request.__enter__()
    return request


class _Request(contextlib.AbstractContextManager[None]):
    def __init__(self, plan: Plan | None, options: dict[str, Any]) -> None:
        self.apply: Callable[[nn.Module], Report] = (
            functools.partial(fuse, **options) if plan is None else functools.partial(apply_plan, plan=plan, **options)
        )
        self.journal, self._skip = Journal(), options["skip"]
        self.service = Service(options["backend"], self.journal.note)
        # A plan names modules, so it reaches a trainer's head only by naming that model's loss.
        self.serves_any_head = plan is None and _LOSS not in self._skip

    def __enter__(self) -> None:
        if self not in _requests:
            _requests.append(self)
            after_import(_MODULE, _hook)
            install(ENTRIES, _default_service)

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(ValueError):
            _requests.remove(self)
        if not _requests:
            _unhook()

    def fuse(self, model: nn.Module) -> None:
        try:
            with _making_a_model():
                report = self.apply(model)
        except Exception as error:  # `fuse` has left the model as it was.
            self.journal.note(f"{type(model).__name__} stays stock, because fusing it failed: {error!r}")
            return
        give_lazy_logits(model, report, self.journal.note)
        if demand_on(model) is not None or (self.serves_any_head and not self._skips_loss_of(model)):
            serve(model, self.service)
            install(ENTRIES, _default_service)
        switch_context_parallel(self.journal.note)
        watch_first_calls(model, self.journal)
        after_first_step(model, functools.partial(self.journal.ran, report))
        self.journal.fused(model, report)

    def _skips_loss_of(self, model: nn.Module) -> bool:
        return Skips(self._skip, modules_by_name(model)).reason(model, _LOSS) is not None


def _default_service() -> Service | None:
    return _requests[-1].service if _requests and _requests[-1].serves_any_head else None


def _hook() -> None:
    base = sys.modules[_MODULE].PreTrainedModel
    for name, wrap in (("from_pretrained", _loader), ("_from_config", _loader), ("post_init", _initialiser)):
        if _requests and name not in _hooked:
            stock = _function(base, name)
            _hooked[name] = stock, wrap(stock)
            _set_function(base, name, _hooked[name][1])


def _unhook() -> None:
    """A hook that another library has since wrapped stays where it is, and does nothing without a request."""
    for name, (stock, ours) in list(_hooked.items()):
        base = sys.modules[_MODULE].PreTrainedModel
        if _function(base, name) is ours:
            _set_function(base, name, stock)
        del _hooked[name]


def _function(base: type, name: str) -> Any:
    return getattr(vars(base)[name], "__func__", vars(base)[name])


def _set_function(base: type, name: str, function: Callable[..., Any]) -> None:
    setattr(base, name, classmethod(function) if isinstance(vars(base)[name], classmethod) else function)


def _loader(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def load(*args: Any, **kwargs: Any) -> Any:
        with _making_a_model():
            result = stock(*args, **kwargs)
        _fuse_if_outermost(result[0] if isinstance(result, tuple) else result)  # Loading info may come with it.
        return result

    return load


def _initialiser(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Every model's constructor ends with `post_init`, which so serves `LlamaForCausalLM(config)`."""

    @functools.wraps(stock)
    def post_init(model: nn.Module, /, *args: Any, **kwargs: Any) -> None:
        stock(model, *args, **kwargs)
        _fuse_if_outermost(model)

    return post_init


@contextlib.contextmanager
def _making_a_model() -> Iterator[None]:
    before, _thread.is_making = getattr(_thread, "is_making", False), True
    try:
        yield
    finally:
        _thread.is_making = before


def _fuse_if_outermost(model: nn.Module) -> None:
    """A part, such as a vision tower or a decoder, waits for the whole model and its weights."""
    if _requests and not getattr(_thread, "is_making", False) and not _is_inside_another_constructor(model):
        _requests[-1].fuse(model)


def _is_inside_another_constructor(model: nn.Module) -> bool:
    """Whether the caller is a model's `__init__` that has yet to reach its own `post_init`."""
    base = sys.modules[_MODULE].PreTrainedModel
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code.co_name == "__init__" and "post_init" in frame.f_code.co_names:
            owner = frame.f_locals.get("self")
            if isinstance(owner, base) and owner is not model:
                return True
        frame = frame.f_back
    return False

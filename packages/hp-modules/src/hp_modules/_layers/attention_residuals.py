import functools
import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hp_eager.checks import check_number
from hp_modules._core.errors import LeftAlone, UnknownModule
from hp_modules._core.factory import Context, builtin
from hp_modules._core.forwards import call_stock
from hp_modules._core.function_copy import names_in, unwrap
from hp_modules._core.fusion import Forward, fusion_of, is_training_call, replacement, set_partly, settings_of
from hp_modules._core.guards import are_plain, can_skip_call
from hp_modules._recognition.attention import interface_name
from hp_modules._recognition.norms import unweighted_norm_eps
from hp_modules._recognition.residuals import Form, discover_form, may_be_mixer
from hp_modules._recognition.structure import children_of, weight_shapes
from hp_modules._recognition.versions import require_tested

_OPERATOR = "block_attention_residuals"
_HELPERS = ("eager_attention_forward", "repeat_kv")
_UNUSUAL = "a mixer runs stock while a child is hooked, adapted or sharded, or in a call that no trial has shown"


@dataclass(frozen=True)
class _Settings:
    form: Form
    second_argument: str  # its name in the forward
    weights: tuple[str, ...]
    parts: tuple[tuple[str, type], ...]  # the modules inside it, which the fused forward does not call


def _may_be_inklings(module: nn.Module) -> bool:
    """Whether the module holds a query and a norm, and hands its blocks to an attention function."""
    if "query" not in weight_shapes(module) or list(children_of(module)) != ["norm"]:
        return False
    attends = interface_name(module) or "scaled_dot_product_attention" in names_in(
        unwrap(type(module).forward).__code__
    )
    return bool(attends) and _argument_names(module)[:2] == ["block_states", "partial_block_states"]


@builtin(
    claims=lambda module: _may_be_inklings(module) or may_be_mixer(module),
    takes_any=True,
    named="AttentionResidual",
    operators=[_OPERATOR],
)
def AttentionResiduals(
    *, module: nn.Module, module_fqn: str = "", context: Context = None, norm_eps: float | None = None
) -> nn.Module:
    """Attention over a token's earlier blocks, with no stacked or normalised copy of them saved.

    It takes Inkling 2's modules, or one of your own whose forward takes the prefix and the history. That is tried on
    random tensors first. The trial finds the norm's epsilon, unless `norm_eps` gives it.
    """
    if norm_eps is not None:
        check_number("norm_eps", norm_eps, at_least=0)
    forward: Forward
    if _may_be_inklings(module):
        require_tested("AttentionResiduals.inkling", type(module).forward, helpers=_HELPERS)
        forward = _message_forward if "loop_layer_idx" in _argument_names(module) else _block_forward
        eps = unweighted_norm_eps(module, "norm")
        form = Form(True, "[..., N, H]", eps, normalize_values=True, scaled=True, result_dtype="float32")
    else:
        forward, form = _own_forward, _own_form(module, norm_eps)
    if form.normalize_values and context is not None and context["backends"][_OPERATOR] == "ascendc":
        raise LeftAlone("it mixes normalised blocks, which the ascendc kernel cannot: use backend auto or triton")
    weights = tuple(name for name, _ in module.named_parameters())
    parts = tuple((name, type(part)) for name, part in module.named_modules() if part is not module)
    return replacement(module, context, forward, settings=_Settings(form, _argument_names(module)[1], weights, parts))


def _argument_names(module: nn.Module) -> list[str]:
    return list(inspect.signature(type(module).forward).parameters)[1:]


def _own_form(module: nn.Module, norm_eps: float | None) -> Form:
    names = _argument_names(module)
    if len(names) != 2:
        raise UnknownModule(f"its forward must take a prefix and a history, not ({', '.join(names)})")
    return discover_form(module, norm_eps)


def _attribute(module: nn.Module, path: str) -> Any:
    return functools.reduce(getattr, path.split("."), module)


def _plain_weights(module: nn.Module, arguments: Sequence[Any]) -> list[Tensor] | None:
    """The module's weights, or None if the stock forward must run because a child is hooked or has been replaced."""
    settings = settings_of(module, _Settings)
    if not all(can_skip_call(_attribute(module, name), kind) for name, kind in settings.parts):
        return None
    weights = [_attribute(module, name) for name in settings.weights]
    tensors = [item for value in arguments for item in (value if isinstance(value, (list, tuple)) else [value])]
    return weights if are_plain(*weights, *tensors) else None


def _tell_report(module: nn.Module, runs_stock: bool) -> None:
    if is_training_call(module):
        set_partly(module, _UNUSUAL if runs_stock else None)


def _block_forward(module: Any, block_states: Tensor, partial_block_states: Tensor) -> Any:
    arguments = (block_states, partial_block_states)
    runs_stock = _plain_weights(module, arguments) is None
    _tell_report(module, runs_stock)
    if runs_stock:
        return call_stock(module, *arguments)
    return tuple(_mix_for_each(module.query, module, arguments))


def _message_forward(module: Any, block_states: Tensor, partial_block_states: Tensor, loop_layer_idx: int) -> Any:
    arguments = (block_states, partial_block_states)
    runs_stock = _plain_weights(module, arguments) is None
    _tell_report(module, runs_stock)
    if runs_stock:
        return call_stock(module, *arguments, loop_layer_idx)
    return torch.stack(_mix_for_each(module.query[loop_layer_idx], module, arguments), -2)


def _mix_for_each(queries: Tensor, module: Any, arguments: Sequence[Tensor]) -> list[Tensor]:
    rows = [[query] for query in queries.view(-1, arguments[0].shape[-1])]
    return settings_of(module, _Settings).form.mix(arguments, rows, fusion_of(module).backends[_OPERATOR])


def _own_forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    settings, arguments = settings_of(module, _Settings), (*args, *kwargs.values())
    complete = len(arguments) == 2 and list(kwargs) in ([], [settings.second_argument])
    weights = _plain_weights(module, arguments) if complete and all(value is not None for value in arguments) else None
    if weights is not None and not settings.form.was_tried(arguments, weights):
        weights = None
    _tell_report(module, runs_stock=weights is None)
    if weights is None:
        return call_stock(module, *args, **kwargs)
    if torch.is_grad_enabled() and not torch.compiler.is_compiling():  # The compiler chooses what to save.
        arguments = _with_copies(settings.form, arguments)
    return settings.form.mix(arguments, [weights], fusion_of(module).backends[_OPERATOR])[0]


def _with_copies(form: Form, arguments: Sequence[Any]) -> tuple[Any, Any]:
    """The arguments, with copies of those that a model may go on writing to, because the operator saves its inputs.

    A stock mixer saves only its stack. So `running += branch(x)` works there, and so does filling a buffer of blocks.
    """
    prefix, history = arguments[::-1] if form.history_first else arguments
    if isinstance(history, Tensor):
        prefix = prefix.clone()
        if history._base is not None and history._base.numel() > history.numel():
            history = history.clone()
    elif not any(block is prefix for block in history):  # A finished block is saved itself, and must not change.
        prefix = prefix.clone()
    return (history, prefix) if form.history_first else (prefix, history)

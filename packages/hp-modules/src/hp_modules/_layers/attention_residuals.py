import functools
import inspect
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from hp_eager.checks import check_number
from hp_modules._core.errors import LeftAlone, UnknownModule
from hp_modules._core.factory import Context, builtin
from hp_modules._core.forwards import call_stock
from hp_modules._core.fusion import Forward, fusion_of, replacement
from hp_modules._core.guards import are_plain, can_skip_call
from hp_modules._recognition.classes import (
    is_one_of,
    known_base,
    require_known,
    require_known_child,
    transformers_classes,
)
from hp_modules._recognition.residuals import Form, discover_form

_OPERATOR = "block_attention_residuals"
_CLASSES = transformers_classes("BlockAttentionResidual", "inkling2")
_NORMS = transformers_classes("UnweightedRMSNorm", "inkling2")


@builtin(claims=is_one_of(_CLASSES), takes_any=True, named="AttentionResidual", operators=[_OPERATOR])
def AttentionResiduals(
    *, module: nn.Module, module_fqn: str = "", context: Context = None, norm_eps: float | None = None
) -> nn.Module:
    """Attention over a token's earlier blocks, with no stacked or normalised copy of them.

    It takes Inkling 2's module, or one of your own whose forward takes the prefix and the history. That is tried on
    random tensors first. `norm_eps` is for a module that keeps its epsilon in no attribute.
    """
    if norm_eps is not None:
        check_number("norm_eps", norm_eps, at_least=0)
    forward: Forward
    if known_base(module, _CLASSES) is not None:
        forward, form = _inkling_forward, _inkling_form(module)
    else:
        forward, form = _own_forward, _own_form(module, norm_eps)
    if form.normalize_values and context is not None and context["backends"][_OPERATOR] == "ascendc":
        raise LeftAlone("it mixes normalised blocks, which the ascendc kernel cannot: use backend auto or triton")
    return replacement(
        module,
        context,
        forward,
        form=form,
        second_argument=_argument_names(module)[1],
        weights=tuple(name for name, _ in module.named_parameters()),
        parts=tuple((name, type(part)) for name, part in module.named_modules() if part is not module),
    )


def _argument_names(module: nn.Module) -> list[str]:
    return list(inspect.signature(type(module).forward).parameters)[1:]


def _inkling_form(module: Any) -> Form:
    require_known(module, _CLASSES)
    require_known_child(module, "norm", _NORMS)
    eps = module.norm.variance_epsilon
    return Form(True, "[..., N, H]", eps, normalize_values=True, scaled=True, result_dtype="float32")


def _own_form(module: nn.Module, norm_eps: float | None) -> Form:
    names = _argument_names(module)
    if len(names) != 2:
        raise UnknownModule(f"its forward must take a prefix and a history, not ({', '.join(names)})")
    return discover_form(module, norm_eps)


def _attribute(module: nn.Module, path: str) -> Any:
    return functools.reduce(getattr, path.split("."), module)


def _plain_weights(module: nn.Module, arguments: Sequence[Any]) -> list[Tensor] | None:
    """The module's weights, or None if the stock forward must run because a child is hooked or has been replaced."""
    settings = fusion_of(module).settings
    if not all(can_skip_call(_attribute(module, name), kind) for name, kind in settings["parts"]):
        return None
    weights = [_attribute(module, name) for name in settings["weights"]]
    tensors = [item for value in arguments for item in (value if isinstance(value, (list, tuple)) else [value])]
    return weights if are_plain(*weights, *tensors) else None


def _inkling_forward(module: Any, block_states: Tensor, partial_block_states: Tensor) -> Any:
    fusion, arguments = fusion_of(module), (block_states, partial_block_states)
    if _plain_weights(module, arguments) is None:
        return call_stock(module, *arguments)
    form: Form = fusion.settings["form"]._replace(eps=module.norm.variance_epsilon)
    queries = [[query] for query in module.query.view(-1, block_states.shape[-1])]
    return tuple(form.mix(arguments, queries, fusion.backends[_OPERATOR]))


def _own_forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    fusion = fusion_of(module)
    arguments = (*args, *kwargs.values())
    complete = len(arguments) == 2 and list(kwargs) in ([], [fusion.settings["second_argument"]])
    weights = _plain_weights(module, arguments) if complete and all(value is not None for value in arguments) else None
    if weights is None:
        return call_stock(module, *args, **kwargs)
    return fusion.settings["form"].mix(arguments, [weights], fusion.backends[_OPERATOR])[0]

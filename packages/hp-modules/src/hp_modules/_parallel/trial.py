"""Finding the modules that mix tokens, by running a fake copy of the decoder on a stretch.

The copy has no values, so the trial costs no memory, and a mixer cannot hide behind weights that start at zero.
"""

import functools
from collections.abc import Callable, Mapping
from itertools import zip_longest
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_leaves

from hp_modules._core.dependencies import package_of
from hp_modules._core.forwards import forward_attribute, has_known_forward
from hp_modules._core.fusion import find_fusion
from hp_modules._core.guards import own_class, unwrapped
from hp_modules._layers.attention.layer import AttentionSettings
from hp_modules._layers.dense_routing import may_be_block
from hp_modules._parallel.batch import numbers_real_tokens, own_call
from hp_modules._parallel.masks import run_with_masks
from hp_modules._parallel.split import SPLIT, Split
from hp_modules._parallel.splittable import CannotSplit, Splittable, cannot_split
from hp_modules._parallel.state import ContextParallel
from hp_modules._parallel.token_axis import TokenAxisWatch
from hp_modules._recognition.probe import on_the_host, trial_copy

# An axis is known for the tokens' by its size, which is a prime that divides no size of the model's own.
_SHORT, _LONG = (101, 103, 107, 109, 113, 127), (1000003, 1000033)
# These libraries wrap a forward only to shard, gather or move its operands.
_PLACING = ("torch", "transformers", "accelerate", "deepspeed")


def require_no_other_mixer(
    decoder: nn.Module, parallel: ContextParallel, layers: Mapping[nn.Module, Splittable]
) -> None:
    """Raise `CannotSplit` if any code but that of `layers` looks along the axis of the tokens."""
    sizes = {size for weight in (*decoder.parameters(), *decoder.buffers()) for size in _shape_of(weight)}
    counts = [next(each for each in primes if all(size % each for size in sizes - {0})) for primes in (_SHORT, _LONG)]
    trial = _Trial(layers, parallel)
    with on_the_host(), torch.enable_grad(), FakeTensorMode(allow_non_fake_inputs=True):
        try:
            trial.run(decoder, *counts)
        except CannotSplit as refusal:
            raise cannot_split(trial.originals.get(refusal.layer, refusal.layer), refusal.reason) from None
        except MixesTokens as finding:
            culprit = trial.running[-1]
            raise cannot_split(culprit, f"it reads along the tokens, with {finding}, and no fused form splits that")  # noqa: B904
        except Exception as error:
            culprit, cause = trial.running[-1], f"{type(error).__name__}: {error}".splitlines()[0]
            reason = f"it is not fused in a form that splits, and a trial on a stretch failed with {cause}"
            raise cannot_split(culprit, reason) from error


class MixesTokens(BaseException):
    """Its message is the operator's name. It is no `Exception`, so that the code on trial cannot catch it."""


class _Step(NamedTuple):
    module: nn.Module
    depth: int
    operator: str
    numbers: list[object]


class _Trial:
    def __init__(self, layers: Mapping[nn.Module, Splittable], parallel: ContextParallel) -> None:
        self._layers, self._parallel = layers, parallel
        self.originals: dict[nn.Module, nn.Module] = {}  # by their copies
        self.running: list[nn.Module] = []  # After an error, the last is the module that raised it.

    def run(self, decoder: nn.Module, short: int, long: int) -> None:
        """A module sees only the length of its stretch, so it must do the same for any."""
        self.running.append(decoder)
        copy = self._copy(decoder)
        vars(copy)["_hp_fusion"] = find_fusion(decoder)
        for one, other in zip_longest(self._steps(copy, short, True), self._steps(copy, long, False)):
            if one != other:
                culprit = max(filter(None, (one, other)), key=lambda step: step.depth).module
                raise cannot_split(culprit, "what it computes depends on the number of tokens")

    def _steps(self, decoder: nn.Module, count: int, has_positions: bool) -> list[_Step]:
        """What the decoder's parts do. Without positions it must number its tokens from 0, as a split call does."""
        group, steps = self._parallel.group, []
        tokens = torch.zeros(1, count * group.size(), dtype=torch.long)
        split = Split(group, self._parallel.scheme, 1, tokens.shape[1], 1, tokens.device)
        split.positions, split.real = tokens, tokens == 0
        tells_layers = not all(isinstance(settings, AttentionSettings) for settings in self._layers.values())
        call = own_call(decoder, {"input_ids": tokens, "attention_mask": tokens}, split, tells_layers)
        if not has_positions and not numbers_real_tokens(decoder):
            del call["position_ids"]

        def note(operator: str, numbers: list[object], is_tokenwise: bool) -> None:
            depth = len(self.running)
            if not is_tokenwise and (has_positions or depth > 1 or operator != "arange"):
                raise MixesTokens(operator)
            if depth > 1:
                steps.append(_Step(self.running[-1], depth, operator, numbers))

        with TokenAxisWatch(count, note) as watch:
            run_with_masks(decoder, split, call, watch.paused)
        return steps

    def _copy(self, module: nn.Module) -> nn.Module:
        """With fake fp32 weights of the whole shapes, in training mode, and with no hook or checkpoint."""
        module = unwrapped(module)
        copy: nn.Module = trial_copy(module, children=(), shapes={})
        self.originals[copy] = module
        state = vars(copy)
        state.update({name: _fake(value) for name, value in vars(module).items() if isinstance(value, Tensor)})
        copy._parameters.update({name: _fake(each) for name, each in module._parameters.items() if each is not None})
        copy._buffers.update({name: _fake(each) for name, each in module._buffers.items() if each is not None})
        copy._modules.update({name: self._copy(each) for name, each in module._modules.items() if each is not None})
        state.update(training=True, _call_impl=functools.partial(self._call, module, self._forward(module, copy)))
        if "gradient_checkpointing" in state:
            state["gradient_checkpointing"] = False
        return copy

    def _forward(self, module: nn.Module, copy: nn.Module) -> Callable[..., Any]:
        if module in self._layers:
            return functools.partial(_stand_in, self._layers[module], copy)
        if _are_experts(module):  # Their stock code reads the routes' values, which fake tensors do not have.
            return _like_first
        own = vars(module).get(forward_attribute(module))
        if has_known_forward(module) or _is_placing(own):
            return MethodType(type(copy).forward, copy)
        if isinstance(own, MethodType) and own.__self__ is module:
            return MethodType(own.__func__, copy)
        raise cannot_split(module, "something else has replaced its forward, which a trial cannot follow")

    def _call(self, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.running.append(module)
        result = forward(*args, **kwargs)
        self.running.pop()
        return result


def _stand_in(settings: Splittable, layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if SPLIT not in kwargs and not isinstance(settings, AttentionSettings):
        raise cannot_split(layer, "this model's code does not pass it the decoder's keywords")
    return settings.stand_in(layer, *args, **kwargs)


def _are_experts(module: nn.Module) -> bool:
    """Whether they are fused, or can run any of Transformers' implementations, which all take each token alone."""
    fusion = find_fusion(module)
    if fusion is not None and fusion.factory == "GroupedExperts" and not may_be_block(module):
        return True
    return getattr(own_class(module).forward, "__globals__", {}).get("__name__") == "transformers.integrations.moe"


def _like_first(*args: Any, **kwargs: Any) -> Tensor:
    return torch.empty_like(tree_leaves((args, kwargs))[0])


def _is_placing(wrapper: Any) -> bool:
    """`functools.wraps` hides a wrapper's own module, but not its globals."""
    scope = getattr(wrapper, "__globals__", None)
    return (package_of(wrapper) if scope is None else scope.get("__name__", "").partition(".")[0]) in _PLACING


def _shape_of(tensor: Tensor) -> tuple[int, ...]:
    return tuple(getattr(tensor, "ds_shape", tensor.shape))


def _fake(tensor: Tensor) -> Any:
    return torch.empty(_shape_of(tensor), dtype=torch.float32 if tensor.is_floating_point() else tensor.dtype)

"""Making every step send each token to the same experts, and select the same keys.

A router or an indexer picks the largest of nearly equal scores, so rounding alone changes some picks. One changed pick
moves the gradients by more than a faulty kernel does. The first step's picks are therefore kept, and replayed.
"""

import functools
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


class Choices:
    def __init__(self) -> None:
        self._kept: dict[str, list[Tensor]] = defaultdict(list)  # by the module's name
        self._is_replaying = False

    @contextmanager
    def pinned(self, model: nn.Module, length: int) -> Iterator[dict[str, float]]:
        """Add hooks, which the caller must remove. `length` is the number of tokens in a row.

        Yields the share of each indexer's own picks that differ, since our kernels make those and must be judged.
        """
        differing: dict[str, float] = {}
        if not self._is_replaying:
            self._kept.clear()
        with ExitStack() as stack:
            for name, module in model.named_modules():
                if "experts" in module._modules or "router" in module._modules:
                    self._pin_top_k(name, module, stack.enter_context(ExitStack()))
                # An indexer that picks every key gets no hook, which would turn off the layer's dense path.
                elif name.endswith("indexer") and length > _budget(module):
                    module.register_forward_hook(functools.partial(self._pin_indexer, name, differing))
            yield differing

    def replay(self) -> None:
        self._is_replaying = True

    def _pin_top_k(self, name: str, block: nn.Module, modes: ExitStack) -> None:
        """Hooks enter the mode, because a checkpoint runs the block again in backward, where no mode is active."""

        def enter(*_: object) -> None:
            modes.enter_context(_TopK(functools.partial(self._pick, name)))

        block.register_forward_pre_hook(enter)
        block.register_forward_hook(lambda *_: modes.close(), always_call=True)

    def _pin_indexer(self, name: str, differing: dict[str, float], _: nn.Module, __: object, own: object) -> object:
        if not isinstance(own, Tensor) or own.is_floating_point() or own.dtype == torch.bool:
            return own
        kept = self._pick(name, own)
        differing[name] = max(differing.get(name, 0.0), _share_differing(own, kept))
        return kept

    def _pick(self, name: str, own: Tensor) -> Tensor:
        """The kept picks that correspond to these. A module may pick several times, so the most alike are taken."""
        if not self._is_replaying:
            self._kept[name].append(own.detach().clone())
            return own
        candidates = [each for each in self._kept[name] if each.shape == own.shape]
        return min(candidates, key=functools.partial(_share_differing, own), default=own).to(own.dtype, copy=True)


def _budget(indexer: nn.Module) -> int:
    """How many tokens a query may pick, or 0 if that is not known."""
    return getattr(indexer, "index_topk", getattr(indexer, "token_budget", 0))


def _share_differing(own: Tensor, kept: Tensor) -> float:
    """Both are `[..., K]`, in any order along K, and with -1 for no pick."""
    own, kept = own.cpu().long().sort().values, kept.cpu().long().sort().values
    if not own.numel():
        return 0.0
    places = torch.searchsorted(own.contiguous(), kept.contiguous()).clamp(max=own.shape[-1] - 1)
    shared = int(((own.gather(-1, places) == kept) & (kept >= 0)).sum())
    picks = max(int((own >= 0).sum()), int((kept >= 0).sum()))
    return 1 - shared / picks if picks else 0.0


class _TopK(TorchFunctionMode):
    def __init__(self, pick: Any) -> None:
        super().__init__()
        self._pick = pick

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func is not torch.topk and func is not Tensor.topk:
            return result
        scores, axis = args[0] if args else kwargs["input"], args[2] if len(args) > 2 else kwargs.get("dim", -1)
        indices = self._pick(result.indices)
        return type(result)((scores.gather(axis, indices), indices))

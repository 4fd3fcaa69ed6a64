"""Hooks that expect the whole batch. The trial cannot run them, because they may keep what they are given."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from hp_modules._core.guards import hooks_of
from hp_modules._parallel.split import Split
from hp_modules._parallel.splittable import cannot_split
from hp_modules._parallel.state import parallel_of
from hp_ops.simulation import is_dry_run

# Their hooks shard, move or record tensors, or choose an adapter for each row. NEFTune's and aLoRA's are exceptions.
_TOKENWISE = ("torch", "transformers", "accelerate", "deepspeed", "peft", "hp_modules")


def hooks_see_states(model: nn.Module) -> bool:
    """Whether an unknown hook is on the way from the decoder to the head. It may read on one rank alone."""
    return any(_unknown_hooks(each) for each in model.modules() if each is not model and parallel_of(each) is not None)


@contextlib.contextmanager
def minding_hooks(decoder: nn.Module, name: str, split: Split, whole_ids: Any, own_ids: Any) -> Iterator[None]:
    """Gives the embedding's hooks the whole batch, and warns of those that can only be given a stretch."""
    embedding = _embedding_of(decoder)
    inside = set() if embedding is None else set(embedding.modules())
    hooked = [(path, each, hook) for path, each in decoder.named_modules(prefix=name) for hook in _unknown_hooks(each)]
    for _, module, hook in hooked:
        if "alora" in _name_of(hook):
            raise cannot_split(module, "an activated LoRA counts its tokens from the end of the row")
    if others := [(path, hook) for path, each, hook in hooked if each is not decoder and each not in inside]:
        warnings.warn(
            f"context parallelism gives the hook {_name_of(others[0][1])} on {others[0][0]} only this rank's tokens, "
            "so it is right only if it takes each token alone. output_hidden_states returns whole states",
            stacklevel=1,
        )
    if embedding is None or own_ids is None or not any(each in inside for _, each, _ in hooked):
        yield
        return

    def widen(module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        if not args or args[0] is not own_ids:
            raise cannot_split(module, "it has a hook, and is not given the decoder's own input_ids")
        return whole_ids, *args[1:]

    def narrow(module: nn.Module, args: tuple[Any, ...], output: Any) -> Tensor:
        if not isinstance(output, Tensor) or output.shape[:2] != (split.rows, split.length):
            raise cannot_split(module, "it has a hook, and does not return one embedding for each token")
        return split.take(output)

    with embedding.register_forward_pre_hook(widen, prepend=True), embedding.register_forward_hook(narrow):
        yield


def _embedding_of(decoder: Any) -> nn.Module | None:
    try:
        embedding = decoder.get_input_embeddings()
    except (AttributeError, NotImplementedError):
        return None
    return embedding if isinstance(embedding, nn.Module) else None


def _unknown_hooks(module: nn.Module) -> list[Any]:
    hooks = [getattr(hook, "func", hook) for hook in hooks_of(module)]
    # A dry run's own hooks only count.
    return [] if is_dry_run() else [hook for hook in hooks if not _is_tokenwise(hook)]


def _is_tokenwise(hook: Any) -> bool:
    name, package = _name_of(hook), (getattr(hook, "__module__", None) or "").partition(".")[0]
    if name.startswith("make_inputs_require_grad"):  # Many trainers have a copy of this one.
        return True
    return package in _TOKENWISE and "neftune" not in name and "alora" not in name


def _name_of(hook: Any) -> str:
    return getattr(hook, "__name__", type(hook).__name__)

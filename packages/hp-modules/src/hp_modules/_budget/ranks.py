"""A layer that talks to other ranks must be computed again on all of them or on none."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode


def has_other_ranks() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


class Peers:
    """The process groups that the layers use. No other rank is asked: a pipeline's stages do not run in step."""

    def __init__(self) -> None:
        self._groups: dict[Any, None] = {}  # in the order of first use, which is the same on every rank

    def watch(self, layer: nn.Module) -> TorchDispatchMode:
        """A context that notes the groups of the collectives inside it."""
        # ZeRO-3 requires the same order of modules on every rank, even if it gathers nothing for them.
        for weight in layer.parameters():
            if hasattr(weight, "ds_id"):
                self._groups[getattr(weight, "ds_process_group", None) or dist.group.WORLD] = None
        return _NoteGroups(self._groups)

    def greatest(self, numbers: list[int], device: torch.device) -> list[int]:
        """In each place, the greatest of the ranks' numbers."""
        if not self._groups:
            return numbers
        value = torch.tensor(numbers, dtype=torch.int64, device=device)
        for group in self._groups:
            dist.all_reduce(value, dist.ReduceOp.MAX, group)
        return value.tolist()


class _NoteGroups(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, groups: dict[Any, None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._groups = groups

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A DTensor must unwrap itself first, because it may start a collective as it does.
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented
        if "c10d" in getattr(func, "namespace", ""):
            given = dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | (kwargs or {})
            if "process_group" in given:
                self._groups[dist.ProcessGroup.unbox(given["process_group"])] = None
            elif (group := given.get("group_name")) is not None:
                c10d: Any = dist.distributed_c10d
                self._groups[c10d._resolve_process_group(group) if isinstance(group, str) else group] = None
        return func(*args, **(kwargs or {}))

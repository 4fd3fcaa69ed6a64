"""What a trace needs to know of an autograd graph."""

import collections
import functools
import re
from typing import Any

from torch import Tensor

from hp_census._trace.tracer import Tracer


def survey(tracer: Tracer, loss: Tensor) -> dict[int, str]:
    """Name each node of the loss's graph by its sequence number, and tell the tracer where gradients get added up."""
    names: dict[int, str] = {}
    senders: dict[tuple[Any, int], list[Any]] = collections.defaultdict(list)
    waiting: list[Any] = [loss.grad_fn]
    seen = set(waiting)
    while waiting:
        node = waiting.pop()
        names[node._sequence_nr()] = _operator_name(node.name())
        for edge in node.next_functions:
            if edge[0] is not None:
                senders[edge].append(node)
                if edge[0] not in seen:
                    seen.add(edge[0])
                    waiting.append(edge[0])

    def finished(number: int, *_: object) -> None:
        tracer.accumulating_after = number

    for node in {node for nodes in senders.values() if len(nodes) > 1 for node in nodes}:
        node.register_hook(functools.partial(finished, node._sequence_nr()))
    return names


def _operator_name(node_name: str) -> str:
    """`NativeLayerNormBackward0` is `native_layer_norm`; a custom op's node has the op's name inside its own."""
    custom = re.fullmatch(r"GeneratedBackwardFor_(\w+?)(?:_forward)?_default(?:Backward)?", node_name)
    if custom:
        return custom[1].replace("hp_", "hp::", 1)
    name = re.sub(r"Backward\d*$", "", node_name.rpartition("::")[2]).lstrip("_")
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower()

"""Walks the autograd graph after a forward."""

import collections
import functools
import re
from collections.abc import Callable
from typing import Any

from torch import Tensor

from hp_census import _internals
from hp_census._trace.tracer import Tracer


def index_autograd_graph(
    tracer: Tracer, loss: Tensor, visit: Callable[[set[Any]], None] | None = None
) -> dict[int, str]:
    """Return the operator name of each node in the loss's graph, by the node's sequence number.

    Where several nodes send a gradient to one input, autograd sums them. Those nodes get a hook that tells the tracer,
    because a real run adds in place (see `Tracer._is_in_place_in_a_real_run`). `visit` is given all the nodes.
    """
    names: dict[int, str] = {}
    senders: dict[tuple[Any, int], list[Any]] = collections.defaultdict(list)
    waiting: list[Any] = [loss.grad_fn]
    seen = set(waiting)
    while waiting:
        node = waiting.pop()
        names[_internals.node_number(node)] = _operator_name(node.name())
        for edge in node.next_functions:
            if edge[0] is not None:
                senders[edge].append(node)
                if edge[0] not in seen:
                    seen.add(edge[0])
                    waiting.append(edge[0])

    def finished(number: int, *_: object) -> None:
        tracer.accumulating_after = number

    for node in {node for nodes in senders.values() if len(nodes) > 1 for node in nodes}:
        node.register_hook(functools.partial(finished, _internals.node_number(node)))
    if visit is not None:
        visit(seen)
    return names


def _operator_name(node_name: str) -> str:
    """Turn `NativeLayerNormBackward0` into `native_layer_norm`, and a custom op's node into that op's name."""
    custom = re.fullmatch(r"GeneratedBackwardFor_(\w+?)(?:_forward)?_default(?:Backward)?", node_name)
    if custom:
        return custom[1].replace("hp_", "hp::", 1)
    name = re.sub(r"Backward\d*$", "", node_name.rpartition("::")[2]).lstrip("_")
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower()

"""Which calls of layers go on keeping their work. Attention saves the most time for each byte, so it goes last."""

import weakref
from collections.abc import Container
from typing import Protocol

_MOST_CALLS = 1 << 16  # of one forward


class Call(Protocol):
    attention_bytes: int
    other_bytes: int

    def drop_layer(self) -> None: ...

    def drop_attention(self) -> None: ...


class Ledger:
    """The calls whose backward is still to come, of however many forwards.

    A forward's first layers give way first, because backward frees its last ones soonest. The newest forward gives way
    before earlier ones. In a pipeline, each would otherwise be displaced just before its backward.
    """

    def __init__(self) -> None:
        self._calls: weakref.WeakValueDictionary[tuple[int, int], Call] = weakref.WeakValueDictionary()
        self._forward = self._layer = 0
        # The turn of the last call that has been dropped during this forward: of its own, and of earlier forwards'.
        self.dropped = [0, 0]

    @property
    def bytes(self) -> int:
        return sum(call.attention_bytes + call.other_bytes for call in self._calls.values())

    def begin_forward(self, waiting: Container[int]) -> int:
        """Returns this forward's number. Earlier ones that are not `waiting` for a backward give up all they keep."""
        for (forward, _), call in list(self._calls.items()):
            if forward not in waiting:
                call.drop_layer()
                call.drop_attention()
        self._forward, self._layer, self.dropped = self._forward + 1, 0, [0, 0]
        return self._forward

    def add(self, call: Call) -> None:
        self._layer += 1
        self._calls[self._forward, self._layer] = call

    def shrink(self, most: int) -> bool:
        """Keep at most so many bytes. Returns whether anything had to go."""
        excess = self.bytes - most
        if excess <= 0:
            return False
        turns = self._turns()
        for turn, call in turns:
            if excess > 0:
                excess -= call.other_bytes
                call.drop_layer()
                self.dropped[turn > _MOST_CALLS] = max(self.dropped[turn > _MOST_CALLS], turn)
        for _, call in turns:
            if excess > 0:
                excess -= call.attention_bytes
                call.drop_attention()
        return True

    def follow(self, dropped: list[int]) -> None:
        """Drop the layers that another rank has dropped."""
        for turn, call in self._turns():
            if turn <= dropped[turn > _MOST_CALLS]:
                call.drop_layer()

    def _turns(self) -> list[tuple[int, Call]]:
        """The calls in the order in which they give way, each with a number that means the same on every rank."""
        turns = {
            (self._forward - forward) * _MOST_CALLS + layer: call for (forward, layer), call in self._calls.items()
        }
        return [(turn, turns[turn]) for turn in sorted(turns)]

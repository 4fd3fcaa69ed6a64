"""Which calls of layers go on keeping their work. Attention saves the most time for each byte, so it goes last."""

import weakref

from hp_modules._budget.layer_call import LayerCall


class Ledger:
    """The calls whose backward is still to come, oldest first, of however many forwards.

    The oldest give way first. Backward frees the newest soonest, before most gradients exist.
    """

    def __init__(self) -> None:
        self._calls: weakref.WeakValueDictionary[int, LayerCall] = weakref.WeakValueDictionary()
        self._count = 0
        self.whole = 0  # So many of the newest calls have dropped nothing.

    @property
    def bytes(self) -> int:
        return sum(call.attention_bytes + call.other_bytes for call in self._calls.values())

    def add(self, call: LayerCall) -> None:
        self._calls[self._count] = call
        self._count += 1
        self.whole = min(self.whole + 1, 2**30)

    def shrink(self, most: int) -> bool:
        """Keep at most so many bytes. Returns whether anything had to go."""
        calls, excess = list(self._calls.items()), self.bytes - most
        if excess <= 0:
            return False
        for number, call in calls:
            if excess > 0:
                excess -= call.other_bytes
                call.drop_layer()
                self.whole = min(self.whole, self._count - 1 - number)
        for _, call in calls:
            if excess > 0:
                excess -= call.attention_bytes
                call.drop_attention()
        return True

    def keep_whole(self, newest: int) -> None:
        """Have all but so many calls computed again."""
        for number, call in list(self._calls.items()):
            if number < self._count - newest:
                call.drop_layer()
        self.whole = min(self.whole, newest)

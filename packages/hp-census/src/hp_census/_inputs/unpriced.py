"""What a job asks for and the census does not price. Each item is a line of text."""

from collections.abc import Iterable

# Items that a file leaves out begin so. `--fit` drops the one that it answers.
UNKNOWN_RANKS, UNKNOWN_LENGTH = "the number of ranks", "the sequence length"


class Adds(str):
    """An item that can only raise the peak. Any other may lower it too, as a quantized base does."""


def may_lower(unpriced: Iterable[str]) -> bool:
    return not all(isinstance(item, Adds) for item in unpriced)

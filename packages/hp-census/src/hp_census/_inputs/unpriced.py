"""What a job asks for and the census does not price. Each item is a line of text."""

from collections.abc import Iterable

# Items that a file leaves out begin so. `--fit` drops the one that it answers.
UNKNOWN_RANKS, UNKNOWN_LENGTH = "the number of ranks", "the sequence length"
# The sequence's length limits what these add, so the item goes if the job fits with samples that are all image.
UNKNOWN_IMAGES = "the images in a sample, which the file does not count (--images N); "


class Adds(str):
    """An item that can only raise the peak. Any other may lower it too, as a quantized base does."""


def may_lower(unpriced: Iterable[str]) -> bool:
    return not all(isinstance(item, Adds) for item in unpriced)

"""Plain text for a terminal."""

from collections.abc import Sequence


def one_line(text: str) -> str:
    """Another library's message, without line breaks or terminal control codes."""
    return "".join(letter if letter.isprintable() else "?" for letter in " ".join(text.split()))


def table(rows: Sequence[Sequence[str]], indent: str = "") -> str:
    cells = [[one_line(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(indent + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)

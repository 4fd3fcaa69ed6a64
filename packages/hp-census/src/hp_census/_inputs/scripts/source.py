"""Parses a script as people save it, and maps each place in the syntax tree back to the file."""

import bisect
import json
import re
from collections.abc import Iterator
from pathlib import Path

import tree_sitter
import tree_sitter_bash
from tree_sitter import Node

from hp_census._errors import CensusError
from hp_census._inputs import parsing
from hp_census._inputs.files import read_bytes
from hp_census._inputs.redaction import without_secrets
from hp_census._inputs.scripts.script import Span

_MOST_BYTES = 256 << 10
_MOST_LEVELS = 100
_MOST_STEPS = 200_000  # Of the parser's reads. Its recovery from errors can take quadratic time.
_READ = 256
# What editors and web pages add to a script, and what is parsed in its place.
_REPAIRS = re.compile(r"(?P<drop>\ufeff|\x1a|(?<=\\)[ \t\xa0]+(?=[\r\n])|\r(?=\n))|\r|\xa0")
_LINE_END = re.compile(rb"[ \t]*\n|[ \t]+#")
# The grammar misreads some sums with brackets. It is shown them without, since they are worked out from the text.
_BRACKETED_SUM = re.compile(r"(?<=\$\(\()(?:[^()\n]|(?<!\$)\((?:[^()\n]|\([^()\n]{0,200}\)){0,200}\)){1,200}(?=\)\))")

# The grammar misreads these too, so it is shown spaces: a comment in backticks, and continuations that join nothing.
_BLANK = re.compile(r"(?<=\s)`#[^`\n]*`|(?<=[^\\]\n)(?:\\\n)+|(?<=[ \t])\\\n(?=[ \t]*[\n#])")


class Source:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            content = read_bytes(path)
            if len(content) > _MOST_BYTES:
                raise ValueError(f"it is larger than {_MOST_BYTES >> 10} KiB, which no launch script is")
            self.encoding = _encoding(content)
            self.text = content.decode(self.encoding, "surrogateescape")
        except (OSError, ValueError) as error:
            raise CensusError(f"{path} cannot be read: {getattr(error, 'strerror', error)}") from None
        # From each of `_starts` on, a place in the repaired text is that many of `_shifts` later in the file.
        self._starts, self._shifts = [0], [0]
        self._repaired = re.sub("[\ud800-\udfff]", "\ufffd", _REPAIRS.sub(self._repair, self.text)) + "\n\n"
        self._line_ends = [match.start() for match in re.finditer("\n", self._repaired)]
        self.root = self._parse()

    def _repair(self, match: re.Match[str]) -> str:
        replacement = "" if match["drop"] else "\n" if match[0] == "\r" else " "
        self._shifts.append(self._shifts[-1] + len(match[0]) - len(replacement))
        self._starts.append(match.end() - self._shifts[-1])
        return replacement

    def _parse(self) -> Node:
        # With one byte for each character, the tree's offsets are those of the text.
        text = re.sub(r"[^\x01-\x7f]", "x", self._repaired)
        text = _BLANK.sub(lambda match: re.sub(".", " ", match[0]), text)
        content = bytearray(_BRACKETED_SUM.sub(lambda match: re.sub("[()]", " ", match[0]), text).encode())
        root = self._tree_of(bytes(content))
        # The grammar takes a line of several assignments for the start of the next command, so it is shown a `;`.
        assignments = (node for node in self._nodes(root) if node.type == "variable_assignment")
        lines = (node for node in assignments if node.parent is not None and node.parent.type in ("command", "ERROR"))
        if ends := [node.end_byte for node in lines if _LINE_END.match(content, node.end_byte)]:
            for end in ends:
                content[end] = ord(";")
            root = self._tree_of(bytes(content))
        for node in self._nodes(root):
            # The shell takes `<name>` for two redirections, but people mean a blank to fill in.
            blank = re.match(r"<[\w./-]+>", self._repaired[node.start_byte : node.start_byte + 60])
            if blank and node.type in ("file_redirect", "ERROR"):
                raise self.error(node, f"{blank[0]} has to be filled in")
            if node.is_error or node.is_missing:
                near = without_secrets(self._repaired[node.start_byte :].lstrip().partition("\n")[0][:200])
                raise self.error(node, f"this is not valid shell{f', at {parsing.shown(near)}' if near else ''}")
        return root

    def _tree_of(self, content: bytes) -> Node:
        reads = iter(range(_MOST_STEPS, -1, -1))
        parser = tree_sitter.Parser(tree_sitter.Language(tree_sitter_bash.language()))
        root = parser.parse(lambda start, _: content[start : start + _READ] if next(reads, 0) else b"").root_node
        if not next(reads, 0):
            raise CensusError(f"{self.path} is too tangled to be read as a shell script")
        return root

    def _nodes(self, root: Node) -> Iterator[Node]:
        nodes = [(root, 0)]
        while nodes:
            node, level = nodes.pop()
            if level > _MOST_LEVELS:
                raise CensusError(f"{self.path} is nested too deeply")
            yield node
            nodes += [(child, level + 1) for child in reversed(node.children)]

    def between(self, start: int, end: int) -> str:
        return self._repaired[start:end]

    def of(self, node: Node) -> str:
        return self._repaired[node.start_byte : node.end_byte]

    def span(self, first: Node, last: Node | None = None) -> Span:
        start, end = first.start_byte, (last or first).end_byte
        after = self._in_file(end - 1) + 1
        return Span(self._in_file(start) if end > start else after, after)

    def _in_file(self, offset: int) -> int:
        return offset + self._shifts[max(bisect.bisect_right(self._starts, offset) - 1, 0)]

    def line(self, node: Node) -> int:
        return bisect.bisect_left(self._line_ends, node.start_byte) + 1

    def named(self, node: Node) -> str:
        """The node's text and line, for a message."""
        text = without_secrets(" ".join(self.of(node)[:200].split()))
        return f"`{text if len(text) <= 60 else f'{text[:57]}...'}` on line {self.line(node)}"

    def error(self, node: Node, reason: str) -> CensusError:
        return CensusError(f"{self.path}, line {self.line(node)}: {reason}")


def _encoding(content: bytes) -> str:
    """An encoding that leaves the byte order mark in the text, so that the file can be written back as it was."""
    encoding = json.detect_encoding(content).removesuffix("-sig")
    if encoding in ("utf-16", "utf-32"):
        return f"{encoding}-{'le' if content.startswith(bytes([0xFF])) else 'be'}"
    return encoding

"""Expands the words of a script: quotes, variables, arrays and arithmetic."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from tree_sitter import Node

from hp_census._inputs.scripts.arithmetic import calculate
from hp_census._inputs.scripts.script import Span, Unknown
from hp_census._inputs.scripts.source import Source

_MOST_WORK = 1_000_000  # Characters that are expanded, with a charge for each word and each statement.
STEP = 40
_EXPANSIONS = ("simple_expansion", "expansion", "arithmetic_expansion", "command_substitution")
_ESCAPES = {"n": "\n", "t": "\t"}
_PARAMETER = re.compile(
    r"\$\{?(?P<length>#(?=\w))?(?P<name>\w+|[@*#])(\[(?P<index>[@*]|\d{1,6})\])?(?P<sign>:?[-=+?])?"
)


class Word(NamedTuple):
    text: str  # What is not known stands in it as it is written.
    cause: str | None = None  # What only running could give, if the word depends on such a thing.
    span: Span | None = None  # None if the word is only a part of what is written.

    @property
    def value(self) -> str:
        return self.text if self.cause is None else Unknown(self.text, self.cause)


# Each holds the items of an array, or one word. "@" holds the arguments of the script or of the function.
Variables = dict[str, tuple[Word, ...]]


def joined(words: Iterable[Word | None], separator: str = "") -> Word:
    parts = [word for word in words if word is not None]
    cause = next((word.cause for word in parts if word.cause), None)
    return Word(separator.join(word.text for word in parts), cause)


class Expander:
    """A variable that the script has not set is unset where a default is given, and unknown elsewhere."""

    def __init__(self, source: Source, output_of: Callable[[Node], Word]) -> None:
        self.source, self._output_of = source, output_of
        self.variables: Variables = {"@": ()} | dict.fromkeys(
            ("0", "BASH_SOURCE"), (Word(str(source.path.absolute())),)
        )
        self.has_inputs = False  # Whether the script is known to be given arguments or variables.
        self._work = 0

    def charge(self, node: Node, work: int) -> None:
        self._work += work
        if self._work > _MOST_WORK:
            raise self.source.error(node, "the script repeats or expands too much to be read")

    def unknown(self, node: Node) -> Word:
        return Word(self.source.of(node), self.source.named(node))

    def word(self, node: Node) -> Word:
        """The value of an assignment, which is not split."""
        parts = (Word(" ") if part is None else part for part in self._parts(node, is_quoted=True))
        return joined(parts)._replace(span=self.source.span(node))

    def words(self, nodes: Sequence[Node]) -> list[Word]:
        """The arguments of a command, or the items of an array."""
        runs: list[list[Node]] = []  # The grammar parts a word at a continuation, and the shell does not.
        for node in nodes:
            if runs and self.source.between(runs[-1][-1].end_byte, node.start_byte) in ("", "\\\n"):
                runs[-1].append(node)
            elif node.type != "comment":
                runs.append([node])
        return [word for run in runs for word in self._fields(run)]

    def _fields(self, run: list[Node]) -> list[Word]:
        parts = [part for node in run for part in self._parts(node, is_quoted=False)]
        groups = [list(group) for is_gap, group in itertools.groupby(parts, lambda part: part is None) if not is_gap]
        if re.fullmatch(r'"?\$(@|\{(@|\w+\[@\])\})"?', self.source.of(run[0])) and len(run) == 1:
            return [part for part in parts if part is not None]  # An array's items keep their own places.
        span = self.source.span(run[0], run[-1]) if len(groups) == 1 else None
        return [joined(group)._replace(span=span) for group in groups]

    def _parts(self, node: Node, *, is_quoted: bool) -> list[Word | None]:
        """None stands between two words."""
        text = self.source.of(node)
        parts: list[Word | None]
        if node.type == "raw_string":
            parts = [Word(text[1:-1])]
        elif node.type == "ansi_c_string":
            parts = [Word(re.sub(r"\\([nt'\\])", lambda match: _ESCAPES.get(match[1], match[1]), text[2:-1]))]
        elif node.type == "string":
            start = node.start_byte + text.index('"') + 1
            parts = self._interpolated(node, start, node.end_byte - 1) or ([] if "@" in text else [Word("")])
        elif node.type in ("concatenation", "translated_string"):
            parts = [part for child in node.children for part in self._parts(child, is_quoted=is_quoted)]
        elif node.type in _EXPANSIONS:
            parts = self._expansion(node, is_quoted)
        elif node.type in ("brace_expression", "process_substitution"):
            parts = [self.unknown(node)]
        else:
            parts = [Word(re.sub(r"\\(\n|(.))", lambda match: match[2] or "", text))]
        self.charge(node, sum(STEP + len(part.text) for part in parts if part is not None))
        return parts

    def _interpolated(self, node: Node, start: int, end: int) -> list[Word | None]:
        """The text between two places of a node, read as within double quotes."""
        parts: list[Word | None] = []
        for inner in (*_outermost_expansions(node), None):
            if text := self.source.between(start, end if inner is None else inner.start_byte):
                parts.append(Word(re.sub(r'\\(\n|([$`"\\]))', lambda match: match[2] or "", text)))
            if inner is not None:
                parts += self._parts(inner, is_quoted=True)
                start = inner.end_byte
        return parts

    def _expansion(self, node: Node, is_quoted: bool) -> list[Word | None]:
        # Within quotes, the grammar counts the spaces before a `$` as part of what follows.
        text = self.source.of(node)
        spaces = [Word(text[: len(text) - len(text.lstrip())])] if is_quoted and text[0].isspace() else []
        if re.fullmatch(r"(?s)\s*\$\(\(.*\)\)", text):  # Within `${...}`, the grammar takes it for a command.
            items = [self.arithmetic(node)]
        elif node.type == "command_substitution":
            items = [self._output_of(node)]
        else:
            return [*spaces, *self._parameter(node, text.lstrip(), is_quoted)]
        return [*spaces, *self._split(items, is_quoted)]

    def arithmetic(self, node: Node) -> Word:
        """The value of `$((...))` or `((...))`."""
        start = node.start_byte + self.source.of(node).index("((") + 2
        inside = joined(self._interpolated(node, start, node.end_byte - 2))
        names = re.split(r"([A-Za-z_]\w*)", inside.text[:1000])
        values = {name: (self.variables.get(name) or [self.unknown(node)])[0] for name in names[1::2]}
        bracketed = {name: word._replace(text=f"({word.text[:1000]})") for name, word in values.items()}
        filled = joined(bracketed.get(text, Word(text)) for text in names)
        result = None if inside.cause or filled.cause else calculate(filled.text)
        if result is None:
            return Word(self.source.of(node), inside.cause or filled.cause or self.source.named(node))
        return Word(str(result))

    def _parameter(self, node: Node, text: str, is_quoted: bool) -> list[Word | None]:
        match = _PARAMETER.match(text)
        if match is None:
            return [Word(text) if re.match(r"\$\s", text) else self.unknown(node)]
        name, index, sign = match.group("name", "index", "sign")
        if name in ("@", "*"):
            name, index = "@", name
        elif name == "#":
            return [self.unknown(node) if self.has_inputs else Word(str(len(self.variables["@"])))]
        elif name.isdecimal() and name != "0":
            name, index = "@", str(int(name[:6]) - 1)
        items = self.variables.get(name)
        self.charge(node, len(items or ()))
        if items is not None and index not in ("@", "*"):
            hidden = tuple(item for item in items[: int(index or 0)] if item.cause)  # It may stand for several.
            items = (hidden or items[int(index or 0) :])[:1] or None
        cause = joined(items or ()).cause
        if sign is not None and cause is None:
            is_set = bool(items) and (sign[0] != ":" or bool(joined(items or ()).text))
            if sign[-1] != "?" and is_set == (sign[-1] == "+"):
                return self._alternative(node, name, sign, is_quoted)
            if sign[-1] == "+":
                return []
        elif text[match.end() :] not in ("", "}") or match["length"]:
            return [self._transformed(node, match, items)]
        if items is None:
            return [self.unknown(node)]
        return self._split([joined(items, self._separators[:1])] if index == "*" else items, is_quoted)

    def _alternative(self, node: Node, name: str, sign: str, is_quoted: bool) -> list[Word | None]:
        """What follows the sign in `${name:-...}` and its kin."""
        after = next((at for at, child in enumerate(node.children) if child.type == sign), len(node.children))
        nodes = [leaf for child in node.children[after + 1 : -1] for leaf in _leaves(child)]
        parts: list[Word | None] = []
        for before, inner in zip([None, *nodes], nodes, strict=False):
            if before is not None and before.end_byte < inner.start_byte:
                parts.append(Word(" ") if is_quoted else None)
            found = self._parts(inner, is_quoted=is_quoted)
            parts += self._split([joined(found)], is_quoted) if inner.type == "word" else found
        if sign[-1] == "=":
            self.variables[name] = (joined(Word(" ") if part is None else part for part in parts),)
        return parts

    def _transformed(self, node: Node, match: re.Match[str], items: Sequence[Word] | None) -> Word:
        """Lengths and changes of case are worked out. Patterns are not."""
        value, rest = joined(items or (), " "), match.string[match.end() :]
        if items is not None and value.cause is None:
            if match["length"]:
                return Word(str(len(items) if match["index"] in ("@", "*") else len(value.text)))
            if rest in (",,}", "^^}"):
                return Word(value.text.lower() if rest == ",,}" else value.text.upper())
        return Word(match.string, value.cause or self.source.named(node))

    @property
    def _separators(self) -> str:
        return joined(self.variables.get("IFS", [Word(" \t\n")])).text[:20]

    def _split(self, items: Iterable[Word], is_quoted: bool) -> list[Word | None]:
        gap = f"[{re.escape(self._separators)}]" if self._separators and not is_quoted else "(?!)"
        parts: list[Word | None] = []
        for number, item in enumerate(items):
            parts += [None] if number else []
            if is_quoted or (item.text and not re.search(gap, item.text)):
                parts.append(item)
                continue
            # Only the words that hold what is not known stay unknown.
            pattern = rf"(?s){gap}+|((?:\$\(\(.{{0,200}}?\)\)|\$\([^)]{{0,200}}\)|(?!{gap}).)+)"
            for text in re.findall(pattern, item.text):
                parts.append(Word(text, item.cause if re.search("[$`]", text) else None) if text else None)
        return parts


def _leaves(node: Node) -> list[Node]:
    return node.children if node.type == "concatenation" else [node]


def _outermost_expansions(node: Node) -> Iterator[Node]:
    for child in node.children:
        yield from [child] if child.type in _EXPANSIONS else _outermost_expansions(child)

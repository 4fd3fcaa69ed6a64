"""Changes keys in the text of a YAML or JSON document, and leaves every other character as it is."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import yaml

from hp_census._write.edits import REMOVED, Appended, applied, line_end, spelling, spliced

_Change = tuple[int, int, str]


@dataclass
class _Node:
    """A value's place in the text. PyYAML's own nodes would give an alias the place of its anchor."""

    event: Any
    end: int  # A block's own end mark lies beyond the comments that follow it, so this is its last value's.
    children: list["_Node"] = field(default_factory=list)  # In a mapping, keys and values take turns.

    @property
    def start(self) -> int:
        return int(self.event.start_mark.index)

    @property
    def is_flow(self) -> bool:
        return bool(getattr(self.event, "flow_style", False))

    def entries(self) -> dict[str, tuple["_Node", "_Node"]]:
        pairs = zip(self.children[::2], self.children[1::2], strict=True)
        return {getattr(key.event, "value", ""): (key, value) for key, value in pairs}

    def walk(self) -> Iterator["_Node"]:
        yield self
        for child in self.children:
            yield from child.walk()


def edited(text: str, edits: Mapping[str, Any], *, is_json: bool) -> str:
    """Raises ValueError if the text cannot be changed without a change to other keys too."""

    def load(text: str) -> Any:
        return json.loads(_parsable(text, is_json)) if is_json else yaml.safe_load(_parsable(text, is_json))

    for path, value in edits.items():
        try:
            before = load(text)
            if (expected := applied(before, {path: value})) != before:
                root = _parse(_parsable(text, is_json))
                text = spliced(text, _Editor(text, root).changes(root, before, path, value))
            is_exact = load(text) == expected
        except (yaml.YAMLError, ValueError, TypeError):
            is_exact = False
        if not is_exact:
            raise ValueError(f"{path} cannot be changed without rewriting the keys around it")
    return text


def dumped(value: Any) -> str:
    """In block style, without the last line's end."""
    return yaml.safe_dump(value, sort_keys=False, allow_unicode=True, width=1 << 16).removesuffix("\n")


def _parsable(text: str, is_json: bool) -> str:
    """The text without what editors leave in it and PyYAML refuses. Every character keeps its place."""
    text = re.sub("[\ud800-\udfff]", "?", text.replace("\x1a", " "))
    return re.sub("[\t\ufeff]", " ", text) if is_json else text


def _parse(text: str) -> _Node:
    stack = [_Node(None, 0)]
    for event in yaml.parse(text, yaml.SafeLoader):
        if isinstance(event, yaml.NodeEvent):
            start, end = event.start_mark.index, event.end_mark.index  # type: ignore[union-attr]
            stack[-1].children.append(node := _Node(event, start + len(text[start:end].rstrip())))
            if isinstance(event, yaml.CollectionStartEvent):
                stack.append(node)
        elif isinstance(event, yaml.CollectionEndEvent):
            node = stack.pop()
            node.end = event.end_mark.index if node.is_flow else node.children[-1].end  # type: ignore[union-attr]
    return stack[0].children[0]


class _Editor:
    def __init__(self, text: str, root: _Node) -> None:
        self._text, self._root, self._newline = text, root, line_end(text)

    def changes(self, section: _Node, values: Mapping[str, Any], path: str, value: Any) -> list[_Change]:
        """`values` is what `section` holds, with its aliases and merges written out."""
        first, _, rest = path.partition(".")
        name, entries = spelling(values, first), section.entries()
        whole = applied(values, {path: value}).get(name)
        if name not in entries:
            return [self._addition(section, {name: whole})]
        key, node = entries[name]
        if rest and isinstance(node.event, yaml.MappingStartEvent) and node.children:
            return self.changes(node, values[name], rest, value)
        if isinstance(value, Appended) and node.children:
            return [self._addition(node, value.items)]
        # An alias of the old value keeps that value.
        anchor = None if isinstance(node.event, yaml.AliasEvent) else node.event.anchor
        aliases = (each for each in self._root.walk() if isinstance(each.event, yaml.AliasEvent))
        kept = [(each.start, each.end, _flow(values[name])) for each in aliases if each.event.anchor == anchor]
        if value is REMOVED and not rest:
            return [self._removal(section, key, node), *kept]
        return [*self._replacement(section, key, node, whole), *kept]

    def _replacement(self, section: _Node, key: _Node, node: _Node, value: Any) -> list[_Change]:
        old = self._text[node.start : node.end]
        if isinstance(value, dict | list) and not section.is_flow and not _is_flat_list(value):
            end = self._end_of_line(node.end)
            start = len(self._text[: node.start].rstrip(" "))
            return [(start, node.end, ""), (end, end, self._lines(value, self._column(key) + 2))]
        if isinstance(node.event, yaml.CollectionStartEvent) and not node.is_flow:
            return [(key.end, node.end, f": {_flow(value)}")]
        style = getattr(node.event, "style", None)
        plain = _flow(value) if section.is_flow or not isinstance(value, str) else _scalar(value)
        if isinstance(value, bool) and old.strip("'\"").lower() in ("true", "false"):
            letters = old.strip("'\"")
            plain = plain.upper() if letters.isupper() else plain.title() if letters.istitle() else plain
        elif isinstance(value, str) and style in ("'", '"'):
            plain = _flow(value) if style == '"' else "'{}'".format(value.replace("'", "''"))
        return [(node.start, node.end, plain if old else f" {plain}")]

    def _addition(self, section: _Node, new: dict[str, Any] | list[Any]) -> _Change:
        if not section.is_flow:
            end = self._end_of_line(section.end)
            first = section.children[0].start
            column = self._column(section.children[0])
            if isinstance(new, list):
                column -= first - self._text.rindex("-", 0, first)
            return end, end, self._lines(new, column)
        if not section.children:
            return section.end - 1, section.end - 1, _flow(new)[1:-1]
        first, end = section.children[0].start, section.children[-1].end
        is_spread = "\n" in self._text[section.start : first]
        gap = self._newline + self._text[self._start_of_line(first) : first] if is_spread else " "
        return end, end, f",{gap}{_flow(new)[1:-1]}"

    def _removal(self, section: _Node, key: _Node, node: _Node) -> _Change:
        """In a block, the key becomes a comment, so that the comment on it keeps its meaning."""
        if not section.is_flow:
            lines = re.sub(r"(\r\n|\r|\n)", r"\1# ", self._text[key.start : node.end])
            return key.start, node.end, f"# {lines}"
        index = next(index for index, each in enumerate(section.children) if each is key)
        if index:
            return section.children[index - 1].end, node.end, ""
        return key.start, section.children[2].start if len(section.children) > 2 else node.end, ""

    def _lines(self, value: Any, column: int) -> str:
        if isinstance(value, dict) and all(map(_is_flat_list, value.values())):
            lines = [f"{key}: {_flow(each)}" for key, each in value.items()]
        else:
            lines = dumped(value).split("\n")
        return "".join(f"{self._newline}{' ' * column}{line}" for line in lines)

    def _column(self, node: _Node) -> int:
        return len(self._text[self._start_of_line(node.start) : node.start].lstrip("\ufeff"))

    def _start_of_line(self, index: int) -> int:
        return max(self._text.rfind(end, 0, index) for end in "\r\n") + 1

    def _end_of_line(self, index: int) -> int:
        found = re.compile(r"[\r\n\x1a]").search(self._text, index)
        return len(self._text) if found is None else found.start()


def _is_flat_list(value: Any) -> bool:
    return isinstance(value, list) and not any(isinstance(each, dict | list) for each in value)


def _flow(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _scalar(text: str) -> str:
    return dumped(text).removesuffix("\n...")

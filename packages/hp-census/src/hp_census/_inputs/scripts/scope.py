"""What a shell remembers between statements: its variables, which of them it exports, and its working folder."""

import contextlib
import itertools
import posixpath
from collections.abc import Callable, Iterator, Sequence

from tree_sitter import Node

from hp_census._inputs.scripts.script import Argument
from hp_census._inputs.scripts.slurm import slurm_variables
from hp_census._inputs.scripts.source import Source
from hp_census._inputs.scripts.words import Expander, Variables, Word, joined

# Under this key, the variables hold the folders that `pushd` has left, then the working one. Each may be relative.
_FOLDERS = "/"


class Scope(Expander):
    def __init__(self, source: Source, output_of: Callable[[Node], Word]) -> None:
        super().__init__(source, output_of)
        self.variables |= {_FOLDERS: (Word(""),), **slurm_variables(source.between(0, source.root.end_byte))}
        self.exported: set[str] = set()
        self.exports_all = False
        self.assignments: dict[str, Argument] = {}
        self.doubt: str | None = None  # Why the rest of a function or a loop may be skipped.

    @contextlib.contextmanager
    def restored(self, node: Node) -> Iterator[None]:
        self.charge(node, len(self.variables))
        before = dict(self.variables), set(self.exported), dict(self.assignments), self.exports_all
        yield
        self.variables, self.exported, self.assignments, self.exports_all = before

    def store(self, name: str, items: Sequence[Word]) -> None:
        self.variables[name] = (Word(f"${name}", self.doubt),) if self.doubt else tuple(items)
        if self.exports_all:
            self.exported.add(name)

    def forget(self, names: Sequence[str], node: Node) -> None:
        unknown = self.source.named(node)
        for name in names:
            self.charge(node, 1)
            self.store(name, [Word(f"${name}", unknown)])

    def assign(self, node: Node) -> str:
        target, sign, value = node.children[0], node.children[1], node.child_by_field_name("value")
        name = self.source.of(target).partition("[")[0]
        before = self.variables.get(name, ()) if sign.type == "+=" else ()
        if target.type == "subscript":
            self.forget([name], node)
        elif value is not None and value.type == "array":
            self.charge(node, len(before))
            self.store(name, [*before, *self.words(value.named_children)])
        else:
            word = joined([*before[:1], None if value is None else self.word(value)])
            self.charge(node, len(word.text))
            self.store(name, [word])
        place = None if value is None or before else self.source.span(value)
        self.assignments[name] = Argument(self.source.span(node), place)
        return name

    def declare(self, node: Node) -> list[Word]:
        """`export`, `declare`, `local` and their kin. Returns the words that name variables which are not known."""
        options = "".join(text for text in map(self.source.of, node.named_children) if text.startswith("-"))
        is_export, unknown = node.children[0].type == "export", []
        # These are commands, so every value is expanded before any variable changes.
        before, changes = self.variables, Variables()
        for part in node.named_children:
            self.charge(node, len(before))
            self.variables = dict(before)
            for word in [Word(self.assign(part))] if part.type == "variable_assignment" else self.words([part]):
                name, sign, value = word.text.partition("=")
                if word.cause and not name.isidentifier():  # As in `export $(xargs <.env)`.
                    unknown.append(word)
                    continue
                if sign:
                    self.store(name, [Word(value, word.cause)])
                if is_export and "n" in options:
                    self.exported.discard(name)
                elif is_export or "x" in options:
                    self.exported.add(name)
            changes |= {name: items for name, items in self.variables.items() if items is not before.get(name)}
        self.variables = before | changes
        return unknown

    def unset(self, node: Node) -> None:
        for name in (word.text for word in self.words(node.named_children) if word.text.isidentifier()):
            self.variables.pop(name, None)
            self.exported.discard(name)

    @property
    def folder(self) -> str:
        """To which the script has changed. Empty if it has not, or if that is not known."""
        folder = self.variables[_FOLDERS][-1]
        return "" if folder.cause else folder.text

    def change_folder(self, node: Node, command: str, target: Word) -> None:
        """`command` is `cd`, `pushd` or `popd`."""
        *left, folder = self.variables[_FOLDERS]
        if command == "popd":
            folder = left.pop() if left else folder
        else:
            left += [folder] if command == "pushd" else []
            is_relative = folder.text and not target.text.startswith(("/", "~"))
            path = joined([folder, target], "/") if is_relative else target
            folder = self.unknown(node) if target.text in ("", "-") else Word(posixpath.normpath(path.text), path.cause)
        self.charge(node, len(left) + len(folder.text))
        self.variables[_FOLDERS] = (*left, folder)
        self.variables["PWD"] = (folder if folder.text.startswith("/") else self.unknown(node),)


def merged(one: Variables, other: Variables, cause: str) -> Variables:
    """The variables after either of two branches. An array keeps the items with which both begin."""
    both: Variables = {}
    for name in {**one, **other}:
        first, second = one.get(name), other.get(name)
        if first is None or second is None:
            both[name] = (Word(f"${name}", cause),)
        elif first is second or [word[:2] for word in first] == [word[:2] for word in second]:
            both[name] = first
        else:
            pairs = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))
            both[name] = (*(word for word, _ in pairs), Word(f"${name}", cause))
    return both

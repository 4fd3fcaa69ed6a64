"""Follows a script's statements to find its commands, each with its arguments and its environment. None is run.

Where a condition is not known, both branches are followed, and a variable on which they differ becomes unknown.
"""

import contextlib
import posixpath
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from tree_sitter import Node

from hp_census._inputs.scripts.arithmetic import calculate, holds, matches, sequence
from hp_census._inputs.scripts.scope import Scope, merged
from hp_census._inputs.scripts.script import Argument, Span
from hp_census._inputs.scripts.source import Source
from hp_census._inputs.scripts.words import STEP, Word, joined

Status = bool | str  # Whether a statement succeeds, or what keeps that from being known.
_SETS_VARIABLES = ("read", "readarray", "mapfile", "let", "getopts", "eval")
REDIRECTION = Word(">")  # Output to a file is listed as a command of this name, before the command that writes it.
_NAME = r"[A-Za-z_]\w*"


class Command(NamedTuple):
    words: list[Word]
    environment: dict[str, Word]  # Only what the script itself puts there.
    assignments: Mapping[str, Argument]
    span: Span
    line: int
    folder: str  # To which the script has changed, if that is known.


class _Leaves(Exception):
    """Raised by `exit`, `return`, `break` and `continue`, with that word."""


def commands_of(source: Source, *, on_npu: bool) -> list[Command]:
    """`on_npu` answers a script that looks for the NPU by importing torch_npu."""
    shell = _Shell(source, on_npu)
    try:
        shell.follow(source.root)
    except _Leaves:
        if shell.has_failed:  # It checks for arguments or variables, so whoever runs it must give some.
            shell = _Shell(source, on_npu)
            shell.has_inputs = True
            with contextlib.suppress(_Leaves):
                shell.follow(source.root)
    return shell.commands


class _Shell(Scope):
    def __init__(self, source: Source, on_npu: bool) -> None:
        super().__init__(source, self._output)
        self.commands: list[Command] = []
        self.has_failed = False  # Whether the last `exit` had a status of failure.
        self._on_npu = on_npu
        self._functions: dict[str, Node] = {}
        self._printed: list[Word] = []

    def follow(self, node: Node, more: Sequence[Node] = ()) -> Status:
        """`more` are the arguments that follow a redirection."""
        self.charge(node, STEP)
        parts = node.named_children
        match node.type:
            case "command":
                return self._command(node, more)
            case "variable_assignment":
                self.assign(node)
            case "declaration_command":
                for word in self.declare(node):
                    self._note(node, [Word("eval"), word])
            case "unset_command":
                self.unset(node)
            case "function_definition":
                self._functions[self.source.of(parts[0])] = node.child_by_field_name("body") or parts[-1]
            case "redirected_statement":
                return self._redirected(parts[0], parts[1:])
            case "file_redirect":  # As in `$(<file)`.
                self._printed.append(self.unknown(node))
            case "list":
                return self._list(node, more)
            case "negated_command":
                status = self.follow(parts[0], more)
                return not status if isinstance(status, bool) else status
            case "if_statement":
                self._if(node.children)
            case "case_statement":
                self._case(self.word(parts[0]), [part for part in parts if part.type == "case_item"])
            case "for_statement" | "while_statement" | "c_style_for_statement":
                self._loop(node)
            case "test_command":
                return self._test(node)
            case "compound_statement" | "subshell" if self.source.of(node).startswith("(("):
                result = self.arithmetic(node)
                if re.search(r"\+\+|--|[^=!<>]=(?!=)", self.source.of(node)):
                    self.forget(re.findall(_NAME, self.source.of(node)), node)
                return result.cause or result.text != "0"
            case "subshell":
                with self._subshell(node):
                    self._all(parts)
                return self.source.named(node)
            case "pipeline":
                for part in parts:
                    # The grammar takes `a && b >log | c` for a pipe from the whole list, but `a` is not in the pipe.
                    is_list = part.type == "redirected_statement" and part.children[0].type == "list"
                    with contextlib.nullcontext() if is_list else self._subshell(node):
                        self.follow(part, more if part == parts[-1] else ())
                return self.source.named(node)
            case _:
                return self._all(parts)
        return True

    def _all(self, nodes: Sequence[Node]) -> Status:
        statuses = [self.follow(node) for node in nodes if node.is_named and node.type != "comment"]
        return statuses[-1] if statuses else True

    @contextlib.contextmanager
    def _subshell(self, node: Node) -> Iterator[None]:
        with self.restored(node), contextlib.suppress(_Leaves):
            yield

    def _output(self, node: Node) -> Word:
        """What `$(...)` prints, if it only echoes, or works with numbers and the script's own path."""
        printed, self._printed = self._printed, []
        with self._subshell(node):
            self._all(node.named_children)
        printed, self._printed = self._printed, printed
        return joined(printed) if len(printed) <= 1 and not joined(printed).cause else self.unknown(node)

    def _redirected(self, body: Node, redirections: Sequence[Node]) -> Status:
        """The grammar puts the rest of a here-document's first line inside its redirection."""
        rest = [part for each in redirections if each.type == "heredoc_redirect" for part in each.named_children]
        files = [each for each in (*redirections, *rest) if each.type == "file_redirect"]
        more = [word for each in files for word in each.children_by_field_name("destination")[1:]]
        more += [word for each in redirections for word in each.children_by_field_name("argument")]
        outputs = [each for each in files if re.match(r"[1&]?>", self.source.of(each))]
        for each in outputs:
            self._note(each, [REDIRECTION, *self.words(each.children_by_field_name("destination")[:1])])
        printed = len(self._printed)
        status = self.follow(body, more)
        if outputs and body.type != "list":
            del self._printed[printed:]
        self._all([part for part in rest if part.type in ("pipeline", "command", "list", "redirected_statement")])
        return status

    def _note(self, node: Node, words: list[Word]) -> None:
        """List a statement as the command that would have the same effect."""
        self.commands.append(Command(words, {}, {}, self.source.span(node), self.source.line(node), self.folder))

    def _command(self, node: Node, more: Sequence[Node]) -> Status:
        name = node.child_by_field_name("name")
        nodes = [*(name.children if name else ()), *node.children_by_field_name("argument"), *more]
        words = self.words(nodes)
        with self._subshell(node) if words else contextlib.nullcontext():
            own = {self.assign(part) for part in node.children if part.type == "variable_assignment"}
            names = [name for name in self.variables if name in self.exported or name in own]
            environment = {name: joined(self.variables[name][:1]) for name in names}
            span = self.source.span(nodes[0], nodes[-1]) if nodes else self.source.span(node)
            command = Command(words, environment, self.assignments, span, self.source.line(node), self.folder)
        if not words:
            return True
        if words[0].text in self._functions:
            with self._subshell(node) if own else contextlib.nullcontext():
                self.variables |= {name: (environment[name],) for name in own}
                self.exported |= own
                return self._call(node, self._functions[words[0].text], words[1:])
        status = self._builtin(node, words)
        if status is not None:
            return status
        self.commands.append(command)
        self._printed.append(self.unknown(node))
        return self.source.named(node)

    def _builtin(self, node: Node, words: list[Word]) -> Status | None:
        """The status of a command whose whole effect is known. None for any other."""
        name, *rest = (word.text for word in words)
        arguments = joined(words[1:], " ")
        match name:
            case "exit" | "return" | "break" | "continue":
                self.has_failed = name == "exit" and rest not in ([], ["0"])
                raise _Leaves(name)
            case "true" | "false" | ":":
                return name != "false"
            case "cd" | "pushd" | "popd":
                self.change_folder(node, name, joined(words[1:][-1:]))
            case "pwd":
                self._printed += self.variables.get("PWD", [self.unknown(node)])
            case "dirname" | "realpath" | "readlink" if rest and rest[-1].startswith("/") and arguments.cause is None:
                self._printed.append(Word((posixpath.dirname if name == "dirname" else posixpath.normpath)(rest[-1])))
            case "echo":
                self._printed.append(self.unknown(node) if arguments.text.startswith("-") else arguments)
            case "expr":
                result = None if arguments.cause else calculate(arguments.text)
                self._printed.append(self.unknown(node) if result is None else Word(str(result)))
            case "seq" if (numbers := sequence(rest)) and arguments.cause is None:
                self._printed.append(Word(numbers))
            case "getopts" if len(rest) == 2 and not self.variables["@"] and not self.has_inputs:
                return False
            case "test":
                return self._holds(node, words[1:], has_patterns=False)
            case "shift":
                self.variables["@"] = self.variables["@"][calculate(arguments.text) or 1 :]
            case "set" if "--" in rest:
                self.variables["@"] = tuple(words[rest.index("--") + 2 :])
            case "set":
                for sign in re.findall(r"([-+])(?:[a-z]*a[a-z]*|o allexport)\b", arguments.text[:200]):
                    self.exports_all = sign == "-"
            case "python" | "python3" if rest == ["-c", "import torch_npu"]:
                return self._on_npu
            case _:
                if name in _SETS_VARIABLES or [name, *rest[:1]] == ["printf", "-v"]:
                    self.forget([found[0] for text in rest if (found := re.match(_NAME, text))], node)
                return None
        return True

    def _call(self, node: Node, body: Node, arguments: list[Word]) -> Status:
        self.charge(node, 10 * STEP)
        before, doubt = dict(self.variables), self.doubt
        self.variables["@"] = tuple(arguments)
        status: Status = self.source.named(node)
        try:
            status = self.follow(body)
        except _Leaves as leaves:
            if leaves.args == ("exit",):
                raise
        for name in ("@", *self._locals(body)):
            self.variables.pop(name, None)
            self.variables |= {name: before[name]} if name in before else {}
        status, self.doubt = self.doubt or status, doubt
        return status

    def _locals(self, node: Node) -> Iterator[str]:
        self.charge(node, 1)
        for part in node.named_children:
            if node.children[0].type in ("local", "declare"):
                yield re.split(r"\W", self.source.of(part))[0]
            else:
                yield from self._locals(part)

    def _either(self, status: Status, then: Callable[[], object], otherwise: Callable[[], object]) -> None:
        if isinstance(status, bool):
            (then if status else otherwise)()
            return
        self.charge(self.source.root, len(self.variables))
        before, printed, ends = self.variables, len(self._printed), []
        for branch in (then, otherwise):
            self.variables = dict(before)
            try:
                branch()
            except _Leaves as leaves:
                if leaves.args == ("exit",):
                    continue
                self.doubt = status
            ends.append(self.variables)
        if self._printed[printed:]:
            self._printed.append(Word("", status))
        if not ends:
            raise _Leaves("exit")
        self.variables = merged(ends[0], ends[-1], status)

    def _list(self, node: Node, more: Sequence[Node]) -> Status:
        left, *_, right = node.named_children
        first, second = self.follow(left), []
        goes_on = first == (node.children[1].type == "&&") if isinstance(first, bool) else first
        # What follows `a &&` is taken to run, since a script is read for the case in which its steps succeed.
        if isinstance(first, str) and node.children[1].type == "&&" and not _asks(left, self.source):
            return self.follow(right, more) and first
        self._either(goes_on, lambda: second.append(self.follow(right, more)), lambda: None)
        return second[0] if goes_on is True else first

    def _if(self, children: list[Node]) -> None:
        """`children` are those of an `if`, or those of an `elif` with the clauses that follow it."""
        then = next(at for at, child in enumerate(children) if child.type == "then")
        clauses = [child for child in children if child.type in ("elif_clause", "else_clause")]

        def otherwise() -> None:
            if clauses and clauses[0].type == "elif_clause":
                self._if([*clauses[0].children, *clauses[1:]])
            else:
                self._all(clauses)

        body = [child for child in children[then:] if child not in clauses]
        self._either(self._all(children[:then]), lambda: self._all(body), otherwise)

    def _case(self, subject: Word, items: list[Node]) -> None:
        if not items:
            return
        nodes = items[0].children_by_field_name("value")
        patterns = [self.word(node) for node in nodes]
        cause = None if any(each.text == "*" for each in patterns) else joined([subject, *patterns]).cause
        status = cause or any(matches(subject.text, each.text) for each in patterns)
        body = [child for child in items[0].children if child not in nodes]
        self._either(status, lambda: self._all(body), lambda: self._case(subject, items[1:]))

    def _loop(self, node: Node) -> None:
        body, variable, doubt = node.named_children[-1], node.child_by_field_name("variable"), self.doubt

        def goes_on() -> bool:
            try:
                self.follow(body)
            except _Leaves as leaves:
                if leaves.args[0] in ("exit", "return"):
                    raise
                return leaves.args == ("continue",)
            return True

        if variable is not None:
            values = node.children_by_field_name("value")
            for word in self.words(values) if values else self.variables["@"]:
                is_pattern = re.search(r"[*?{]", word.text) and not word.cause
                self.store(
                    self.source.of(variable), [word._replace(cause=self.source.named(node)) if is_pattern else word]
                )
                if not goes_on():
                    break
        elif node.type != "while_statement" or self._all(node.named_children[:-1]) != (
            node.children[0].type == "until"
        ):
            if node.type != "while_statement":
                self.forget(re.findall(_NAME, self.source.between(node.start_byte, body.start_byte)), node)
            # The first pass only finds the variables that change from turn to turn.
            found = len(self.commands)
            for _ in range(2):
                del self.commands[found:]
                self._either(self.source.named(node), goes_on, lambda: None)
        self.doubt = doubt

    def _test(self, node: Node) -> Status:
        def tokens(part: Node) -> Iterator[Word]:
            for child in part.children:
                if child.type.endswith(("ary_expression", "parenthesized_expression")):
                    yield from tokens(child)
                else:
                    yield self.word(child)

        words = list(tokens(node))[1:-1]
        # `[ -z "$X" ]` is the long way to give a default, so there too a variable that is not set counts as empty.
        if len(words) == 2 and words[0].text in ("-z", "-n") and not self.has_inputs:
            name = re.fullmatch(r'\[+ +-[zn] +"?\$\{?(\w+)\}?"? +\]+', self.source.of(node))
            if name and name[1] not in self.variables and (not name[1].isdecimal() or not self.variables["@"]):
                words[1] = Word("")
        return self._holds(node, words, has_patterns=node.children[0].type == "[[")

    def _holds(self, node: Node, words: list[Word], *, has_patterns: bool) -> Status:
        if cause := joined(words).cause:
            return cause
        result = holds([word.text for word in words], has_patterns=has_patterns)
        return self.source.named(node) if result is None else result


def _asks(node: Node, source: Source) -> bool:
    """Whether a statement is there for its status alone."""
    is_step = node.type == "command" and re.match(r"(source|\.|mkdir|rm|cp|pip3?|conda|ulimit|ray) ", source.of(node))
    return any(_asks(part, source) for part in node.named_children) if node.type == "list" else not is_step

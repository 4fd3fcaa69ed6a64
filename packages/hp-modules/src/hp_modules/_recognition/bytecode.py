"""Walking a function's bytecode, to find each value that it takes from outside. No source file is needed.

Only the top of the stack is followed, and only while it holds known values: constants, globals, closure variables,
`self`, and their attributes and items. Any other instruction counts as using all of those. So the walk needs no table
of stack effects, which differ between Python releases. A branch that known constants rule out is not walked.
"""

import dis
import functools
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from types import CodeType
from typing import Any, NamedTuple, Protocol

from hp_modules._core.errors import LeftAlone
from hp_modules._core.reads import Place, is_constant

_IGNORED = ("NOP", "RESUME", "PUSH_NULL", "PRECALL", "EXTENDED_ARG", "TO_BOOL", "NOT_TAKEN")
_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")
_JUMPS = ("JUMP_FORWARD", "JUMP_ABSOLUTE", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")
_WITH = ("SETUP_WITH", "BEFORE_WITH", "LOAD_SPECIAL")
_REFUSED = {
    "STORE_ATTR": "keeps something in the attribute {}",
    "DELETE_ATTR": "deletes the attribute {}",
    "STORE_GLOBAL": "assigns the global {}",
    "DELETE_GLOBAL": "deletes the global {}",
    "IMPORT_NAME": "imports {} as it runs",
    "LOAD_BUILD_CLASS": "defines a class",
    "MATCH_CLASS": "matches a class pattern",
}
_COMPARISONS = {"==": operator.eq, "!=": operator.ne, "<": operator.lt, "<=": operator.le, ">": operator.gt}
_COMPARISONS[">="] = operator.ge
_CONDITIONS: dict[str, Callable[[Any], bool]] = {
    "_IF_TRUE": bool,
    "_IF_FALSE": operator.not_,
    "_IF_NONE": lambda value: value is None,
    "_IF_NOT_NONE": lambda value: value is not None,
}


class Known(NamedTuple):
    value: Any
    place: Place | None = None  # None for a literal, or for a value that the code makes
    name: str = ""  # as the code writes it, for messages


class Reader(Protocol):
    """What the walk asks and tells. None stands for a value that is not known, such as a tensor."""

    @property
    def allows_with(self) -> bool: ...

    def attribute(self, holder: Known, name: str) -> Known | None: ...
    def item(self, holder: Known, key: Known) -> Known | None: ...
    def call(self, callee: Known, arguments: Sequence[Known], variable: "Lookup") -> list[Known] | None:
        """The result of `getattr`, `hasattr` or `super` in a list, which is empty if unknown. None for other calls."""

    def keywords(self, known: Known) -> None:
        """The value is unpacked by `**`."""

    def use(self, known: Known) -> None:
        """The value goes where the walk does not follow it."""

    def unknown_attribute(self, name: str, is_called: bool) -> None: ...


Lookup = Callable[[str], Known | None]


class _Parsed(NamedTuple):
    instructions: tuple[dis.Instruction, ...]
    indices: Mapping[int, int]  # by offset
    targets: frozenset[int]  # the offsets that are jumped to


@functools.lru_cache(maxsize=512)
def _parse(code: CodeType) -> _Parsed:
    instructions = tuple(dis.get_instructions(code))
    targets = frozenset(each.argval for each in instructions if each.opcode in (*dis.hasjrel, *dis.hasjabs))
    return _Parsed(instructions, {each.offset: index for index, each in enumerate(instructions)}, targets)


def _names(instruction: dis.Instruction) -> tuple[str, ...]:
    """Since Python 3.13 one instruction may load or store two variables."""
    return instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)


@functools.lru_cache(maxsize=512)
def assigned_in(code: CodeType) -> frozenset[str]:
    """The variables that the code assigns, and those of its own that an inner function does."""
    names: set[str] = set()
    for each in _parse(code).instructions:
        if each.opname.startswith(("STORE_FAST", "DELETE_FAST", "STORE_DEREF", "DELETE_DEREF")):
            names.update(_names(each)[:1] if "LOAD" in each.opname else _names(each))
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            names |= assigned_in(inner) & {*inner.co_freevars}
    return frozenset(names)


def walk(code: CodeType, reader: Reader, global_: Lookup, variable: Lookup) -> None:
    """Tell `reader` of all that the code can read, in its lambdas and comprehensions too, or raise `LeftAlone`.

    `global_` and `variable` give what a name holds. A variable that the code assigns is unknown.
    """
    instructions, indices, targets = _parse(code)
    opnames = [each.opname for each in instructions]
    pairs = itertools.pairwise(opnames)
    if "SETUP_FINALLY" in opnames or any(a == "PUSH_EXC_INFO" and b != "WITH_EXCEPT_START" for a, b in pairs):
        raise LeftAlone(f"its {code.co_name} has a try block")
    if not reader.allows_with and any(opname in _WITH for opname in opnames):
        raise LeftAlone(f"its {code.co_name} has a with block")
    stack, pending, seen = _Stack(code, reader, global_, variable), [0], set()
    while pending:
        index: int | None = pending.pop()
        while index is not None and index not in seen:
            seen.add(index)
            instruction = instructions[index]
            if instruction.offset in targets:
                stack.flush()
            jumps, goes_on = stack.step(instruction)
            if jumps:
                pending.append(indices[instruction.argval])
            index = index + 1 if goes_on and index + 1 < len(instructions) else None
        stack.flush()


class _Stack:
    """The known values at the top of the interpreter's stack."""

    def __init__(self, code: CodeType, reader: Reader, global_: Lookup, variable: Lookup) -> None:
        self._code, self._reader, self._global, self._variable = code, reader, global_, variable
        self._known: list[Known] = []

    def flush(self) -> None:
        while self._known:
            self._reader.use(self._known.pop())

    def _push(self, known: Known | None) -> None:
        if known is None:
            self.flush()
        else:
            self._known.append(known)

    def _constants(self, count: int) -> list[Any] | None:
        """Pop and return the top values, if they are constants."""
        values = [known.value for known in self._known[-count:]]
        if len(values) != count or not all(map(is_constant, values)):
            return None
        del self._known[-count:]
        return values

    def step(self, instruction: dis.Instruction) -> tuple[bool, bool]:
        """Returns whether the instruction may jump, and whether the next one may follow it."""
        opname = instruction.opname
        if opname in _REFUSED:
            raise LeftAlone(f"its {self._code.co_name} {_REFUSED[opname].format(instruction.argval)}")
        if opname in _IGNORED or self._load(instruction) or self._fold(instruction):
            return False, True
        condition = next((test for ending, test in _CONDITIONS.items() if opname.endswith(ending)), None)
        if condition is not None and (values := self._constants(1)):
            self.flush()
            return condition(values[0]), not condition(values[0])
        self.flush()
        is_jump = instruction.opcode in dis.hasjrel or instruction.opcode in dis.hasjabs
        return is_jump, opname not in _ENDS and opname not in _JUMPS

    def _load(self, instruction: dis.Instruction) -> bool:
        opname, argument = instruction.opname, instruction.argval
        if opname in ("LOAD_CONST", "LOAD_SMALL_INT") and isinstance(argument, CodeType):
            self.flush()
            outer = self._variable
            walk(
                argument, self._reader, self._global, lambda name: outer(name) if name in argument.co_freevars else None
            )
        elif opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
            self._push(Known(argument) if is_constant(argument) else None)
        elif opname == "LOAD_GLOBAL":
            self._push(self._global(argument))
        elif opname == "LOAD_DEREF" or (opname.startswith("LOAD_FAST") and opname != "LOAD_FAST_AND_CLEAR"):
            for name in _names(instruction):
                is_cell = opname != "LOAD_DEREF" and name in (*self._code.co_cellvars, *self._code.co_freevars)
                self._push(None if is_cell else self._variable(name))
        elif opname == "STORE_FAST_LOAD_FAST":
            self.flush()
            self._push(self._variable(argument[1]))
        elif opname in ("LOAD_ATTR", "LOAD_METHOD") and self._known:
            self._push(self._reader.attribute(self._known.pop(), argument))
        elif opname in ("LOAD_ATTR", "LOAD_METHOD"):
            self._reader.unknown_attribute(argument, opname == "LOAD_METHOD" or "NULL" in instruction.argrepr)
        elif opname == "LOAD_SUPER_ATTR" and len(self._known) >= 3 and self._call(2):
            self._push(self._reader.attribute(self._known.pop(), argument) if self._known else None)
        else:
            return False
        return True

    def _fold(self, instruction: dis.Instruction) -> bool:
        """Work out the instruction's result, if its operands are known."""
        opname = instruction.opname
        if opname in ("CALL", "CALL_FUNCTION"):
            return self._call(instruction.argval)
        if (opname == "BINARY_SUBSCR" or instruction.argrepr == "[]") and len(self._known) >= 2:
            key = self._known.pop()
            self._push(self._reader.item(self._known.pop(), key))
        elif opname == "DICT_MERGE" and self._known:
            self._reader.keywords(self._known.pop())
            self.flush()
        elif opname == "UNARY_NOT" and (values := self._constants(1)):
            self._push(Known(not values[0]))
        elif opname == "IS_OP" and self._known and self._known[-1].value is None and (values := self._constants(2)):
            self._push(Known((values[0] is None) != bool(instruction.arg)))
        elif opname == "COMPARE_OP" and (values := self._constants(2)):
            try:
                self._push(Known(_COMPARISONS[instruction.argval](*values)))
            except TypeError:
                self.flush()
        else:
            return False
        return True

    def _call(self, count: int) -> bool:
        if len(self._known) <= count:
            return False
        callee, *arguments = self._known[-count - 1 :]
        result = self._reader.call(callee, arguments, self._variable)
        if result is None:
            return False
        del self._known[-count - 1 :]
        self._push(result[0] if result else None)
        return True

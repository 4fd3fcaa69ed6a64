"""The shell's whole-number arithmetic, and its tests of values."""

import ast
import fnmatch
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

_MOST_CHARACTERS = 200


def _quotient(left: int, right: int) -> int:
    """The shell rounds towards zero."""
    return left // right if (left < 0) == (right < 0) else -(-left // right)


_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: _quotient,
    ast.Mod: lambda left, right: left - right * _quotient(left, right),
    ast.USub: operator.neg,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_COMPARISONS = {"-eq": "==", "-ne": "!=", "-lt": "<", "-le": "<=", "-gt": ">", "-ge": ">="}


def calculate(text: str) -> int | None:
    """The value of an expression of numbers. None if it is anything else."""

    def value(node: ast.expr) -> int:
        match node:
            case ast.Constant(int(number)):
                return number
            case ast.UnaryOp(sign, operand):
                return int(_OPERATORS[type(sign)](value(operand)))
            case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]):
                return int(_OPERATORS[type(sign)](value(left), value(right)))
            case ast.BoolOp(sign, operands):
                return int((all if isinstance(sign, ast.And) else any)([value(each) for each in operands]))
        raise ValueError

    if len(text) > _MOST_CHARACTERS or not re.fullmatch(r"[\d\s()+*/%<>=!&|-]+", text) or "--" in text:
        return None
    try:
        return value(ast.parse(" ".join(text.replace("&&", " and ").replace("||", " or ").split()), mode="eval").body)
    except (SyntaxError, ValueError, KeyError, ZeroDivisionError):
        return None


def sequence(arguments: Sequence[str]) -> str | None:
    """What `seq -s, FIRST LAST` prints, which is how scripts list their devices. None for any other use."""
    found = re.fullmatch(r"-s ?, (\d{1,2}) (\d{1,2})", " ".join(arguments))
    return ",".join(map(str, range(int(found[1]), int(found[2]) + 1))) if found else None


def holds(words: Sequence[str], *, has_patterns: bool) -> bool | None:
    """The result of `test WORDS`. None for a test of anything but its words, such as a file."""
    for joins, combine in ((("||", "-o"), any), (("&&", "-a"), all)):
        if at := next((at for at, word in enumerate(words) if word in joins and len(words) > 3), None):
            sides = [holds(side, has_patterns=has_patterns) for side in (words[:at], words[at + 1 :])]
            return None if None in sides else combine(sides)
    match words:
        case [text] | ["-n", text]:
            return bool(text)
        case ["-z", text]:
            return not text
        case [left, "=" | "==" | "!=" as sign, right]:
            return (matches(left, right) if has_patterns else left == right) == (sign != "!=")
        case [left, sign, right] if sign in _COMPARISONS:
            result = calculate(f"{left} {_COMPARISONS[sign]} {right}")
            return None if result is None else bool(result)
        case ["!", *rest]:
            inner = holds(rest, has_patterns=has_patterns)
            return None if inner is None else not inner
    return None


def matches(text: str, pattern: str) -> bool:
    return fnmatch.fnmatchcase(text, pattern[:_MOST_CHARACTERS])

"""The operations on numbers. Integers have their own widths, so an offset that overflows does so here too."""

import ast
import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tools.compile_check.walk.lanes import Lanes, Number, choose
from tools.compile_check.walk.syntax import AffineMap, Operation, WalkError

_INTEGERS = {"i1": np.bool_, "i8": np.int8, "i16": np.int16, "i32": np.int32, "i64": np.int64, "index": np.int64}
_FLOATS = {"bf16": np.float32, "f16": np.float32, "f32": np.float32, "f64": np.float64}


def numpy_type(name: str) -> Any:
    found = _INTEGERS.get(name.replace("ui", "i")) or _FLOATS.get(name)
    if found is None:
        raise WalkError(f"not understood: the type {name}")
    return found


def _unsigned(number: Number) -> Number:
    return number.astype(f"u{number.itemsize}")


def _on_unsigned(function: Callable[[Number, Number], Number]) -> Callable[[Number, Number], Number]:
    return lambda a, b: function(_unsigned(a), _unsigned(b)).astype(a.dtype)


def _ceil_divide(a: Number, b: Number) -> Number:
    return -(-a // b)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["arith.addi", "arith.addf"], np.add),
    **dict.fromkeys(["arith.subi", "arith.subf"], np.subtract),
    **dict.fromkeys(["arith.muli", "arith.mulf"], np.multiply),
    **dict.fromkeys(["arith.maxsi", "arith.maximumf", "arith.maxnumf"], np.maximum),
    **dict.fromkeys(["arith.minsi", "arith.minimumf", "arith.minnumf"], np.minimum),
    **dict.fromkeys(["math.absi", "math.absf"], np.abs),
    "arith.divsi": lambda a, b: (a - np.fmod(a, b)) // b,  # It rounds towards zero.
    "arith.remsi": np.fmod,
    "arith.floordivsi": np.floor_divide,
    "arith.ceildivsi": _ceil_divide,
    "arith.divui": _on_unsigned(np.floor_divide),
    "arith.remui": _on_unsigned(np.remainder),
    "arith.maxui": _on_unsigned(np.maximum),
    "arith.minui": _on_unsigned(np.minimum),
    "arith.shrui": _on_unsigned(np.right_shift),
    "arith.shrsi": np.right_shift,
    "arith.shli": np.left_shift,
    "arith.andi": np.bitwise_and,
    "arith.ori": np.bitwise_or,
    "arith.xori": np.bitwise_xor,
    "arith.divf": np.divide,
    "arith.negf": np.negative,
    "arith.select": choose,
    "math.sqrt": np.sqrt,
    "math.exp": np.exp,
    "math.log": np.log,
}
_COMPARISONS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_SIGNED_CASTS = {f"arith.{name}" for name in ("index_cast", "extsi", "trunci", "sitofp", "fptosi", "extf", "truncf")}
_UNSIGNED_CASTS = {f"arith.{name}" for name in ("index_castui", "extui", "uitofp")}
_AFFINE_RESULTS = {"affine.apply": np.add, "affine.min": np.minimum, "affine.max": np.maximum}
_AFFINE_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.FloorDiv: np.floor_divide,
    ast.Mod: np.remainder,
    ast.MatMult: _ceil_divide,
}
NAMES = {*_FUNCTIONS, *_SIGNED_CASTS, *_UNSIGNED_CASTS, *_AFFINE_RESULTS, "arith.constant", "arith.cmpi", "arith.cmpf"}


def evaluate(operation: Operation, lanes: Lanes, maps: Mapping[str, AffineMap]) -> Any:
    """The result of an operation whose name is in `NAMES`."""
    name, operands = operation.name, [lanes[operand] for operand in operation.operands]
    if name in _FUNCTIONS:
        return _FUNCTIONS[name](*operands)
    if name in _SIGNED_CASTS:
        return _cast(-operands[0].astype(np.int8) if operands[0].dtype == np.bool_ else operands[0], operation)
    if name in _UNSIGNED_CASTS:
        return _cast(_unsigned(operands[0]), operation)
    if name in _AFFINE_RESULTS:
        affine = maps[re.findall(r"#map\d*", operation.text)[0]]
        variables = dict(zip(affine.variables, operands, strict=True))
        return functools.reduce(_AFFINE_RESULTS[name], (_affine(result, variables) for result in affine.results))
    if name == "arith.constant":
        return _constant(operation)
    predicate = operation.text.split(",")[0].strip()
    if name == "arith.cmpi" and predicate.startswith("u"):
        operands = [_unsigned(operand) for operand in operands]
    return _COMPARISONS[predicate[-2:]](*operands)


def _cast(number: Number, operation: Operation) -> Number:
    return (number & 1 if operation.last_type == "i1" else number).astype(numpy_type(operation.last_type))


def _constant(operation: Operation) -> Number:
    literal = next(word for word in operation.text.rpartition("}")[2].split())
    if literal in ("true", "false"):
        return np.bool_(literal == "true")
    kind = numpy_type(operation.last_type)
    if operation.last_type not in _FLOATS:
        return np.int64(literal).astype(kind)
    if literal.startswith("0x"):  # MLIR prints infinities, and floats that have no short form, as their bits.
        bits = literal[2:] + "0000" if operation.last_type == "bf16" else literal[2:]
        return kind(np.frombuffer(bytes.fromhex(bits), f">f{len(bits) // 2}")[0])
    return kind(literal)


def _affine(node: ast.expr, variables: Mapping[str, Number]) -> Number:
    match node:
        case ast.Constant(int(number)):
            return np.int64(number)
        case ast.Name(name):
            return variables[name]
        case ast.UnaryOp(ast.USub(), operand):
            return -_affine(operand, variables)
        case ast.BinOp(left, operator, right):
            return _AFFINE_OPERATORS[type(operator)](_affine(left, variables), _affine(right, variables))
    raise WalkError(f"not understood: the affine expression {ast.unparse(node)}")

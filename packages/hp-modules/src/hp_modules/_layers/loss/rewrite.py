"""A copy of a language model's forward that hands its head, its loss function and its logits to a `FusedCall`.

    logits = self.lm_head(hidden)               logits = _hp_call.head(self.lm_head, hidden)
    loss = self.loss_function(logits, ...)      loss = _hp_call.loss(self.loss_function, logits, ...)
                                                _hp_call.settle()
    return Output(loss=loss, logits=logits)     return Output(loss=loss, logits=_hp_call.returned(logits))

All else is the forward's own: `self`, the globals, the closure, the defaults, the decorators and the line numbers.
"""

import __future__

import ast
import copy
import dis
import inspect
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType
from typing import Any

from hp_modules._core.errors import LeftAlone
from hp_modules._core.function_copy import wrapped_by
from hp_modules._recognition.logits import Sites

KEYWORD = "_hp_call"
# The compiler calls a method of an imported module in another way, and we compile a function without its imports.
_PADDING = ("PUSH_NULL", "NOP", "EXTENDED_ARG", "NOT_TAKEN")


def rewritten(forward: Any, tree: ast.FunctionDef, sites: Sites) -> Callable[..., Any]:
    """The copy takes a `FusedCall` as the keyword argument `KEYWORD`. `tree` is the forward's, and is used up."""
    inner, cells = wrapped_by(forward), forward.__closure__ or ()
    if inner is None:
        code = _rewritten_code(forward, tree, sites)
        cells = tuple(cells[forward.__code__.co_freevars.index(name)] for name in code.co_freevars)
    else:
        code, holders = forward.__code__.replace(), [cell.cell_contents is inner for cell in cells]
        if not any(holders):
            raise LeftAlone("its forward has a decorator that cannot be copied")
        own = CellType(rewritten(inner, tree, sites))
        cells = tuple(own if holds else cell for cell, holds in zip(cells, holders, strict=True))
    function = FunctionType(code, forward.__globals__, forward.__name__, forward.__defaults__, cells)
    function.__kwdefaults__, function.__qualname__ = forward.__kwdefaults__, forward.__qualname__
    return function


def _rewritten_code(function: FunctionType, tree: ast.FunctionDef, sites: Sites) -> CodeType:
    # The file may have been edited since it was imported, or the code compiled from something else.
    if list(_instructions(_compiled(function, tree))) != list(_instructions(function.__code__)):
        raise LeftAlone("the source of its forward is not the code that runs")
    for method, calls in (("head", sites.heads), ("loss", sites.losses)):
        for call in calls:
            call.func, call.args = _method(method), [call.func, *call.args]
    sites.block.insert(sites.end, ast.Expr(ast.Call(_method("settle"), [], [])))
    tree = _Wrap(dict.fromkeys(sites.returned, "returned") | dict.fromkeys(sites.in_tuples, "real")).visit(tree)
    tree.args.kwonlyargs.append(ast.arg(KEYWORD))
    tree.args.kw_defaults.append(None)
    return _compiled(function, tree)


def _method(name: str) -> ast.expr:
    return ast.Attribute(ast.Name(KEYWORD, ast.Load()), name, ast.Load())


class _Wrap(ast.NodeTransformer):
    def __init__(self, methods: dict[ast.expr, str]) -> None:
        self._methods: dict[Any, str] = methods

    def visit(self, node: Any) -> Any:
        node = self.generic_visit(node)
        if node not in self._methods:
            return node
        return ast.copy_location(ast.Call(_method(self._methods[node]), [node], []), node)


def _compiled(function: FunctionType, tree: ast.FunctionDef) -> CodeType:
    """The tree's code, compiled within a scope that has the function's free variables, and within its class.

    The class gives `super()` its cell, and private names their prefix.
    """
    code, scopes = function.__code__, function.__qualname__.split(".")[:-1]
    # Leading underscores are no part of that prefix, and keep the name from hiding a global.
    owner = "___" + next((name for name in reversed(scopes) if name.isidentifier()), "")
    module: Any = ast.parse(f"def _({', '.join(code.co_freevars)}):\n class {owner}:\n  pass")
    definition = copy.deepcopy(tree)
    # The definition starts at its first decorator.
    first_line = min([definition.lineno, *(each.lineno for each in definition.decorator_list)])
    definition.decorator_list = []
    ast.increment_lineno(ast.fix_missing_locations(definition), code.co_firstlineno - first_line)
    module.body[0].body[0].body = [definition]
    found: CodeType = compile(
        module, code.co_filename, "exec", code.co_flags & __future__.annotations.compiler_flag, True
    )
    for name in ("_", owner, tree.name):
        found = next(each for each in found.co_consts if inspect.iscode(each) and each.co_name == name)
    return found


def _instructions(code: CodeType) -> Iterator[object]:
    yield code.co_varnames, code.co_argcount, code.co_kwonlyargcount, code.co_freevars
    for each in dis.get_instructions(code):
        if inspect.iscode(each.argval):
            yield from _instructions(each.argval)
        elif each.opname not in _PADDING:
            # Python 3.10 loads an inner function's qualified name.
            is_place = each.opcode in dis.hasjrel + dis.hasjabs or "<locals>" in str(each.argval)
            yield (
                each.opname.replace("LOAD_METHOD", "LOAD_ATTR"),
                None if is_place else (type(each.argval), each.argval),
            )

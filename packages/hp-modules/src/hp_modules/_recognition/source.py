"""Reading a function's source, for code that is too long to run on trial inputs."""

import ast
import functools
import inspect
import textwrap
from collections.abc import Callable, Collection, Iterator
from types import CodeType
from typing import Any, NamedTuple

from torch import nn

from hp_modules._core.errors import LeftAlone
from hp_modules._core.function_copy import wrapped_by

# The decorators of these packages do not change what a function computes.
_TRUSTED_PACKAGES = ("transformers", "kernels", "torch")
_DICT_METHODS = ("get", "copy", "update", "items", "values")


def is_transformers_code(function: object) -> bool:
    """Whether the function and its decorators are all as Transformers ships them."""
    return all(map(_is_trusted, _layers(function)))


def is_written_in(function: object, packages: Collection[str]) -> bool:
    """Whether the function is one of those packages' own, with no decorators but theirs, Transformers' and torch's."""
    *decorators, inner = _layers(function)
    return _package_of(inner) in packages and all(
        _is_trusted(each) or _package_of(each) in packages for each in decorators
    )


def _is_trusted(function: Any) -> bool:
    return _package_of(function) in _TRUSTED_PACKAGES


def _package_of(function: Any) -> str | None:
    # `functools.wraps` copies `__module__` to a patch, but not the globals.
    return str(function.__globals__.get("__name__")).split(".")[0] if inspect.isfunction(function) else None


def _layers(function: Any) -> Iterator[Any]:
    """The function, then each that it wraps. `kernels` turns a function into a module that holds it in a closure."""
    while function is not None:
        if isinstance(function, nn.Module) and hasattr(function, "kernel_layer_name"):
            function = inspect.getclosurevars(type(function).forward).nonlocals.get("func")
        yield function
        function = wrapped_by(function)


def undecorated(function: object) -> Any:
    """The function beneath its decorators, provided that those are Transformers' or torch's."""
    *decorators, inner = _layers(function)
    if not inspect.isfunction(inner) or not all(map(_is_trusted, decorators)):
        raise LeftAlone(f"something else has patched {getattr(inner, '__qualname__', 'a function that it uses')}")
    return inner


def syntax_of(function: object) -> ast.FunctionDef:
    return _parse(undecorated(function).__code__)


@functools.lru_cache(maxsize=256)
def _parse(code: CodeType) -> ast.FunctionDef:
    try:
        # The `if` lets a method keep its indentation, which a multi-line string in it may not share.
        source = inspect.getsource(code)
        tree = ast.parse(f"if 1:\n{source if source[0].isspace() else textwrap.indent(source, ' ')}")
        return next(node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
    except (OSError, SyntaxError, StopIteration) as error:
        raise LeftAlone(f"the source of {code.co_name} cannot be read") from error


class Use(NamedTuple):
    """One thing that a function does with a value: it is an argument of `call`, or with no call, anything else."""

    call: ast.Call | None
    argument: int | str | None = None  # its position or keyword; None is inside `*args` or `**kwargs`

    @property
    def callee(self) -> str:
        return "" if self.call is None else ast.unparse(self.call.func)


class Flow:
    """Follows a value through a function's variables, dicts and conditionals, and lists what is done with it.

    The value starts in the variables `names`, or wherever `is_source(node)` holds; calling a source gives the value
    too. An expression for which `passes(node)` holds, such as a cast, hands the value on.
    """

    def __init__(
        self,
        function: ast.FunctionDef,
        *names: str,
        is_source: Callable[[ast.AST], bool] = lambda node: False,
        passes: Callable[[ast.AST], bool] = lambda node: False,
    ) -> None:
        self.uses: list[Use] = []
        self.source_calls: list[ast.Call] = []
        self._holders, self._is_source, self._passes = set(names), is_source, passes
        for statement in function.body:
            self._holds(statement, certain=True)

    def _holds(self, node: ast.AST, certain: bool = False) -> bool:
        """Whether the node's result holds the value. `certain` is false inside loops, which may not run."""
        if self._is_source(node) or (isinstance(node, ast.Name) and node.id in self._holders):
            return True
        if isinstance(node, (ast.Assign, ast.AnnAssign, ast.NamedExpr)):
            held = node.value is not None and self._holds(node.value)
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                self._assign(target, held, certain)
            return held and isinstance(node, ast.NamedExpr)
        if isinstance(node, ast.If):
            return self._branch(node, certain)
        if isinstance(node, ast.Call) and not self._passes(node):
            return self._call(node)
        if isinstance(node, ast.comprehension):
            self._assign(node.target, self._holds(node.iter), False, unpacks=True)
            return False
        children = list(ast.iter_child_nodes(node))
        children.sort(key=lambda child: not isinstance(child, ast.comprehension))
        held_in = [child for child in children if self._holds(child)]
        if held_in and not (self._passes(node) or _only_carries(node, held_in)):
            self.uses.append(Use(None))
            return False
        return bool(held_in) and not isinstance(node, ast.Expr)

    def _assign(self, target: ast.expr, held: bool, certain: bool, unpacks: bool = False) -> None:
        base = target.value if isinstance(target, ast.Subscript) else target
        if isinstance(base, ast.Name) and (held or (certain and base is target)):
            (self._holders.add if held else self._holders.discard)(base.id)
        elif held and unpacks:
            self._holders.update(node.id for node in ast.walk(target) if isinstance(node, ast.Name))
        elif held or (isinstance(target, ast.Subscript) and not _is_key(target.slice) and self._holds(base)):
            self.uses.append(Use(None))

    def _branch(self, node: ast.If, certain: bool) -> bool:
        if self._holds(node.test):
            self.uses.append(Use(None))
        # Decoders skip making masks if they were given a dict of them. A fused decoder handles that case apart.
        test, branches = ast.unparse(node.test), [node.body, node.orelse]
        if test.startswith(("isinstance(", "not isinstance(")) and test.endswith(", dict)") and "mask" in test:
            branches = [node.body if test.startswith("not ") else node.orelse]
        before, after = self._holders, set()
        for statements in branches:
            self._holders = set(before)
            for statement in statements:
                self._holds(statement, certain)
            after |= self._holders
        self._holders = after
        return False

    def _call(self, node: ast.Call) -> bool:
        arguments: list[tuple[int | str | None, ast.expr]] = [*enumerate(node.args)]
        for argument, value in (*arguments, *((keyword.arg, keyword.value) for keyword in node.keywords)):
            if self._holds(value) and not ast.unparse(node).endswith(", dict)"):
                self.uses.append(Use(node, None if isinstance(value, ast.Starred) else argument))
        if self._holds(node.func):
            self.source_calls.append(node)
            return True
        return False


def given_keywords(function: object) -> set[str]:
    """The callees, as written, to which the function hands on its `**kwargs`."""
    try:
        tree = syntax_of(function)
    except LeftAlone:
        return set()
    uses = Flow(tree, tree.args.kwarg.arg).uses if tree.args.kwarg else []
    return {use.callee for use in uses if use.call is not None and use.argument is None}


def _is_key(index: ast.expr) -> bool:
    """Whether a subscript looks up a dict, rather than a part of a tensor."""
    return not isinstance(index, (ast.Slice, ast.Tuple)) and isinstance(getattr(index, "value", ""), (str, ast.AST))


def _only_carries(node: ast.AST, held_in: list[ast.AST]) -> bool:
    if isinstance(node, ast.Subscript):
        return _is_key(node.slice)
    if isinstance(node, ast.IfExp):
        return node.test not in held_in
    if isinstance(node, ast.Attribute):
        return node.attr in _DICT_METHODS
    return isinstance(node, (ast.Dict, ast.DictComp, ast.Lambda, ast.Starred, ast.keyword, ast.Expr))

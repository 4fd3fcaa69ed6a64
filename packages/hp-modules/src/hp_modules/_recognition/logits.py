"""Where a language model's forward makes its logits, scales and caps them, takes their loss, and returns them.

The fused loss computes the head's product when the forward calls its loss function, which is later than the forward
does. So the code in between must be shown to leave the head, its input and the modes of autograd and autocast alone.
"""

import ast
import builtins
import inspect
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from hp_modules._core.errors import LeftAlone
from hp_modules._core.function_copy import names_in
from hp_modules._recognition.source import is_written_in

DOES_MORE = "its forward does more with the logits than scale them, cap them and take the loss"
STEP_METHODS = ("float", "to", "contiguous", "tanh")
_METADATA = ("shape", "size", "device", "dtype")
_READS_LOCALS = frozenset(("locals", "vars", "eval", "exec", "_getframe", "currentframe"))
_READING_METHODS = ("get", "pop", "get_text_config", "warning", "warning_once")
_READING_FUNCTIONS = (isinstance, getattr, hasattr, len, int, float, bool, min, max, nn.functional.pad)
_RUN_LATER_OR_AGAIN = (ast.For, ast.While, ast.Lambda, ast.FunctionDef, ast.GeneratorExp, ast.ListComp, ast.DictComp)


@dataclass
class Sites:
    """Nodes of the forward's syntax tree."""

    heads: list[ast.Call] = field(default_factory=list)  # the calls of the head, or of the model that holds it
    steps: list[ast.AST] = field(default_factory=list)  # scales, caps and casts
    losses: list[ast.Call] = field(default_factory=list)
    returned: list[ast.expr] = field(default_factory=list)  # the logits as a field of the returned ModelOutput
    in_tuples: list[ast.expr] = field(default_factory=list)  # the logits under `if not return_dict:`
    block: list[ast.stmt] = field(default_factory=list)  # the innermost that holds all heads, steps and losses
    end: int = 0  # the index after the last of its statements that holds one


def find_sites(function: FunctionType, tree: ast.FunctionDef, child: str, caps: Collection[str], nested: bool) -> Sites:
    """`child` is the head, or if `nested` the language model that holds it. `caps` are children that scale and cap."""
    if names_in(function.__code__) & _READS_LOCALS or not (tree.args.posonlyargs or tree.args.args):
        raise LeftAlone("its forward reads its variables by their names")
    reader = _Reader(function, tree, caps)
    reader.follow(child, nested)
    reader.require_quiet_span()
    return reader.sites


def _start(node: Any) -> tuple[int, int]:
    return node.lineno, node.col_offset


def _end(node: Any) -> tuple[int, int]:
    return node.end_lineno, node.end_col_offset


class _Reader:
    def __init__(self, function: FunctionType, tree: ast.FunctionDef, caps: Collection[str]) -> None:
        self.sites, self._function, self._tree = Sites(), function, tree
        self._self = [*tree.args.posonlyargs, *tree.args.args][0].arg
        self._caps = {f"{self._self}.{name}" for name in caps}
        self._parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
        # Each variable that holds the logits, or an inner model's output, and the place from which it does.
        self._logits: dict[str, tuple[int, int]] = {}
        self._outputs: dict[str, tuple[int, int]] = {}

    def follow(self, child: str, nested: bool) -> None:
        """Classify every use of the logits. Nothing loops, so a variable holds them only below its assignment."""
        nodes = [node for line in self._tree.body for node in ast.walk(line) if isinstance(node, ast.Name | ast.Call)]
        for node in sorted(nodes, key=_end):
            if isinstance(node, ast.Call):
                if ast.unparse(node.func) == f"{self._self}.{child}":
                    self._head_call(node, nested)
            elif _start(node) >= self._logits.get(node.id, _end(node)):
                self._logits_variable(node)
            elif _start(node) >= self._outputs.get(node.id, _end(node)) and isinstance(node.ctx, ast.Load):
                self._output_variable(node)
        changes_an_alias = len(self._logits) > 1 and any(isinstance(step, ast.AugAssign) for step in self.sites.steps)
        if len(self.sites.losses) != 1 or (len(self.sites.heads) > 1 and not nested) or changes_an_alias:
            raise LeftAlone(DOES_MORE)

    def _head_call(self, call: ast.Call, nested: bool) -> None:
        self.sites.heads.append(call)
        if nested:
            self._assign(self._parents[call], self._outputs)
        elif len(call.args) == 1 and not call.keywords:
            self._use(call)
        else:
            raise LeftAlone(DOES_MORE)

    def _logits_variable(self, name: ast.Name) -> None:
        parent = self._parents[name]
        if isinstance(name.ctx, ast.Load):
            self._use(name)
        elif isinstance(parent, ast.AugAssign):
            if not isinstance(parent.op, ast.Mult | ast.Div):
                raise LeftAlone(DOES_MORE)
            self.sites.steps.append(parent)

    def _output_variable(self, name: ast.Name) -> None:
        parent = self._parents[name]
        if isinstance(parent, ast.expr) and ast.unparse(parent) in (f"{name.id}[0]", f"{name.id}.logits"):
            self._use(parent)
        elif self._is_in_tuple_branch(name):
            self.sites.in_tuples.append(name)
        elif self._is_returned(parent):
            self.sites.returned.append(name)
        elif not isinstance(parent, ast.Attribute) or hasattr(dict, parent.attr):
            raise LeftAlone(DOES_MORE)

    def _use(self, node: ast.expr) -> None:
        """`node` gives the logits."""
        parent = self._parents[node]
        call = self._parents[parent] if isinstance(parent, ast.keyword) else parent
        is_logits_keyword = isinstance(parent, ast.keyword) and parent.arg == "logits"
        if self._is_in_tuple_branch(node):
            self.sites.in_tuples.append(node)
        elif (step := self._step_on(node)) is not None:
            self.sites.steps.append(step)
            self._use(step)
        elif isinstance(call, ast.Call) and ast.unparse(call.func) == f"{self._self}.loss_function":
            if not is_logits_keyword and call.args[:1] != [node]:
                raise LeftAlone(DOES_MORE)
            self.sites.losses.append(call)
        elif is_logits_keyword and self._is_returned(parent):
            self.sites.returned.append(node)
        elif not (isinstance(parent, ast.Attribute) and parent.attr in _METADATA):
            self._assign(parent, self._logits)

    def _step_on(self, node: ast.expr) -> ast.expr | None:
        """The expression that scales, caps or casts `node`, if that is its use."""
        parent = self._parents[node]
        if isinstance(parent, ast.BinOp):
            return parent if isinstance(parent.op, ast.Mult | ast.Div) else None
        if isinstance(parent, ast.IfExp):
            return None if parent.test is node else parent
        if isinstance(parent, ast.Attribute) and parent.attr in STEP_METHODS:
            call = self._parents[parent]
            return call if isinstance(call, ast.Call) and call.func is parent else None
        if isinstance(parent, ast.Call) and parent.args == [node] and not parent.keywords:
            is_tanh = any(self._resolve(parent.func) is tanh for tanh in (torch.tanh, nn.functional.tanh))
            return parent if is_tanh or ast.unparse(parent.func) in self._caps else None
        return None

    def _assign(self, statement: ast.AST, variables: dict[str, tuple[int, int]]) -> None:
        targets = statement.targets if isinstance(statement, ast.Assign) else []
        targets = [statement.target] if isinstance(statement, ast.AnnAssign) else targets
        code, name = self._function.__code__, ast.unparse(targets[0]) if len(targets) == 1 else ""
        if name not in code.co_varnames or name in code.co_cellvars:  # An inner function could read it at any time.
            raise LeftAlone(DOES_MORE)
        variables.setdefault(name, _end(statement))

    def _is_returned(self, keyword: ast.AST) -> bool:
        """Whether this is a field of a plain ModelOutput, which the forward returns without looking at it."""
        call = self._parents[keyword]
        is_field = isinstance(keyword, ast.keyword) and keyword.arg is not None
        if not is_field or not isinstance(call, ast.Call) or not _is_plain_output(self._resolve(call.func)):
            return False
        statement = self._parents[call]
        if isinstance(statement, ast.Assign) and len(statement.targets) == 1:
            name = ast.unparse(statement.targets[0])
            uses = [node for node in ast.walk(self._tree) if isinstance(node, ast.Name) and node.id == name]
            reads = [self._parents[node] for node in uses if isinstance(node.ctx, ast.Load)]
            return name in self._function.__code__.co_varnames and all(isinstance(each, ast.Return) for each in reads)
        return isinstance(statement, ast.Return)

    def _is_in_tuple_branch(self, node: ast.AST) -> bool:
        return any(
            isinstance(parent := self._parents[each], ast.If)
            and ast.unparse(parent.test) == "not return_dict"
            and each in parent.body
            for each in self._path_to(node)
        )

    def _path_to(self, node: ast.AST) -> list[ast.AST]:
        """The nodes from a statement of the function's body down to `node`."""
        return [] if node is self._tree else [*self._path_to(self._parents[node]), node]

    def _block_of(self, statement: ast.AST) -> list[ast.stmt]:
        fields = [value for _, value in ast.iter_fields(self._parents[statement])]
        return next(block for block in fields if isinstance(block, list) and statement in block)

    def require_quiet_span(self) -> None:
        sites = self.sites
        paths = [self._path_to(site) for site in (*sites.heads, *sites.steps, *sites.losses)]
        if any(isinstance(node, _RUN_LATER_OR_AGAIN) for path in paths for node in path):
            raise LeftAlone("its forward makes or uses the logits in a loop or an inner function")
        lines = [[node for node in path if isinstance(node, ast.stmt)] for path in paths]
        for statements in zip(*lines, strict=False):
            if all(each in self._block_of(statements[0]) for each in statements):
                sites.block = self._block_of(statements[0])
                indices = [sites.block.index(each) for each in statements]
        sites.end = max(indices) + 1
        # What follows the loss in its own block runs once the product has been computed.
        loss, block = lines[-1][-1], self._block_of(lines[-1][-1])
        is_last = all(_end(site) <= _end(loss) for site in sites.steps)
        exempt: list[ast.AST] = [argument for head in sites.heads for argument in (*head.args, *head.keywords)]
        exempt += block[block.index(loss) + 1 :] if is_last else []
        for statement in sites.block[min(indices) : sites.end]:
            for node in _walk(statement, exempt):
                if not self._is_quiet(node):
                    code = ast.unparse(node).splitlines()[0]
                    raise LeftAlone(f"its forward runs `{code}` between the head and the loss")

    def _is_quiet(self, node: ast.AST) -> bool:
        """Whether the node itself, apart from its children, writes to no tensor of floats and changes no mode."""
        if node in (*self.sites.heads, *self.sites.steps, *self.sites.losses):
            return True
        if isinstance(node, ast.Call):
            return not any(each.arg in ("out", "inplace") for each in node.keywords) and self._only_reads(node.func)
        if isinstance(node, ast.AugAssign):
            return not isinstance(node.target, ast.Name)
        if isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load):
            return ast.unparse(node.value) == self._self
        if isinstance(node, ast.Subscript) and not isinstance(node.ctx, ast.Load):
            return ast.unparse(node.value) == "labels" or isinstance(getattr(node.slice, "value", None), str)
        plain = (ast.Assign, ast.AnnAssign, ast.Expr, ast.If, ast.Return, ast.Raise, ast.Assert, ast.Pass, ast.Delete)
        return isinstance(node, plain) or not isinstance(node, ast.stmt | ast.Yield | ast.YieldFrom)

    def _only_reads(self, callee: ast.expr) -> bool:
        found, name = self._resolve(callee), ast.unparse(callee).rpartition(".")[2]
        if name.endswith("_") or name == "backward":
            return False
        if isinstance(callee, ast.Attribute) and not inspect.ismodule(self._resolve(callee.value)):
            receiver = f"{ast.unparse(callee.value)}."
            is_module = receiver.startswith(f"{self._self}.") and not receiver.startswith(f"{self._self}.config.")
            return not is_module and (hasattr(Tensor, name) or name in _READING_METHODS)
        return (
            any(found is each for each in _READING_FUNCTIONS)
            or found is getattr(torch._C._VariableFunctions, name, ...)
            or (isinstance(found, type) and issubclass(found, Exception))
            or _is_plain_output(found)
            or (inspect.isfunction(found) and is_written_in(found, ["transformers"]))
        )

    def _resolve(self, node: ast.expr) -> Any:
        """What a global, a variable of the closure or a Python module's attribute is now. None for anything else."""
        code = self._function.__code__
        if isinstance(node, ast.Attribute):
            holder = self._resolve(node.value)
            return getattr(holder, node.attr, None) if inspect.ismodule(holder) else None
        if not isinstance(node, ast.Name) or node.id in (*code.co_varnames, *code.co_cellvars):
            return None
        if node.id in code.co_freevars:
            return (self._function.__closure__ or ())[code.co_freevars.index(node.id)].cell_contents
        return self._function.__globals__.get(node.id, getattr(builtins, node.id, None))


def _walk(node: ast.AST, exempt: list[ast.AST]) -> Iterator[ast.AST]:
    if node not in exempt:
        yield node
        for child in ast.iter_child_nodes(node):
            yield from _walk(child, exempt)


def _is_plain_output(kind: object) -> bool:
    from transformers.utils.generic import ModelOutput

    return isinstance(kind, type) and issubclass(kind, ModelOutput) and kind.__post_init__ is ModelOutput.__post_init__

"""A copy of an indexer's forward that stops before its square scores, and returns the two factors of those.

The stock forwards score inline, with no function that ours could stand for. All that comes before, which is their
projections, norms, RoPE, pooling and cache, differs from model to model and stays their own.
"""

import ast
import copy
import functools
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from torch import Tensor

from hp_modules._core.errors import LeftAlone
from hp_modules._recognition.source import syntax_of, undecorated


class Operands(NamedTuple):
    # This takes the forward's arguments, and returns the query, `[B,S,H,D]`, and the keys, `[B,C,D]`.
    compute: Callable[..., tuple[Tensor, Tensor]]
    scales_after_relu: bool
    records_graph: bool  # the stock forward does not turn gradients off


def operands_of(forward: Any) -> Operands:
    """`forward` is tested code, whose first `torch.matmul` is the product of its query and its keys."""
    function = undecorated(forward)
    return _operands_of(function, function.__code__)


@functools.lru_cache(maxsize=64)
def _operands_of(function: FunctionType, code: CodeType) -> Operands:
    tree = copy.deepcopy(syntax_of(function))
    products = [(index, call) for index, line in enumerate(tree.body) for call in _calls(line, "torch.matmul")]
    if not products:
        raise LeftAlone(f"{function.__qualname__} makes no scores with torch.matmul")
    end, product = products[0]
    before_relu = next((index for index, line in enumerate(tree.body) if _calls(line, "F.relu")), end)
    scales_first = any("softmax_scale" in ast.unparse(line) for line in tree.body[end : before_relu + 1])

    factors = [next(node for node in ast.walk(each) if isinstance(node, ast.Name)) for each in product.args]
    tree.body[end:] = [ast.copy_location(ast.Return(ast.Tuple([*factors], ast.Load())), tree.body[end])]
    first_line = min([tree.lineno, *(each.lineno for each in tree.decorator_list)])
    records_graph = not any(_calls(each, "torch.no_grad") for each in tree.decorator_list)
    tree.decorator_list = []
    module = ast.fix_missing_locations(ast.Module([tree], []))
    compiled = compile(ast.increment_lineno(module, code.co_firstlineno - first_line), code.co_filename, "exec")
    cut = next(each for each in compiled.co_consts if isinstance(each, CodeType) and each.co_name == tree.name)
    compute = FunctionType(cut, function.__globals__, function.__name__, function.__defaults__)
    return Operands(compute, not scales_first, records_graph)


def _calls(code: ast.AST, callee: str) -> list[ast.Call]:
    return [node for node in ast.walk(code) if isinstance(node, ast.Call) and ast.unparse(node.func) == callee]

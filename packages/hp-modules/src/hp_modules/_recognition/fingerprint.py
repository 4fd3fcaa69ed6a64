"""A digest of what functions say. It is the same under every release of Python."""

import ast
import hashlib
from collections.abc import Iterator, Mapping, Sequence

_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_SCOPES = (ast.FunctionDef, ast.Lambda, *_COMPREHENSIONS)
_IGNORED_FIELDS = ("annotation", "returns", "kind", "type_comment")


def fingerprint(functions: Sequence[ast.FunctionDef]) -> str:
    """Layout, comments, docstrings, annotations and the names of the functions and of their locals do not count.

    The names of parameters do, because callers pass arguments by them.
    """
    words = [_list_of([tree.args, *tree.body], _with_locals(tree, {})) for tree in functions]
    return hashlib.sha256(ascii(words).encode()).hexdigest()[:16]


def _list_of(items: Sequence[object], numbers: Mapping[str, int]) -> list[object]:
    return [_words(item, numbers) for item in items if not _says_nothing(item)]


def _says_nothing(node: object) -> bool:
    if isinstance(node, ast.AnnAssign):
        return node.value is None
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _words(node: object, numbers: Mapping[str, int]) -> object:
    """The node as nested lists of plain values. `numbers` stand for the names of the locals."""
    if not isinstance(node, ast.AST):
        return node
    if isinstance(node, ast.Name):
        return ["Name", numbers.get(node.id, node.id)]
    if isinstance(node, ast.AnnAssign) and node.value is not None:
        node = ast.Assign([node.target], node.value)
    elif isinstance(node, ast.JoinedStr):  # Some releases of Python put empty strings among the parts.
        node = ast.JoinedStr([part for part in node.values if not isinstance(part, ast.Constant) or part.value])
    words: list[object] = [type(node).__name__]
    if isinstance(node, _COMPREHENSIONS):  # Python evaluates the first iterable in the enclosing scope.
        words.append(_words(node.generators[0].iter, numbers))
    if isinstance(node, _SCOPES):
        numbers = _with_locals(node, numbers)
    for field, value in sorted(ast.iter_fields(node), key=lambda pair: pair[0]):
        # New releases of Python add fields, which are empty in code that older ones can read.
        if field not in _IGNORED_FIELDS and value is not None and value != []:
            words.append([field, _list_of(value if isinstance(value, list) else [value], numbers)])
    return words


def _with_locals(scope: ast.AST, outer: Mapping[str, int]) -> dict[str, int]:
    """Number the variables that the scope assigns, in the order of their first assignments."""
    nodes = list(_nodes_in(scope))
    kept = {node.arg for node in nodes if isinstance(node, ast.arg)}
    kept.update(name for node in nodes if isinstance(node, (ast.Global, ast.Nonlocal)) for name in node.names)
    assigned = [node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]
    own = [name for name in dict.fromkeys(assigned) if name not in kept]
    first = max(outer.values(), default=-1) + 1
    inherited = {name: number for name, number in outer.items() if name not in kept}
    return inherited | {name: first + index for index, name in enumerate(own)}


def _nodes_in(scope: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(scope):
        if not isinstance(child, _SCOPES) and not _says_nothing(child):
            yield child
            yield from _nodes_in(child)

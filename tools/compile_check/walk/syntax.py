"""Parses the text of a planned module, which MLIR prints with one operation to a line."""

import ast
import functools
import re
from dataclasses import dataclass, field

_OPERATION = re.compile(r'(?:(%[^=]*) = )?"?([\w.]+)"?(.*)')
_VALUE = re.compile(r"%[\w#.$-]+")
_MEMREF = re.compile(r"memref<((?:[\d?]+x)*)([a-z]+\d*)")
_SPACES = {"UB": "ub", "L1": "cbuf", "L0A": "ca", "L0B": "cb", "L0C": "cc"}


class WalkError(Exception):
    """A fault in the module, or something in it that the walk does not understand."""


@dataclass(eq=False)
class Operation:
    name: str
    results: list[str]
    text: str  # all that follows the name
    regions: list[list["Operation"]] = field(default_factory=list)

    @functools.cached_property
    def operands(self) -> list[str]:
        return values_in(self.text)

    @functools.cached_property
    def inputs(self) -> list[str]:
        return values_in("".join(re.findall(r" ins\(([^:]*)", self.text)))

    @functools.cached_property
    def outputs(self) -> list[str]:
        """A call does not say which of its operands it writes, so all count."""
        return values_in(self.text.rpartition(" outs(")[2].partition(" : ")[0])

    @functools.cached_property
    def lists(self) -> list[list[str]]:
        """The items of each innermost pair of square brackets before the types."""
        found = re.findall(r"\[([^\[\]]*)\]", self.text.partition(" : ")[0])
        return [items.split(", ") if items else [] for items in found]

    @functools.cached_property
    def last_type(self) -> str:
        return self.text.split()[-1]

    @functools.cached_property
    def last_memref(self) -> "Memref":
        return memref(self.text[self.text.rindex("memref<") :])


@dataclass(frozen=True)
class Memref:
    shape: tuple[str, ...]  # "?" where a size is dynamic
    element: str
    space: str | None

    @property
    def bits(self) -> int:
        return 64 if self.element == "index" else int(self.element.lstrip("bfisu"))


@dataclass(frozen=True)
class Parameter:
    name: str
    type: str
    role: str | None  # for those that the compiler adds, such as "workspace"


@dataclass
class Function:
    on_cube: bool
    parameters: list[Parameter]
    body: list[Operation]


@dataclass(frozen=True)
class AffineMap:
    variables: list[str]
    results: list[ast.expr]  # `@` stands for ceildiv, which binds as tightly


@dataclass
class Module:
    entries: list[Function]  # A kernel with products has one for the cube core and one for its two vector cores.
    maps: dict[str, AffineMap]
    capacities: dict[str, int]  # bytes, by address space
    workspace_bytes: int  # of each program


def values_in(text: str) -> list[str]:
    return _VALUE.findall(text)


def memref(text: str) -> Memref:
    match, space = _MEMREF.match(text), re.search(r"address_space<(\w+)>", text)
    if match is None:
        raise WalkError(f"not understood: the type {text[:80]}")
    return Memref(tuple(match[1].split("x")[:-1]), match[2], None if space is None else space[1])


def parse(text: str) -> Module:
    head, *functions = text.split("\n  func.func ")
    sizes = re.findall(r'"(\w+)_SIZE", (\d+)', head)
    maps = re.findall(r"^(#map\d*) = affine_map<(.*) -> \((.*)\)>$", head, re.MULTILINE)
    module = Module(
        entries=[],
        maps={name: _affine_map(variables, results) for name, variables, results in maps},
        capacities={_SPACES[name]: int(bits) // 8 for name, bits in sizes if name in _SPACES},
        workspace_bytes=0,
    )
    for function in functions:
        header, *lines = function.splitlines()
        if "hacc.entry" in header:
            module.entries.append(Function("func_core_type<AIC>" in header, _parameters(header), _body(lines)))
        elif "host_func_type<infer_workspace_shape_function>" in header:
            module.workspace_bytes = int(_body(lines)[0].text.split()[0])
    if not module.entries:
        raise WalkError("not understood: a module without an entry function")
    return module


def _affine_map(variables: str, results: str) -> AffineMap:
    source = results.replace("floordiv", "//").replace("ceildiv", "@").replace("mod", "%")
    tree = ast.parse(f"({source},)", mode="eval").body
    assert isinstance(tree, ast.Tuple)
    return AffineMap(re.findall(r"\w+", variables), tree.elts)


def _parameters(header: str) -> list[Parameter]:
    parameters = []
    for name, rest in re.findall(r"(%\w+): ([^%]*)", header.partition(") attributes")[0]):
        role = re.search(r"#hacc\.arg_type<(\w+)>", rest)
        parameters.append(Parameter(name, rest.partition(" {")[0].rstrip(", "), None if role is None else role[1]))
    return parameters


def _body(lines: list[str]) -> list[Operation]:
    function = Operation("func.func", [], "", [[]])
    enclosing = [function]
    for line in map(str.strip, lines):
        if line.startswith("}") and line.endswith("{"):
            enclosing[-1].regions.append([])
        elif line.startswith("}"):
            if enclosing.pop() is function:
                return function.regions[0]
        elif (match := _OPERATION.match(line)) is not None:
            operation = Operation(match[2], _results(match[1] or ""), match[3])
            enclosing[-1].regions[-1].append(operation)
            if line.endswith("{"):
                operation.regions.append([])
                enclosing.append(operation)
        elif line:
            raise WalkError(f"not understood: {line[:80]}")
    raise WalkError("not understood: a function that never ends")


def _results(text: str) -> list[str]:
    """`%a:2` defines `%a#0` and `%a#1`."""
    names = []
    for name, count in re.findall(r"(%[\w.$-]+)(?::(\d+))?", text):
        names += [f"{name}#{index}" for index in range(int(count))] if count else [name]
    return names

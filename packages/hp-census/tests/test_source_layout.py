"""The rules by which hp-census's source is arranged."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

import hp_census

ROOT = Path(hp_census.__file__).parent
MODULES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_bytes()
    )
    for path in ROOT.rglob("*.py")
}
# Each folder may import only those before it.
STAGES = ["_inputs", "_contracts", "_setup", "_trace", "_schedule", "_cost", "_report", "_write", "_search"]
# These belong to Python, HyperParallel, Hydra, torch_npu or the census, or are the endings of kernels' and keys' names.
ALLOWED = {"_replace", "_make", "_asdict", "_getframe", "_target_", "_reference_sparse_attention", "_npu_"}
ALLOWED |= {"hp_census._report", "hp_census._contracts.", "_backward", "_grad", "_prefetch_depth", "_text", "_size"}
ALLOWED |= {"_self_", "_stable_prediction_log"}


def imports(tree):
    """The dotted names that a module imports anywhere: in functions and for type checking too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def own_imports(tree):
    return {name if name in MODULES else name.rpartition(".")[0] for name in imports(tree)} & set(MODULES)


def private_names(tree):
    """The private names that a module imports, uses as attributes, or spells in strings."""
    yield from (name for name in imports(tree) if re.match(r"(?!hp_census)[\w.]+\._", name))
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls"):
            name = node.attr
        else:
            name = node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""
        if re.fullmatch(r"_C|(\w+::)?_[a-z][\w:]+|(torch|transformers|hp_\w+)[\w.]*\._[\w.]+", name):
            yield from {name} - ALLOWED


def test_no_import_goes_round_in_a_circle():
    graph = {name: own_imports(tree) for name, tree in MODULES.items()}
    assert "hp_census._trace.tracer" in graph["hp_census._run"]
    graphlib.TopologicalSorter(graph).prepare()


def test_a_folder_imports_only_earlier_stages():
    def stage(module):
        return next((number for number, folder in enumerate(STAGES) if f".{folder}" in module), None)

    assert {path.parent.name for path in ROOT.glob("*/__init__.py")} == set(STAGES)
    pairs = [(name, other) for name, tree in MODULES.items() for other in own_imports(tree)]
    assert not [pair for pair in pairs if None not in map(stage, pair) and stage(pair[0]) < stage(pair[1])]


def test_other_libraries_private_names_are_in_one_module():
    found = {name: names for name, tree in MODULES.items() if (names := list(private_names(tree)))}
    assert found.pop("hp_census._internals")
    assert found == {}


@pytest.mark.parametrize(
    "planted", ["from torch.utils import _pytree", "torch._C", "getattr(x, '_spec')", "name == 'aten::_grouped_mm'"]
)
def test_a_planted_private_name_is_found(planted):
    assert list(private_names(ast.parse(planted)))


@pytest.mark.parametrize(
    ("packages", "users"),
    [({"hp_ops", "hp_modules", "hp_eager"}, {"hp_census._setup.hp_packages"}), ({"unittest"}, set())],
)
def test_who_imports_a_package(packages, users):
    assert users == {
        name for name, tree in MODULES.items() if packages & {each.split(".")[0] for each in imports(tree)}
    }

"""No modules of a package import each other in a circle, even inside a function or for type checking."""

import ast
import graphlib
from pathlib import Path

import pytest

PACKAGES = Path(__file__).parents[1] / "packages"


def import_graph(source):
    files = {
        ".".join(file.relative_to(source).with_suffix("").parts).removesuffix(".__init__"): file
        for file in source.rglob("*.py")
    }
    graph = {module: set() for module in files}
    for module, file in files.items():
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                graph[module].update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{file} has a relative import"
                names = [f"{node.module}.{alias.name}" for alias in node.names]
                graph[module].update(name if name in files else node.module for name in names)
    return graph


@pytest.mark.parametrize("package", ["hp-eager", "hp-ops", "hp-omni-compat"])
def test_there_is_no_circle(package):
    order = list(graphlib.TopologicalSorter(import_graph(PACKAGES / package / "src")).static_order())
    assert package.replace("-", "_") in order


def test_a_planted_circle_is_found(tmp_path):
    (tmp_path / "first.py").write_text("from second import thing")
    (tmp_path / "second.py").write_text("def late():\n    import first")
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(import_graph(tmp_path)).prepare()

"""Lint: no package, and no package's tests, may use a private name of another of our packages."""

import ast
import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).parents[1]


def _exports(sources: dict[str, Path]) -> dict[str, set[str]]:
    """The public names of each package and of each public module, by module. A public module counts as a name."""
    exports: dict[str, set[str]] = {package: set() for package in sources}
    for package, folder in sources.items():
        for file in [folder / "__init__.py", *folder.glob("[!_]*.py")]:
            module = package if file.stem == "__init__" else f"{package}.{file.stem}"
            listed = re.search(r"^__all__ = (\[.*?\])", file.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)
            exports.setdefault(module, set()).update(ast.literal_eval(listed[1]) if listed else ())
            exports[package].add(file.stem)
    return exports


def _dotted_names(tree: ast.Module) -> Iterator[tuple[int, str, bool]]:
    """Each dotted name in a file: its line, the name with import aliases resolved, and whether it is in a string."""
    aliases = {}
    for node in ast.walk(tree):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                aliases[alias.asname or alias.name] = prefix + alias.name
                yield node.lineno, prefix + alias.name, False
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and re.fullmatch(r"[\w.]+", dotted := ast.unparse(node)):
            first, _, rest = dotted.partition(".")
            yield node.lineno, f"{aliases.get(first, first)}.{rest}", False
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield from ((node.lineno, name, True) for name in re.findall(r"\w+(?:[.:]\w+)+", node.value))
        elif isinstance(node, ast.Call) and len(node.args) >= 2:  # This covers `getattr(hp_ops, "_core")`.
            owner, name = ast.unparse(node.args[0]), node.args[1]
            if isinstance(name, ast.Constant) and isinstance(name.value, str):
                yield node.lineno, f"{aliases.get(owner, owner)}.{name.value}", True


def _is_private(name: str, in_string: bool, exports: dict[str, set[str]]) -> bool:
    """In code a name must be in its module's `__all__`. A string may be prose, so there only an underscore counts."""
    parts = re.split(r"[.:]", name)
    for index, part in enumerate(parts[1:], 1):
        public = None if in_string else exports.get(".".join(parts[:index]))
        if not part.endswith("__") and (part.startswith("_") or (public is not None and part not in public)):
            return True
    return False


def violations(root: Path) -> list[str]:
    sources = {file.parent.name: file.parent for file in root.glob("packages/*/src/*/__init__.py")}
    exports, found = _exports(sources), set()
    for folder in sources.values():
        for file in [*folder.parent.rglob("*.py"), *folder.parents[1].glob("tests/**/*.py")]:
            for line, name, in_string in _dotted_names(ast.parse(file.read_bytes())):
                owner = re.split(r"[.:]", name)[0]
                is_foreign = owner in sources and sources[owner].parent != folder.parent  # hp-modules has two folders.
                if is_foreign and _is_private(name, in_string, exports):
                    found.add(f"{file.relative_to(root)}:{line}: {name} is private to {owner}")
    return sorted(found)


if __name__ == "__main__":
    sys.exit("\n".join(violations(ROOT)) or None)

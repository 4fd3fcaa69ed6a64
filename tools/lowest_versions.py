"""Builds a package's wheel, and wheels of the lowest versions of our other packages that it allows."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.version import Version

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

ROOT = Path(__file__).parents[1]


def _git(root: Path, *arguments: str) -> str:
    return subprocess.run(["git", *arguments], cwd=root, check=True, stdout=subprocess.PIPE, text=True).stdout


def project_of(root: Path, package: str, commit: str | None = None) -> Any:
    """The `[project]` table of a package, in the working tree or at a commit."""
    path = f"packages/{package}/pyproject.toml"
    text = (root / path).read_text(encoding="utf-8") if commit is None else _git(root, "show", f"{commit}:{path}")
    return tomllib.loads(text)["project"]


def needs_of(root: Path, package: str, commit: str | None = None) -> list[Requirement]:
    """What a package requires of our other packages."""
    needs = map(Requirement, project_of(root, package, commit).get("dependencies", []))
    return [need for need in needs if (root / "packages" / need.name).is_dir()]


def _commit_of(root: Path, package: str, version: Version) -> str | None:
    """The last commit at which the package had this version, or None if the working tree has it."""
    if Version(project_of(root, package)["version"]) == version:
        return None
    # These commits changed the file, so the last one with an earlier version is the parent of one of them.
    changes = _git(
        root, "log", "--first-parent", "--format=%P", "--diff-filter=M", f"packages/{package}/pyproject.toml"
    )
    for commit in ["HEAD", *(parents.split()[0] for parents in changes.splitlines())]:
        if Version(project_of(root, package, commit)["version"]) == version:
            return commit
    raise LookupError(f"{package} {version} is in neither the working tree nor git's history. Is the clone shallow?")


def lowest_commits(root: Path, package: str) -> dict[str, str | None]:
    """Where to build `package` and each of ours that it needs: a commit, or None for the working tree."""
    commits: dict[str, str | None] = {package: None}
    versions: dict[str, Version] = {}
    pending = [package]
    while pending:
        name = pending.pop()
        for need in needs_of(root, name, commits[name]):
            bounds = [Version(each.version) for each in need.specifier if each.operator in (">=", "~=", "==")]
            if not bounds:
                raise LookupError(f"{name} gives no lowest version of {need.name}")
            # Two packages may need the same one. The higher of their bounds is the lowest that installs.
            if need.name not in versions or max(bounds) > versions[need.name]:
                versions[need.name] = max(bounds)
                commits[need.name] = _commit_of(root, need.name, max(bounds))
                pending.append(need.name)
    return commits


def build_wheel(source: Path, folder: Path) -> None:
    pip = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--wheel-dir", str(folder), str(source)], check=True)


def build_wheels(root: Path, package: str, folder: Path) -> None:
    for name, commit in lowest_commits(root, package).items():
        print(f"{name} {project_of(root, name, commit)['version']} from {commit or 'the working tree'}", flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            source = root / "packages" / name
            if commit is not None:
                source = Path(scratch, "source.tar")
                _git(root, "archive", f"--output={source}", f"--prefix={name}/", f"{commit}:packages/{name}")
            build_wheel(source, folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m tools.lowest_versions", description=__doc__)
    parser.add_argument("package")
    parser.add_argument("folder", type=Path, help="where the wheels go")
    options = parser.parse_args()
    build_wheels(ROOT, options.package, options.folder)

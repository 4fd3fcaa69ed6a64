import subprocess
import zipfile

import pytest

from tools.lowest_versions import ROOT, build_wheels, lowest_commits


def write(root, name, version, *needs, source=""):
    folder = root / "packages" / name
    folder.mkdir(parents=True, exist_ok=True)
    build = '[build-system]\nrequires = ["hatchling"]\nbuild-backend = "hatchling.build"\n'
    project = f'[project]\nname = "{name}"\nversion = "{version}"\ndependencies = {list(needs)}\n'
    (folder / "pyproject.toml").write_text(build + project)
    (folder / name).mkdir(exist_ok=True)
    (folder / name / "__init__.py").write_text(source)


@pytest.fixture
def repository(tmp_path):
    """`base` was 1.0 for two commits, then 1.1, and is now 2.0."""
    git = ["git", "-C", tmp_path, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    subprocess.run([*git, "init", "--quiet"], check=True)
    for version, source in (("1.0", "draft"), ("1.0", "released"), ("1.1", "later"), ("2.0", "newest")):
        write(tmp_path, "base", version, source=source)
        subprocess.run([*git, "add", "."], check=True)
        subprocess.run([*git, "commit", "--quiet", "--message", source], check=True)
    return tmp_path


def test_an_earlier_version_is_built_from_its_last_commit(repository):
    write(repository, "top", "3.0", "base>=1.0", "torch")
    build_wheels(repository, "top", repository / "wheels")
    base, top = sorted((repository / "wheels").iterdir())
    assert (base.name[:8], top.name[:7]) == ("base-1.0", "top-3.0")
    assert zipfile.Path(base, "base/__init__.py").read_text() == "released"


def test_the_higher_of_two_bounds_wins(repository):
    write(repository, "middle", "1.0", "base>=2.0")
    write(repository, "top", "1.0", "base>=1.0", "middle>=1.0")
    assert lowest_commits(repository, "top") == {"top": None, "middle": None, "base": None}


@pytest.mark.parametrize(("need", "message"), [("base>=0.9", "neither the working tree"), ("base", "no lowest")])
def test_a_bound_that_cannot_be_tested_is_an_error(repository, need, message):
    write(repository, "top", "1.0", need)
    with pytest.raises(LookupError, match=message):
        lowest_commits(repository, "top")


def test_the_census_needs_none_of_our_packages():
    assert list(lowest_commits(ROOT, "hp-census")) == ["hp-census"]

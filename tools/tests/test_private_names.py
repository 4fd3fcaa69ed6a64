import pytest

from tools.private_names import violations


def lint(root, code, file="src/hp_top/_user.py"):
    files = {
        "hp-base/src/hp_base/__init__.py": 'from hp_base._core import run\n__all__ = ["run"]',
        "hp-base/src/hp_base/seam.py": '__all__ = ["offered"]\noffered = incidental = 1',
        "hp-top/src/hp_top/__init__.py": "from hp_top._user import _own",
        f"hp-top/{file}": code,
    }
    for name, text in files.items():
        (root / "packages" / name).parent.mkdir(parents=True, exist_ok=True)
        (root / "packages" / name).write_text(text)
    return violations(root)


@pytest.mark.parametrize("file", ["src/hp_top/_user.py", "tests/test_top.py"])
@pytest.mark.parametrize(
    "code",
    [
        "import hp_base._core",
        "from hp_base._core import run",
        "def late():\n    from hp_base import _core",
        "from hp_base.seam import incidental",
        "import hp_base as base\nbase._core.run()",
        "from hp_base import run\nrun._cache",
        'sys.modules.get("hp_base._core")',
        'import_module(f"hp_base._ops.{name}")',
        'getattr(hp_base, "_core")',
    ],
)
def test_a_planted_private_name_fails(tmp_path, code, file):
    found = lint(tmp_path, code, file)
    assert found
    assert all(line.startswith(f"packages/hp-top/{file}:") and line.endswith("private to hp_base") for line in found)


def test_public_names_pass(tmp_path):
    code = "import hp_base.seam\nfrom hp_base import run, seam\n"
    code += 'seam.offered.real, run().shape, hp_base.__file__, "see hp_base.run"'
    assert lint(tmp_path, code) == []

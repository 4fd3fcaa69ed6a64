"""The manual's examples run, its links lead somewhere, and its tables agree with the code."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import hp_ops  # noqa: F401
from hp_ops._core.operator import OPERATORS
from tools.release import PINNED_SETS

ROOT = Path(__file__).parents[1]
PAGES = sorted([ROOT / "README.md", *ROOT.glob("docs/**/*.md"), *ROOT.glob("packages/*/*.md")])


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def table_rows(page):
    lines = (ROOT / "docs" / page).read_text().splitlines()
    return [[cell.strip(" `") for cell in line.strip("|").split("|")] for line in lines if line.startswith("|")]


def page_id(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=page_id)
def test_the_python_examples_run(page, tmp_path, monkeypatch):
    """In order and in one namespace, beside the page's first YAML example, saved as train.yaml."""
    monkeypatch.chdir(tmp_path)
    if plan := re.search(r"^```yaml\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL):
        Path("train.yaml").write_text(plan[1])
    code = "\n".join(examples(page))
    if "hp_omni_compat" in code or "register" in code:  # these change the process for good
        subprocess.run([sys.executable, "-c", code], check=True)
    else:
        exec(compile(code, str(page), "exec"), {"__name__": "__main__"})


@pytest.mark.parametrize("page", PAGES, ids=page_id)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(
        r"\]\((?!https?:)([\w./-]*)(?:#([\w-]+))?\)", re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    ):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []


def test_the_table_of_back_ends():
    rows = table_rows("backends.md")
    start = next(index for index, row in enumerate(rows) if row[0] == "Operator")
    backends = rows[start][1:]
    listed = {name: [mark != "-" for mark in marks] for name, *marks in rows[start + 2 :]}
    assert listed == {name: list(map(operator.has_backend, backends)) for name, operator in OPERATORS.items()}


def test_the_table_of_cann_releases():
    listed = [row for row in table_rows("install.md") if row[-1].endswith(".txt")]
    assert listed == [
        [pins.cann, pins.torch, pins.torch_npu, pins.triton_ascend or "none", f"{name}.txt"]
        for name, pins in PINNED_SETS.items()
    ]
    (numpy,) = {pins.numpy for pins in PINNED_SETS.values()}
    assert f"Every set has numpy {numpy}." in (ROOT / "docs/install.md").read_text()

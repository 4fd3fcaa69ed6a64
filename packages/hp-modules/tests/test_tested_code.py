"""Fingerprints of source, and the one file that records those that have been tested."""

import ast
import re
from pathlib import Path

import pytest

import hp_modules
from hp_modules._recognition.fingerprint import fingerprint

SOURCE = """
def forward(self, hidden, scale=1.0, **kwargs):
    query = self.proj(hidden)
    key = [part * scale for part in query.chunk(2)]
    sizes = [len(part) for part in key]
    if scale > 1:
        query = query + 1
        raise ValueError(f"{scale:>{sizes}} is not {query!r}")
    return attend(query, key, lambda row: row[..., :-1] + query, **kwargs)
"""


def digest(source):
    return fingerprint(ast.parse(source).body)


def edited(old, new):
    assert old in SOURCE
    return digest(SOURCE.replace(old, new))


def test_every_release_of_python_gives_this_digest():
    assert digest(SOURCE) == "aeec9a8bc064ae9c"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("query", "q"),
        ("len(part) for part", "len(piece) for piece"),
        ("forward", "call"),
        ("self.proj(hidden)", "(self.proj(\n        hidden,  # A comment.\n    ))"),
        ("**kwargs):\n", '**kwargs: Any) -> Tensor:\n    """A docstring."""\n    sizes: list\n'),
        ("    key =", "    key: list[Tensor] ="),
    ],
)
def test_names_of_locals_layout_and_annotations_do_not_count(old, new):
    assert edited(old, new) == digest(SOURCE)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("attend(query, key", "attend(key, query"),
        ("attend", "other"),
        ("hidden", "states"),
        (".proj", ".other"),
        ("scale=1.0", "scale=1"),
        ("> 1", ">= 1"),
        ("        raise", "    else:\n        raise"),
        ("        raise", "    raise"),
        (":-1]", "-1:]"),
        ("for part in key", "for part in part"),
    ],
)
def test_any_change_of_meaning_does(old, new):
    assert edited(old, new) != digest(SOURCE)


def test_no_fingerprint_stands_in_the_source():
    files = Path(hp_modules.__file__).parent.rglob("*.py")
    assert not [path.name for path in files if re.search(r'"[0-9a-f]{16}"', path.read_text(encoding="utf-8"))]

"""Code whose work a fused forward does in its own way is accepted only in the versions that we have tested.

`tested_code.json` has, for each part of a model, the fingerprints of those versions and the releases of Transformers
that each passed on. `python -m tools.record_release` writes it.
"""

import functools
import json
from collections.abc import Collection
from pathlib import Path
from types import CodeType
from typing import Any

from hp_modules._core.dependencies import depend_on_code
from hp_modules._core.errors import LeftAlone
from hp_modules._core.function_copy import used_globals
from hp_modules._recognition.fingerprint import fingerprint
from hp_modules._recognition.source import syntax_of, undecorated

TESTED_CODE = Path(__file__).with_name("tested_code.json")


def require_tested(part: str, *functions: Any, helpers: Collection[str] = ()) -> None:
    """Decline the functions unless they are a tested version of `part`, whose name begins with its factory's.

    `helpers` names the globals whose work we do too, however deep the functions call them.
    """
    found = list(functions)
    for function in found:  # The list grows, so that the helpers' own helpers are found too.
        depend_on_code(function)
        found += [each for name, each in used_globals(function).items() if name in helpers and each not in found]
    inner = tuple(map(undecorated, found))
    if not is_recorded(part, _fingerprint(inner, tuple(function.__code__ for function in inner))):
        beside = ", with its helpers," if len(inner) > 1 else ""
        raise LeftAlone(f"{inner[0].__qualname__}{beside} is not a version of that code that we have tested")


def is_tested(part: str, *functions: Any, helpers: Collection[str] = ()) -> bool:
    try:
        require_tested(part, *functions, helpers=helpers)
    except LeftAlone:
        return False
    return True


def is_recorded(part: str, digest: str) -> bool:
    return digest in _tested_code().get(part, ())


@functools.cache
def _tested_code() -> dict[str, dict[str, list[str]]]:
    parts: dict[str, dict[str, list[str]]] = json.loads(TESTED_CODE.read_text(encoding="utf-8"))
    return parts


@functools.lru_cache(maxsize=64)
def _fingerprint(functions: tuple[object, ...], codes: tuple[CodeType, ...]) -> str:
    """`codes` is a cache key, because a patch may give a function other code."""
    return fingerprint([syntax_of(function) for function in functions])

"""Code whose work a fused forward does in its own way is accepted only in the versions that we have tested."""

from collections.abc import Collection, Mapping

from hp_modules._core.errors import LeftAlone
from hp_modules._core.function_copy import used_globals
from hp_modules._recognition.source import fingerprint, undecorated


def require_tested(function: object, versions: Collection[str], helpers: Mapping[str, str] | None = None) -> str:
    """The function's fingerprint, which must be one of `versions`.

    `helpers` has, by name, the fingerprints of the globals whose work we do too, however deep the function calls them.
    """
    version, inner = fingerprint(function), undecorated(function)
    if version not in versions:
        raise LeftAlone(f"{inner.__qualname__} is not a version of that code that we have tested")
    for name, helper in used_globals(inner).items():
        if helpers and name in helpers:
            require_tested(helper, [helpers[name]], helpers)
    return version

"""What a Hydra config means beyond its YAML: references to other keys, and the choices in its `defaults`."""

import re
from collections.abc import Mapping
from typing import Any

from hp_census._inputs import parsing

_REFERENCE = re.compile(r"\$\{(oc\.select:)?\s*([\w.]+)\s*(?:,(.*))?\}")
_MOST_STEPS = 16  # References may go round in a circle.


def resolved(document: Mapping[str, Any]) -> dict[str, Any]:
    """A copy in which a value that is one reference has what it refers to. Any other text stays as it is."""

    def resolve(value: Any, steps: int = 0) -> Any:
        if isinstance(value, Mapping):
            return {key: resolve(item, steps) for key, item in value.items()}
        match = _REFERENCE.fullmatch(value.strip()) if type(value) is str and steps < _MOST_STEPS else None
        if match is None:
            return None if value == "???" else value
        target: Any = document
        for part in match[2].split("."):
            target = target.get(part) if isinstance(target, Mapping) else None
        if target is None and match[1]:
            default = (match[3] or "null").strip()
            number = parsing.literal(default)
            return None if default == "null" else resolve(default if number is None else number, steps + 1)
        return value if target is None or isinstance(target, Mapping) else resolve(target, steps + 1)

    return {key: resolve(value) for key, value in document.items()}


def chosen_configs(defaults: object) -> list[str]:
    """The names of the configs that a `defaults` list builds on, without their groups, folders and endings."""
    entries = defaults if isinstance(defaults, list) else [defaults] if defaults else []
    names = (name for each in entries for name in (each.values() if isinstance(each, Mapping) else [each]))
    return [str(name).partition("@")[0].rpartition("/")[2].removesuffix(".yaml") for name in names if name != "_self_"]

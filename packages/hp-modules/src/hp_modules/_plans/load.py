"""Plans: the module replacements in a HyperParallel train.yaml, in either of its forms."""

import difflib
import os
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from hp_modules._core.factory import PROTOCOL, Factory, is_builtin, signature_of
from hp_modules._plans.targets import ImportNotAllowed, options_for, resolve_target
from hp_modules._plans.yaml_file import read_yaml
from hp_ops.backends import check_backend_text

_SHARDING_KEYS = (
    *("local_compute_fn", "inner_target", "inner_wrapper", "inner_out_src", "region_dispatch", "params"),
    *("in_src", "in_dst", "out_src", "out_dst", "tp_divide_attrs", "low_precision_dtype_scheme"),
)
_COMMON_KEYS = ("match", "when", *_SHARDING_KEYS)
_TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


@dataclass(frozen=True)
class Rule:
    origin: str  # the file and entry, for error messages
    patterns: tuple[str, ...]
    source_type: str | None
    exact_type: bool
    factory: Factory
    options: Mapping[str, Any]


@dataclass(frozen=True)
class Plan:
    rules: tuple[Rule, ...]
    notes: tuple[str, ...] = ()  # the entries that make no rule, and why


def load_plan(source: str | os.PathLike[str] | Mapping[str, Any], *, allow_imports: Collection[str] = ()) -> Plan:
    """Read the `plan_overrides` of a YAML file, or of a mapping that holds the same.

    A target outside hp_modules and Transformers is imported only if `allow_imports` names its module or a package
    above it. HyperParallel's own targets map to our factories. Raises ValueError for anything wrong in the plan.
    """
    if not isinstance(source, (str, os.PathLike, Mapping)):
        raise TypeError(f"source must be a path or a mapping, not {type(source).__name__}")
    document, name = (source, "the plan") if isinstance(source, Mapping) else (read_yaml(source), os.fspath(source))
    if not isinstance(document, Mapping):
        raise ValueError(f"{name} must be a mapping with the key plan_overrides, but it is {_kind(document)}")
    if "plan_overrides" not in document:
        misspelt = difflib.get_close_matches("plan_overrides", [str(key).lower() for key in document], 1, 0.8)
        if misspelt:
            raise ValueError(f"{name} has a key like {misspelt[0]!r}: spell it plan_overrides, in lower case")
        return Plan((), (f"{name} has no plan_overrides",))
    entries = [] if document["plan_overrides"] is None else document["plan_overrides"]
    if not isinstance(entries, list):
        raise ValueError(f"{name}: plan_overrides must be a list of entries, but it is {_kind(entries)}")
    allowed = [allow_imports] if isinstance(allow_imports, str) else allow_imports
    rules, notes = [], []
    for index, entry in enumerate(entries):
        origin = f"{name}, plan_overrides[{index}]"
        try:
            parsed = _parse_entry(entry, origin, allowed)
        except ImportNotAllowed as error:
            raise ImportNotAllowed(f"{origin}: {error}", error.module) from error
        except ValueError as error:
            raise ValueError(f"{origin}: {error}") from error
        if isinstance(parsed, Rule):
            rules.append(parsed)
        else:
            notes.append(f"plan_overrides[{index}] is not applied: {parsed}")
    return Plan(tuple(rules), tuple(notes))


def _parse_entry(entry: object, origin: str, allowed: Collection[str]) -> Rule | str:
    """The entry's rule, or why it has none."""
    if "\N{REPLACEMENT CHARACTER}" in str(entry):  # The reader lets such bytes pass in the rest of a file.
        raise ValueError("it has text in an unknown encoding: save the file as UTF-8")
    if isinstance(entry, Mapping) and "replace" in entry:
        entry = _mapping("an entry with replace", entry, (*_COMMON_KEYS, "replace"))
        action = _mapping("replace", entry["replace"], ("kind", "source_type", "exact_type", "implementation"))
        type_key, target_key = "source_type", "implementation"
    else:
        entry = action = _mapping("an entry", entry, (*_COMMON_KEYS, "module_type", "exact_type", "replace_module"))
        type_key, target_key = "module_type", "replace_module"
    patterns = _patterns(entry.get("match"))
    kind = str(action.get("kind", "module")).strip().lower()
    if kind not in ("module", "method"):
        raise ValueError(f"kind must be module or method, not {action['kind']!r}")
    if kind == "method":
        return "it replaces a method"
    if action is entry and "replace_module" not in entry:
        if "module_type" in entry or not any(key in entry for key in _SHARDING_KEYS):
            raise ValueError("it needs replace_module or replace")
        return "it is about sharding"
    if entry.get("when") is not None:
        if str(entry["when"]).strip().lower() != "low_precision":
            raise ValueError(f"a module replacement takes only `when: low_precision`, not {entry['when']!r}")
        return "it is for low-precision training"
    source_type = action.get(type_key)
    exact_type = _boolean("exact_type", action.get("exact_type") or False)
    if source_type is not None or exact_type:
        source_type = _dotted(type_key, source_type)
    factory, options = _target(target_key, action.get(target_key), allowed)
    return Rule(origin, patterns, source_type, exact_type, factory, options)


def _target(key: str, target: object, allowed: Collection[str]) -> tuple[Factory, dict[str, Any]]:
    options = dict(target) if isinstance(target, Mapping) else {}
    name = _dotted(f"{key}._target_", options.pop("_target_", None)) if options else _dotted(key, target)
    factory = resolve_target(name, allowed)
    options = options_for(factory, name, options)
    parameters = {name: value for name, value in signature_of(factory).parameters.items() if name not in PROTOCOL}
    _mapping(factory.__name__, options, parameters)
    for option, parameter in parameters.items():
        if option in options:
            options[option] = _convert_option(option, options[option], parameter.default)
        elif parameter.default is parameter.empty and parameter.kind is not parameter.VAR_POSITIONAL:
            raise ValueError(f"{factory.__name__} needs the option {option}")
    if is_builtin(factory) and options.get("backend") is not None:
        options["backend"] = str(options["backend"]).strip().lower()
        check_backend_text(options["backend"])
    return factory, options


def _convert_option(option: str, value: object, default: object) -> object:
    """Convert a text value to the type of the option's default, since YAML reads `1e-6` and quoted numbers as text."""
    if not isinstance(value, str) or not isinstance(default, (int, float)):
        return value
    if isinstance(default, bool):
        return _boolean(option, value)
    try:
        return type(default)(value)
    except ValueError:
        raise ValueError(f"{option} must be a number like {default}, not {value!r}") from None


def _mapping(what: str, value: object, keys: Iterable[str]) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise ValueError(f"{what} must be a mapping, but it is {_kind(value)}")
    known = list(keys)
    for key in value:
        if key not in known:
            close = difflib.get_close_matches(str(key).lower(), known, 1)
            advice = f"did you mean {close[0]}?" if close else f"it takes {', '.join(known) or 'none'}"
            raise ValueError(f"{what} takes no key {key!r}; {advice}")
    return value


def _patterns(match: object) -> tuple[str, ...]:
    patterns: list[Any] = match if isinstance(match, list) else [match]
    if not patterns or not all(isinstance(pattern, str) for pattern in patterns):
        raise ValueError("match must be a pattern in quotes, or a list of them")
    return tuple(pattern.strip() for pattern in patterns)


def _dotted(key: str, value: object) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{key} must be a dotted name, but it is {_kind(value)}")
    if not re.fullmatch(r"[\w<>-]+(\.[\w<>-]+)+", value.strip()):
        raise ValueError(f"{key} must be a dotted name such as package.module.Name, not {value!r}")
    return value.strip()


def _boolean(key: str, value: object) -> bool:
    truth = _TRUTH.get(str(value).strip().lower())
    if truth is None:
        raise ValueError(f"{key} must be true or false, not {value!r}")
    return truth


def _kind(value: object) -> str:
    return "missing or empty" if value is None else f"a {type(value).__name__}"

"""Reads what a train.yaml's `plan_overrides` say about parallelism. hp-modules reads their module replacements."""

import difflib
import importlib.util
import re
from collections.abc import Mapping
from typing import Any

from hp_census._inputs.job import STOCK, Plan, read_setting
from hp_census._inputs.job_file import JobFile

_DELTA_NET = r"gdn|delta"
# HyperParallel's context-parallel wrappers, by words in their names. The first row that matches counts.
_CP_SCHEMES = (
    (_DELTA_NET, None),  # A delta net is priced alike under each of its schemes.
    (r"dsa|ring|flex|mla", "unknown"),
    (r"ulysses|hybrid", "ulysses"),
    (r"^sdpa_|load_balance|colossal|all_?gather|flash_attention_cp", "gather"),
)
# A pattern with one of these names shows that the job builds a multimodal model's whole class.
_IN_A_MULTIMODAL_CLASS = re.compile(r"\b(language_model|visual|vision_tower|vision_model)\b")
# These modules split the sequence themselves, by Ulysses unless `ulysses_degree` says otherwise.
_SPLITS_ITSELF = re.compile(r"(Gated)?GroupedQueryAttention")
_ALL_TO_ALL_EXPERTS = re.compile(r"(?!.*(deepep|moonep|mega|chunk)).*_ep_compute_fn")


def read_plan(file: JobFile, document: Mapping[str, Any]) -> set[str]:
    """Returns the conditions, such as "cp", for which the plan has entries that the census prices."""
    # Anything but an empty plan goes to hp-modules to be judged, a misspelt key included.
    similar_keys = difflib.get_close_matches("plan_overrides", [str(key).lower() for key in document], 1, 0.8)
    file.ignore(*similar_keys)
    entries = document.get("plan_overrides", similar_keys)
    file.settings["plan"] = STOCK if entries in (None, []) else Plan(file.path.name, file.path, is_part_of_job=True)
    file.settings["cp_scheme"] = "gather"  # Where the file names no scheme, the one that needs more is priced.
    if not isinstance(entries, list) or not all(isinstance(entry, Mapping) for entry in entries):
        return set()
    if not any(map(replacement_of, entries)) and importlib.util.find_spec("hp_modules") is None:
        file.settings["plan"] = STOCK
    priced: dict[str, bool] = {}
    for index, entry in enumerate(entries):
        if _IN_A_MULTIMODAL_CLASS.search(str(entry.get("match"))):
            file.settings["vision"] = True
        when = str(entry.get("when")).strip().lower()
        if when == "low_precision":  # `training.low_precision` is listed as unpriced if it is on.
            continue
        if (replacement := replacement_of(entry)) is not None:
            _read_replacement(file, replacement, priced)
        else:
            target = _target(entry.get("inner_wrapper") or entry.get("local_compute_fn") or _implementation(entry))
            is_priced = _read_sharding(file, when, target)
            priced[when] = is_priced and priced.get(when, True)
            if not is_priced and _is_active(file, when):
                what = target.get("_target_") or f"the sharding of {entry.get('match')}"
                file.unpriced.append(f"plan_overrides[{index}]: {what}")
    return {when for when, is_priced in priced.items() if is_priced}


def replacement_of(entry: Mapping[str, Any]) -> dict[str, Any] | None:
    """The `_target_` and options of an entry that replaces a module. None for any other entry."""
    action = entry.get("replace")
    if isinstance(action, Mapping) and str(action.get("kind", "module")).strip().lower() == "module":
        return _target(action.get("implementation"))
    return _target(entry["replace_module"]) if "replace_module" in entry else None


def _implementation(entry: Mapping[str, Any]) -> Any:
    return entry["replace"].get("implementation") if isinstance(entry.get("replace"), Mapping) else None


def _target(value: Any) -> dict[str, Any]:
    return dict(value) if isinstance(value, Mapping) else {"_target_": value}


def _is_active(file: JobFile, when: str) -> bool:
    if when not in ("cp", "ep", "sequence_parallel"):
        return True
    default = False if when == "sequence_parallel" else 1
    return bool(file.overridden.get(when, file.settings.get(when, default)) != default)


def _read_replacement(file: JobFile, target: Mapping[str, Any], priced: dict[str, bool]) -> None:
    """Take over the scheme of an attention module that brings its own context parallelism."""
    name = str(target.get("_target_")).strip().rpartition(".")[2]
    if _SPLITS_ITSELF.fullmatch(name):
        priced.setdefault("cp", True)
    elif "ulysses_degree" not in target or re.search(_DELTA_NET, name.lower()):
        return
    if str(target.get("ulysses_degree")) != "1":
        _use_ulysses(file, target)


def _read_sharding(file: JobFile, when: str, target: Mapping[str, Any]) -> bool:
    """Take over what an entry for context or expert parallelism says. Returns whether the census prices the entry."""
    name = str(target.get("_target_")).strip().rpartition(".")[2].lower()
    if when == "ep":
        return bool(_ALL_TO_ALL_EXPERTS.fullmatch(name)) and not any("dispatch" in str(key) for key in target)
    scheme = next((scheme for words, scheme in _CP_SCHEMES if re.search(words, name)), "unknown")
    if when == "cp" and scheme == "ulysses":
        _use_ulysses(file, target)
    return when == "cp" and scheme != "unknown"


def _use_ulysses(file: JobFile, target: Mapping[str, Any]) -> None:
    file.settings["cp_scheme"] = "ulysses"
    if target.get("ulysses_degree") is not None and "cp" not in file.overridden:
        origin = f"{file.path}: ulysses_degree"
        file.settings["ulysses_degree"] = read_setting("ulysses_degree", target["ulysses_degree"], origin)

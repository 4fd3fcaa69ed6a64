"""Turns a command's arguments into the keys and values of a job's YAML."""

import contextlib
import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from hp_census._inputs.files import parse_yaml
from hp_census._inputs.scripts.script import Argument, Span
from hp_census._inputs.scripts.words import Word, joined

_FLAG = re.compile(r"--?([A-Za-z_][\w.-]*)(=|$)")
_OVERRIDE = re.compile(r"(?:--|\+{0,2})([A-Za-z_][\w.@/-]*)(=)")

_MISTYPED_FLAG = re.compile(r"[-\u2010-\u2015\u2212\uff0d]{1,3}[A-Za-z_][\w.-]*(=.*)?")  # As word processors leave one.
_EXPANSION = re.compile(r"(?s)\$(\w+|@|\{[^}]*\}|\(.*\))|`.*`")


class Arguments(NamedTuple):
    values: dict[str, Any]  # By dotted key. Of a key that is given twice, the last counts.
    places: dict[str, Argument]
    others: list[Word]  # The words that belong to no key.


def leading_options(words: Sequence[Word], text: str, switches: Collection[str]) -> tuple[Arguments, list[Word]]:
    """A launcher's options, each with one value unless it is a switch, and the words from its program on."""
    found, at = Arguments({}, {}, []), 0
    while at < len(words):
        flag = _FLAG.match(words[at].text)
        if flag is not None:
            size = 1 if flag[2] or _name(flag) in switches else 2
            _add(found, flag, words[at : at + size], text)
            at += size
        elif words[at].text == "--":
            at += 1
        elif words[at].cause and not words[at].text.endswith(".py") and "/" not in words[at].text:
            found.others.append(words[at])
            at += 1
        else:
            break
    return found, list(words[at:])


def flags(words: Sequence[Word], text: str) -> Arguments:
    """As Transformers' `HfArgumentParser` reads them: `--key VALUE...`, `--key=VALUE`, `--key` and `--no_key`."""
    found, groups = Arguments({}, {}, []), []
    is_open = False
    for word in words:
        if word.text.startswith("--") and (flag := _FLAG.match(word.text)):
            groups.append((flag, [word]))
            is_open = not flag[2]
        elif _MISTYPED_FLAG.fullmatch(word.text):
            found.others.append(word)
            is_open = False
        # After a key's first value, a word that is wholly unknown may hold more keys.
        elif is_open and not (len(groups[-1][1]) > 1 and word.cause and _EXPANSION.fullmatch(word.text)):
            groups[-1][1].append(word)
        else:
            found.others.append(word)
    for flag, group in groups:
        _add(found, flag, group, text)
    return found


def overrides(words: Sequence[Word], text: str) -> Arguments:
    """As Hydra and OmegaConf read them: `a.b=VALUE`, where the value is YAML."""
    found = Arguments({}, {}, [])
    for word in words:
        if match := _OVERRIDE.match(word.text):
            _add(found, match, [word], text)
        else:
            found.others.append(word)
    return found


def _name(flag: re.Match[str]) -> str:
    return flag[1].replace("-", "_")


def _add(found: Arguments, flag: re.Match[str], words: Sequence[Word], text: str) -> None:
    key, first, last = _name(flag), words[0].span, words[-1].span
    items = [Word(words[0].text[flag.end() :], words[0].cause)] if flag[2] else words[1:]
    is_whole = (
        first is not None and last is not None and re.fullmatch(r"[^\n]*(\\\s*\n[^\n]*)*", text[first.start : last.end])
    )
    whole = Span(first.start, last.end) if first and last and (is_whole or len(words) == 1) else None
    value: Any
    if not items:
        key, value, place = key.removeprefix("no_"), not key.startswith("no_"), None
    elif flag[2]:
        value = _typed(items[0])
        is_plain = whole is not None and text.startswith(flag[0], whole.start)
        place = Span(whole.start + flag.end(), whole.end) if whole and is_plain else None
    else:
        value = _typed(items[0]) if len(items) == 1 else [_typed(item) for item in items]
        value = joined(items, " ").value if joined(items).cause else value
        place = Span(items[0].span.start, whole.end) if whole and items[0].span else None
    found.values.pop(key, None)
    found.values[key], found.places[key] = value, Argument(whole, place)


def _typed(word: Word) -> Any:
    """A number, a truth value, a list or a mapping is read as YAML reads it. Anything else stays text."""
    is_typed = re.fullmatch(
        r"(?s)-?(0|[1-9]\d{0,17})(\.\d*)?|\.\d+|(?i:true|false)|null|\[.*\]|\{.*\}|'.*'|\".*\"", word.text
    )
    if is_typed and word.cause is None:
        with contextlib.suppress(ValueError):
            return parse_yaml(word.text)
    return word.value

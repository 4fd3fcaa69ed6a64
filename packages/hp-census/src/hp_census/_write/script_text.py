"""Changes the training command in the text of a shell script, and leaves every other character as it is."""

import json
import re
from collections.abc import Mapping
from typing import Any

from hp_census._inputs.environment import count_devices, is_device_list
from hp_census._inputs.scripts.script import Argument, Script, Span
from hp_census._write.edits import REMOVED, Appended, line_end, spliced
from hp_census._write.launch import (
    FUSING,
    MASTER_ADDR,
    MASTER_PORT,
    Nodes,
    Verbatim,
    as_options,
    holds_on_every_node,
    joined,
    quoted,
)

_LAUNCHERS = ("torchrun", "accelerate", "deepspeed")
_OF_HP_FUSE = (*FUSING, "allow_import", "skip")
# The modules of the trainers' own commands do start the ranks.
_BY_PYTHON = re.compile(r"(hp-fuse\s+)?\S*python[\d.]*(\s+-u)?(?=\s)(?!.*(cli[./]main|(llamafactory|trl)\.cli)\b)")
_DEVICES = re.compile(r"""['"]?(\$\{\w+:?-)?(?P<listed>[\d, -]+)\}?['"]?""")  # Such as 0,1 or "${CARDS:-0,1}".
_ENVIRONMENT = "ENV."


def launcher_of(script: Script) -> str | None:
    """The program that starts the ranks, unless the trainer's own command does."""
    return next((name for name in _LAUNCHERS if name in script.launcher_arguments), None)


class ScriptEditor:
    """Collects changes to the script as it was read. Its methods raise ValueError for one that cannot be made."""

    def __init__(self, script: Script) -> None:
        self._script, self._changes = script, list[tuple[int, int, str]]()
        self._assignments: list[str] = []
        self._launchers: list[str] = []
        self.launcher = launcher_of(script)
        # An array's item stands where the array is set, before the command.
        self._start = max(script.command.start, script.program.start if script.program else 0)

    def text(self) -> str:
        """What is new goes after wrappers, since `exec` and `time` are no programs and `sudo` drops variables."""
        env = ["env"] if self._assignments and self._start > self._script.command.start else []
        before = "".join(f"{each} " for each in (*env, *self._assignments, *self._launchers))
        return spliced(self._script.text, [(self._start, self._start, before), *self._changes])

    def set_key(self, key: str, value: Any) -> None:
        """A key under `ENV` is a variable of the command's environment."""
        if isinstance(value, Appended):
            raise ValueError(f"a command line cannot add to {key}")
        if key.startswith(_ENVIRONMENT):
            self._set_variable(key.removeprefix(_ENVIRONMENT), value)
            return
        script, place = self._script, self._script.arguments.get(key)
        is_in_place = place is not None and place.whole is not None
        if value is REMOVED and is_in_place:
            self._remove(place)
        elif value is REMOVED:
            if script.key_format.startswith("{key}") and key in script.document:
                self._append(self._argument(key, None))
        elif not self._replace(place, self._value(value), self._argument(key, value)):
            self._append(self._argument(key, value))

    def set_ranks(self, nodes: Nodes) -> None:
        """For a script whose own launcher starts them."""
        assert self.launcher is not None
        by_launcher: dict[str, Mapping[str, object]] = {
            "torchrun": {"nnodes": 1, **nodes.for_torchrun()},
            "accelerate": {"num_machines": 1, **nodes.for_accelerate()},
            "deepspeed": {"num_gpus": nodes.ranks_each, "num_nodes": nodes.number},
        }
        places = self._script.launcher_arguments
        for name, value in by_launcher[self.launcher].items():
            is_usual = name not in places and name in ("nnodes", "num_machines", "num_nodes") and value == 1
            if isinstance(value, Verbatim) and name in places:
                self._unfix(name, places[name], value)
            elif not is_usual and not (isinstance(value, Verbatim) and "rdzv_endpoint" in places):
                self.set_option(self.launcher, name, value)
        if nodes.number > 1 and "standalone" in places:
            self._remove(places["standalone"])
        if nodes.number > 1 and "rdzv_endpoint" in places:
            self._unfix("rdzv_endpoint", places["rdzv_endpoint"], Verbatim(f"{MASTER_ADDR}:{MASTER_PORT}"))

    def start_by_torchrun(self, nodes: Nodes) -> bool:
        """Returns whether the script runs a trainer's file by Python, which starts no ranks whatever it is told."""
        found = _BY_PYTHON.match(self._script.text, self._start)
        if found is not None:
            words = ["-m", "torch.distributed.run", *as_options(nodes.for_torchrun())]
            self._changes.append((found.end(), found.end(), f" {joined(words)}"))
        return found is not None

    def show_devices(self, number: int) -> None:
        """Make each list of visible devices that the script has as long as its ranks need."""
        for name, place in self._script.variables.items():
            if is_device_list(name) and place.value is not None:
                found = _DEVICES.fullmatch(self._script.text, *place.value)
                if found and count_devices(found["listed"]) != number:
                    self._changes.append((*found.span("listed"), devices_for(number, found["listed"])))

    def set_fusing(self, options: Mapping[str, object] | None) -> None:
        places = self._script.launcher_arguments
        if "hp-fuse" not in places:
            self._launchers += [] if options is None else [joined(["hp-fuse", *as_options(dict(options))])]
            return
        if options is None:
            spans = [places[name].whole for name in ("hp-fuse", *_OF_HP_FUSE) if name in places]
            ends = [span.end for span in spans if span is not None]
            whole = spans[0] and len(ends) == len(spans) and Span(spans[0].start, max(ends))
            self._remove(Argument(whole or None, None))
            return
        for name in FUSING:
            if (flag := name.replace("_", "-")) in options:
                self.set_option("hp-fuse", flag, options[flag])
            elif name in places:
                self._remove(places[name])

    def set_program(self, pattern: str, words: list[object]) -> None:
        found = re.compile(pattern).search(self._script.text, *self._script.command)
        if found is None or self.launcher is not None:
            raise ValueError("its launcher cannot be replaced")
        self._changes.append((found.start(), found.end(), joined(words)))

    def set_option(self, launcher: str, name: str, value: object) -> None:
        places, whole = self._script.launcher_arguments, joined([f"--{name}", value])
        place = places.get(name.replace("-", "_"))
        if self._replace(place, quoted(value), whole):
            return
        word = places[launcher].whole
        if place is not None or word is None:
            raise ValueError(f"{launcher}'s --{name} is part of a variable")
        subcommand = re.compile(r"[\s\\]+launch\b").match(self._script.text, word.end)
        end = subcommand.end() if subcommand else word.end
        self._changes.append((end, end, f" {whole}"))

    def _set_variable(self, name: str, value: Any) -> None:
        place = self._script.variables.get(name)
        if isinstance(value, Verbatim) and place is not None:
            self._unfix(name, place, value)
        elif not self._replace(place and place._replace(whole=None), quoted(value), ""):
            self._assignments.append(f"{name}={quoted(value)}")

    def _unfix(self, name: str, place: Argument, value: Verbatim) -> None:
        """Replace a value that suits only one node. One that the script works out for itself stays."""

        def text_at(place: Argument) -> str:
            return self._script.text[slice(*place.value)].strip("'\"") if place.value else "$"

        if variable := re.fullmatch(r"\$\{?(\w+)\}?", text_at(place)):
            place = self._script.variables.get(variable[1], place)
        if not re.search("[$`]", text_at(place)) and not holds_on_every_node(name, text_at(place)):
            self._replace(place, value, "")

    def _replace(self, place: Argument | None, value: str, whole: str) -> bool:
        """Returns whether the script has a place of its own for the value."""
        if place is not None and place.value is not None and value:
            old = self._script.text[place.value.start : place.value.end]
            quote = old[0] if re.fullmatch(r"(['\"]).*\1", old) and re.fullmatch(r"[\w.,/-]+", value) else ""
            self._changes.append((*place.value, f"{quote}{value}{quote}"))
        elif place is not None and place.whole is not None:
            self._changes.append((*place.whole, whole))
        else:
            return False
        return True

    def _remove(self, place: Argument | None) -> None:
        if place is None or place.whole is None:
            raise ValueError("an argument that has to go is part of a variable")
        text, (start, end) = self._script.text, place.whole
        if start <= self._script.command.start:
            end += len(text[end:]) - len(text[end:].lstrip(" \t"))
        else:
            start = len(re.sub(r"(?:[ \t]|\\[ \t]*\r?\n)*\Z", "", text[:start][-200:])) + max(start - 200, 0)
        done = max((stop for begin, stop, _ in self._changes if begin < start < stop), default=start)
        self._changes.append((done, end, ""))

    def _append(self, argument: str) -> None:
        """On a line of its own, if the command has several."""
        text, (start, end) = self._script.text, self._script.command
        indents = re.findall(r"\n([ \t]*)", text[start:end])
        gap = f" \\{line_end(text)}{indents[-1]}" if indents else " "
        self._changes.append((end, end, gap + argument))

    def _argument(self, key: str, value: Any) -> str:
        if self._script.trainer != "torchrun":
            return self._script.key_format.format(key=key, value=self._value(value))
        flag = key.replace("_", "-")  # Our example takes the census's own flags.
        return f"--{'' if value else 'no-'}{flag}" if isinstance(value, bool) else f"--{flag} {self._value(value)}"

    def _value(self, value: Any) -> str:
        if isinstance(value, bool) and self._script.trainer == "torchrun":
            return ""
        return as_words(value, spreads_lists="=" not in self._script.key_format)


def as_words(value: Any, *, spreads_lists: bool = True) -> str:
    """A key's value on a command line."""
    if isinstance(value, list) and spreads_lists:
        return joined(value)
    return quoted(value if isinstance(value, str) else json.dumps(value, separators=(",", ":")))


def devices_for(number: int, listed: str = "") -> str:
    """The first of the devices that are listed, if those are enough."""
    own = re.split(r"\s*,\s*", listed.strip())
    return ",".join(own[:number] if len(own) >= number and all(map(str.isdigit, own)) else map(str, range(number)))

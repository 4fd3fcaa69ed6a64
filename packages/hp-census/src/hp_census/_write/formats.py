"""A job's text, as YAML or JSON or as a shell script, and how changes are put into each."""

import abc
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hp_census._errors import CensusError
from hp_census._inputs import record
from hp_census._inputs.files import as_if_written, read_bytes, read_mapping
from hp_census._inputs.scripts.script import Script
from hp_census._write import llamafactory
from hp_census._write.edits import REMOVED, line_end
from hp_census._write.launch import Nodes, as_argument, as_options, fusing_options, joined
from hp_census._write.script_text import ScriptEditor, as_words, launcher_of
from hp_census._write.writer import Changes, Settings, Writer
from hp_census._write.yaml_text import dumped, edited

_OWN_LINES = re.compile(rf"(?<![^\r\n\ufeff])({record.PREFIX}--|{record.LAUNCH_PREFIX})[^\r\n]*(\r\n|\r|\n)?")
_OWN_FOLDER = re.compile(r"(dirname|realpath|readlink)\b.*\$\{?(0|BASH_SOURCE)|\$\{(0|BASH_SOURCE\S*)%")
_DOCUMENTS = (".yaml", ".yml", ".json")


class Text(abc.ABC):
    """The job as it was, or as the trainer's defaults make it."""

    def __init__(self, text: str, encoding: str, document: Mapping[str, Any]) -> None:
        self.document, self._text, self._encoding = document, text, encoding

    @abc.abstractmethod
    def with_changes(
        self, writer: Writer, changes: Changes, flags: dict[str, Any], fusing: Settings
    ) -> tuple[str, dict[str, Any]]:
        """The new text, and the flags that it has to record. `fusing` is given where it changes."""

    def encoded(self, text: str, flags: Mapping[str, Any], command: str | None) -> bytes:
        """With the record and the command as comments, in place of any earlier ones."""
        lines = []
        if flags and command:
            flags = {name: value for name, value in flags.items() if name not in record.LAUNCH}
            lines = [record.LAUNCH_PREFIX + command]
        if flags:
            lines.insert(0, record.PREFIX + record.as_line(flags))
        if not all(line.isprintable() for line in lines):
            raise CensusError("--write: a name or a value has a control character, which a comment cannot hold")
        text = _OWN_LINES.sub("", text)
        start = re.match(r"\ufeff?(#![^\r\n]*(\r\n|\r|\n))?", text)
        assert start is not None
        comments = "".join(line + line_end(text) for line in lines)
        return (start[0] + comments + text[start.end() :]).encode(self._encoding, "surrogateescape")


class DocumentText(Text):
    def __init__(self, text: str, encoding: str, document: Mapping[str, Any], *, is_json: bool) -> None:
        super().__init__(text, encoding, document)
        self._is_json = is_json

    def with_changes(
        self, writer: Writer, changes: Changes, flags: dict[str, Any], fusing: Settings
    ) -> tuple[str, dict[str, Any]]:
        nodes = changes.nodes
        holds_ranks = nodes is None or writer.set_ranks(changes, nodes)
        launch = {"world_size": not holds_ranks and nodes and nodes.ranks, "accelerate": changes.accelerate}
        flags = {name: value for name, value in launch.items() if value} | fusing_flags(fusing) | flags
        keys = dict(changes.keys)
        if changes.target.suffix.lower() == ".json":
            keys[f"{writer.variables_key}.{record.VARIABLE}"] = record.as_line(flags) or REMOVED
            flags = {}
        return edited(self._text, keys, is_json=self._is_json), flags


class ScriptText(Text):
    def __init__(self, script: Script) -> None:
        super().__init__(script.text, script.encoding, script.document)
        self.script = script

    def with_changes(
        self, writer: Writer, changes: Changes, flags: dict[str, Any], fusing: Settings
    ) -> tuple[str, dict[str, Any]]:
        editor, nodes = ScriptEditor(self.script), changes.nodes
        is_relaunched = changes.accelerate != self.script.accelerate
        if is_relaunched and changes.accelerate and editor.launcher == "accelerate":
            editor.set_option("accelerate", "config_file", changes.accelerate)
            if nodes is not None:
                editor.set_ranks(nodes)
        elif is_relaunched:
            if writer.name != "llamafactory" or changes.accelerate is None:
                raise ValueError("its launcher cannot be replaced")
            options = {"config_file": changes.accelerate, **(nodes.for_accelerate() if nodes else {})}
            words = ["accelerate", "launch", *as_options(options), "-m", llamafactory.MODULE]
            editor.set_program(llamafactory.PROGRAM, words)
        elif nodes is not None and editor.launcher is not None:
            editor.set_ranks(nodes)
        elif nodes is not None and not editor.start_by_torchrun(nodes) and not writer.set_ranks(changes, nodes):
            raise ValueError("it has no launcher to which to give the ranks")
        if nodes is not None:
            editor.show_devices(nodes.ranks_each)
        if fusing:
            editor.set_fusing(fusing_options(fusing))
        for key, value in changes.keys.items():
            editor.set_key(key, value)
        return editor.text(), flags


def fusing_flags(fusing: Settings) -> dict[str, Any]:
    """The census's flags for what `hp-fuse` is to do."""
    options = fusing_options(fusing)
    if options is None:
        return {}
    return {"plan": "fused"} | {name.replace("-", "_"): value for name, value in options.items()}


def own_text(path: Path, script: Script | None, writer: Writer, target: Path) -> Text:
    """The user's file."""
    ending = target.suffix.lower()
    if script is not None:
        if ending in _DOCUMENTS:
            raise CensusError(f"--write: {path} is a shell script, so give its copy a name such as {target.stem}.sh")
        if _OWN_FOLDER.search(script.text) and path.parent.resolve() != target.parent.resolve():
            raise CensusError(f"--write: {path} finds files from its own folder, so put its copy in that folder")
        return ScriptText(script)
    _check_ending(writer, target)
    is_json, content = path.suffix.lower() == ".json", read_bytes(path)
    if ending == ".json" and not is_json:
        raise CensusError(f"--write: {path} is YAML, so give its copy a name such as {target.stem}.yaml")
    encoding = json.detect_encoding(content).removesuffix("-sig")
    if encoding in ("utf-16", "utf-32"):  # With its byte order named, the text keeps the mark.
        encoding += "-le" if content.startswith(b"\xff") else "-be"
    return DocumentText(content.decode(encoding, "surrogateescape"), encoding, read_mapping(path), is_json=is_json)


def new_text(writer: Writer, changes: Changes, settings: Settings, blanks: Mapping[str, str]) -> Text:
    """A job with the keys in `changes.original`: a script, unless the target is named as one of the trainer's files."""
    target, keys = changes.target, changes.original
    remarks = "".join(f"# Fill in {key}: {what}\n" for key, what in blanks.items())
    if target.suffix.lower() == ".json" and ".json" in writer.endings:
        return DocumentText(f"{json.dumps(keys, indent=2)}\n", "utf-8", keys, is_json=True)
    wants_document = target.suffix.lower() in _DOCUMENTS and writer.endings
    if wants_document or (program := writer.program(changes, settings)) is None:
        _check_ending(writer, target)
        return DocumentText(f"{remarks}{dumped(dict(keys))}\n", "utf-8", keys, is_json=False)
    if target.suffix.lower() in (".json", ".py", ".toml"):
        raise CensusError(f"--write: this job is a shell script, so give it a name such as {target.stem}.sh")
    from hp_census._inputs.scripts.commands import read_script  # Only a script needs the shell's parser.

    lines = [joined(program), *(f"--{key} {as_words(value)}" for key, value in keys.items())]
    with as_if_written({target: ("#!/bin/sh\n" + remarks + " \\\n    ".join(lines) + "\n").encode()}):
        return ScriptText(read_script(target))


def script_launch(script: Script, target: Path, nodes: Nodes, has_new_ranks: bool) -> tuple[str, int, list[str]]:
    """The command, the number of nodes on which to run it, and what is left to the user."""
    wanted = f"{nodes.number} x {nodes.ranks_each} devices"
    if re.search(r"(?m)^#SBATCH\s", script.text):
        notes = [f"make the script's #SBATCH lines ask for {wanted}, and give each node its rank"]
        return joined(["sbatch", as_argument(target)]), 1, notes if has_new_ranks else []
    command = joined(["bash", as_argument(target)])
    if launcher_of(script) == "deepspeed" and nodes.number > 1:
        return command, 1, [f"DeepSpeed starts the other nodes itself, so its hostfile has to list {wanted}"]
    return command, nodes.number, []


def _check_ending(writer: Writer, target: Path) -> None:
    if target.suffix not in writer.endings:
        raise CensusError(f"--write: {writer.title} loads a job only if its name ends in {' or '.join(writer.endings)}")

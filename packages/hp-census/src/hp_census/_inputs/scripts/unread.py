"""Names what a script's author may count as part of the job, and the reading has not seen."""

import posixpath
import re
from collections.abc import Iterator, Sequence

from hp_census._inputs import parsing
from hp_census._inputs.scripts.shell import REDIRECTION, Command
from hp_census._inputs.scripts.words import Word, joined

_SETS_UP_TOOLS = r".*(set_?env\.(sh|bash)|activate|conda\.sh|bashrc|profile)"
_HOOKS_TOOLS = r"\b(conda|(micro)?mamba|pyenv)\b"
_ONLY_READ = ("cat", "head", "tail", "grep", "ls", "wc", "diff", "stat", "printf", "md5sum", "sha256sum", "git")
_WRITE_THE_LAST = ("cp", "ln", "rsync", "scp")


def around(before: Sequence[Command], after: Sequence[Command]) -> Iterator[str]:
    """Of the commands before and after the training command."""
    for each in before:
        name, *rest = (word.text for word in each.words)
        if name in ("source", ".") and rest and not re.fullmatch(_SETS_UP_TOOLS, rest[0]):
            yield f"what {parsing.shown(rest[0])} sets, which line {each.line} sources"
        elif name == "eval" and not re.search(_HOOKS_TOOLS, text := " ".join(rest)):
            yield f"what {parsing.shown(text)} sets, on line {each.line}"
    following = next((each for each in after if each.words[0] != REDIRECTION), None)
    if following and re.match(r"--\w|\+*\w[\w.]*\.\w+=", name := following.words[0].text):
        yield f"{parsing.shown(name)} on line {following.line}, which the line before does not continue to"


def stray_arguments(words: Sequence[Word]) -> Iterator[str]:
    """The known ones are named together, so that a value stays beside the flag which shows it to be a secret."""
    if known := [word for word in words if not word.cause]:
        yield f"the argument{'s' if known[1:] else ''} {parsing.shown(joined(known, ' ').text)}"
    for word in words:
        if word.cause:
            yield f"the argument {parsing.shown(word.text)}, which depends on {word.cause}"


def line_that_writes(name: str, folder: str, commands: Sequence[Command]) -> int | None:
    """The line of the last command that may change a file. `name` starts in `folder`."""
    wanted = posixpath.normpath(posixpath.join(folder, name))
    for each in reversed(commands):
        program, *rest = (word.text for word in each.words)
        targets = [] if program in _ONLY_READ else rest[-1:] if program in _WRITE_THE_LAST else rest
        if wanted in (posixpath.normpath(posixpath.join(each.folder, text.rpartition("=")[2])) for text in targets):
            return each.line
    return None

"""Finds the training command of a script, and writes down the job as the trainer's YAML would."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from hp_census._errors import CensusError
from hp_census._inputs import environment, parsing
from hp_census._inputs.files import read_mapping, with_keys
from hp_census._inputs.launch_files import find_file
from hp_census._inputs.layout import MOST_RANKS
from hp_census._inputs.scripts import arguments
from hp_census._inputs.scripts.arguments import Arguments
from hp_census._inputs.scripts.launchers import Launched, take_off_launchers
from hp_census._inputs.scripts.script import Script, Unknown, known, places_of
from hp_census._inputs.scripts.shell import Command, commands_of
from hp_census._inputs.scripts.source import Source
from hp_census._inputs.scripts.words import Word

_INSTEAD = "give its model, with the job's settings as flags (see --help)"
_JOB_FILE = (".yaml", ".yml", ".json")
_SETS_UP_TOOLS = r".*(set_?env\.(sh|bash)|activate|conda\.sh|bashrc|profile)"


class _Program(NamedTuple):
    trainer: str
    pattern: str  # Of the program, or of it and its subcommand. A Python file is spelled as a module.
    overrides: str | None = None  # How it takes a key after a job's file, if not as a flag.
    takes_flags: bool = True


_PROGRAMS = (
    _Program("ms-swift", r"swift (sft|pt|rlhf)|(?:.*\.)?swift\.cli\.(?:main )?(sft|pt|rlhf)"),
    _Program("megatron-swift", r"megatron (sft|pt|rlhf)|(?:.*\.)?swift\.cli\._megatron\.(sft|pt|rlhf)"),
    _Program(
        "llamafactory",
        r"(?:llamafactory[-.]cli|lmf) (train)|(?:.*\.)?src\.(train)|(?:.*\.)?llamafactory\.launcher",
        "{key}={value}",
    ),
    _Program("trl", r"(?:trl |(?:.*\.)?trl\.scripts\.)(sft|dpo|kto|grpo|rloo|reward|distillation)"),
    _Program("verl", r"(?:.*\.)?verl\.(?:\w+\.)*(main_\w+|\w*sft_trainer\w*)", "{key}={value}", takes_flags=False),
    _Program("torchrun", r".*fsdp2"),
)
# Its users write their own entry script, so it is known by the train.yaml that follows.
_HYPERPARALLEL = _Program("hyperparallel", "", "--{key}={value}", takes_flags=False)
_OTHER_TRAINERS = {
    "axolotl": r"\baxolotl( train|\.cli)\b",
    "torchtune": r"\btune run\b",
    "Megatron": r"--tensor-model-parallel-size\b",
}


class _Found(NamedTuple):
    command: Command
    launched: Launched
    program: _Program
    task: str
    words: list[Word]


def read_script(path: Path, *, on_npu: bool = True) -> Script:
    """`on_npu` answers a script that looks for the NPU by importing torch_npu."""
    source = Source(path)
    try:
        commands = commands_of(source, on_npu=on_npu)
    except RecursionError:
        raise CensusError(f"{path} is nested too deeply") from None
    command, launched, program, task, words = _training_command(source, commands)
    job_file, found, key_format = _read_arguments(source, program, words, command.folder)
    values = _with_hydra_s_choices(found.values) if program.trainer == "verl" else found.values
    document = with_keys({} if job_file is None else read_mapping(job_file), values)

    unpriced = [*launched.unpriced, *_left_out(commands, command)]
    for word in found.others:
        given = parsing.shown(word.text)
        unpriced.append(
            f"the argument {given}, which depends on {word.cause}" if word.cause else f"the argument {given}"
        )
    variables = _variables_for_trainer(source, command, launched)
    flags = dict(launched.flags)
    if program.trainer in ("ms-swift", "megatron-swift"):
        document = _with_swift_s_command(document, task, launched, variables)
    else:
        if program.trainer == "llamafactory":
            _read_llamafactory_s_variables(path, document, launched, variables)
        if not launched.spawns and program.trainer == "trl" and not {"num_processes", "nproc_per_node"} & set(document):
            launched.per_node = None if "accelerate_config" in document else launched.visible_devices()
        listed = {name: value for name, value in variables.items() if not environment.is_for_launcher(name)}
        unpriced += [f"{name}={value[:60]} in the environment" for name, value in listed.items()]
    if launched.per_node is not None and launched.nodes is not None:
        flags["world_size"] = _product(path, launched.per_node, launched.nodes)
    return Script(
        path=path,
        text=source.text,
        encoding=source.encoding,
        trainer=program.trainer,
        task=task,
        document=document,
        job_file=job_file,
        flags=flags,
        accelerate=launched.accelerate,
        accelerate_keys=launched.accelerate_keys,
        unpriced=tuple(unpriced),
        command=command.span,
        key_format=key_format,
        arguments=found.places,
        launcher_arguments=launched.places,
        variables=command.assignments,
        folder=command.folder,
    )


def _training_command(source: Source, commands: Sequence[Command]) -> _Found:
    path = source.path
    launches = [take_off_launchers(each.words, each.environment, source.text, path) for each in commands]
    found = [each for pair in zip(commands, launches, strict=True) if (each := _recognise(*pair))]
    found = [each for each in found if each.program is not _HYPERPARALLEL] or found
    if len(found) > 1:
        first, second = (each.command.line for each in found[:2])
        name = " ".join(word.text for word in found[1].launched.words[:2])
        where = f"after the one on line {first}" if first != second else "since a loop or a function repeats it"
        raise CensusError(
            f"{path}, line {second}: {parsing.shown(name)} is a second training command, {where}; "
            "a script is read if it holds one"
        )
    if found:
        return found[0]
    for trainer, pattern in _OTHER_TRAINERS.items():
        if any(re.search(pattern, " ".join(word.text for word in each.words)) for each in commands):
            raise CensusError(f"{path} is a shell script for {trainer}, which is not read: {_INSTEAD}")
    pairs = sorted(zip(commands, launches, strict=True), key=lambda pair: not pair[1].spawns)
    for command, launched in pairs:
        if launched.is_python and launched.words:
            name = parsing.shown(launched.program)
            raise CensusError(f"{path}, line {command.line}: {name} is no trainer that the census reads: {_INSTEAD}")
        if command.words[0].cause or command.words[0].text == "eval":
            cause = command.words[0].cause or "`eval`"
            raise CensusError(f"{path}, line {command.line}: the command depends on {cause}, which is never run")
    raise CensusError(
        f"{path} is a shell script with no training command of ms-swift, LLaMA-Factory, TRL, verl or HyperParallel"
    )


def _recognise(command: Command, launched: Launched) -> _Found | None:
    words = launched.words
    name = launched.program[-200:]
    name = name.removesuffix(".py").replace("/", ".") if launched.is_python else name.rpartition("/")[2]
    for size, spelled in enumerate([name, *(f"{name} {word.text[:20]}" for word in words[1:2])], 1):
        for program in _PROGRAMS:
            if match := re.fullmatch(program.pattern, spelled):
                task = next(filter(None, match.groups()), "train")
                return _Found(command, launched, program, task, words[size:])
    if launched.is_python and len(words) > 1 and words[1].text.endswith(_JOB_FILE[:2]):
        return _Found(command, launched, _HYPERPARALLEL, "train", words[1:])
    return None


def _read_arguments(
    source: Source, program: _Program, words: list[Word], folder: str
) -> tuple[Path | None, Arguments, str]:
    name: Any = None
    is_bare = bool(words) and not re.match(r"-|[^/]*=", words[0].text)
    if is_bare and (words[0].text.lower().endswith(_JOB_FILE) or (words[0].cause and program.takes_flags)):
        name, words = words[0].value, words[1:]
    key_format = program.overrides if name is not None or not program.takes_flags else None
    read: Callable[..., Arguments] = arguments.flags if key_format is None else arguments.overrides
    found = read(words, source.text)
    if program.trainer in ("trl", "ms-swift", "megatron-swift"):
        name = found.values.pop("config", name)
    known(name, f"{source.path}: the job's file")
    job_file = None if name is None else find_file(name, *places_of(source.path, folder))
    if name is not None and job_file is None:
        raise CensusError(f"{source.path} names the job {parsing.shown(name)}, and there is no such file")
    return job_file, found, key_format or "--{key} {value}"


def _with_hydra_s_choices(values: dict[str, Any]) -> dict[str, Any]:
    """`engine=megatron` chooses a section's config, which a YAML does in its `defaults`."""
    sections = {"engine", "optim", *(key.partition(".")[0] for key in values if "." in key)}
    chosen = [key for key, value in values.items() if key in sections and isinstance(value, str)]
    rest = {key: value for key, value in values.items() if key not in chosen}
    return rest | {"defaults": [{key: values[key]} for key in chosen]} if chosen else rest


def _left_out(commands: Sequence[Command], training: Command) -> list[str]:
    """What the script's author may count as part of the job, and the reading has not seen."""
    at, found = next(at for at, each in enumerate(commands) if each is training), []
    for each in commands[:at]:
        name, *rest = (word.text for word in each.words)
        if name in ("source", ".") and rest and not re.fullmatch(_SETS_UP_TOOLS, rest[0]):
            found.append(f"what {parsing.shown(rest[0])} sets, which line {each.line} sources")
    for each in commands[at + 1 : at + 2]:
        if re.match(r"--\w|\+*\w+\.[\w.]+=", name := each.words[0].text):
            found.append(f"{parsing.shown(name)} on line {each.line}, which the line before does not continue to")
    return found


def _variables_for_trainer(source: Source, command: Command, launched: Launched) -> dict[str, str]:
    """The environment, less what is harmless and what is only there for the script's own use."""
    used = set()
    for match in re.finditer(r"\$\{?(\w+)", source.text):
        own = command.assignments[match[1]].whole if match[1] in command.assignments else None
        if own is None or not own.start <= match.start() < own.end:
            used.add(match[1])
    return {
        name: value
        for name, value in launched.environment.items()
        if not environment.is_harmless(name) and (name not in used or environment.is_for_trainer(name))
    }


def _with_swift_s_command(
    document: dict[str, Any], task: str, launched: Launched, variables: dict[str, Any]
) -> dict[str, Any]:
    """ms-swift starts its own ranks, from variables that its YAML can give too."""
    own = document["ENV"] if isinstance(document.get("ENV"), dict) else {}
    variables = own | variables
    if launched.spawns:
        variables |= {"NPROC_PER_NODE": launched.per_node, "NNODES": launched.per_node and launched.nodes}
    elif any(isinstance(variables.get(name), Unknown) for name in ("NPROC_PER_NODE", "NNODES")):
        launched.per_node, launched.nodes = variables.get("NPROC_PER_NODE", 1), variables.get("NNODES", 1)
    # What is not known of the ranks is asked for as --world-size.
    ranks = {name: None for name in ("NPROC_PER_NODE", "NNODES") if isinstance(variables.get(name), Unknown)}
    return ({"rlhf_type": "dpo"} if task == "rlhf" else {}) | document | {"ENV": variables | ranks}


def _read_llamafactory_s_variables(
    path: Path, document: dict[str, Any], launched: Launched, variables: dict[str, str]
) -> None:
    """Its command starts a rank for each visible device. The variables that choose a back end become keys."""
    for name in ("USE_V1", "USE_KT", "USE_MCA", "USE_MEGATRON_BRIDGE"):
        if known(variables.pop(name, ""), f"{path}: {name}").lower() in ("1", "true", "y"):
            document[name.lower()] = True
    if not launched.spawns:
        launched.per_node = variables.get("NPROC_PER_NODE") or launched.visible_devices()
        launched.nodes = variables.get("NNODES", 1)


def _product(path: Path, *counts: Any) -> Any:
    if unknown := next((each for each in counts if isinstance(each, Unknown)), None):
        return unknown
    per_node, nodes = (parsing.count(f"{path}: the number of ranks", each, most=MOST_RANKS) for each in counts)
    return per_node * nodes

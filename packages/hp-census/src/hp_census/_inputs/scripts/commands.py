"""Finds the training command of a script, and writes down the job as the trainer's YAML would."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from hp_census._errors import CensusError
from hp_census._inputs import environment, parsing
from hp_census._inputs.files import is_file, read_mapping, with_keys
from hp_census._inputs.launch_files import find_file
from hp_census._inputs.layout import MOST_RANKS
from hp_census._inputs.redaction import variable_value
from hp_census._inputs.scripts import arguments, unread
from hp_census._inputs.scripts.arguments import Arguments
from hp_census._inputs.scripts.launchers import Launched, take_off_launchers
from hp_census._inputs.scripts.script import Script, Unknown, known, places_of
from hp_census._inputs.scripts.shell import Command, commands_of
from hp_census._inputs.scripts.source import Source
from hp_census._inputs.scripts.words import Word

_INSTEAD = "give its model, with the job's settings as flags (see --help)"
_JOB_FILE = (".yaml", ".yml", ".json")
_CONFIG_KEYS = ("deepspeed", "fsdp", "fsdp_config", "accelerate_config", "config_file")
_RUNS_OTHERS = (
    r"(ba|z)?sh|.+\.(ba)?sh|eval|ssh|pdsh|sbatch|mpirun|xargs|tmux|screen|docker|podman|singularity|apptainer"
)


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


def read_script(path: Path, *, on_npu: bool = True, job_file: Path | None = None) -> Script:
    """`on_npu` answers a script that looks for the NPU by importing torch_npu. `job_file` replaces the one it names."""
    source = Source(path)
    try:
        commands = commands_of(source, on_npu=on_npu)
    except RecursionError:
        raise CensusError(f"{path} is nested too deeply") from None
    command, launched, program, task, words = _training_command(source, commands)
    at = next(at for at, each in enumerate(commands) if each is command)
    before, after = commands[:at], commands[at + 1 :]
    name, found, key_format = _read_arguments(source, program, words)
    job_file, changed = (job_file, []) if job_file else _find_job(path, name, command.folder, before)
    values = _with_hydra_s_choices(found.values) if program.trainer == "verl" else found.values
    document = with_keys({} if job_file is None else read_mapping(job_file), values)
    changed += _read_config_names(path, document, launched, command.folder, before)

    unpriced = [*launched.unpriced, *changed, *unread.around(before, after), *unread.stray_arguments(found.others)]
    variables = _variables_for_trainer(source, command, launched)
    if program.trainer in ("ms-swift", "megatron-swift"):
        document = _with_swift_s_command(document, task, launched, variables, program.trainer == "ms-swift")
    else:
        if program.trainer == "llamafactory":
            _read_llamafactory_s_variables(path, document, launched, variables)
        if not launched.spawns and program.trainer == "trl" and not {"num_processes", "nproc_per_node"} & set(document):
            launched.per_node = None if "accelerate_config" in document else launched.visible_devices()
        listed = {name: value for name, value in variables.items() if not environment.is_for_launcher(name)}
        unpriced += [f"{name}={variable_value(value)} in the environment" for name, value in listed.items()]
    if launched.per_node is not None and launched.nodes is not None:
        launched.flags["world_size"] = _product(path, launched.per_node, launched.nodes)
    return Script(
        path=path,
        text=source.text,
        encoding=source.encoding,
        trainer=program.trainer,
        task=task,
        document=document,
        job_file=job_file,
        flags=launched.flags,
        accelerate=launched.accelerate,
        accelerate_keys=launched.accelerate_keys,
        unpriced=tuple(unpriced),
        command=command.span,
        program=launched.first and launched.first.span,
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
    # A script prepares first and trains last, so the last command that may train is named.
    pairs = sorted(zip(commands, launches, strict=True), key=lambda pair: pair[1].spawns)
    for command, launched in reversed(pairs):
        where = f"{path}, line {command.line}"
        names = (word.text.rpartition("/")[2] for word in (command.words if not launched.words else launched.words[:1]))
        if runner := next((name for name in names if re.fullmatch(_RUNS_OTHERS, name)), None):
            raise CensusError(
                f"{where}: what {parsing.shown(runner)} runs is not read; "
                "give a script that holds the training command itself"
            )
        if launched.is_python and launched.words:
            name = parsing.shown(launched.program)
            raise CensusError(f"{where}: {name} is no trainer that the census reads: {_INSTEAD}")
        if cause := command.words[0].cause:
            raise CensusError(f"{where}: the command depends on {cause}, which is never run")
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


def _read_arguments(source: Source, program: _Program, words: list[Word]) -> tuple[Any, Arguments, str]:
    """The name of the job's file, if any, the keys that follow it, and the form of a key."""
    name: Any = None
    is_bare = bool(words) and not re.match(r"-|[^/]*=", words[0].text)
    if is_bare and (words[0].text.lower().endswith(_JOB_FILE) or (words[0].cause and program.takes_flags)):
        name, words = words[0].value, words[1:]
    key_format = program.overrides if name is not None or not program.takes_flags else None
    read: Callable[..., Arguments] = arguments.flags if key_format is None else arguments.overrides
    found = read(words, source.text)
    if program.trainer in ("trl", "ms-swift", "megatron-swift"):
        name = found.values.pop("config", name)
    return known(name, f"{source.path}: the job's file"), found, key_format or "--{key} {value}"


def _find_job(path: Path, name: Any, folder: str, before: Sequence[Command]) -> tuple[Path | None, list[str]]:
    """The job's file, and what earlier commands do to it."""
    if name is None:
        return None, []
    found = find_file(_from_folder(name, path, folder), *places_of(path, folder))
    changed = _changed(name, folder, before)
    if found is None and changed:
        raise CensusError(f"{path}: the job is {changed}, which only running the script could give")
    if found is None:
        raise CensusError(f"{path} names the job {parsing.shown(name)}, and there is no such file")
    return found, [changed] if changed else []


def _with_hydra_s_choices(values: dict[str, Any]) -> dict[str, Any]:
    """`engine=megatron` chooses a section's config, which a YAML does in its `defaults`."""
    sections = {"engine", "optim", *(key.partition(".")[0] for key in values if "." in key)}
    chosen = [key for key, value in values.items() if key in sections and isinstance(value, str)]
    rest = {key: value for key, value in values.items() if key not in chosen}
    return rest | {"defaults": [{key: values[key]} for key in chosen]} if chosen else rest


def _read_config_names(
    path: Path, document: dict[str, Any], launched: Launched, folder: str, before: Sequence[Command]
) -> list[str]:
    """Make the launcher's files start where the script has changed to. Returns what earlier commands do to them."""
    names = {key: document[key] for key in _CONFIG_KEYS if isinstance(document.get(key), str)}
    changed = [_changed(name, folder, before) for name in (*names.values(), launched.accelerate) if name]
    document |= {key: _from_folder(name, path, folder) for key, name in names.items()}
    launched.accelerate = launched.accelerate and _from_folder(launched.accelerate, path, folder)
    return list(filter(None, changed))


def _changed(name: Any, folder: str, before: Sequence[Command]) -> str | None:
    line = unread.line_that_writes(name, folder, before) if str(name).lower().endswith(_JOB_FILE) else None
    return None if line is None else f"what line {line} writes to {parsing.shown(name)}"


def _from_folder(name: Any, path: Path, folder: str) -> Any:
    """A search for a file begins in the reader's own folder, so after `cd` a name found in both is written out."""
    if folder and type(name) is str and is_file(name):
        for start in (Path(), path.parent):
            if is_file(found := start / os.path.expanduser(folder) / name):
                return str(found)
    return name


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
    document: dict[str, Any], task: str, launched: Launched, variables: dict[str, Any], maps_devices: bool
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
    lists = {name: value for name, value in variables.items() if environment.is_device_list(name)}
    unknown = {name: value for name, value in lists.items() if isinstance(value, Unknown)}
    # A count of ranks that is not known either is taken to be that of the devices.
    if unknown and maps_devices and not ranks and not (document.get("deepspeed") or document.get("fsdp")):
        launched.flags["device_map"] = next(iter(unknown.values()))
    variables |= dict.fromkeys(unknown)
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

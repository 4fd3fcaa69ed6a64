"""The table of trainers whose files are recognised. One that is not read is refused by its name."""

import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from hp_census._errors import CensusError
from hp_census._inputs.example_script import read_example
from hp_census._inputs.files import read_bytes
from hp_census._inputs.job_file import JobFile
from hp_census._inputs.llamafactory import is_llamafactory, read_llamafactory
from hp_census._inputs.megatron import read_llamafactory_megatron, read_megatron_swift
from hp_census._inputs.scripts.script import Script
from hp_census._inputs.swift import is_swift, read_swift
from hp_census._inputs.train_yaml import read_train_yaml
from hp_census._inputs.trl import read_trl
from hp_census._inputs.verl import is_verl, read_verl

Reader = Callable[[JobFile], None]
_INSTEAD = "give its model, with the job's settings as flags (see --help)"
_OTHER_FILES = {".py": "a Python script", ".toml": "a TOML file, such as torchtitan's"}
_SCRIPT_ENDINGS = (".sh", ".bash", ".zsh", ".slurm", ".sbatch")
# A file without a script's name or first line is taken for one if it mentions a trainer or a launcher.
_COMMAND = re.compile(
    r"\b(swift|megatron|llamafactory-cli|lmf|trl|axolotl|tune) [a-z]"
    r"|\b(torchrun|accelerate|deepspeed|python3?|hp-fuse) "
)


def _refusing(trainer: str) -> Reader:
    def refuse(file: JobFile) -> None:
        raise CensusError(f"{file.path} is a job of {trainer}, whose files are not read: {_INSTEAD}")

    return refuse


def _refuse_launcher_file(file: JobFile) -> None:
    if file.peek("fsdp") is not None:
        raise CensusError(f"{file.path} is an FSDP config of ms-swift: give the job whose `fsdp` names it")
    owner = "accelerate" if file.peek("distributed_type") is not None else "DeepSpeed"
    raise CensusError(f"{file.path} is a config of {owner}: name a model or a job, and add --{owner.lower()} FILE")


def _has(*paths: str) -> Callable[[Mapping[str, Any]], bool]:
    """A test for all of these dotted keys. Each part is a regular expression."""

    def holds(section: Any, path: str) -> bool:
        first, _, rest = path.partition(".")
        values = [section[key] for key in section if re.fullmatch(first, str(key))] if isinstance(section, dict) else []
        return any(holds(value, rest) for value in values) if rest else bool(values)

    return lambda keys: all(holds(keys, path) for path in paths)


# Each row has a test of the document, with its top-level keys in lower case, and the function that fills a `JobFile`
# from it. The first row that matches counts. None stands for a model's config.
READERS: tuple[tuple[Callable[[Mapping[str, Any]], bool], Reader | None], ...] = (
    (_has("base_model", "datasets|pretraining_dataset|sequence_len|micro_batch_size|adapter"), _refusing("axolotl")),
    (_has("model", "train_dataset"), _refusing("LLaMA-Factory's v1 trainer")),
    (_has("use_v1"), _refusing("LLaMA-Factory's v1 trainer")),
    (_has("model", "(cached_)?dataset", r"\w+_model_parallel_size|micro_batch_size"), read_megatron_swift),
    (_has("model|mcore_model|load", r"\w+_model_parallel_size|micro_batch_size"), _refusing("Megatron")),
    (is_swift, read_swift),
    (_has("model_type|auto_map"), None),
    (_has("model_name_or_path", "dataset_(name|config|mixer|mixture)|datasets"), read_trl),
    (_has("model_name_or_path", r"\w+_parallel_degree|train_dataset_path"), _refusing("PaddleNLP or PaddleFormers")),
    (_has("model_name_or_path", r"\w+_model_parallel_size|use_mca|use_megatron_bridge"), read_llamafactory_megatron),
    (is_llamafactory, read_llamafactory),
    (_has("zero_optimization|distributed_type|train_micro_batch_size_per_gpu"), _refuse_launcher_file),
    (_has("fsdp", "fsdp_config"), _refuse_launcher_file),
    (is_verl, read_verl),
    (_has(r"\w+._component_"), _refusing("torchtune")),
    (_has(r"\w+.flavor"), _refusing("torchtitan")),
    (_has("exp_manager|step_scheduler|policy"), _refusing("NeMo")),
    (_has(r"[\w-]+[_-]model[_-]parallel[_-]size"), _refusing("Megatron")),
    (_has("num[_-]layers", "micro[_-]batch[_-]size"), _refusing("Megatron")),
    (_has("global_train_batch_size|train_loader"), _refusing("LLM Foundry")),
    (_has("parallelism", "tokens"), _refusing("Nanotron")),
    (_has("runner_config|parallel_config"), _refusing("MindFormers")),
    (_has("model.model_name_or_path|model_id", "parallel"), _refusing("MindSpeed")),
    (_has("model.model_path|config_path", "train"), _refusing("VeOmni")),
    (_has("model.model_name", "data.train"), _refusing("Oumi")),
    (_has(r"model.\w+_path|config|_target_"), read_train_yaml),
    (_has("training|accelerator|fsdp_config|plan_overrides|activation_checkpoint"), read_train_yaml),
)
# The readers that a script's command settles, by `Script.trainer`. For any other, the rows above choose.
SCRIPT_READERS: dict[str, Reader] = {
    "ms-swift": read_swift,
    "megatron-swift": read_megatron_swift,
    "trl": read_trl,
    "verl": read_verl,
    "torchrun": read_example,
}


def reader_of(path: str, document: Mapping[str, Any]) -> Reader | None:
    keys = {str(key).lower(): value for key, value in document.items()}
    for recognises, reader in READERS:
        if recognises(keys):
            return reader
    raise CensusError(
        f"{path} has neither a config's model_type nor the keys of a job of "
        "HyperParallel, LLaMA-Factory, ms-swift, TRL or verl"
    )


def reader_of_script(script: Script) -> Reader:
    """The command names the trainer, but the keys may choose another of its back ends."""
    keys = {str(key).lower(): value for key, value in script.document.items()}
    if script.trainer in SCRIPT_READERS:
        return SCRIPT_READERS[script.trainer]
    if script.trainer == "llamafactory":
        keys.setdefault("model_name_or_path", None)
    read = reader_of(str(script.job_file or script.path), keys)
    if read is None or (script.trainer == "hyperparallel" and read is not read_train_yaml):
        raise CensusError(f"{script.path} runs a program that is not read: name its job, {script.job_file}, instead")
    return read


def is_script(path: Path) -> bool:
    """Whether the file is a shell script. Raises CensusError for another kind of program."""
    ending = path.suffix.lower()
    if ending in _OTHER_FILES:
        raise CensusError(f"{path} is {_OTHER_FILES[ending]}, which is not read: {_INSTEAD}")
    if ending in _SCRIPT_ENDINGS:
        return True
    try:
        content = read_bytes(path)[: 1 << 16]
    except (OSError, ValueError):
        return False
    text = content.decode(json.detect_encoding(content), errors="replace").lstrip()
    if ending == ".json" or text.startswith("{"):
        return False
    lines = [line for line in text.splitlines() if line.strip() and not line.lstrip().startswith("#")]
    if lines and re.match(r"---|[\w\"'.-]+ *:(\s|$)", lines[0].lstrip()):  # YAML's first key.
        return False
    if re.match(r"#!.*python", text):
        raise CensusError(f"{path} is a Python script, which is not read: {_INSTEAD}")
    return text.startswith("#!") or any(map(_COMMAND.search, lines))

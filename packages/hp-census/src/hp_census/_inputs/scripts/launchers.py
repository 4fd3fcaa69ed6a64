"""Takes off what stands before a trainer's command, such as `torchrun` or `hp-fuse`, and keeps what it says."""

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hp_census._inputs import parsing
from hp_census._inputs.environment import count_devices, is_device_list
from hp_census._inputs.job import BACKENDS
from hp_census._inputs.launch_files import find_file
from hp_census._inputs.scripts.arguments import Arguments, leading_options
from hp_census._inputs.scripts.script import Argument, Unknown
from hp_census._inputs.scripts.words import Word

_PYTHON = r"python[\d.]*"
# These run the command that follows their own options, and leave the job as it is.
_WRAPPERS = (
    r"env|exec|nohup|time|timeout|nice|setsid|stdbuf|sudo|taskset|numactl|srun|ray|uv|poetry|conda|(micro)?mamba"
)
_COMMANDS = rf"{_PYTHON}|torchrun|accelerate|deepspeed|hp-fuse|swift|megatron|llamafactory-cli|lmf|trl|{_WRAPPERS}"
# What follows these options of the wrappers is the name of an environment, an extra or a job, even if it is `swift`.
_TAKE_A_NAME = ("--extra", "--group", "--with", "-n", "--name", "-p", "--prefix", "--partition", "-J", "--job-name")
_MOST_LAUNCHERS = 16
_ABBREVIATED = {
    "torchrun": ("nproc_per_node", "nnodes"),
    "deepspeed": ("num_gpus", "num_accelerators", "num_nodes", "include", "exclude", "hostfile"),
}
_MODULES = {"torch.distributed.run": "torchrun", "torch.distributed.launch": "torchrun"}
_MODULES |= {"accelerate.commands.launch": "accelerate"}
# The options that take no value.
_SWITCHES = {
    *("m", "module", "no_python", "standalone", "run_path", "use_env", "virtual_local_rank", "q", "quiet", "debug"),
    *("multi_gpu", "cpu", "same_network", "enable_cpu_affinity", "downcast_bf16", "use_deepspeed", "use_fsdp"),
    *("use_megatron_lm", "use_parallelism_config", "dynamo_use_fullgraph", "dynamo_use_dynamic"),
    *("no_local_rank", "no_ssh", "no_ssh_check", "force_multi", "save_pid", "bind_cores_to_rank", "elastic_training"),
}
_OF_DEEPSPEED = r"deepspeed_\w+|zero\w+|offload_\w+|gradient_(accumulation_steps|clipping)"


@dataclass
class Launched:
    """A command without its launchers."""

    words: list[Word]
    environment: dict[str, str]
    is_python: bool = False  # Whether the first word is a Python file or module.
    spawns: bool = False  # Whether a launcher starts the ranks.
    per_node: Any = None
    nodes: Any = 1
    flags: dict[str, Any] = field(default_factory=dict)
    accelerate: str | None = None
    accelerate_keys: dict[str, Any] = field(default_factory=dict)
    places: dict[str, Argument] = field(default_factory=dict)
    first: Word | None = None  # The first word after wrappers such as `nohup`.
    unpriced: list[str] = field(default_factory=list)

    @property
    def program(self) -> str:
        return self.words[0].text if self.words else ""

    def visible_devices(self) -> Any:
        """How many devices the environment lists, or None."""
        listed = [value for name, value in self.environment.items() if is_device_list(name)]
        unknown = next((value for value in listed if isinstance(value, Unknown)), None)
        return unknown or max(map(count_devices, listed), default=0) or None


def take_off_launchers(words: Sequence[Word], environment: Mapping[str, Word], text: str, path: Path) -> Launched:
    job = Launched(list(words), {name: word.value for name, word in environment.items()})
    for _ in range(_MOST_LAUNCHERS):
        if not job.words:
            break
        name, rest = _MODULES.get(job.program, job.program.rpartition("/")[2]), job.words[1:]
        if job.first is None and not re.fullmatch(_WRAPPERS, name):
            job.first = job.words[0]
        if name == "accelerate" and job.program not in _MODULES:
            if not rest or rest[0].text != "launch":
                break
            rest = rest[1:]
        if name in _LAUNCHERS:
            job.places[name] = Argument(job.words[0].span, None)
            options, job.words = leading_options(rest, text, _SWITCHES)
            options = _written_out(options, _ABBREVIATED.get(name, ()))
            job.places |= options.places
            job.unpriced += [f"the options of {name} that {word.cause} gives" for word in options.others]
            job.is_python = name != "hp-fuse" and "python" not in options.values
            job.spawns |= name != "hp-fuse"
            _LAUNCHERS[name](job, options, path)
        elif job.program == "hp_omni_compat":
            job.words = rest
        elif re.fullmatch(_PYTHON, name) or (job.words[0].cause and rest and rest[0].text in ("-m", "-u")):
            job.words, job.is_python = leading_options(rest, text, ("m", "u", "B", "E", "I", "O", "s"))[1], True
        elif re.fullmatch(_WRAPPERS, name):
            _unwrap(job)
        elif job.words[0].cause and not job.is_python and not re.fullmatch(_COMMANDS, name):
            job.unpriced.append(f"the launcher {parsing.shown(job.program)}, which depends on {job.words[0].cause}")
            _unwrap(job)
        else:
            break
    return job


def _unwrap(job: Launched) -> None:
    """Go on to the first word that is a command. Assignments before it join the environment."""
    words, job.words = job.words, []
    for at, (before, word) in enumerate(itertools.pairwise(words), 1):
        if re.fullmatch(_COMMANDS, word.text.rpartition("/")[2]) and before.text not in _TAKE_A_NAME:
            job.words = words[at:]
            return
        if before.text in ("-u", "--unset") and words[0].text == "env":
            job.environment.pop(word.text, None)
        elif found := re.fullmatch(r"(?s)([A-Za-z_]\w*)=(.*)", word.text):
            job.environment[found[1]] = Word(found[2], word.cause).value


def _written_out(options: Arguments, names: Sequence[str]) -> Arguments:
    """argparse takes the start of an option's name for the option, as in `--nproc 8`."""

    def full(key: str) -> str:
        return next((name for name in names if name.startswith(key) and len(key) > 2), key)

    values = {full(key): value for key, value in options.values.items()}
    return Arguments(values, {full(key): place for key, place in options.places.items()}, options.others)


def _torchrun(job: Launched, options: Arguments, path: Path) -> None:
    usual = options.others[0].value if options.others else 1
    job.per_node, job.nodes = (options.values.get(key, usual) for key in ("nproc_per_node", "nnodes"))
    if job.per_node in ("auto", "gpu", "npu"):
        job.per_node = job.visible_devices()


def _deepspeed(job: Launched, options: Arguments, path: Path) -> None:
    values = options.values
    has_hosts = "hostfile" in values or "H" in values
    job.per_node = values.get("num_gpus", values.get("num_accelerators", None if has_hosts else job.visible_devices()))
    job.nodes = values.get("num_nodes", None if has_hosts else 1)
    if hosts := values.get("include", values.get("i")):  # Such as `one:0,1@two:0,1`.
        slots = [count_devices(host.partition(":")[2]) for host in str(hosts).split("@")]
        job.per_node, job.nodes = hosts if isinstance(hosts, Unknown) else min(slots) or None, len(slots)
    if "exclude" in values or "e" in values:
        job.per_node = None


def _accelerate(job: Launched, options: Arguments, path: Path) -> None:
    values = {key: value for key, value in options.values.items() if key not in ("m", "module", "python", "q", "quiet")}
    job.accelerate = values.pop("config_file", None)
    if "num_processes" in values:
        job.flags["world_size"] = values.pop("num_processes")
    kinds = {"multi_gpu": "MULTI_GPU", "use_fsdp": "FSDP", "use_deepspeed": "DEEPSPEED", "cpu": "MULTI_CPU"}
    for key, value in values.items():
        if key in kinds:
            job.accelerate_keys["distributed_type"] = kinds[key]
        elif key.startswith("fsdp_"):
            job.accelerate_keys[f"fsdp_config.{key}"] = value
        elif re.fullmatch(_OF_DEEPSPEED, key):
            job.accelerate_keys[f"deepspeed_config.{key}"] = value
        else:
            job.accelerate_keys[key] = value
    if job.accelerate is None and job.accelerate_keys:
        job.accelerate_keys.setdefault("distributed_type", "MULTI_GPU")


def _hp_fuse(job: Launched, options: Arguments, path: Path) -> None:
    values = {"plan": "fused", **options.values}
    if "plan" in options.values and not isinstance(values["plan"], Unknown):
        values["plan"] = str(find_file(values["plan"], path) or values["plan"])
    for key, value in values.items():
        if key in ("plan", "activation_budget") or (key == "backend" and value in BACKENDS):
            job.flags[key] = value
        elif key != "allow_import":
            job.unpriced.append(f"hp-fuse --{key} {parsing.shown(value)}")


_LAUNCHERS = {"torchrun": _torchrun, "deepspeed": _deepspeed, "accelerate": _accelerate, "hp-fuse": _hp_fuse}

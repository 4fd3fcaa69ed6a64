"""Makes a job's files for any settings, and reads them back as `hp-census FILE` would."""

import dataclasses
import functools
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from hp_census._errors import CensusError
from hp_census._inputs import record
from hp_census._inputs.files import as_if_written
from hp_census._inputs.job import STOCK, Job
from hp_census._inputs.job_file import NO_FILES, JobFile, Launch
from hp_census._inputs.launch_files import find_file
from hp_census._inputs.locate import RawConfig, locate
from hp_census._inputs.train_plan import replacement_of
from hp_census._write import formats
from hp_census._write.edits import FILL_IN, Edits
from hp_census._write.example import Example
from hp_census._write.hyperparallel import HyperParallel
from hp_census._write.launch import FUSING, Nodes, as_assignments, as_options, fusing_options, joined, size_text
from hp_census._write.llamafactory import LlamaFactory
from hp_census._write.settings import as_flags, in_effect, unmet
from hp_census._write.swift import Swift
from hp_census._write.trainer_jobs import TrainerWriter
from hp_census._write.trl import Trl
from hp_census._write.writer import Changes, Model, Settings, Writer

WRITERS = {writer.name: writer for writer in (HyperParallel(), LlamaFactory(), Swift(), Trl(), Example())}
_WEIGHTS = ("*.safetensors", "*.bin")


class Origin(NamedTuple):
    """The job as the census was given it."""

    model: str
    config: RawConfig
    job: Job
    flags: Settings  # The settings that flags give, or that the file records.
    set: Mapping[str, Any]
    other_model: str | None = None  # That of --config.
    launch: Launch = NO_FILES


class Draft(NamedTuple):
    files: dict[Path, bytes]  # The job's own comes first.
    command: str
    nodes: int  # On how many the command is to be run.
    config: RawConfig
    job: Job
    keys: Edits
    blanks: dict[str, str]  # What the user has to fill in, by key.
    notes: list[str]


class Drafts:
    def __init__(self, writer: Writer, origin: Origin, target: Path | None = None) -> None:
        """Without `target`, the files get the name of the job's own, and are not for saving."""
        self.writer, self.origin, self.is_new = writer, origin, origin.job.trainer is None
        self.source = None if self.is_new else Path(origin.model).expanduser()
        self.target = target or self._usual_target()
        self._settings = self._usual_settings(pins_ranks=target is not None)
        self._blanks = dict(writer.blanks)
        if self.source is not None:
            self._text = formats.own_text(self.source, origin.config.script, writer, self.target)
            self._files: dict[Path, bytes] = {}
        else:
            model = Model(self._model_name(), str(origin.config.keys.get("model_type")))
            keys = writer.new_job(model, self._settings, origin.job)
            changes = Changes(self.target, keys, origin.config.keys, is_new=True)
            self._text = formats.new_text(writer, changes, self._settings, self._blanks_in(changes))
            self._files = changes.files

    def changes(self) -> Changes:
        """Those that the job needs whatever its settings are."""
        origin, script = self.origin, getattr(self._text, "script", None)
        changes = Changes(self.target, self._text.document, origin.config.keys, self.is_new, script)
        changes.files |= self._files
        changes.accelerate = self._named(origin.launch.accelerate, changes) or (script and script.accelerate)
        if origin.launch.deepspeed:
            changes.set({"deepspeed": self._named(origin.launch.deepspeed, changes)})
        changes.set(self._attention_keys())
        if self.source is not None and self.source.parent != self.target.parent:
            changes.set(self._moved_paths(self.source, changes))
        return changes

    def make(self, more: Settings, *, is_searched: bool = False) -> Draft:
        """The job with its flags and `more`, in which None drops a flag. Raises CensusError if it cannot be run so.

        With `is_searched`, its degrees need not divide its ranks yet.
        """
        settings = {name: value for name, value in {**self._settings, **more}.items() if value is not None}
        writer, changes, before = self.writer, self.changes(), self._as_it_is
        unkeyed = writer.unkeyed({"objective": self.origin.job.objective, **settings})
        writer.change(changes, {name: each for name, each in settings.items() if name not in unkeyed}, before)
        draft = self._draft(changes, settings, before, is_searched)
        keys = dict(changes.keys)
        writer.adjust(changes, self._kept(settings, draft.job) | settings, draft.job)
        if changes.keys != keys:
            draft = self._draft(changes, settings, before, is_searched)
        if draft.job.dp and (missed := unmet(draft.job, settings)):
            flags = " ".join(as_flags({name: settings[name] for name in missed}))
            raise CensusError(f"{writer.title} cannot run this job with {flags}")
        return draft

    def differences(self, job: Job) -> list[str]:
        """Notes on what the written job trains otherwise than the user's, and no flag has asked for."""
        if self.is_new:
            return []
        ranks = str(record.read_record(self.origin.model, {}).get("world_size") or self._as_it_is.world_size)
        own = dataclasses.replace(self._as_it_is, world_size=int(ranks)) if ranks.isdecimal() else self.origin.job
        old, new = (each.global_batch or each.micro_batches * each.batch_size * each.dp for each in (own, job))
        if old == new or "global_batch" in self.origin.flags:
            return []
        return [f"the global batch was {old:,} and is now {new:,}; --global-batch sets it"]

    def _kept(self, settings: Settings, job: Job) -> dict[str, Any]:
        """What the user's launcher files said of the training, and the draft, `job`, has lost with them."""
        own, kept = self.origin.job, dict[str, Any]()
        if self.is_new:
            return kept
        if job.dtype != own.dtype or (job.precision == "pure" and own.precision != "pure"):
            kept |= {"dtype": own.dtype, "precision": own.precision}
        if own.dp and (job.dp, job.batch_size) == (own.dp, own.batch_size):
            kept["global_batch"] = in_effect(own)["global_batch"]
        return kept

    @functools.cached_property
    def _as_it_is(self) -> Job:
        described = (*record.FACTS, *self.writer.unkeyed({"objective": self.origin.job.objective, **self._settings}))
        settings = {name: value for name, value in self._settings.items() if name in described}
        try:
            return self._draft(self.changes(), settings, None, is_searched=True).job
        except CensusError:  # A flag stands for a value that cannot be read, such as a script's unknown variable.
            flagged = {name: getattr(Job(), name) for name in self.origin.flags if name not in described}
            if self.is_new or not flagged:
                raise
            return dataclasses.replace(self.origin.job, **flagged)

    def _draft(self, changes: Changes, settings: Settings, before: Job | None, is_searched: bool) -> Draft:
        writer, origin, text = self.writer, self.origin, self._text
        fusing = {}
        if before is not None:
            # What the job said of its ranks may have gone with its launcher.
            script = origin.config.script
            is_relaunched = bool(origin.launch.accelerate) or changes.accelerate != (script and script.accelerate)
            is_relaunched |= any(key in changes.keys for key in ("accelerate_config", "config_file", "num_processes"))
            if (ranks := settings.get("world_size")) and (ranks != before.world_size or is_relaunched):
                changes.nodes = Nodes.of(ranks, before)
            wanted = {name: settings.get(name, getattr(before, name)) for name in FUSING}
            if writer.uses_hp_fuse and any(value != getattr(before, name) for name, value in wanted.items()):
                fusing = wanted
        try:
            content, flags = text.with_changes(writer, changes, self._recorded(settings), fusing)
        except ValueError as error:
            raise CensusError(f"--write cannot change {origin.model}: {error}") from None
        config, job = self._read({self.target: text.encoded(content, flags, None), **changes.files}, is_searched)
        has_new_ranks = before is not None and job.ranks != before.ranks
        nodes = changes.nodes or self._own_nodes(changes, job)
        if changes.script is not None:
            command, starts, notes = formats.script_launch(changes.script, self.target, nodes, has_new_ranks)
        else:
            command, starts, notes = self._command(changes, job, nodes), nodes.number, []
        files = {self.target: text.encoded(content, flags, None if changes.is_script else command), **changes.files}
        notes += writer.notes(changes, job)
        return Draft(files, command, starts, config, job, changes.keys, self._blanks_in(changes), notes)

    def _read(self, files: Mapping[Path, bytes], is_searched: bool) -> tuple[RawConfig, Job]:
        with as_if_written(files):
            flags = record.read_record(str(self.target), {})
            other, launch = flags.pop("config", None), Launch(accelerate=flags.pop("accelerate", None))
            flags.pop("set", None)
            config, job = locate(str(self.target), flags, other, launch, is_searched, self.origin.config)
        if job.plan.is_part_of_job:  # Its replacements are read from disk, and are the same in the user's own file.
            entries = self._text.document.get("plan_overrides") or ()
            replaces = not isinstance(entries, list | tuple) or any(map(replacement_of, entries))
            own = self.origin.job.plan if self.origin.job.plan.is_part_of_job else job.plan
            job = dataclasses.replace(job, plan=own if replaces else STOCK)
        return config, job

    def _command(self, changes: Changes, job: Job, nodes: Nodes) -> str:
        variables, words = self.writer.command(changes, job, nodes)
        options = fusing_options({name: getattr(job, name) for name in FUSING}) if self.writer.uses_hp_fuse else None
        fuse = [] if options is None else ["hp-fuse", *as_options(options)]
        return joined([*as_assignments(variables), *fuse, *words])

    def _own_nodes(self, changes: Changes, job: Job) -> Nodes:
        """The nodes that a file names itself, or else as few as will do."""
        usual = Nodes.of(job.ranks, job)
        counts = (str(changes.peek(key)) for key in ("ENV.NNODES", "nnodes", "num_machines"))
        number = next((int(each) for each in counts if each.isdigit()), None)
        if number is None and (changes.peek("ENV.NPROC_PER_NODE") or changes.peek("nproc_per_node")):
            number = 1
        return usual._replace(number=number, ranks_each=job.ranks // number) if number else usual

    def _recorded(self, settings: Settings) -> dict[str, Any]:
        """The flags that describe the job and that no key of the trainer holds."""
        origin = self.origin
        described = {"objective": origin.job.objective, **settings}
        names = (*record.FACTS, *self.writer.unkeyed(described))
        flags = {name: described[name] for name in names if name in settings}
        for name, written in (("device", lambda device: device.name), ("memory", size_text), ("speed", dict)):
            if name in flags:
                flags[name] = written(flags[name])
        keyed = {"attn_implementation"} if self._attention_keys() else set()
        other = origin.other_model and os.path.expanduser(origin.other_model)
        others = {
            "set": {key: each for key, each in origin.set.items() if key not in keyed},
            "config": os.path.abspath(other) if other and os.path.exists(other) else other,
        }
        return flags | {name: value for name, value in others.items() if value}

    def _named(self, name: str | None, changes: Changes) -> str | None:
        """A flag's file, as the trainer finds it. The census looks in more folders than that does."""
        path = name and find_file(name, *filter(None, [self.source]))
        if not path:
            return name
        return changes.name_of(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)

    def _attention_keys(self) -> Edits:
        name = self.origin.set.get("attn_implementation")
        return self.writer.attention_keys(str(name)) if name and isinstance(self.writer, TrainerWriter) else {}

    def _usual_target(self) -> Path:
        if self.source is None:
            return Path("job.yaml" if self.writer.endings else "job.sh")
        keeps_name = self.origin.config.script is not None or self.source.suffix in self.writer.endings
        return self.source if keeps_name else self.source.with_suffix(".yaml")

    def _usual_settings(self, pins_ranks: bool) -> dict[str, Any]:
        """The flags, with what follows from them."""
        config, job, settings = self.origin.config, self.origin.job, dict(self.origin.flags)
        if self.is_new or pins_ranks or job.world_size or job.ranks > 1:
            settings["world_size"] = job.ranks
        if settings.pop("dpo", None) is not None or (self.is_new and job.objective != "sft"):
            settings["objective"] = job.objective
        if self.writer.name == "trl" and pins_ranks and self.origin.config.script is None:
            settings["objective"] = job.objective  # Its YAML does not name the command.
        if job.activation_budget or (self.is_new and self.writer.name != "hyperparallel"):
            settings["plan"] = job.plan
        if self.is_new and (job.activation_budget or job.recompute_layers):
            settings["recompute"] = job.recompute
        if self.is_new and job.precision == "master" and isinstance(self.writer, TrainerWriter):
            settings.setdefault("zero", 3)  # These trainers have an fp32 main copy only from DeepSpeed.
        if self.is_new and job.lora and self.writer.name == "trl" and re.search("moe|expert", str(config.keys)):
            settings.setdefault("lora_dropout", 0.0)  # PEFT refuses TRL's default on stacked experts.
        return settings

    def _model_name(self) -> str:
        """For a new job. A local model gets its whole path, which holds wherever the job is launched."""
        config, key = self.origin.config, self.writer.model_key
        path = Path(os.path.abspath(os.path.expanduser(config.name)))
        if config.location is None:
            self._blanks[key] = f"the checkpoint, as a folder or a Hub id; {config.name} only names a type of model"
        elif path.exists():
            path = path.parent if path.name == "config.json" else path
            if not any(next(path.glob(pattern), None) for pattern in _WEIGHTS):
                self._blanks[key] = "the checkpoint, as a folder or a Hub id; this one has no weights"
        if set(self.origin.set) - {"attn_implementation"}:
            self._blanks[key] = "a checkpoint whose config has the changes of --set, which the trainer does not make"
        return str(path) if config.location is not None and path.exists() else config.name

    def _blanks_in(self, changes: Changes) -> dict[str, str]:
        doubtful = (self.writer.model_key, *self.writer.guesses) if self.is_new else ()
        return {
            key: what
            for key, what in self._blanks.items()
            if FILL_IN in str(changes.peek(key)) or (key in doubtful and changes.peek(key) is not None)
        }

    def _moved_paths(self, source: Path, changes: Changes) -> Edits:
        """The whole path of each file that was found from the job's old folder, and is not from its new one."""
        moved: Edits = {}
        for key in ("deepspeed", "fsdp", "fsdp_config", "accelerate_config"):
            if isinstance(name := changes.peek(key), str) and find_file(name, self.target) is None:
                moved |= {key: str(path.absolute())} if (path := find_file(name, source)) else {}
        for key in (self.writer.model_key, *self.writer.other_model_keys):
            old, new = (JobFile(path, changes.original, {}).find_model(key.lower()) for path in (source, self.target))
            if old and new and os.path.exists(old) and not (os.path.exists(new) and os.path.samefile(old, new)):
                moved[key] = os.path.abspath(old)
        return moved

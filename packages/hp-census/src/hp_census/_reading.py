"""Reads the job that a census is asked about: as its files and flags give it, or as a trainer would run it."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from hp_census._errors import CensusError
from hp_census._inputs.job import Job
from hp_census._inputs.job_file import Launch
from hp_census._inputs.locate import RawConfig, locate, read_flags
from hp_census._inputs.request import TRAINERS, Request
from hp_census._write.drafts import WRITERS, Drafts, Origin
from hp_census._write.saving import check_target

if TYPE_CHECKING:
    from hp_census._setup.models import ModelSource

IMPORTING = "importing torch and Transformers"  # The command treats this stage of progress apart.


class Reading(NamedTuple):
    source: "ModelSource"
    job: Job
    origin: Origin | None = None  # A module has none.
    drafts: Drafts | None = None  # With --trainer or --write.
    finish: Callable[[Job], Job] = lambda job: job  # Adds what the model's config says of a job.


def read_named(model: str, flags: Mapping[str, object], request: Request, progress: Callable[[str], None]) -> Reading:
    """Read the files first, so that a mistake in one is reported before the slow imports."""
    progress("reading the config")
    target = None if request.write is None else Path(os.path.expanduser(request.write))
    if target is not None:
        check_target(target, request.overwrite)
    launch, changes, drafts = Launch(request.deepspeed, request.accelerate), request.set or {}, None
    try:
        config, job = locate(model, flags, request.config, launch, request.search)
        origin = Origin(model, config, job, read_flags(flags), changes, request.config, launch)
        if request.trainer or target:
            drafts = Drafts(WRITERS[_trainer_of(origin, request.trainer)], origin, target)
            draft = drafts.make({}, is_searched=request.search)
            config = dataclasses.replace(draft.config, name=config.name)
            # A flag may settle what no key of the draft does.
            job = dataclasses.replace(draft.job, savings=draft.job.savings if job.savings else ())
        source, finish = _load(config, job, flags, changes, request.trust_remote_code, progress)
    except RecursionError:  # Python parses deeper documents than it can copy.
        raise CensusError(f"{model} is nested too deeply") from None
    return Reading(source, finish(job), origin, drafts, finish)


def _trainer_of(origin: Origin, asked: str | None) -> str:
    own = origin.job.trainer and origin.job.trainer.name
    if own is None and asked is None:
        raise CensusError(
            f"--write needs --trainer, one of {', '.join(TRAINERS)}, since {origin.model} is no job's file"
        )
    if own is not None and own not in WRITERS:
        raise CensusError(
            f"{origin.model} is a job of {own}, which is priced but not written: leave out --trainer and --write"
        )
    if own is not None and asked not in (None, own):
        raise CensusError(
            f"{origin.model} is a job of {own}. For --trainer {asked}, give its model, with its settings as flags"
        )
    return str(own or asked)


def _load(
    config: RawConfig,
    job: Job,
    flags: Mapping[str, object],
    changes: Mapping[str, Any],
    trusted: bool,
    progress: Callable[[str], None],
) -> "tuple[ModelSource, Callable[[Job], Job]]":
    progress(IMPORTING)
    from hp_census._inputs.config import load_model_spec, with_model
    from hp_census._setup.models import FromConfig

    spec = load_model_spec(config, changes, trusted, with_encoders=job.vision)
    return FromConfig(config.name, spec), lambda job: with_model(job, spec, flags)

"""Pipeline parallelism. The whole model is traced, and the schedule cuts its layers into stages."""

import dataclasses
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import nn

from hp_census._errors import LayoutError
from hp_census._inputs.job import Job
from hp_census._inputs.layout import Layout
from hp_census._setup.axes.axis import Axis, Ranks, divisors
from hp_census._setup.hp_packages import PlanResult
from hp_census._setup.structure import Outline, decoder_layers, embedding_and_head


class PipelineParallel(Axis):
    name, searched = "pp", ("pp_split",)

    def check(self, model: Any, job: Job) -> None:
        if not decoder_layers(model):
            raise LayoutError(f"--pp needs a list of layers to cut, and {type(model).__name__} has none")
        job.stage_layers(len(decoder_layers(model)))

    def prepare(self, model: Any, job: Job, outcome: PlanResult) -> None:
        embedding, head = embedding_and_head(model)
        if embedding is not None and head is not None and head.weight is embedding.weight:
            head.weight = nn.Parameter(torch.empty_like(head.weight), head.weight.requires_grad)
            outcome.notes.append("the embedding is tied to the head, so the first and the last stage each hold a copy")

    def groups(self, layout: Layout) -> dict[str, Ranks]:
        return {"pp": Ranks(layout.pp, layout.ranks // layout.pp)}

    def degrees(self, job: Job, outline: Outline) -> list[int]:
        return [pp for pp in divisors(job.ranks) if pp <= max(outline.depth, 1)]

    def candidates(self, job: Job, degree: int, outline: Outline, free: Collection[str]) -> Iterable[Job]:
        return [dataclasses.replace(job, pp=degree, pp_split=job.pp_split if degree == job.pp else ())]

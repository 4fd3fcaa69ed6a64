"""The table of training objectives, by the names that --objective takes."""

from hp_census._inputs.job import Job
from hp_census._setup.objectives.causal_lm import CausalLM
from hp_census._setup.objectives.classification import Classification
from hp_census._setup.objectives.distillation import Distillation
from hp_census._setup.objectives.grpo import GRPO, RLOO
from hp_census._setup.objectives.preferences import DPO, KTO
from hp_census._setup.objectives.verl import VerlUpdate

_CLASSES = {"sft": CausalLM, "dpo": DPO, "kto": KTO, "grpo": GRPO, "rloo": RLOO, "distillation": Distillation}


def objective_of(job: Job) -> CausalLM:
    if job.classes and job.objective == "sft":
        return Classification(job)
    if job.head == "verl":
        return VerlUpdate(job)
    return _CLASSES[job.objective](job)

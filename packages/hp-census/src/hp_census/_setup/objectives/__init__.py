"""The table of training objectives, by the names that `Job.objective` gives."""

from hp_census._inputs.job import Job
from hp_census._setup.objectives.causal_lm import CausalLM
from hp_census._setup.objectives.dpo import DPO

OBJECTIVES = {"causal_lm": CausalLM, "dpo": DPO}


def objective_of(job: Job) -> CausalLM:
    return OBJECTIVES[job.objective](job)

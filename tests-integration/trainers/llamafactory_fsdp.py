"""Runs LLaMA-Factory's job.yaml under accelerate's FSDP2 on the CPU. Start it with torchrun."""

import os

from census_ranks import let_gloo_finish_first
from cpu_fsdp import use_fsdp2
from llamafactory.train.tuner import run_exp

use_fsdp2()
let_gloo_finish_first(int(os.environ["RANK"]))
run_exp()

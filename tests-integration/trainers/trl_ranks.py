"""`trl_ranks.py fsdp2|zero3 OBJECTIVE...` runs objectives of trl_job.py, sharded. Start it with torchrun."""

import sys

import trl_job
from accelerate import DistributedType, PartialState
from cpu_fsdp import use_fsdp2

sharding, *objectives = sys.argv[1:]
options = {"gradient_accumulation_steps": 2, "optim": "adamw_torch"}
if sharding == "fsdp2":
    use_fsdp2()
    options |= {"ddp_backend": "gloo"}
else:
    # With DeepSpeed and no accelerator, accelerate would take each rank to be alone, and gather no metric.
    PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_CPU)
    # No parameter is small enough to stay gathered, and none is kept for its next use.
    limits = ("param_persistence_threshold", "max_reuse_distance", "prefetch_bucket_size")
    zero = {"stage": 3, "reduce_bucket_size": 4096} | {f"stage3_{name}": 0 for name in limits}
    auto = dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"), "auto")
    options |= {
        "use_cpu": False,
        "deepspeed": {"zero_optimization": zero, "zero_force_ds_cpu_optimizer": False, **auto},
    }
trl_job.train(objectives, **options)

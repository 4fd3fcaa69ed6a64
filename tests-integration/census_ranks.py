"""One of two real gloo ranks: `python census_ranks.py RANK FOLDER CASES`. Writes each case's figures to the folder."""

import datetime
import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from census_support import language_loss, real_model, real_peak_bytes, storage_bytes
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import hp_modules

SEQ_LEN = 128


def shard(model, mesh, mixed):
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32) if mixed else MixedPrecisionPolicy()
    for unit in (*model.model.layers, model):
        fully_shard(unit, mesh=mesh, mp_policy=policy)


def split(model, mesh):
    plan = {f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"}
    plan |= {"mlp.gate_proj": ColwiseParallel(), "mlp.up_proj": ColwiseParallel()}
    plan |= {"self_attn.o_proj": RowwiseParallel(), "mlp.down_proj": RowwiseParallel()}
    for layer in model.model.layers:
        parallelize_module(layer, mesh, plan)
    parallelize_module(model.model.embed_tokens, mesh, RowwiseParallel(input_layouts=Replicate()))
    parallelize_module(model.lm_head, mesh, ColwiseParallel(output_layouts=Replicate()))


def measure(mesh, model_type, changes, degree, plan="none", recompute="none", mixed=False):
    torch.manual_seed(0)
    model = real_model(model_type, **changes)
    if plan == "fused":
        hp_modules.fuse(model, quiet=True)
    if recompute == "full":
        model.activation_checkpointing_enable()
    if degree == "fsdp":
        shard(model, mesh, mixed)
    else:
        split(model, mesh)
    groups = [[p for p in model.parameters() if isinstance(p, DTensor) == sharded] for sharded in (True, False)]
    optimizer = torch.optim.AdamW([{"params": group} for group in groups if group])
    # Gloo's own thread may be the last to let go of a buffer. That is late, and the profiler misses it: either way
    # a step can only seem larger than it is.
    peak = min(real_peak_bytes(model, *language_loss(model, SEQ_LEN), [optimizer]) for _ in range(2))
    return {"peak_bytes": peak, "parameter_bytes": storage_bytes(model.parameters())}


def let_gloo_finish_first(rank):
    """On one core, where a thread that wakes does not preempt, gloo lets go of a buffer before the caller resumes."""
    if hasattr(os, "SCHED_BATCH"):
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, {cores[rank % len(cores)]})
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


if __name__ == "__main__":
    rank, folder, cases = int(sys.argv[1]), Path(sys.argv[2]), json.loads(sys.argv[3])
    let_gloo_finish_first(rank)
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=datetime.timedelta(minutes=5))
    mesh = init_device_mesh("cpu", (2,))
    figures = {name: measure(mesh, **case) for name, case in cases.items()}
    (folder / f"{rank}.json").write_text(json.dumps(figures))
    dist.destroy_process_group()

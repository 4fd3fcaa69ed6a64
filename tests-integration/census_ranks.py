"""One of several real gloo ranks: `python census_ranks.py RANK RANKS FOLDER CASES`. Writes its figures to the folder.

A case holds keywords of `census`. Here they are carried out with torch's and Transformers' own machinery, and none of
the census's.
"""

import collections
import contextlib
import datetime
import functools
import itertools
import json
import os
import re
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from census_support import MainCopies, allocations, local, real_model, storage_bytes
from torch import nn
from torch.distributed import _functional_collectives as collectives
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, parallel
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, loss_parallel, parallelize_module
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import hp_modules

SEQ_LEN = 128
DEFAULTS = {"dtype": "float32", "precision": "pure", "plan": "none", "recompute": "none", "seq_len": SEQ_LEN}
DEFAULTS |= {"fsdp": 1, "tp": 1, "ep": 1, "cp": 1, "pp": 1, "cp_scheme": "ulysses", "pp_schedule": "1f1b"}
DEFAULTS |= {"global_batch": None, "loss_parallel": False, "lora": None, "sequence_parallel": False}
SCHEDULES = {"1f1b": "Schedule1F1B", "gpipe": "ScheduleGPipe", "interleaved": "ScheduleInterleaved1F1B"}


@functools.cache
def mesh_of(**axes):
    return init_device_mesh("cpu", tuple(axes.values()), mesh_dim_names=tuple(axes))


def split_sequence(model, mesh):
    """torch's styles keep a block's gathered input for the backward."""
    prepare, tokens, whole = parallel.PrepareModuleInput, Shard(1), Replicate()
    layers, name = model.model.layers, "hidden_states"
    parallelize_module(
        layers[0], mesh, prepare(input_layouts=whole, desired_input_layouts=tokens, use_local_output=True)
    )
    for layer in layers:
        attention = prepare(input_kwarg_layouts={name: tokens}, desired_input_kwarg_layouts={name: whole})
        mlp = prepare(input_layouts=tokens, desired_input_layouts=whole)
        parallelize_module(layer, mesh, {"self_attn": attention, "mlp": mlp})
    gather = parallel.PrepareModuleOutput(output_layouts=tokens, desired_output_layouts=whole)
    parallelize_module(model.model.norm, mesh, gather)


def split_tensors(model, job, mesh):
    plan = {f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"}
    plan |= {"mlp.gate_proj": ColwiseParallel(), "mlp.up_proj": ColwiseParallel()}
    plan |= {"self_attn.o_proj": RowwiseParallel(), "mlp.down_proj": RowwiseParallel()}
    if job.sequence_parallel:
        split_sequence(model, mesh)
        plan |= {name: RowwiseParallel(output_layouts=Shard(1)) for name in ("self_attn.o_proj", "mlp.down_proj")}
    if job.lora:
        import peft

        peft.inject_adapter_in_model(peft.LoraConfig(r=job.lora, target_modules=list(plan)), model)
        factor = {ColwiseParallel: "lora_B.default", RowwiseParallel: "lora_A.default"}
        plan = {f"{name}.{part}": style for name, style in plan.items() for part in ("base_layer", factor[type(style)])}
    for layer in model.model.layers:
        parallelize_module(layer, mesh, plan)
    parallelize_module(model.model.embed_tokens, mesh, RowwiseParallel(input_layouts=Replicate()))
    head = ColwiseParallel(use_local_output=False) if job.loss_parallel else ColwiseParallel(output_layouts=Replicate())
    parallelize_module(model.lm_head, mesh, head)


def split_experts(model, meshes):
    """Transformers' all-to-all dispatch, behind a router that gives every expert its exact share."""
    from transformers.distributed.expert_parallel import apply_expert_parallelism

    def balance(router, args, outputs):
        choices = outputs[-1]
        choices.data.copy_(torch.arange(choices.numel()).view_as(choices) % router.num_experts)

    plan = {}
    for number, layer in enumerate(model.model.layers):
        layer.mlp.gate.register_forward_hook(balance)
        name = f"model.layers.{number}.mlp.experts"
        plan |= {
            f"{name}.gate_up_proj": "grouped_gemm",
            f"{name}.down_proj": "grouped_gemm",
            name: "ep_dispatch_experts",
        }
    apply_expert_parallelism(model, meshes["ep"], meshes["alone"], plan, "all_to_all")


def split_attention(job, mesh):
    """Context parallelism around torch's attention, on `[B, N, S / cp, D]`."""
    attend = nn.functional.scaled_dot_product_attention

    def swap(tensor, cut, join):
        parts = torch.stack(tensor.chunk(job.cp, cut))
        return torch.cat(collectives.all_to_all_single_autograd(parts, None, None, mesh).unbind(), join)

    def ulysses(*heads, **options):
        return swap(attend(*(swap(each, 1, 2) for each in heads), **options), 2, 1)

    def gathered(query, key, value, **options):
        key, value = (collectives.all_gather_tensor_autograd(each.contiguous(), 2, mesh) for each in (key, value))
        mask = torch.ones(query.shape[2], key.shape[2], dtype=torch.bool).tril_(mesh.get_local_rank() * query.shape[2])
        return attend(query, key, value, **{**options, "attn_mask": mask, "is_causal": False})

    split = ulysses if job.cp_scheme == "ulysses" else gathered
    return mock.patch.object(nn.functional, "scaled_dot_product_attention", split)


class Stage(nn.Module):
    def __init__(self, model, index, count):
        super().__init__()
        decoder, each = model.model, len(model.model.layers) // count
        self.embed = decoder.embed_tokens if index == 0 else None
        self.layers, self.rotary = decoder.layers[index * each : (index + 1) * each], decoder.rotary_emb
        self.head = nn.Sequential(decoder.norm, model.lm_head) if index == count - 1 else nn.Identity()

    def forward(self, x):
        x = x if self.embed is None else self.embed(x)
        tables = self.rotary(x, torch.arange(x.shape[1])[None])
        for layer in self.layers:
            x = layer(x, position_embeddings=tables)
        return self.head(x)


def shard(root, layers, job, meshes):
    mixed = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    policy = MixedPrecisionPolicy() if job.precision == "pure" else mixed
    for layer in layers:
        if job.ep > 1:
            fully_shard(layer.mlp.experts, mesh=meshes["experts"], mp_policy=policy)
        fully_shard(layer, mesh=meshes["fsdp"], mp_policy=policy)
    fully_shard(root, mesh=meshes["fsdp"], mp_policy=policy)


def pipeline(model, job, meshes, tokens):
    """This rank's stages, and a function that runs all of a step's passes."""
    rank, count = meshes["pp"].get_local_rank(), job.pp * (2 if job.pp_schedule == "interleaved" else 1)
    modules = {index: Stage(model, index, count) for index in range(rank, count, job.pp)}
    for module in modules.values() if job.fsdp > 1 else ():
        shard(module, module.layers, job, meshes)
    group, cpu = meshes["pp"].get_group(), torch.device("cpu")
    stages = [pipelining.PipelineStage(module, index, count, cpu, group=group) for index, module in modules.items()]
    loss = functools.partial(model.loss_function, vocab_size=model.config.vocab_size)
    schedule = getattr(pipelining, SCHEDULES[job.pp_schedule])(
        stages if len(stages) > 1 else stages[0], len(tokens), loss
    )

    def passes():
        schedule.step(*[tokens] * (rank == 0), target=tokens if rank == job.pp - 1 else None, return_outputs=False)

    def buffers():
        received = [
            info for stage in stages for info in (*stage.args_recv_info.values(), *stage.grad_recv_info.values())
        ]
        return [each.buffer for info in received for each in info if getattr(each, "buffer", None) is not None]

    return nn.ModuleList(modules.values()), passes, buffers


class Traffic(TorchDispatchMode):
    """Sums the larger side of each collective that reaches the process group, by its kind."""

    KINDS = {"all_?gather": "all_gather", "reduce_scatter": "reduce_scatter", "all_?reduce": "all_reduce"}  # noqa: RUF012
    KINDS |= {"all_?to_?all": "all_to_all", "send": "send"}

    def __init__(self):
        super().__init__()
        self.bytes = collections.Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented
        result = func(*args, **(kwargs or {}))
        for pattern, kind in self.KINDS.items():
            if "c10d" in func.namespace and re.search(pattern, func.name()):
                self.bytes[kind] += max(each.nbytes for each in tree_leaves((args, result)) if torch.is_tensor(each))
        return result


def sum_over_replicas(model, mesh):
    """What DDP does, without its buckets. In these cases no two ranks have the same experts."""
    for name, weight in model.named_parameters():
        if mesh.size() > 1 and weight.grad is not None and ".experts." not in name:
            dist.all_reduce(local(weight.grad), group=mesh.get_group())


def measure(model_type, changes, **options):
    job, ranks = SimpleNamespace(**{**DEFAULTS, **options}), dist.get_world_size()
    stage_ranks = ranks // job.pp
    dense = mesh_of(pp=job.pp, replicas=stage_ranks // job.fsdp // job.tp, fsdp=job.fsdp, tp=job.tp)
    meshes = {"pp": dense["pp"], "fsdp": dense["replicas", "fsdp"] if dense["replicas"].size() > 1 else dense["fsdp"]}
    torch.manual_seed(0)
    model = real_model(model_type, torch.float32 if job.precision == "mixed" else getattr(torch, job.dtype), **changes)
    if job.plan == "fused":
        hp_modules.fuse(model, quiet=True)
    if job.recompute == "full":
        model.activation_checkpointing_enable()
    if job.tp > 1:
        split_tensors(model, job, dense["tp"])
    if job.ep > 1:
        sparse = mesh_of(experts=ranks // job.ep, ep=job.ep, alone=1)
        meshes |= {axis: sparse[axis] for axis in sparse.mesh_dim_names}
        split_experts(model, meshes)
    micro_batches = (job.global_batch or 0) // (stage_ranks // job.tp // job.cp) or 1
    tokens = torch.randint(5, model.config.vocab_size, (micro_batches, job.seq_len // job.cp))

    def passes():
        for batch in tokens.split(1):
            model(input_ids=batch, labels=batch, use_cache=False).loss.backward()

    buffers = list
    if job.pp > 1:
        model, passes, buffers = pipeline(model, job, meshes, tokens)
    elif job.fsdp > 1:
        shard(model, model.model.layers, job, meshes)
    with contextlib.ExitStack() as stack:
        if job.cp > 1:
            stack.enter_context(split_attention(job, mesh_of(rest=ranks // job.cp, cp=job.cp)["cp"]))
        if job.loss_parallel:
            stack.enter_context(loss_parallel())
        peak = peak_of(model, passes, lambda: [tokens, *buffers()], job.precision == "master")
        with Traffic() as traffic:
            passes()
            if job.fsdp == 1:
                sum_over_replicas(model, dense["replicas"])
    parameter_bytes = sum(local(weight).nbytes for weight in model.parameters())
    return {"peak_bytes": peak, "parameter_bytes": parameter_bytes, "collective_bytes": traffic.bytes}


def peak_of(model, passes, inputs, has_main_copies):
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    updated = MainCopies(trained) if has_main_copies else trained
    by_mesh = {weight.device_mesh if isinstance(weight, DTensor) else None for weight in updated}
    optimizer = torch.optim.AdamW(
        [{"params": [each for each in updated if getattr(each, "device_mesh", None) == mesh]} for mesh in by_mesh]
    )

    def step():
        passes()
        optimizer.step()
        optimizer.zero_grad()

    step()
    state = [tensor for entry in optimizer.state.values() for tensor in entry.values()]
    resident = storage_bytes([*model.parameters(), *updated, *model.buffers(), *inputs(), *state])
    # Gloo's own thread may be the last to let go of a buffer. That is late, and the profiler misses it: either way
    # a step can only seem larger than it is.
    return resident + min(max(itertools.accumulate(allocations(step))) for _ in range(3))


def let_gloo_finish_first(rank):
    """On one core, where a thread that wakes does not preempt, gloo lets go of a buffer before the caller resumes."""
    if hasattr(os, "SCHED_BATCH"):
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, {cores[rank % len(cores)]})
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


if __name__ == "__main__":
    rank, ranks, folder, cases = int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]), json.loads(sys.argv[4])
    let_gloo_finish_first(rank)
    store = dist.FileStore(str(folder / "store"), ranks)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks, timeout=datetime.timedelta(minutes=5))
    figures = {name: measure(**case) for name, case in cases.items()}
    (folder / f"{rank}.json").write_text(json.dumps(figures))
    dist.destroy_process_group()

"""One of two gloo ranks: `python training_ranks.py RANK FOLDER`. Saves what came of a step in each case."""

import datetime
import sys
import traceback
from pathlib import Path
from typing import NamedTuple

import budget_ranks
import peft
import torch
import torch.distributed as dist
import transformers
from modules_support import tiny_model
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from training_support import FAMILIES, padded_batch, with_operators
from transformers.distributed import DistributedConfig

import hp_modules

ROWS = 4


class Case(NamedTuple):
    setup: str
    family: str
    fuse_first: bool = False
    tied: bool = False
    lora: bool = False
    recompute: bool = False

    def __str__(self):
        return " ".join([self.setup, self.family, *(name for name in self._fields[2:] if getattr(self, name))])

    def model(self):
        """The stock model, whole."""
        model = tiny_model(self.family, tie_word_embeddings=self.tied)
        if self.recompute:
            model.activation_checkpointing_enable()
        if self.lora:
            torch.manual_seed(1)
            model.add_adapter(peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"], init_lora_weights=False))
        return model


CASES = [
    *(Case("ddp", family, fuse_first=True) for family in FAMILIES),
    Case("ddp", "qwen3", tied=True, recompute=True),
    *(Case("fsdp", family, fuse_first=True) for family in FAMILIES),
    *(Case("fsdp", "qwen3", fuse_first, tied=True, recompute=True) for fuse_first in (True, False)),
    Case("fsdp", "qwen3", fuse_first=True, lora=True),
    *(Case("fsdp-bf16", family, fuse_first=True) for family in FAMILIES),
    *(Case("tp", "llama", fuse_first) for fuse_first in (True, False)),
    # Transformers shards while it loads, so these are fused last.
    *(Case(f"transformers-{kind}", family) for kind in ("fsdp", "tp") for family in FAMILIES),
    *(Case("transformers-fsdp", "qwen3", tied=True), Case("transformers-fsdp-bf16", "qwen3")),
    *(Case("transformers-ep", family) for family in FAMILIES if family != "qwen3"),
]
DISTRIBUTED_CONFIGS = {
    "transformers-fsdp": {"fsdp_size": 2},
    "transformers-fsdp-bf16": {"fsdp_size": 2, "fsdp_mixed_precision": True},
    "transformers-tp": {"tp_size": 2},
    "transformers-ep": {"fsdp_size": 2, "ep_size": 2},
}


def distribute(model, case, mesh, folder):
    if case.setup == "ddp":  # DeepSeek-V4's indexer only selects, and gets no gradient
        return DistributedDataParallel(model, find_unused_parameters=case.family == "deepseek_v4")
    if case.setup in DISTRIBUTED_CONFIGS:
        model.save_pretrained(folder / str(case))
        dist.barrier()
        config = DistributedConfig(**DISTRIBUTED_CONFIGS[case.setup])
        return type(model).from_pretrained(folder / str(case), distributed_config=config).train()
    if case.setup == "tp":
        plan = {f"model.layers.*.self_attn.{name}_proj": ColwiseParallel() for name in "qkv"}
        plan |= {f"model.layers.*.mlp.{name}_proj": ColwiseParallel() for name in ("gate", "up")}
        plan |= {f"model.layers.*.{name}_proj": RowwiseParallel() for name in ("self_attn.o", "mlp.down")}
        return parallelize_module(model, mesh, plan)
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32) if "bf16" in case.setup else MixedPrecisionPolicy()
    for unit in (*model.model.layers, model):
        fully_shard(unit, mesh=mesh, mp_policy=policy)
    return model


def step(model, rank=0, ranks=1):
    """The loss and gradients of the whole batch, once averaged over `ranks` that each take a share of its rows."""
    batch = padded_batch(ROWS)
    tokens = (batch["labels"][:, 1:] != -100).sum()
    share = {name: rows.chunk(ranks)[rank] for name, rows in batch.items()}
    loss = model(**share, use_cache=False, num_items_in_batch=tokens / ranks).loss
    loss.backward()
    named = getattr(model, "module", model).named_parameters()
    return {"loss": loss.detach()} | {name: p.grad for name, p in named if p.grad is not None}


def run(case, mesh, folder, fused=True):
    model = case.model()
    if fused and case.fuse_first:
        hp_modules.fuse(model, quiet=True)
    model = distribute(model, case, mesh, folder)
    if fused and not case.fuse_first:
        hp_modules.fuse(model, quiet=True)
    share = () if case.setup.endswith("tp") else (dist.get_rank(), 2)
    results, operators = with_operators(step, model, *share)
    results = {name: value.full_tensor() if isinstance(value, DTensor) else value for name, value in results.items()}
    dist.all_reduce(results["loss"].div_(2))
    return results, operators


if __name__ == "__main__":
    rank, folder = int(sys.argv[1]), Path(sys.argv[2])
    transformers.logging.disable_progress_bar()
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=datetime.timedelta(minutes=5))
    mesh, outcomes = init_device_mesh("cpu", (2,)), {}
    for case in CASES:
        try:
            outcomes[str(case)] = {"fused": run(case, mesh, folder)}
            if "bf16" in case.setup:
                outcomes[str(case)]["stock"] = run(case, mesh, folder, fused=False)
        except Exception:  # both ranks fail alike, so the other cases can still run
            outcomes[str(case)] = traceback.format_exc()
    outcomes["budget"] = budget_ranks.run(mesh)
    torch.save(outcomes, folder / f"{rank}.pt")
    dist.destroy_process_group()

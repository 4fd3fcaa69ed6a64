"""An activation budget on two ranks whose batches differ in length. `training_ranks.py` runs this on each."""

import collections
import copy

import torch.distributed as dist
from modules_support import batch, tiny_model
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import hp_modules

LAYERS, BUDGET = 3, 200_000  # It holds the first rank's batch, and one layer of the second's.
SETUPS = ("fsdp around the checkpoint", "fsdp inside the checkpoint", "tensor parallel", "own collective")


def _call_other_rank(module, args):
    dist.all_reduce(args[0].new_ones(1))


def _step(stock, setup, mesh, limit):
    model, rank = copy.deepcopy(stock), dist.get_rank()
    layers, length = list(model.model.layers), (8, 24)[rank]
    if setup == "tensor parallel":  # These ranks share a batch, so their budgets differ instead.
        plan = {f"model.layers.*.mlp.{name}_proj": ColwiseParallel() for name in ("gate", "up")}
        parallelize_module(model, mesh, plan | {"model.layers.*.mlp.down_proj": RowwiseParallel()})
        length, limit = 24, limit and limit * (4, 1)[rank]
    hp_modules.fuse(model, quiet=True, activation_budget=limit)
    runs = collections.Counter()
    for number, layer in enumerate(layers):
        layer.self_attn.register_forward_hook(lambda *_, number=number: runs.update([number]))
        if setup == "own collective":
            layer.mlp.register_forward_pre_hook(_call_other_rank)
        if setup == "fsdp inside the checkpoint":
            model.model.layers[number] = checkpoint_wrapper(layer)
    if setup != "fsdp inside the checkpoint":
        model.activation_checkpointing_enable()
    if setup.startswith("fsdp"):
        for unit in (*layers, model):
            fully_shard(unit, mesh=mesh)
    for _ in range(2):  # Only the first step watches for collectives.
        runs.clear()
        model(**batch(length=length)).loss.backward()
    gradients = {name: weight.grad for name, weight in model.named_parameters()}
    gradients = {name: each.full_tensor() if isinstance(each, DTensor) else each for name, each in gradients.items()}
    return gradients, [runs[number] for number in range(LAYERS)]


def run(mesh):
    """For each set-up, the gradients and the runs of each layer, with the budget and without."""
    stock = tiny_model("qwen3", num_hidden_layers=LAYERS)
    return {setup: [_step(stock, setup, mesh, limit) for limit in (BUDGET, None)] for setup in SETUPS}

"""`check` and `unfuse` under DDP and FSDP2, in a process group of one gloo rank."""

import sys

import pytest
import torch
import torch.distributed as dist
from modules_support import assert_same_results, batch, fused_copy, kernel_calls, tiny_model, training_step
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import hp_modules


@pytest.fixture
def mesh(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    dist.init_process_group("gloo", store=dist.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


def test_a_check_makes_no_collective_and_ddp_goes_on_making_its_own(mesh):
    model, buckets = torch.nn.parallel.DistributedDataParallel(fused_copy(tiny_model())), []
    model.register_comm_hook(None, lambda state, bucket: buckets.append(bucket) or allreduce_hook(state, bucket))
    assert hp_modules.check(model, batch()).ok
    assert not buckets
    training_step(model)
    assert buckets


def test_a_sharded_model_is_unfused_but_not_checked(mesh):
    stock = tiny_model("qwen3_moe")
    model = fused_copy(stock)
    for unit in (*model.model.layers, model):
        fully_shard(unit, mesh=mesh)
    training_step(model)
    with pytest.raises(ValueError, match="call it before sharding"):
        hp_modules.check(model)
    hp_modules.unfuse(model)
    assert not kernel_calls(training_step, model)
    results = {name: value if name == "loss" else value.full_tensor() for name, value in training_step(model).items()}
    assert_same_results(results, training_step(stock), tolerance=1e-6)
    assert hp_modules.fuse(model, quiet=True).replaced
    assert kernel_calls(training_step, model)

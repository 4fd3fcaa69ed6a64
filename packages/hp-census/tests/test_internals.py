"""The private names of torch and Transformers that the census uses still exist, and still do what it relies on.

A name that `_internals` binds on import needs no test of its existence: every test here would fail without it.
"""

import pytest
import torch
import torch.distributed as dist
import transformers
from census_support import real_model, small_census
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from hp_census import _internals

aten = torch.ops.aten


class Operators(_internals.DispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **kwargs or {})


def test_dispatch_modes():
    with Operators() as mode:
        x = torch.ones(2)
        with _internals.no_dispatch():
            x.sin()
    assert mode.seen == [aten.ones.default]
    assert not hasattr(Operators.__torch_dispatch__, "__wrapped__")  # torch has not added its guard against Dynamo.
    assert not _internals.in_fake_mode()
    with _internals.fake_tensor.FakeTensorMode():
        assert _internals.in_fake_mode()
        with _internals.fake_tensor.unset_fake_temporarily():
            assert not _internals.in_fake_mode()


@pytest.mark.parametrize("name", ["DataDependentOutput", "DynamicOutputShape", "UnsupportedOperator"])
def test_the_errors_of_fake_tensors(name):
    assert issubclass(getattr(_internals.fake_tensor, f"{name}Exception"), Exception)


def test_schemas_and_kernels():
    assert _internals.schema_of(aten.add_.Tensor).is_mutable
    assert _internals.parse_schema("f(Tensor x) -> Tensor").arguments[0].name == "x"
    assert _internals.has_kernel("aten::linear", "CompositeImplicitAutograd")
    assert not _internals.has_kernel("aten::linear", "CPU")
    assert _internals.run_kernel(aten.neg.default, "CPU", (torch.ones(()),), {}) == -1


def test_autograd_numbers_its_nodes_and_tells_which_is_running():
    x, running = torch.ones(2, requires_grad=True), []
    number = _internals.next_node_number()
    y = x.sin()
    assert _internals.node_number(y.grad_fn) == number
    y.grad_fn.register_prehook(lambda _: running.append(_internals.node_number(_internals.running_node())))
    y.sum().backward()
    assert (running, _internals.running_node()) == ([number], None)
    with _internals.below_autograd():
        assert x.sin().grad_fn is None


def test_a_wrapped_call_is_outside_the_hooks_and_leaves_the_module_looking_the_same():
    module, order = nn.BatchNorm1d(2), []
    module.register_forward_pre_hook(lambda *_: order.append("hook"))
    for name in ("inner", "outer"):
        _internals.wrap_call(module, lambda call, x, name=name: order.append(name) or call(x))
    module(torch.ones(3, 2))
    assert order == ["outer", "inner", "hook"]
    assert [len(table) for table in _internals.forward_hook_tables(module)] == [0, 1]
    assert [len(table) for table in _internals.tensor_tables(module)] == [2, 3]
    assert not [key for key in vars(module) if key.startswith("_") and key not in _internals.MODULE_BOOKKEEPING]


def test_operators_that_go_by_name():
    names = {_internals.WAIT_TENSOR, _internals.ALL_GATHER, _internals.REDUCE_SCATTER}
    if torch.__version__ >= "2.13":  # torch 2.7.1 has neither.
        names |= {_internals.GROUPED_MM, _internals.WRAP_TENSOR}
    assert names <= set(torch._C._dispatch_get_all_op_names())


def test_a_foreach_update_is_known_by_its_operators():
    weight = nn.Parameter(torch.ones(2))
    weight.grad = torch.ones(2)
    with Operators() as mode:
        torch.optim.AdamW([weight], foreach=True).step()
    assert _internals.foreach_sqrt.default in mode.seen
    assert _internals.foreach_sqrt.__name__.startswith(_internals.FOREACH_PREFIX)


def test_fsdp_on_a_fake_process_group(monkeypatch):
    monkeypatch.setattr("sys.excepthook", None)  # The process group replaces it.
    layer = nn.Linear(4, 4, bias=False)
    dist.init_process_group("fake", store=_internals.fake_store(), rank=0, world_size=2)
    try:
        fully_shard(layer, mesh=init_device_mesh("cpu", (2,)))
        with Operators() as mode:
            layer(torch.ones(4))
    finally:
        dist.destroy_process_group()
    assert {_internals.FSDP_COPY_IN, _internals.ALL_GATHER} <= {func.name() for func in mode.seen}


def test_transformers_builds_from_a_config_and_lists_its_fp32_modules():
    config = real_model("deepseek_v4", num_hidden_layers=1).config
    with torch.device("meta"):
        model = _internals.from_config_of(transformers.DeepseekV4ForCausalLM)(config, dtype=torch.bfloat16)
    assert model.lm_head.weight.dtype == torch.bfloat16
    assert _internals.fp32_module_patterns(model)[0]
    assert "_is_hf_initialized" in vars(real_model("llama", num_hidden_layers=1).lm_head)


@pytest.mark.parametrize(("device_type", "dtype"), [("npu", torch.bool), ("cuda", torch.float32)])
def test_transformers_attention_takes_the_devices_branch(device_type, dtype, monkeypatch):
    masks, x = [], torch.ones(1, 1, 2, 2)
    monkeypatch.setattr(
        nn.functional, "scaled_dot_product_attention", lambda *_, attn_mask, **__: masks.append(attn_mask) or x
    )
    with _internals.transformers_attention_on(device_type):
        sdpa_attention_forward(nn.Module(), x, x, x, x)
    assert masks[0].dtype == dtype


def test_replacing_a_name_that_has_moved_is_an_error_and_changes_nothing():
    with pytest.raises(AttributeError, match="moved"), _internals.replacing(torch, {"pi": 3, "moved": 0}):
        pass
    assert torch.pi > 3


def test_a_split_embedding_is_priced_after_another_that_gave_the_same_tensor():
    def peak(precision):
        changes = {"tie_word_embeddings": True, "num_hidden_layers": 1}
        return small_census("llama", changes, tp=2, seq_len=24, dtype="bf16", precision=precision).peak_bytes

    assert peak("mixed") > peak("pure")

import copy
import functools
import pickle
from unittest import mock

import peft
import pytest
import torch
import transformers
from modules_support import (
    assert_same_results,
    assert_same_text,
    assert_same_training,
    fused_copy,
    kernel_calls,
    tiny_config,
    tiny_model,
    training_step,
)
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.checkpoint import checkpoint
from transformers.integrations.moe import ExpertsInterface

import hp_modules
from hp_ops.simulation import simulate

FAMILIES = ["qwen3_moe", "qwen3_next", "qwen3_5_moe", "mixtral", "deepseek_v3", "deepseek_v4"]
# In fp32 on a CPU the torch back end runs the layer as one op; everything else composes the four operators.
PATHS = ["torch", "triton"]
on_each_path = pytest.mark.parametrize("backend", PATHS)


@pytest.fixture(autouse=True)
def _fresh_buffers_are_nan():
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


def experts_of(family="qwen3_moe", **settings):
    return tiny_model(family, **settings).model.layers[-1].mlp.experts


def routed(tokens=10, dtype=torch.float32, choices=4):
    generator = torch.Generator().manual_seed(0)
    probs, indices = torch.rand(tokens, choices, generator=generator).topk(2)
    return torch.randn(tokens, 32, generator=generator).to(dtype), indices, probs


def step(experts, tokens, indices, probs, call=None):
    experts.zero_grad()
    tokens, probs = tokens.detach().requires_grad_(), probs.detach().requires_grad_()
    out = (experts if call is None else call)(tokens, indices, probs)
    out.backward(torch.arange(out.numel()).view(out.shape).cos().to(out.dtype))
    results = {"out": out.detach(), "tokens": tokens.grad, "probs": probs.grad}
    return results | {name: p.grad for name, p in experts.named_parameters() if p.grad is not None}


def is_fused(function, *arguments):
    return any(name in ("experts_forward", "grouped_matmul_forward") for name, _ in kernel_calls(function, *arguments))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_fused_model_matches_loss_gradients_and_greedy_text(family):
    stock = tiny_model(family)
    fused = fused_copy(stock)
    assert is_fused(training_step, fused)
    assert_same_training(stock, fused)
    assert_same_text(stock, fused)


@pytest.mark.parametrize("backend", ["eager", "torch", "triton"])
def test_each_back_end_matches_with_a_limit_that_bites(backend):
    stock = experts_of("deepseek_v4")
    expected = step(stock, *routed())
    assert_same_results(step(fused_copy(stock, backend), *routed()), expected, 1e-5)
    stock.limit = 100.0
    assert not torch.allclose(stock(*routed()), expected["out"], atol=1e-2)


@pytest.mark.parametrize("autocast", [False, True], ids=["bf16", "autocast"])
def test_half_precision_with_fp32_routing_weights(autocast):
    stock, dtype = experts_of(), torch.float32 if autocast else torch.bfloat16
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        results = step(fused_copy(stock).to(dtype), *routed(dtype=dtype))
    assert results["out"].dtype == dtype
    assert_same_results(results, step(stock, *routed()), 2e-2)


@pytest.mark.parametrize("frozen", [["gate_up_proj"], ["down_proj"], ["gate_up_proj", "down_proj"]], ids="+".join)
@on_each_path
def test_frozen_weights(frozen, backend):
    stock = experts_of()
    for name in frozen:
        getattr(stock, name).requires_grad_(False)
    assert_same_results(step(fused_copy(stock, backend), *routed()), step(stock, *routed()), 1e-5)


@on_each_path
def test_unused_experts_and_no_tokens_give_exact_zero_gradients(backend):
    fused = fused_copy(experts_of(), backend)
    for arguments, used in ((routed(choices=2), 2), (routed(tokens=0), 0)):
        results = step(fused, *arguments)
        for name in ("gate_up_proj", "down_proj"):
            assert results[name].flatten(1).any(1).tolist() == [expert < used for expert in range(4)]


@on_each_path
def test_routes_to_another_ranks_experts_add_nothing(backend):
    stock, arguments = experts_of(), routed(choices=5)
    stock.config._experts_implementation = "eager"
    assert (arguments[1] == stock.num_experts).any()
    assert_same_results(step(fused_copy(stock, backend), *arguments), step(stock, *arguments), 1e-5)


@on_each_path
def test_a_dry_run_reads_no_value(backend):
    fused = fused_copy(experts_of(), backend)
    with simulate("cpu", dry_run=True) as simulation, FakeTensorMode():
        weights = {name: torch.empty(p.shape, requires_grad=True) for name, p in fused.named_parameters()}
        arguments = torch.empty(9000, 32), torch.empty(9000, 2, dtype=torch.int64), torch.empty(9000, 2)
        torch.func.functional_call(fused, weights, arguments).sum().backward()
    assert all(weight.grad.shape == weight.shape for weight in weights.values())
    assert simulation.choices["moe_token_permute"] == {backend}


def test_a_devices_path_saves_only_a_byte_a_route_more_than_the_hosts():
    """That byte says whether the route is this rank's, which the host reads from the groups' ends."""
    stock = experts_of()
    host, device = (bytes_saved_beyond_inputs(fused_copy(stock, backend), *routed()) for backend in ("torch", "triton"))
    assert device == host + routed()[1].numel()


def bytes_saved_beyond_inputs(experts, tokens, indices, probs):
    held = {}

    def pack(tensor):
        held[tensor.untyped_storage()._cdata] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        experts(tokens.requires_grad_(), indices, probs.requires_grad_())
    for tensor in (tokens, indices, probs, *experts.parameters()):
        held.pop(tensor.untyped_storage()._cdata, None)
    return sum(storage.nbytes() for storage in held.values())


def test_saves_the_gate_and_up_projections_and_the_order_on_fake_tensors():
    config = transformers.Qwen3MoeConfig(experts_implementation="grouped_mm")
    tokens, routes = 4096, config.num_experts_per_tok
    with FakeTensorMode():
        experts = transformers.models.qwen3_moe.modeling_qwen3_moe.Qwen3MoeExperts(config)
        for name, parameter in list(experts.named_parameters()):
            setattr(experts, name, torch.nn.Parameter(parameter.bfloat16()))
        hidden = torch.empty(tokens, config.hidden_size, dtype=torch.bfloat16)
        arguments = hidden, torch.zeros(tokens, routes, dtype=torch.int64), hidden.new_empty(tokens, routes)
        stock = bytes_saved_beyond_inputs(experts, *arguments)
        fused = bytes_saved_beyond_inputs(hp_modules.GroupedExperts(module=experts), *arguments)
    assert fused == tokens * routes * (2 * config.moe_intermediate_size * 2 + 5) + config.num_experts * 4
    assert fused < stock / 4


def test_a_model_that_shares_the_config_is_left_as_it_was():
    config = tiny_config("qwen3_moe")
    student, teacher = transformers.Qwen3MoeForCausalLM(config), transformers.Qwen3MoeForCausalLM(config)
    implementation, keys = config._experts_implementation, list(student.state_dict())
    hp_modules.fuse(student, quiet=True)
    assert is_fused(training_step, student)
    assert not is_fused(training_step, teacher)
    assert (config._experts_implementation, list(student.state_dict())) == (implementation, keys)
    assert not hp_modules.fuse(student, quiet=True).replaced


def test_a_pickle_runs_where_nothing_was_fused_and_a_copy_has_its_own_weights():
    fused = fused_copy(experts_of())
    expected, pickled, twin = step(fused, *routed()), pickle.dumps(fused), copy.deepcopy(fused)
    fused.down_proj.data.zero_()
    with mock.patch.dict(ExpertsInterface._global_mapping, clear=True):
        for experts in (pickle.loads(pickled), twin):
            assert is_fused(experts, *routed())
            assert_same_results(step(experts, *routed()), expected, 0)


def test_a_wrapper_that_holds_the_forward_keeps_running_above_the_fused_experts():
    experts = experts_of()
    expected, inner = 2 * experts(*routed()), experts.forward
    experts.forward = lambda *arguments: 2 * inner(*arguments)
    hp_modules.fuse(experts, quiet=True)
    assert is_fused(experts, *routed())
    torch.testing.assert_close(experts(*routed()), expected)


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm"])
def test_a_hook_on_the_activation_still_runs(implementation):
    stock = experts_of(experts_implementation=implementation)
    fused = fused_copy(stock)
    for experts in (stock, fused):
        experts.act_fn.register_forward_hook(lambda module, arguments, out: out + 1)
    assert_same_results(step(fused, *routed()), step(stock, *routed()), 1e-6)


@pytest.mark.parametrize(
    ("family", "settings", "reason"),
    [("mixtral", {"hidden_act": "relu"}, "relu"), ("deepseek_v4", {"swiglu_limit": 0.0}, "clamps at [0.0]")],
)
def test_experts_that_compute_something_else_are_left_alone(family, settings, reason):
    report = hp_modules.fuse(experts_of(family, **settings), quiet=True)
    assert not report.replaced
    assert reason in report.skipped[""]


@pytest.mark.parametrize("fuse_first", [True, False])
def test_lora_on_the_expert_weights(fuse_first):
    def adapted(model):
        torch.manual_seed(0)
        targets = ["experts.gate_up_proj", "experts.down_proj"]
        return peft.get_peft_model(
            model, peft.LoraConfig(r=2, target_modules=[], target_parameters=targets, init_lora_weights=False)
        )

    stock = adapted(tiny_model("mixtral"))
    fused = adapted(fused_copy(tiny_model("mixtral"))) if fuse_first else fused_copy(stock)
    assert is_fused(training_step, fused)
    assert_same_training(stock, fused)


@pytest.mark.parametrize("reentrant", [False, True])
@on_each_path
def test_gradient_checkpointing(reentrant, backend):
    stock = experts_of()
    fused = fused_copy(stock, backend)
    call = functools.partial(checkpoint, fused, use_reentrant=reentrant)
    assert_same_results(step(fused, *routed(), call=call), step(stock, *routed()), 1e-5)


@on_each_path
def test_compiles_to_one_graph(backend):
    torch._dynamo.reset()
    stock = experts_of("deepseek_v4")
    fused = fused_copy(stock, backend)
    compiled = torch.compile(fused, fullgraph=True, backend="aot_eager")
    assert_same_results(step(fused, *routed(), call=compiled), step(stock, *routed()), 1e-5)

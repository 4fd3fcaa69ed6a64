"""Norms' outputs, and q and k after RoPE, are computed again in backward instead of being saved."""

import contextlib
import gc
import weakref

import peft
import pytest
import torch
from modules_support import (
    FAMILIES,
    assert_same_results,
    assert_same_training,
    batch,
    fused_copy,
    kernel_calls,
    saved_bytes,
    tiny_model,
    training_step,
)
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.distributed._composable import checkpoint as composable_checkpoint
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from hp_modules._core import recompute

TOKENS, HIDDEN, QUERY, KEY, LAYERS = 24, 32, 64, 32, 2
DEFAULT_MIN_BYTES = recompute.MIN_BYTES


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr(recompute, "MIN_BYTES", 1)


@contextlib.contextmanager
def saving_everything():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(recompute, "MIN_BYTES", 2**60)
        yield


def norms_and_rotations(function, *args):
    names = [name for name, _ in kernel_calls(function, *args)]
    return names.count("rms_norm_forward"), sum(name.startswith("rotary") and "forward" in name for name in names)


def extra_kernels(model):
    """How many more norms and rotations a step runs than it does when everything is saved."""
    with saving_everything():
        before = norms_and_rotations(training_step, model)
    after = norms_and_rotations(training_step, model)
    return after[0] - before[0], after[1] - before[1]


def bytes_spared(model):
    with saving_everything():
        before = saved_bytes(model)
    return before - saved_bytes(model)


def assert_unchanged_by_recomputing(model, step=training_step):
    with saving_everything():
        expected = step(model)
    assert_same_results(step(model), expected, tolerance=0)


class Watch(TorchDispatchMode):
    """Counts matrix products, and follows the storages that operators make. It sets no saved-tensor hooks."""

    def __init__(self):
        super().__init__()
        self.products, self.storages, self.peak = 0, weakref.WeakSet(), 0

    def held(self):
        return sum(storage.nbytes() for storage in self.storages)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.products += func.overloadpacket in flop_registry
        outputs = result if isinstance(result, tuple) else (result,)
        self.storages.update(out.untyped_storage() for out in outputs if torch.is_tensor(out) and not func.is_view)
        self.peak = max(self.peak, self.held())
        return result


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_trains_as_stock(family):
    stock = tiny_model(family)
    assert_same_training(stock, fused_copy(stock))


@pytest.mark.parametrize(
    ("family", "features", "extra"),
    [("llama", 2 * HIDDEN, (2, 0)), ("qwen3", 2 * HIDDEN + QUERY + KEY, (4, 2))],
)
def test_each_tensor_is_computed_once_and_hooks_see_the_saving(family, features, extra):
    model = fused_copy(tiny_model(family))
    weight_copies = 2 * HIDDEN
    assert bytes_spared(model) == 4 * LAYERS * (TOKENS * features - weight_copies)
    assert extra_kernels(model) == (LAYERS * extra[0], LAYERS * extra[1])


def test_the_peak_falls_and_no_product_is_repeated():
    model, inputs = fused_copy(tiny_model("qwen3")), batch(rows=16)
    with saving_everything(), Watch() as before:
        training_step(model, inputs)
    with Watch() as after:
        training_step(model, inputs)
    assert after.products == before.products > 0
    assert before.peak - after.peak >= 4 * 16 * 12 * (2 * HIDDEN + QUERY + KEY)


def test_small_tensors_are_saved(monkeypatch):
    monkeypatch.setattr(recompute, "MIN_BYTES", DEFAULT_MIN_BYTES)
    assert extra_kernels(fused_copy(tiny_model("qwen3"))) == (0, 0)


def test_an_input_that_the_router_saves_is_not_computed_again_for_the_shared_expert():
    model = fused_copy(tiny_model("deepseek_v3", first_k_dense_replace=0))
    assert extra_kernels(model) == (3 * LAYERS, 0)  # the input's norm, and the two latent ones


def test_packed_and_padded_batches():
    stock, inputs = tiny_model("qwen3"), batch()
    packed = inputs | {"position_ids": (torch.arange(12) % 5).expand(2, -1)}
    padded = inputs | {"attention_mask": (torch.arange(12) < torch.tensor([[12], [7]])).long()}
    for each in (packed, padded, inputs | {"use_cache": True}):
        assert_same_training(stock, fused_copy(stock), each)


def test_autocast_saves_no_cast_of_a_norms_output():
    model = fused_copy(tiny_model("qwen3"))

    def step(model):
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(**batch()).loss
        return dict(enumerate(torch.autograd.grad(loss, list(model.parameters()))))

    assert_unchanged_by_recomputing(model, step)
    with torch.autocast("cpu", torch.bfloat16):
        assert bytes_spared(model) == LAYERS * (2 * TOKENS * (5 * HIDDEN + QUERY + KEY) - 4 * 2 * HIDDEN)


@pytest.mark.parametrize(("dtype", "dropout"), [(torch.float32, 0), (torch.bfloat16, 0), (torch.float32, 0.5)], ids=str)
def test_lora(dtype, dropout):
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, lora_dropout=dropout)
    model = peft.get_peft_model(fused_copy(tiny_model("qwen3").to(dtype)), config)
    assert_unchanged_by_recomputing(model, lambda model: torch.manual_seed(0) and training_step(model))
    assert bytes_spared(model) > 0


def _double(tensor):
    tensor.mul_(2)


def _double_unseen(tensor):
    tensor.data.mul_(2)


@pytest.mark.parametrize("change", [_double, _double_unseen, lambda tensor: tensor * 2])
@pytest.mark.parametrize("name", ["input_layernorm", "self_attn.q_norm", "mlp", "self_attn.q_proj"])
def test_a_hook_that_changes_a_norms_output(name, change):
    stock = tiny_model("qwen3")
    fused = fused_copy(stock)
    for model in (stock, fused):
        module = model.model.layers[0].get_submodule(name)
        if "norm" in name:
            module.register_forward_hook(lambda module, args, out: change(out))
        else:
            module.register_forward_pre_hook(lambda module, args: change(args[0]))
    assert_same_training(stock, fused)


@pytest.mark.parametrize("changed", ["output", "weight"])
def test_a_change_between_the_norm_and_the_layer_is_noticed(changed):
    def step(layer):
        out = layer.post_attention_layernorm(x)
        with torch.no_grad():
            (out if changed == "output" else layer.post_attention_layernorm.weight).mul_(2)
        loss = layer.mlp(out).sum()
        del out
        return dict(enumerate(torch.autograd.grad(loss, list(layer.mlp.parameters()))))

    stock, x = tiny_model(), torch.randn(5, HIDDEN, requires_grad=True)
    assert_same_results(step(fused_copy(stock).model.layers[0]), step(stock.model.layers[0]))


@pytest.mark.parametrize("changed", ["input", "projection"])
def test_a_change_between_the_passes_raises(changed):
    layer, x = fused_copy(tiny_model()).model.layers[0], torch.randn(5, HIDDEN, requires_grad=True)
    out = layer.post_attention_layernorm(x)
    loss, edge = layer.mlp(out).sum(), torch.autograd.graph.get_gradient_edge(out)
    del out
    with torch.no_grad():
        (x if changed == "input" else layer.mlp.up_proj.weight).mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        torch.autograd.grad(loss, [layer.mlp.up_proj.weight, edge])  # The norm's own backward does not run.


@pytest.mark.parametrize("when", ["before the layer", "after the layer"])
def test_a_norms_weight_may_be_freed_as_fsdp_frees_it(when):
    stock, x = tiny_model(), torch.randn(5, HIDDEN, requires_grad=True)
    layer = fused_copy(stock).model.layers[0]
    out, storage = layer.post_attention_layernorm(x), layer.post_attention_layernorm.weight.untyped_storage()
    if when == "before the layer":
        storage.resize_(0)
    loss = layer.mlp(out).sum()
    del out
    storage.resize_(0)
    expected = stock.model.layers[0].mlp(stock.model.layers[0].post_attention_layernorm(x)).sum()
    torch.testing.assert_close(
        torch.autograd.grad(loss, layer.mlp.up_proj.weight),
        torch.autograd.grad(expected, stock.model.layers[0].mlp.up_proj.weight),
    )


@pytest.mark.parametrize("kind", ["reentrant", "non-reentrant", "composable"])
def test_checkpointing(kind):
    stock = tiny_model("qwen3")
    fused = fused_copy(stock)
    if kind == "composable":
        for layer in fused.model.layers:
            composable_checkpoint(layer)
    else:
        fused.gradient_checkpointing_enable({"use_reentrant": kind == "reentrant"})
        assert extra_kernels(fused) == (0, 0)
    assert_same_training(stock, fused)


@pytest.mark.parametrize(
    "hooks",
    [save_on_cpu, lambda: saved_tensors_hooks(lambda tensor: [tensor.detach().contiguous()], lambda box: box[0])],
)
def test_a_users_saved_tensor_hooks(hooks):
    stock = tiny_model("qwen3")
    with hooks():
        results = training_step(fused_copy(stock))
    assert_same_results(results, training_step(stock))


def test_a_retained_graph_gives_the_same_gradients_again_and_holds_no_more():
    model = fused_copy(tiny_model("qwen3"))
    with Watch() as watch:
        loss = model.model(batch()["input_ids"], use_cache=False).last_hidden_state.square().sum()
        held, weights = watch.held(), list(model.model.parameters())
        torch.autograd.grad(loss, weights, retain_graph=True)
        assert watch.held() == held
    first = torch.autograd.grad(loss, weights, retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(loss, weights), first, rtol=0, atol=0)


def test_a_dropped_graph_is_freed_at_once():
    model = fused_copy(tiny_model("qwen3"))
    gc.disable()
    try:
        with Watch() as watch:
            model(**batch())
        assert watch.peak > watch.held() == 0
    finally:
        gc.enable()


def test_compile_makes_one_graph():
    stock = tiny_model("qwen3", num_hidden_layers=1)
    fused = fused_copy(stock)
    fused.model.layers[0].compile(backend="aot_eager", fullgraph=True)
    assert_same_training(stock, fused)

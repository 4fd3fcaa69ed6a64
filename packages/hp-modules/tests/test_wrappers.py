"""No fused path goes around an adapter, a hook or a wrapper, whether it came before fusing or after."""

import copy
import functools
from collections import Counter
from unittest import mock

import peft
import pytest
import torch
import transformers
from accelerate import Accelerator, cpu_offload
from accelerate.hooks import AlignDevicesHook, ModelHook, add_hook_to_module, remove_hook_from_module
from accelerate.state import AcceleratorState
from modules_support import (
    assert_same_results,
    assert_same_text,
    assert_same_training,
    batch,
    fused_copy,
    kernel_calls,
    kernels_beside_attention,
    tiny_model,
    training_step,
)
from torch import distributed, nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module
from torch.nn.utils import parametrize, prune

import hp_modules
import hp_ops

either_order = pytest.mark.parametrize("fuse_first", [True, False], ids=["fused first", "fused last"])
# What a fused forward would otherwise use without calling it.
SKIPPABLE = ("model.layers.0.mlp.down_proj", "lm_head")


def changed_pair(change, fuse_first, family="qwen3"):
    """A stock model and a fused one that have been through the same change, which may return a wrapper."""
    pair = []
    for model in (tiny_model(family), fused_copy(tiny_model(family)) if fuse_first else tiny_model(family)):
        torch.manual_seed(1)
        pair.append(change(model) or model)
    if not fuse_first:
        hp_modules.fuse(pair[1], quiet=True)
    return pair


def operators_run(model):
    return {name.removesuffix("_forward") for name in kernels_beside_attention(model)}


class Doubling(nn.Module):
    def forward(self, weight):
        return 2 * weight


class DoublingHook(ModelHook):
    def post_forward(self, module, output):
        return 2 * output


class DoublingLinear(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


CHANGES = {
    "forward hook": lambda m: m.register_forward_hook(lambda _, args, output: 2 * output),
    "forward pre-hook": lambda m: m.register_forward_pre_hook(lambda _, args: 2 * args[0]),
    "backward hook": lambda m: m.register_full_backward_hook(lambda _, inputs, outputs: (2 * inputs[0],)),
    "backward pre-hook": lambda m: m.register_full_backward_pre_hook(lambda _, outputs: (2 * outputs[0],)),
    "accelerate": lambda m: add_hook_to_module(m, DoublingHook()),
    "parametrization": lambda m: parametrize.register_parametrization(m, "weight", Doubling()),
    "pruning": lambda m: prune.l1_unstructured(m, "weight", 0.5),
    "subclass": lambda m: setattr(m, "__class__", DoublingLinear),
}


@either_order
@pytest.mark.parametrize("kind", CHANGES)
def test_a_changed_module_is_still_called(kind, fuse_first):
    names = [*SKIPPABLE]
    if kind != "subclass":
        names.append("model.norm")
    if "hook" in kind or kind == "accelerate":
        names.append("model.layers.1.mlp.act_fn")

    def change(model):
        for name in names:
            CHANGES[kind](model.get_submodule(name))

    stock, fused = changed_pair(change, fuse_first)
    assert_same_training(stock, fused)
    assert operators_run(fused) == {"rms_norm", "rotary_mul_qk", "silu_mul"}


def test_a_global_hook_sees_every_call_that_it_would_in_the_stock_model():
    stock = tiny_model("qwen3")
    fused, seen = fused_copy(stock), Counter()
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.update([module])):
        stock(**batch())
        fused(**batch())
    assert [seen[module] for module in fused.modules()] == [seen[module] for module in stock.modules()]
    assert "linear_cross_entropy" in operators_run(fused)


def test_an_activation_changed_after_fusing_is_used():
    stock, fused = changed_pair(lambda model: setattr(model.model.layers[0].mlp, "act_fn", nn.GELU()), True)
    assert_same_training(stock, fused)


def test_the_report_says_what_a_hook_costs():
    model = tiny_model()
    for name in SKIPPABLE:
        CHANGES["forward hook"](model.get_submodule(name))
    notes = hp_modules.fuse(model, quiet=True).notes
    assert ["down_proj" in notes[0], "lm_head" in notes[-1]] == [True, True]


@either_order
@pytest.mark.parametrize(
    ("options", "fused_loss"),
    [
        ({"target_modules": "all-linear", "modules_to_save": ["norm", "input_layernorm"]}, True),
        ({"target_modules": ["q_proj", "down_proj", "lm_head"], "use_dora": True}, False),
        ({"target_modules": ["v_proj"], "modules_to_save": ["lm_head", "mlp"]}, False),
    ],
)
def test_lora(options, fused_loss, fuse_first):
    def adapt(model):
        config = peft.LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM", **options)
        model = peft.get_peft_model(model, config)
        for parameter in model.parameters():
            if parameter.requires_grad:  # so that a saved module differs from the one it was copied from
                parameter.data *= 1.25
        return model

    stock, fused = changed_pair(adapt, fuse_first)
    assert_same_training(stock, fused)
    calls = [name for name, _ in kernel_calls(fused, **batch())]
    assert (calls.count("rms_norm_forward"), calls.count("silu_mul_forward")) == (9, 2)
    assert ("linear_cross_entropy_forward" in calls) == fused_loss
    assert_same_text(stock.merge_and_unload(), fused.merge_and_unload())


@either_order
def test_offloaded_weights(fuse_first):
    stock, fused = changed_pair(lambda model: cpu_offload(model.eval(), "cpu"), fuse_first)
    assert fused.model.norm.weight.is_meta
    with torch.no_grad():
        torch.testing.assert_close(fused(**batch()).logits, stock(**batch()).logits, atol=1e-5, rtol=1e-4)
        assert operators_run(fused) == {"rms_norm", "rotary_mul_qk", "silu_mul"}


@either_order
def test_a_head_that_accelerate_moves_between_devices_keeps_the_fused_loss(fuse_first):
    def dispatch(model):
        add_hook_to_module(model.lm_head, AlignDevicesHook("cpu"))

    stock, fused = changed_pair(dispatch, fuse_first)
    assert_same_training(stock, fused)
    assert "linear_cross_entropy" in operators_run(fused)


def _wrap_forward(module):
    inner = module.forward
    module.forward = functools.wraps(inner)(lambda *args: 2 * inner(*args))


@pytest.mark.parametrize("wrap", [_wrap_forward, CHANGES["accelerate"]], ids=["functools.wraps", "accelerate"])
@pytest.mark.parametrize(
    ("family", "name"),
    [("deepseek_v4", "attn_hc.input_norm"), ("deepseek_v4", "self_attn.q_b_norm"), ("inkling2", "mlp_input.norm")],
)
def test_a_wrapper_around_a_fused_norm_runs_though_its_parent_could_skip_the_norm(family, name, wrap):
    def change(model):
        wrap(model.model.layers[1].get_submodule(name))

    assert_same_training(*changed_pair(change, True, family), tolerance=1e-3)


@pytest.mark.parametrize("family", ["mistral", "deepseek_v4"])
@pytest.mark.parametrize("reader", ["subclass", "wrapper", "hook"])
def test_whoever_can_see_a_blocks_mask_sees_a_tensor(family, reader):
    fused, seen = fused_copy(tiny_model(family)), []
    block, stock = fused.model.layers[1], type(fused.model.layers[1])

    def look(kwargs):
        mask = kwargs["attention_mask"]
        seen.append(type(mask["sliding_attention"] if isinstance(mask, dict) else mask))

    def forward(self, *args, **kwargs):
        look(kwargs)
        return stock.forward(self, *args, **kwargs)

    if reader == "subclass":
        fused.model.layers[1] = tiny_model(family).model.layers[1]
        fused.model.layers[1].__class__ = type("Block", (stock,), {"forward": forward})
        hp_modules.fuse(fused, quiet=True)
    elif reader == "wrapper":
        block.forward = functools.wraps(block.forward)(functools.partial(forward, block))
    else:
        block.register_forward_pre_hook(lambda _, args, kwargs: look(kwargs), with_kwargs=True)
    fused(**batch())
    assert seen == [torch.Tensor]


def test_torchs_checkpoint_wrapper_needs_no_square_mask():
    stock = tiny_model("mistral")
    fused = fused_copy(stock)
    apply_activation_checkpointing(fused, check_fn=lambda module: module in fused.model.layers)
    assert type(fused.model.layers[0]) is not type(stock.model.layers[0])
    with mock.patch.object(hp_ops, "attention", wraps=hp_ops.attention) as attention:
        loss = fused(**batch()).loss
    assert [(call.kwargs["window"], call.kwargs["mask"]) for call in attention.call_args_list] == [(6, None)] * 2
    torch.testing.assert_close(loss, stock(**batch()).loss)


def test_a_module_stays_fused_when_accelerates_wrapper_is_copied_or_removed():
    source, x = add_hook_to_module(tiny_model().model.norm, DoublingHook()), torch.randn(2, 32)
    fused = copy.deepcopy(hp_modules.RMSNorm(module=source))
    torch.testing.assert_close(fused(x), source(x))
    assert kernel_calls(fused, x)
    assert not kernel_calls(source, x)
    remove_hook_from_module(fused)
    torch.testing.assert_close(2 * fused(x), source(x))
    assert kernel_calls(fused, x)


@pytest.fixture
def _fresh_accelerator():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.usefixtures("_fresh_accelerator")
def test_accelerates_mixed_precision_wraps_and_unwraps():
    stock = tiny_model()
    accelerator = Accelerator(cpu=True, mixed_precision="bf16")
    fused = accelerator.prepare(fused_copy(stock))
    assert not hp_modules.fuse(fused, quiet=True).replaced
    assert 0 < abs(fused(**batch()).loss - stock(**batch()).loss) < 0.05
    fused = accelerator.unwrap_model(fused, keep_fp32_wrapper=False)
    assert_same_training(stock, fused)
    assert "linear_cross_entropy" in operators_run(fused)


@pytest.mark.usefixtures("_fresh_accelerator")
def test_trainer_with_accumulation_over_unequal_batches(tmp_path):
    tokens = batch(rows=8)["input_ids"]
    rows = [
        {"input_ids": row, "labels": row.masked_fill(torch.arange(12) < index, -100), "unused": "text"}
        for index, row in enumerate(tokens)
    ]
    arguments = transformers.TrainingArguments(
        tmp_path, use_cpu=True, report_to=[], save_strategy="no", disable_tqdm=True, max_steps=2, optim="sgd",
        learning_rate=0.1, per_device_train_batch_size=2, gradient_accumulation_steps=2,
    )  # fmt: skip
    results = []
    for model in (tiny_model(), fused_copy(tiny_model())):
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
        loss, logits = trainer.train().training_loss, trainer.predict(rows).predictions
        results.append(model.state_dict() | {"loss": torch.tensor(loss), "logits": torch.tensor(logits)})
    assert_same_results(*results, tolerance=1e-5)


@pytest.fixture(scope="module")
def mesh():
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    distributed.destroy_process_group()


def _whole(results):
    return {name: value.full_tensor() if isinstance(value, DTensor) else value for name, value in results.items()}


@either_order
@pytest.mark.parametrize("shard_linears", [False, True])
def test_fully_sharded(mesh, shard_linears, fuse_first):
    def shard(model):
        linears = [model.get_submodule(name) for name in SKIPPABLE if shard_linears]
        for module in (*linears, *model.model.layers, model):
            fully_shard(module, mesh=mesh)

    _, fused = changed_pair(shard, fuse_first, "mistral")
    assert_same_results(_whole(training_step(fused)), training_step(tiny_model("mistral")))
    assert "linear_cross_entropy" in operators_run(fused)


@pytest.mark.parametrize("units", ["layers", "sublayers", "norms"])
def test_fully_sharded_with_norms_computed_again_in_backward(mesh, units, monkeypatch):
    monkeypatch.setattr("hp_modules._core.recompute.MIN_BYTES", 1)
    stock = tiny_model("qwen3")
    fused = fused_copy(stock)
    inner = {"layers": (), "sublayers": ("self_attn", "mlp"), "norms": ("input_layernorm", "self_attn.q_norm")}[units]
    for layer in fused.model.layers:
        for module in (*map(layer.get_submodule, inner), layer):
            fully_shard(module, mesh=mesh, reshard_after_forward=True)
    fully_shard(fused, mesh=mesh)
    assert_same_results(_whole(training_step(fused)), training_step(stock))
    norms = [name for name, _ in kernel_calls(training_step, fused)].count("rms_norm_forward")
    assert norms == 9 + (4 if units == "norms" else 8)  # FSDP's hooks keep a norm's output saved.


def test_a_sharded_head_that_casts_its_output_gives_an_fp32_loss(mesh):
    stock = tiny_model()
    fused, policy = fused_copy(stock), MixedPrecisionPolicy(output_dtype=torch.bfloat16)
    fully_shard(fused.lm_head, mesh=mesh, mp_policy=policy)
    actual, expected = _whole(training_step(fully_shard(fused, mesh=mesh))), training_step(stock)
    torch.testing.assert_close(actual.pop("loss"), expected.pop("loss").bfloat16().float())
    assert_same_results(actual, expected)


def test_a_hook_on_a_sharded_head_sees_the_logits(mesh):
    fused, seen = fused_copy(tiny_model()), []
    fully_shard(fused.lm_head, mesh=mesh).register_forward_hook(lambda _, args, logits: seen.append(logits.shape))
    assert fully_shard(fused, mesh=mesh)(**batch()).logits.shape == seen[0]


@pytest.mark.parametrize("family", ["qwen3_next", "deepseek_v4"])
def test_sharding_first_leaves_no_more_alone(mesh, family):
    model = tiny_model(family)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    assert hp_modules.fuse(model, quiet=True) == hp_modules.fuse(tiny_model(family), quiet=True)


@either_order
def test_tensor_parallel(mesh, fuse_first):
    def shard(model):
        styles = {
            "model.layers.*.mlp.gate_proj": ColwiseParallel(use_local_output=False),
            "model.layers.*.mlp.up_proj": ColwiseParallel(use_local_output=False),
            "model.layers.*.mlp.down_proj": RowwiseParallel(),
            "model.norm": SequenceParallel(use_local_output=True),
            "lm_head": ColwiseParallel(output_layouts=Replicate()),
        }
        parallelize_module(model, mesh, styles)

    _, fused = changed_pair(shard, fuse_first)
    assert_same_results(_whole(training_step(fused)), training_step(tiny_model("qwen3")))

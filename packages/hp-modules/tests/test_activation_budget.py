"""`activation_budget` on real CPU steps: what is computed again, the peak, and the gradients."""

import collections
import copy
import functools
import gc
import pickle
import weakref
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
from modules_support import FAMILIES, Work, assert_same_results, batch, tiny_model, training_step
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointImpl, checkpoint_wrapper
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import hp_modules
from hp_modules._budget import budget, memory
from hp_modules._budget.attention import KeptAttention, _has_dropout, keepable
from hp_modules._budget.limit import parse_limit
from hp_modules._budget.spare import Batch, Spare
from hp_modules._check.measure import peak_rise
from hp_modules._core import recompute

LAYERS, PLENTY = 4, "1GiB"
SAME = 1e-6
aten = torch.ops.aten


def by_transformers(model, **options):
    getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)(
        {"use_reentrant": False, **options}
    )


def by_wrapper(model, **options):
    for number, layer in enumerate(model.model.layers):
        model.model.layers[number] = checkpoint_wrapper(layer, **options)


def by_wrappers_of_parts(model):
    for layer in model.model.layers:
        layer.self_attn, layer.mlp = checkpoint_wrapper(layer.self_attn), checkpoint_wrapper(layer.mlp)


def by_trainer(model):
    """A trainer's own function around torch's, which looks at what it is given."""

    def function(forward, *args):
        assert isinstance(forward, functools.partial)
        assert callable(forward.func)
        return checkpoint(forward, *args, use_reentrant=True)

    model._set_gradient_checkpointing(True, function)


CHECKPOINTS = {
    "transformers": by_transformers,
    "reentrant": functools.partial(by_transformers, use_reentrant=True),
    "wrapper": by_wrapper,
    "reentrant wrapper": functools.partial(by_wrapper, checkpoint_impl=CheckpointImpl.REENTRANT),
    "parts": by_wrappers_of_parts,
    "trainer": by_trainer,
}


@functools.cache
def _stock(family, **settings):
    return tiny_model(family, **({"num_hidden_layers": LAYERS} if family in ("qwen3", "mistral") else {}), **settings)


def fused(limit, enable=by_transformers, family="qwen3", **settings):
    model = copy.deepcopy(_stock(family, **settings))
    hp_modules.fuse(model, quiet=True, activation_budget=limit)
    if enable is not None:
        enable(model)
    return model


def work_of(model, inputs=None):
    torch.manual_seed(3)
    with Work() as work:
        results = training_step(model, inputs)
    return work, results


def runs_of_layers(model, step):
    """How often each layer's forward runs in training."""
    runs = collections.Counter()
    handles = [
        layer.self_attn.register_forward_hook(lambda module, *_, number=number: runs.update([number] * module.training))
        for number, layer in enumerate(model.model.layers)
    ]
    step()
    for handle in handles:
        handle.remove()
    return [runs[number] for number in range(len(model.model.layers))]


def runs_in_step(model, inputs=None):
    return runs_of_layers(model, lambda: training_step(model, inputs))


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_with_room_nothing_is_computed_again(kind):
    plain, _ = work_of(fused(None, None))
    checkpointed, expected = work_of(fused(None, CHECKPOINTS[kind]))
    work, results = work_of(fused(PLENTY, CHECKPOINTS[kind]))
    assert (work.flops, work.attentions) == (plain.flops, LAYERS)
    assert checkpointed.flops > plain.flops
    assert_same_results(results, expected, SAME)


# Qwen3 gets torch's kernel, and Mistral ours, for its window.
@pytest.mark.parametrize(("kind", "family"), [*((kind, "qwen3") for kind in CHECKPOINTS), ("reentrant", "mistral")])
def test_attention_is_kept_before_any_layer(kind, family):
    outputs = LAYERS * 2 * 12 * 4 * (16 + 1) * 4  # with one statistic a head
    _, expected = work_of(fused(None, CHECKPOINTS[kind], family))
    model = fused(outputs, CHECKPOINTS[kind], family)
    work, results = work_of(model)
    assert work.attentions == LAYERS
    assert work.flops > work_of(fused(None, None, family))[0].flops
    assert_same_results(results, expected, SAME)
    assert work_of(model, batch(length=24))[0].attentions == LAYERS + LAYERS // 2


@pytest.mark.parametrize("autocasts", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_the_peak_rises_by_no_more_than_the_budget_and_the_flops_fall_by_whole_layers(autocasts, monkeypatch):
    monkeypatch.setattr(recompute, "MIN_BYTES", 0)
    inputs = batch(length=128)

    def step(model):
        model.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, autocasts):
            loss = model(**inputs).loss
        loss.backward()

    def measure(model):
        with Work() as work:
            step(model)
        model.zero_grad()
        return peak_rise(lambda: step(model), []), work.flops, runs_of_layers(model, lambda: step(model))

    least, most_flops, _ = measure(fused(None))
    _, least_flops, _ = measure(fused(None, None))
    kept = set()
    for limit in (100_000, 550_000 if autocasts else 900_000, 3_000_000):
        peak, flops, runs = measure(fused(limit))
        assert peak - least <= limit
        assert runs == sorted(runs, reverse=True)  # The last layers are kept.
        assert flops - least_flops == (most_flops - least_flops) * runs.count(2) // LAYERS
        kept.add(runs.count(1))
    assert {0, LAYERS} < kept


def test_each_batch_decides():
    model = fused(300_000)
    for _ in range(2):
        assert runs_in_step(model, batch(length=128)) == [2] * LAYERS
        assert runs_in_step(model, batch(length=8)) == [1] * LAYERS


def test_forwards_before_one_backward_share_the_budget():
    model, inputs = fused(1_500_000), batch(length=64)
    assert runs_in_step(model, inputs) == [1] * LAYERS
    expected = {name: 2 * weight.grad for name, weight in model.named_parameters()}
    model.zero_grad()
    runs = runs_of_layers(model, lambda: (model(**inputs).loss + model(**inputs).loss).backward())
    assert set(runs) <= {2, 3}
    assert runs[0] == 3
    assert_same_results({name: weight.grad for name, weight in model.named_parameters()}, expected, SAME)


def test_in_a_pipeline_a_forward_does_not_displace_the_one_whose_backward_is_next():
    model = fused(300_000)

    def step():
        waiting = [model(**batch()).loss]
        for _ in range(3):
            waiting.append(model(**batch()).loss)
            waiting.pop(0).backward()
        waiting.pop().backward()

    assert runs_in_step(model) == [1] * LAYERS
    runs = runs_of_layers(model, step)
    assert 4 < runs[0] <= 6  # The budget holds one micro-batch and not two, so every other one is whole.


@pytest.mark.parametrize("limit", [30_000, 150_000])
@pytest.mark.parametrize("kind", ["transformers", "reentrant"])
def test_dropout_draws_the_same_numbers(kind, limit):
    def run(limit):
        model = fused(limit, CHECKPOINTS[kind], attention_dropout=0.3)
        for layer in model.model.layers:
            layer.mlp.up_proj = torch.nn.Sequential(layer.mlp.up_proj, torch.nn.Dropout(0.3))
        return work_of(model)[1] | {"next": torch.rand(4)}

    assert_same_results(run(limit), run(None), SAME)


def test_a_kernel_that_is_called_in_another_way_runs_again():
    kept, attend = KeptAttention(), keepable(torch.nn.functional.scaled_dot_product_attention)
    query = torch.randn(1, 2, 8, 8)
    with kept.serving(is_first=True):
        attend(query, query, query)
    assert kept.tensors()
    with kept.serving(is_first=False):
        second = attend(query, query, query, is_causal=True)
    torch.testing.assert_close(second, attend(query, query, query, is_causal=True))


def test_a_kernel_with_dropout_is_not_kept():
    kernel, tensors = aten._scaled_dot_product_flash_attention.default, (None,) * 3
    assert _has_dropout(kernel, (*tensors, 0.1), {})
    assert _has_dropout(kernel, tensors, {"dropout_p": 0.1})
    assert not _has_dropout(kernel, (*tensors, 0.0, True), {})
    assert not _has_dropout(kernel, tensors, {})


@pytest.mark.parametrize("limit", [30_000, 150_000])
def test_lora_with_norms_computed_again(limit, monkeypatch):
    monkeypatch.setattr(recompute, "MIN_BYTES", 0)

    def run(limit):
        model = fused(limit, functools.partial(by_transformers, use_reentrant=True))
        torch.manual_seed(1)
        options = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, lora_dropout=0.2)
        return work_of(peft.get_peft_model(model, options))

    (work, results), (_, expected) = run(limit), run(None)
    assert work.attentions == LAYERS
    assert_same_results(results, expected, SAME)


@pytest.mark.parametrize(
    "family",
    [
        each if each == "deepseek_v4" else pytest.param(each, marks=pytest.mark.exhaustive)
        for each in (*FAMILIES, "deepseek_v32", "glm_moe_dsa")
    ],
)
def test_every_family_keeps_its_gradients(family, monkeypatch):
    monkeypatch.setattr(recompute, "MIN_BYTES", 0)
    model = fused(None, family=family)
    checkpointed, expected = work_of(model)
    for limit in (8_000, 30_000, 100_000, PLENTY):
        hp_modules.fuse(model, quiet=True, activation_budget=limit)
        work, results = work_of(model)
        assert_same_results(results, expected, 1e-5)
        if limit == 30_000 and family != "inkling2":  # That one's attention has a bias, and no fused kernel.
            assert work.attentions == checkpointed.attentions // 2
    assert work.flops < checkpointed.flops


def test_an_output_of_attention_that_was_changed_is_not_reused():
    def run(limit):
        model = fused(limit, family="mistral")
        for layer in model.model.layers:
            layer.self_attn.o_proj.register_forward_pre_hook(lambda _, args: args[0].mul_(2))
        return work_of(model)[1]

    assert_same_results(run(30_000), run(None), SAME)


@pytest.mark.parametrize("limit", [30_000, PLENTY])
def test_a_retained_graph_gives_the_same_gradients_again(limit):
    model = fused(limit)
    loss, weights = model(**batch()).loss, list(model.parameters())
    first, second = torch.autograd.grad(loss, weights, retain_graph=True), torch.autograd.grad(loss, weights)
    torch.testing.assert_close(first, second)


def test_selective_checkpointing_goes_on():
    contexts = functools.partial(create_selective_checkpoint_contexts, [aten.mm.default])
    selective = functools.partial(by_transformers, context_fn=contexts)
    (work, results), (stock, expected) = (work_of(fused(limit, selective)) for limit in (30_000, None))
    assert (work.flops, work.attentions) == (stock.flops, LAYERS)
    assert_same_results(results, expected, SAME)


def test_another_librarys_reentrant_checkpoint_stays_and_keeps_attention():
    class Own(torch.autograd.Function):
        @staticmethod
        def forward(ctx, function, hidden):
            ctx.function, ctx.hidden = function, hidden.detach().clone().requires_grad_()
            return function(hidden)

        @staticmethod
        def backward(ctx, gradient):
            with torch.enable_grad():
                ctx.function(ctx.hidden).backward(gradient)
            return None, ctx.hidden.grad

    model = fused(PLENTY, lambda model: model._set_gradient_checkpointing(True, Own.apply))
    work, results = work_of(model)
    assert work.attentions == LAYERS
    assert runs_in_step(model) == [2] * LAYERS
    assert_same_results(results, work_of(fused(None))[1], SAME)


def test_nothing_outlives_a_step_or_an_error():
    model = fused(PLENTY)
    stock = [layer._gradient_checkpointing_func for layer in model.model.layers]
    ledger = next(iter(model.model._forward_pre_hooks.values())).__self__._ledger
    gc.disable()
    try:
        loss = model(**batch()).loss
        assert ledger.bytes > 0
        loss.backward()
        assert ledger.bytes == 0
        model(**batch())
        assert ledger.bytes == 0
    finally:
        gc.enable()
    model.model.layers[2].register_forward_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model(**batch())
    assert [layer._gradient_checkpointing_func for layer in model.model.layers] == stock


@pytest.mark.parametrize("is_differentiated", [False, True], ids=["overtaken", "retained"])
def test_a_graph_that_somebody_holds_gives_its_share_back(is_differentiated):
    model = fused(300_000)  # That is enough for one forward, and not for two.
    expected = copy.deepcopy(training_step(model))
    held = model(**batch()).loss
    if is_differentiated:
        held.backward(retain_graph=True)
    else:
        training_step(model)
    assert runs_in_step(model) == [1] * LAYERS
    model.zero_grad()
    held.backward()
    for name, weight in model.named_parameters():
        torch.testing.assert_close(weight.grad, expected[name])


def test_a_list_of_modules_may_have_gaps():
    model = copy.deepcopy(_stock("qwen3"))
    model.adapters = torch.nn.ModuleList([None, torch.nn.Identity()])
    hp_modules.fuse(model, quiet=True, activation_budget=PLENTY)
    by_transformers(model)
    assert runs_in_step(model) == [1] * LAYERS


def test_copies_keep_the_budget_and_unfuse_removes_it():
    model = fused(PLENTY)
    model.disable_input_require_grads()  # Transformers' hook cannot be pickled.
    training_step(model)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert runs_in_step(other) == [1] * LAYERS
    assert b"hp_modules._budget" not in pickle.dumps(model)
    hp_modules.fuse(model, quiet=True)
    assert runs_in_step(model) == [1] * LAYERS
    hp_modules.unfuse(model)
    assert runs_in_step(model) == [2] * LAYERS
    assert b"hp_modules" not in pickle.dumps(model)


def test_zero_turns_it_off_and_none_adds_nothing():
    model = fused(PLENTY)
    hp_modules.fuse(model, quiet=True, activation_budget=0)
    for each in (model, fused(None)):
        assert not each.model._forward_pre_hooks
        assert not each.model._forward_hooks


def test_fuse_on_load_passes_it_on():
    with hp_modules.fuse_on_load(activation_budget=PLENTY):
        model = transformers.AutoModelForCausalLM.from_config(_stock("qwen3").config)
    by_transformers(model)
    assert runs_in_step(model) == [1] * LAYERS


@pytest.mark.exhaustive
@pytest.mark.parametrize("part", ["model", "layers", "inside wrappers"])
def test_compiled_models_train(part):
    expected = list(training_step(fused(None)).values())
    model = fused(30_000, None if part == "inside wrappers" else by_transformers)
    for each in [model] if part == "model" else model.model.layers:
        each.compile(backend="aot_eager")
    if part == "inside wrappers":
        by_wrapper(model)
    for _ in range(2):
        torch.testing.assert_close(list(training_step(model).values()), expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(
    ("value", "expected"),
    [("20GiB", 20 << 30), (" 1.5 gb", 3 << 29), ("512M", 1 << 29), (1 << 20, 1 << 20), (2e9, 2 * 10**9), ("0", 0),
     ("100B", 100), ("Auto", "auto")],
)  # fmt: skip
def test_sizes(value, expected):
    assert parse_limit(value) == expected


@pytest.mark.parametrize("value", [-1, 20, 0.5, "20", "", "lots", "20GiBs", float("nan"), float("inf"), True, [1]])
def test_a_bad_budget_is_refused_and_nothing_is_fused(value):
    model = copy.deepcopy(_stock("qwen3"))
    for call in (functools.partial(hp_modules.fuse, model), hp_modules.fuse_on_load):
        with pytest.raises((TypeError, ValueError), match="activation_budget"):
            call(activation_budget=value)
    assert "forward" not in vars(model.model)


def test_the_report_says_when_it_can_do_nothing():
    report = hp_modules.fuse(torch.nn.Linear(2, 2), quiet=True, activation_budget="auto")
    assert "does nothing" in report.notes[0]


class Device(TorchDispatchMode):
    """Has the functions of `torch.cuda` that report memory, for the storages that are made while it is active."""

    def __init__(self, total=1 << 40):
        super().__init__()
        self.total, self.used, self.peak, self.highest, self.storages = total, 0, 0, 0, weakref.WeakSet()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for storage in (leaf.untyped_storage() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)):
            if storage not in self.storages:
                self.storages.add(storage)
                self.add(storage.nbytes())
                weakref.finalize(storage, self.add, -storage.nbytes())
        return result

    def add(self, change):
        self.used += change
        self.peak, self.highest = max(self.peak, self.used), max(self.highest, self.used)

    def library(self):
        return SimpleNamespace(
            memory_allocated=lambda device: self.used,
            memory_reserved=lambda device: self.used,
            max_memory_allocated=lambda device: self.peak,
            reset_peak_memory_stats=lambda device: setattr(self, "peak", self.used),
            mem_get_info=lambda device: (self.total - self.used, self.total),
        )


def train_on(device, limit, steps, monkeypatch):
    """A step is a list of micro-batches, and each of those the lengths of its forwards. Returns the layers' runs."""
    monkeypatch.setattr(torch, "mock", device.library(), raising=False)
    monkeypatch.setattr(budget, "memory_of", lambda _: memory.memory_of(SimpleNamespace(type="mock")))
    model = fused(limit)
    optimizer = torch.optim.AdamW(model.parameters())

    def step(micro_batches):
        for lengths in micro_batches:
            sum(model(**batch(length=length)).loss for length in lengths).backward()
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            model.eval()(**batch(length=16))
        model.train()

    with device:
        for weight in model.parameters():
            weight.detach()  # The device learns of a storage from an operator's result.
        return [runs_of_layers(model, functools.partial(step, each)) for each in steps]


JOBS = {
    "mixed": [[[32, 32]], [[32, 128]], [[16], [16]]],
    "longer batches": [[[length]] for length in (32, 32, 36, 64, 64, 160, 160, 16, 16, 150)],
    "accumulation": [[[32], [32]], [[32], [96]], [[96], [32]], [[96], [96]], [[16], [16]], [[16], [16]]],
    "two forwards": [[[32, 32]], [[32, 32]], [[32, 128]], [[128, 32]], [[64]], [[64, 128]], [[16, 16]], [[16, 16]]],
}


@pytest.mark.parametrize("job", ["mixed", *(pytest.param(job, marks=pytest.mark.exhaustive) for job in list(JOBS)[1:])])
def test_auto_fills_a_device_that_the_checkpointed_job_just_fits(job, monkeypatch):
    train_on(stock := Device(), None, JOBS[job], monkeypatch)
    device = Device(int(stock.highest * 1.3) + 1)  # The allocator gets its reserve, and no more.
    runs = train_on(device, "auto", JOBS[job], monkeypatch)
    assert device.highest <= stock.highest
    forwards = [sum(map(len, step)) for step in JOBS[job]]
    assert min(runs[0]) > forwards[0]
    assert any(each == [count] * LAYERS for each, count in zip(runs, forwards, strict=True))


def test_auto_counts_the_optimizers_state(monkeypatch):
    steps = [[[64]]] * 3
    train_on(stock := Device(), None, steps, monkeypatch)
    device = Device(int((stock.highest + 700_000) * 1.3))
    runs = train_on(device, "auto", steps, monkeypatch)
    assert stock.highest < device.highest <= stock.highest + 700_000
    assert runs[1] == runs[2]
    assert set(runs[1]) == {1, 2}


def measure(spare, device, batch, rise):
    """Runs a batch that keeps nothing, and whose step adds `rise` bytes at its peak."""
    spare.wants_measurement = True
    allowance = spare.allowance(batch, [], 0, lambda: None)
    device.add(rise)
    device.add(-rise)
    allowance.finish()


@pytest.fixture
def device_and_spare(monkeypatch):
    device = Device(total=1300)  # A peak of 1,000 is safe.
    monkeypatch.setattr(torch, "mock", device.library(), raising=False)
    return device, Spare(memory.memory_of(SimpleNamespace(type="mock")))


def test_auto_leaves_room_for_gradients_beside_the_optimizers_state(device_and_spare):
    (device, spare), first, later = device_and_spare, Batch(8, 8, 1, False), Batch(8, 8, 1, True)
    weights, gradients, state, activations = 100, 100, 200, 50
    device.add(weights)
    measure(spare, device, first, activations + gradients)
    device.add(gradients)
    measure(spare, device, later, activations)
    device.add(state - gradients)
    assert spare.allowance(first, [], 0, lambda: None).bytes == 1000 - (weights + gradients + state + activations)


def test_a_measurement_that_never_ends_does_not_spoil_later_ones(device_and_spare):
    (device, spare), each = device_and_spare, Batch(8, 8, 1, False)
    abandoned = spare.allowance(each, [], 0, lambda: None)
    device.add(900)
    device.add(-900)
    measure(spare, device, each, 50)
    assert abandoned.finish is None
    assert spare.allowance(each, [], 0, lambda: None).bytes == 950


def test_auto_on_the_host():
    if memory.memory_of(torch.device("cpu")) is None:
        pytest.skip("only Linux reports a process's memory")
    model = fused("auto")
    assert [runs_in_step(model) for _ in range(2)] == [[2] * LAYERS, [1] * LAYERS]

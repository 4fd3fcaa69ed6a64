"""Mamba-2 mixers, in whole models and against Transformers' own code."""

import copy
import inspect
import io
import sys

import pytest
import torch
import torch.distributed as dist
import transformers
from modules_support import (
    VOCABULARY,
    assert_same_results,
    assert_same_text,
    assert_same_training,
    batch,
    fused_copy,
    kernel_calls,
    saved_bytes,
    training_step,
)
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers.models.bamba import modeling_bamba

import hp_modules

pytestmark = [
    pytest.mark.usefixtures("fused_prefill"),
    pytest.mark.skipif(not hasattr(modeling_bamba, "mamba2_chunk_scan"), reason="this release has no such helper"),
]

MIXER = "model.layers.0.mamba"
LENGTHS = [5, 1, 2, 66]


@pytest.fixture(autouse=True)
def recompute_small_tensors(monkeypatch):
    monkeypatch.setattr("hp_modules._core.recompute.MIN_BYTES", 1)


def bamba(**settings):
    """Its heads forget slowly, so that a leak through the state would show."""
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_n_groups": 2, "mamba_d_state": 8, "mamba_chunk_size": 16}
    config = transformers.BambaConfig(
        vocab_size=VOCABULARY, num_hidden_layers=2, attn_layer_indices=[1], initializer_range=0.15, **sizes | settings
    )
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = transformers.BambaForCausalLM(config)
        mixer = model.get_submodule(MIXER)
        mixer.A_log.copy_(torch.tensor([-5.0, -3, -1, 2]))
        mixer.D.normal_(), mixer.dt_bias.normal_(), mixer.conv1d.weight.normal_(), mixer.conv1d.bias.normal_()
    return model.train()


def mamba2():
    sizes = {"hidden_size": 32, "num_heads": 4, "head_dim": 16, "n_groups": 2, "state_size": 8, "chunk_size": 16}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        config = transformers.Mamba2Config(vocab_size=VOCABULARY, num_hidden_layers=2, **sizes)
        return transformers.Mamba2ForCausalLM(config).train()


def cache_keyword(model):
    names = inspect.signature(model.forward).parameters
    return next(name for name in ("cache", "cache_params", "past_key_values") if name in names)


def runs_scan(model):
    return any(name == "mamba_scan_forward" for name, _ in kernel_calls(model, **batch()))


@pytest.mark.parametrize("settings", [{}, {"time_step_limit": (0.3, 0.9)}], ids=["plain", "limited steps"])
def test_trains_and_generates_as_stock(settings):
    stock, inputs = bamba(**settings), batch(length=70)
    fused = copy.deepcopy(stock)
    report = hp_modules.fuse(fused, quiet=True)
    assert (report.replaced[MIXER], report.partly) == ("Mamba2", {})
    assert runs_scan(fused)
    assert_same_training(stock, fused, inputs)
    mask = torch.ones_like(inputs["input_ids"])
    mask[0, -3:] = mask[1, -9:] = 0
    assert_same_training(stock, fused, inputs | {"attention_mask": mask})
    assert_same_text(stock, fused)


def test_saves_a_fraction_of_what_stock_does():
    stock, inputs = bamba(), {"hidden_states": torch.randn(2, 128, 32, requires_grad=True)}
    layers = [model.get_submodule(MIXER) for model in (fused_copy(stock), stock)]
    assert saved_bytes(layers[0], inputs) < 0.25 * saved_bytes(layers[1], inputs)


@pytest.mark.parametrize("build", [bamba, mamba2])
@pytest.mark.parametrize("marks", ["position_ids", "seq_idx"])
def test_packed_samples_stay_apart(marks, build):
    stock = build()
    fused, row = fused_copy(stock), batch(1, sum(LENGTHS))["input_ids"]
    marking = {"position_ids": torch.cat([torch.arange(length) for length in LENGTHS])[None]}
    if marks == "seq_idx":
        marking["seq_idx"] = torch.arange(len(LENGTHS)).repeat_interleave(torch.tensor(LENGTHS))[None].int()

    def results(model, logits):
        gradients = torch.autograd.grad(logits.square().sum(), list(model.parameters()))
        return {"logits": logits.detach(), **dict(enumerate(gradients))}

    alone = torch.cat([stock(sample, use_cache=False).logits for sample in row.split(LENGTHS, 1)], 1)
    assert_same_results(results(fused, fused(row, use_cache=False, **marking).logits), results(stock, alone))


def test_another_activation_keeps_its_convolution_and_refuses_packed_samples():
    stock = bamba(hidden_act="gelu")
    fused = fused_copy(stock)
    assert_same_training(stock, fused)
    with pytest.raises(ValueError, match=r"a recurrent layer's convolution .* is not silu"):
        fused(**batch(1, 4), position_ids=torch.tensor([[0, 1, 0, 1]]))


def test_a_model_without_attention_generates_as_stock():
    stock = mamba2()
    assert_same_text(stock, fused_copy(stock))


def test_without_a_fused_decoder_boundaries_go_to_stock_which_refuses_them():
    model = bamba()
    hp_modules.fuse(model, skip="GQAAttention", quiet=True)
    assert runs_scan(model)
    with pytest.raises(ValueError, match="can't keep packed sequences apart"):
        model(**batch(1, 4), seq_idx=torch.tensor([[0, 0, 1, 1]]))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    stock = bamba()
    fused = fused_copy(stock)
    fused.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_training(stock, fused)


@pytest.mark.parametrize("autocasts", [True, False], ids=["autocast", "bf16 weights"])
def test_half_precision_is_as_near_to_fp32_as_stock_is(autocasts):
    stock, inputs = bamba(), batch(length=70)

    def gradient(model):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocasts):
            step = training_step(model if autocasts else model.bfloat16(), inputs)
        return torch.cat([each.flatten().float() for each in step.values()])

    exact = torch.cat([each.flatten() for each in training_step(stock, inputs).values()])
    ours, theirs = ((gradient(model) - exact).norm() for model in (fused_copy(stock), copy.deepcopy(stock)))
    assert ours < 1.5 * theirs


def test_the_scan_may_exceed_the_range_of_fp16():
    stock, tokens = bamba().half(), batch(length=70)["input_ids"]
    with torch.no_grad():
        stock.get_submodule(MIXER).conv1d.weight.mul_(30)
    torch.testing.assert_close(fused_copy(stock)(tokens).logits, stock(tokens).logits, atol=0.02, rtol=0)


def test_pickles_and_unfuses():
    stock, file = bamba(), io.BytesIO()
    torch.save(fused_copy(stock), file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert runs_scan(loaded)
    assert_same_training(stock, loaded)
    hp_modules.unfuse(loaded)
    assert not kernel_calls(loaded, **batch())


def test_a_patched_scan_is_left_alone_even_after_fusing(monkeypatch):
    stock = bamba()
    fused = copy.deepcopy(stock)
    report, segment_sum = hp_modules.fuse(fused, quiet=True), modeling_bamba.segment_sum
    monkeypatch.setattr(modeling_bamba, "segment_sum", lambda gates: 2 * segment_sum(gates))
    assert_same_training(stock, fused)
    assert not runs_scan(fused)
    assert "does not compute Mamba-2's scan" in report.skipped[MIXER]


def test_mamba_ssm_keeps_its_layers(monkeypatch):
    model = bamba()
    monkeypatch.setitem(sys.modules, "mamba_ssm", type(sys)("mamba_ssm"))
    assert "mamba_ssm is installed" in hp_modules.fuse(model, quiet=True).skipped[MIXER]


def test_a_prompt_fed_to_the_cache_in_pieces():
    stock, tokens = bamba().eval(), batch(length=40)["input_ids"]
    fused, cache = fused_copy(stock), transformers.DynamicCache(config=stock.config)
    name = cache_keyword(stock)
    with torch.no_grad():
        pieces = [
            fused(tokens[:, start:end], position_ids=torch.arange(start, end)[None], **{name: cache}).logits
            for start, end in ((0, 22), (22, 39), (39, 40))
        ]
        assert_same_results({"logits": torch.cat(pieces, 1)}, {"logits": stock(tokens).logits})


def test_training_goes_on_from_a_cached_prompt():
    stock, tokens = mamba2(), batch(length=20)["input_ids"]

    def step(model):
        cache = {cache_keyword(model): transformers.DynamicCache(config=model.config), "use_cache": True}
        with torch.no_grad():
            model(tokens[:, :9], **cache)
        return training_step(model, {"input_ids": tokens[:, 9:], "labels": tokens[:, 9:], **cache})

    assert_same_results(step(fused_copy(stock)), step(stock))


def test_another_librarys_fragments_are_refused_with_advice_that_works():
    with pytest.raises(ValueError, match="Train this model without context parallelism"):
        fused_copy(bamba()).get_submodule(MIXER)(torch.randn(1, 4, 32), cp_context=object())


def test_context_parallelism_refuses_it_by_name():
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        with pytest.raises(ValueError, match=rf"cannot split {MIXER} \(BambaMixer\): its scan does not carry"):
            hp_modules.context_parallel(fused_copy(bamba()), dist.group.WORLD)
    finally:
        dist.destroy_process_group()


@pytest.mark.exhaustive
@pytest.mark.usefixtures("quick_checks")
def test_lora_an_activation_budget_and_check():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["in_proj", "q_proj"], init_lora_weights=False)
    stock = peft.get_peft_model(bamba(), config)
    fused = copy.deepcopy(stock)
    hp_modules.fuse(fused, quiet=True, activation_budget="1GiB")
    assert hp_modules.check(fused, batch()).ok
    fused.gradient_checkpointing_enable({"use_reentrant": False})
    for _ in range(3):
        assert_same_training(stock, fused)


@pytest.mark.exhaustive
def test_a_mixer_compiles_to_one_graph():
    stock, x = bamba(), torch.randn(2, 70, 32)
    compiled = torch.compile(fused_copy(stock).get_submodule(MIXER), backend="aot_eager", fullgraph=True)
    assert_same_results({"out": compiled(x).detach()}, {"out": stock.get_submodule(MIXER)(x).detach()})

"""The layers of Kimi delta attention, in whole models and against Transformers' own code."""

import copy
import io
import sys
from collections import Counter

import pytest
import torch
import transformers
from modules_support import (
    assert_same_results,
    assert_same_text,
    assert_same_training,
    batch,
    fused_copy,
    kernel_calls,
    saved_tensors,
    tiny_model,
    training_step,
)
from torch import nn
from torch.nn import functional

import hp_eager
import hp_modules

pytestmark = [
    pytest.mark.usefixtures("fused_prefill"),
    pytest.mark.skipif("kimi_linear" not in transformers.CONFIG_MAPPING, reason="this release has no such model"),
]

LENGTHS = [5, 1, 2, 66]
FAMILIES = ["kimi_linear", "bailing_hybrid", "glm5_next"]
every_family = pytest.mark.parametrize("family", FAMILIES)
kimi_by_default = pytest.mark.parametrize(
    "family", [FAMILIES[0], *(pytest.param(name, marks=pytest.mark.exhaustive) for name in FAMILIES[1:])]
)


@pytest.fixture(autouse=True)
def recompute_small_tensors(monkeypatch):
    monkeypatch.setattr("hp_modules._core.recompute.MIN_BYTES", 1)


def first_layer(model):
    return model.get_decoder().layers[0].self_attn


def slow_to_forget(family="kimi_linear", **settings):
    """Some features forget at once and others hardly, so that a leak through the state would show."""
    model = tiny_model(family, **settings)
    gate = first_layer(model).forget_gate
    with torch.no_grad():
        gate.A_log.uniform_(-0.5, 0.5, generator=torch.Generator().manual_seed(0))
        gate.dt_bias.copy_(torch.linspace(-6, 1, 8).repeat(len(gate.dt_bias) // 8))
    return model


def layer_step(layer, x, **keywords):
    x = x.detach().requires_grad_()
    layer.zero_grad()
    out = layer(x, **keywords)
    out.backward(torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).to(out.dtype))
    weights = {name: weight.grad for name, weight in layer.named_parameters() if weight.requires_grad}
    return {"out": out.detach(), "x": x.grad} | weights


def hidden(length=9):
    return torch.randn(2, length, 32, generator=torch.Generator().manual_seed(1))


@every_family
def test_fuse_covers_the_whole_layer(family):
    stock = slow_to_forget(family)
    fused = copy.deepcopy(stock)
    report = hp_modules.fuse(fused, "torch", quiet=True)
    name = next(name for name, module in fused.named_modules() if module is first_layer(fused))
    assert {report.replaced[name + part] for part in ("", ".forget_gate", ".o_norm")} == {"GatedDeltaNet"}
    calls = Counter(name for name, _ in kernel_calls(first_layer(fused), hidden()))
    assert calls == {"causal_filter_forward": 1, "kimi_delta_attention_forward": 1, "rms_norm_forward": 1}
    assert_same_training(stock, fused, batch(length=70))
    assert_same_text(stock, fused, new_tokens=3)
    assert not hp_modules.fuse(fused, "torch", quiet=True).replaced


def test_a_report_names_only_the_rule_that_the_model_has():
    notes = " ".join(hp_modules.fuse(tiny_model("kimi_linear"), "ascendc", quiet=True).notes)
    assert "chunk_kimi_delta_attention has no ascendc back end" in notes
    assert "chunk_gated_delta_rule" not in notes


def packed_and_apart(stock, **options):
    """A packed batch, and what it should give: each sample by itself, weighted by the tokens that it predicts."""
    samples, total = batch(rows=1, length=sum(LENGTHS))["input_ids"].split(LENGTHS, 1), Counter()
    for sample in (each for each in samples if each.numel() > 1):
        for name, value in training_step(stock, {"input_ids": sample, "labels": sample, "use_cache": False}).items():
            total[name] += value * (sample.numel() - 1) / (sum(LENGTHS) - len(LENGTHS))
    collator = transformers.DataCollatorWithFlattening(**options)
    return {**collator([{"input_ids": each[0].tolist()} for each in samples]), "use_cache": False}, dict(total)


@every_family
def test_packed_equals_separate(family):
    stock = slow_to_forget(family)
    packed, expected = packed_and_apart(stock)
    assert_same_results(training_step(fused_copy(stock), packed), expected)


@pytest.mark.exhaustive
@pytest.mark.parametrize("options", [{"return_flash_attn_kwargs": True}, {"return_seq_idx": True}], ids=str)
@pytest.mark.parametrize("how", ["plain", "checkpointed", "reentrant", "budget"])
@every_family
def test_packed_with_stated_boundaries_and_checkpoints(family, how, options):
    stock = slow_to_forget(family)
    fused, (packed, expected) = fused_copy(stock), packed_and_apart(stock, **options)
    if how != "plain":
        fused.gradient_checkpointing_enable({"use_reentrant": how == "reentrant"})
    if how == "budget":
        hp_modules.fuse(fused, quiet=True, activation_budget="1GiB")
    assert_same_results(training_step(fused, packed), expected)


def test_a_model_cut_to_its_delta_nets_keeps_samples_apart():
    stock = slow_to_forget(
        "glm5_next", num_hidden_layers=1, layer_types=["linear_attention"], mlp_layer_types=["dense"]
    )
    packed, expected = packed_and_apart(stock)
    assert_same_results(training_step(fused_copy(stock), packed), expected)


def test_the_report_names_a_decoder_that_cannot_keep_samples_apart(monkeypatch):
    notes = hp_modules.fuse(tiny_model("glm5_next"), skip="SparseAttention", quiet=True).notes
    assert "the decoder model.language_model cannot tell its attention layers where packed samples begin" in notes
    monkeypatch.setattr("hp_modules._recognition.versions.is_recorded", lambda part, digest: False)
    report = hp_modules.fuse(tiny_model("glm5_next"), quiet=True)
    assert "packed samples may mix" in report.skipped["model.language_model"]


def test_a_stock_layer_is_never_trusted_with_boundaries():
    """It gives its rule none, so FLA's would carry the state across them without a word."""
    model, tokens = tiny_model("kimi_linear"), batch(rows=1, length=6)["input_ids"]
    hp_modules.fuse(model, skip="GatedDeltaNet", quiet=True)
    with pytest.raises(ValueError, match="KimiLinearDeltaAttention mixes tokens, and is not fused"):
        model(tokens, seq_idx=torch.tensor([[0, 0, 0, 1, 1, 1]]), use_cache=False)


@kimi_by_default
def test_padding_on_either_side(family):
    stock, inputs = slow_to_forget(family), batch(length=12)
    mask = torch.ones_like(inputs["input_ids"])
    mask[0, :4] = mask[1, -3:] = 0
    labels = inputs["labels"].masked_fill((mask == 0) | (mask.cumsum(1) == 1), -100)
    fused = fused_copy(stock)
    assert_same_training(stock, fused, inputs | {"attention_mask": mask, "labels": labels})
    assert_same_text(
        stock, fused, {"input_ids": inputs["input_ids"][:, :9], "attention_mask": mask[:, :9]}, new_tokens=3
    )


@pytest.mark.exhaustive
@every_family
@torch.no_grad()
def test_a_prompt_fed_to_the_cache_in_pieces(family):
    stock, tokens = slow_to_forget(family).eval(), batch(length=14)["input_ids"]
    fused, cache = fused_copy(stock), transformers.DynamicCache(config=stock.config)
    pieces = [fused(piece, None, None, cache).logits for piece in tokens.split([2, 6, 1, 2, 3], 1)]
    torch.testing.assert_close(torch.cat(pieces, 1), stock(tokens).logits, rtol=1e-4, atol=1e-4)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "options", [{"num_beams": 2}, {"prompt_lookup_num_tokens": 3}, {"cache_implementation": "static"}], ids=str
)
@every_family
def test_other_ways_to_generate(family, options):
    stock = slow_to_forget(family)
    assert_same_text(stock, fused_copy(stock), {"input_ids": torch.tensor([[5, 6, 7, 8, 5, 6, 7, 5, 6]])}, **options)


@pytest.mark.filterwarnings("ignore:.*its decoder is not fused")
@pytest.mark.parametrize("packed", [False, True])
@every_family
def test_a_layer_saves_no_decay_and_no_result_of_its_convolution_or_norm(family, packed):
    layer = hp_modules.GatedDeltaNet(module=first_layer(tiny_model(family)).bfloat16(), backend="torch")
    x, width = hidden(23).bfloat16().requires_grad_(), layer.qkv_dim
    keywords = {"seq_idx": (torch.arange(23) > 7).int().expand(2, -1)} if packed else {}
    saved = [each for each in saved_tensors(layer, {"hidden_states": x, **keywords}) if each.data_ptr() != x.data_ptr()]
    storages = [(each.dtype, each.untyped_storage().nbytes() // each.itemsize / (2 * 23 * width)) for each in saved]
    # What remains is the convolution's input, the decay's projection, and the norm's input and gate.
    large = Counter(entry for entry in storages if entry[1] in (1, 3))
    assert large == {(torch.bfloat16, 3): 1, (torch.bfloat16, 1): 3}


@pytest.mark.parametrize("how", ["bf16", "autocast", "frozen"])
@kimi_by_default
def test_a_layer_in_other_modes(family, how):
    stock, x = first_layer(slow_to_forget(family)), hidden()
    if how == "frozen":
        stock.requires_grad_(False)
    expected, fused = layer_step(stock, x), hp_modules.GatedDeltaNet(module=copy.deepcopy(stock))
    if how == "bf16":
        fused, x = fused.bfloat16(), x.bfloat16()
    with torch.autocast("cpu", enabled=how == "autocast"):
        assert_same_results(layer_step(fused, x), expected, 1e-4 if how == "frozen" else 5e-2)


def test_the_report_follows_whether_a_layer_runs_stock():
    class Subclass(torch.Tensor):
        pass

    layer = first_layer(tiny_model("kimi_linear"))
    report = hp_modules.fuse(layer, quiet=True)
    assert not kernel_calls(layer, hidden().as_subclass(Subclass))
    assert "a delta net runs stock" in report.partly[""]
    layer(hidden())
    assert (report.replaced[""], report.partly) == ("GatedDeltaNet", {})


def scale_unseen(module, inputs, out):
    out.data.mul_(1.5)


def test_hooks_that_change_a_result_in_place_are_not_undone_in_backward():
    stock = first_layer(slow_to_forget())
    fused = hp_modules.GatedDeltaNet(module=copy.deepcopy(stock))
    for layer in (stock, fused):
        for name in ("k_proj", "forget_gate.f_b_proj", "forget_gate", "o_norm"):
            layer.get_submodule(name).register_forward_hook(scale_unseen)
    assert_same_results(layer_step(fused, hidden()), layer_step(stock, hidden()))


@pytest.mark.exhaustive
@every_family
def test_lora_pickles_check_and_unfuse(family):
    peft, stock = pytest.importorskip("peft"), slow_to_forget(family)
    fused = fused_copy(stock)
    assert hp_modules.check(copy.deepcopy(stock), batch()).ok
    torch.save(fused, file := io.BytesIO())
    fused = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for model in (stock, fused):
        torch.manual_seed(0)
        peft.inject_adapter_in_model(
            peft.LoraConfig(target_modules=r".*\.0\.self_attn.*proj", init_lora_weights=False), model
        )
    assert ("kimi_delta_attention_forward", "torch") in kernel_calls(fused, **batch())
    assert_same_training(stock, fused)
    hp_modules.unfuse(fused)
    assert kernel_calls(fused, **batch()) == []


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", FAMILIES[:2])
def test_a_packed_block_compiles_to_one_graph(family):
    block, positions = fused_copy(slow_to_forget(family)).model.layers[0], torch.tensor([[0, 1, 2, 0, 1, 2, 3, 0, 1]])
    torch._dynamo.reset()
    expected = layer_step(block, hidden(), position_ids=positions)
    block.compile(fullgraph=True, backend="aot_eager")
    assert_same_results(layer_step(block, hidden(), position_ids=positions), expected)


@pytest.mark.exhaustive
def test_triton_gdn_takes_this_rule_too():
    stock = first_layer(slow_to_forget(linear_num_heads=1))
    fused = hp_modules.TritonGDN(module=copy.deepcopy(stock))
    assert kernel_calls(fused, hidden()) == [("kimi_delta_attention_forward", "triton")]
    assert_same_results(layer_step(fused, hidden()), layer_step(stock, hidden()))


def one_decay_a_head(query, key, value, g, beta, initial_state, output_final_state, use_qk_l2norm_in_kernel, **kwargs):
    return (query * key).sum(-1, keepdim=True) * value * (beta * g.mean(-1).exp())[..., None], initial_state


def test_another_rule_under_that_name_is_left_alone(monkeypatch):
    model = tiny_model("kimi_linear")
    monkeypatch.setattr(sys.modules[type(model).__module__], "chunk_kimi_delta_attention", one_decay_a_head)
    report = hp_modules.fuse(model, quiet=True)
    assert "it does not compute Kimi delta attention" in report.skipped["model.layers.0.self_attn"]


chunk_kda = hp_eager.chunk_kimi_delta_attention


class OwnLayer(nn.Module):
    """It calls the rule under FLA's name."""

    def __init__(self):
        super().__init__()
        self.project = nn.Linear(32, 17)

    def forward(self, x):
        q, k, v, g, beta = self.project(x)[:, :, None].split([4, 4, 4, 4, 1], -1)
        return chunk_kda(q=q, k=k, v=v, g=-g.exp(), beta=beta[..., 0].sigmoid(), use_qk_l2norm_in_kernel=True)[0]


def test_a_users_own_layer():
    stock = OwnLayer()
    fused = fused_copy(stock, "torch")
    assert kernel_calls(fused, hidden()) == [("kimi_delta_attention_forward", "torch")]
    assert_same_results(layer_step(fused, hidden()), layer_step(stock, hidden()))


class Gate(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.formula, self.project = formula, nn.Linear(32, 12)
        self.speed, self.shift = nn.Parameter(torch.randn(3)), nn.Parameter(torch.randn(3, 4))

    def forward(self, x):
        return self.formula(self.project(x).float().unflatten(-1, (3, 4)) + self.shift, self.speed.exp()[:, None])


GATES = {
    "softplus": lambda z, rate: -rate * functional.softplus(z),
    "by hand": lambda z, rate: -rate * torch.where(z > 30, z, z.exp().log1p()),
    "bounded": lambda z, rate: -3.0 * torch.sigmoid(z * rate),
}
LOOK_ALIKES = {
    "early threshold": lambda z, rate: -rate * torch.where(z > 3, z, z.exp().log1p()),
    "far branch": lambda z, rate: -rate * torch.where(z > 500, 0 * z, functional.softplus(z)),
    "far clamp": lambda z, rate: (-rate * functional.softplus(z)).clamp(min=-1e4),
    "rate outside": lambda z, rate: -3.0 * torch.sigmoid(z) * rate,
    "flat": lambda z, rate: (-rate * functional.softplus(z)).view(*z.shape[:2], 4, 3),
    "detached": lambda z, rate: -rate.detach() * functional.softplus(z),
}


@pytest.mark.parametrize("name", GATES)
def test_a_forget_gate_is_known_by_what_it_computes(name):
    stock = Gate(GATES[name])
    fused = copy.deepcopy(stock)
    assert hp_modules.fuse(fused, quiet=True).replaced == {"": "GatedDeltaNet"}
    assert_same_results(layer_step(fused, 20 * hidden()), layer_step(stock, 20 * hidden()), 1e-5)


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_a_look_alike_is_left_alone(name):
    assert list(hp_modules.fuse(Gate(LOOK_ALIKES[name]), quiet=True).skipped) == [""]


@pytest.mark.parametrize(
    ("family", "setting", "value"),
    [("glm5_next", "safe_gate_lower_bound", None), ("bailing_hybrid", "safe_gate", False)],
)
def test_a_gate_follows_a_change_of_its_formula(family, setting, value):
    stock = first_layer(slow_to_forget(family)).forget_gate
    fused = hp_modules.GatedDeltaNet(module=copy.deepcopy(stock))
    for gate in (stock, fused):
        setattr(gate, setting, value)
    assert_same_results(layer_step(fused, hidden()), layer_step(stock, hidden()), 1e-5)
    assert fused(hidden()).grad_fn.name() == "_DecayBackward"


@pytest.mark.parametrize("reentrant", [None, False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_glms_blocks_write_their_streams_with_our_operator_and_hand_a_selection_on(reentrant):
    kinds = {"layer_types": ["indexed_attention", "indexed_attention"], "indexer_types": ["full", "shared"]}
    stock = tiny_model("glm5_next", **kinds)
    fused = fused_copy(stock)
    assert Counter(name for name, _ in kernel_calls(fused, **batch()))["mhc_post_forward"] == 4
    if reentrant is not None:
        fused.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_training(stock, fused)

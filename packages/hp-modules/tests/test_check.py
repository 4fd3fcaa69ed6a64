"""`check` passes what is right, and blames what is wrong."""

import copy
import json
import re

import peft
import pytest
import torch
from modules_support import assert_same_training, batch, tiny_model
from planted_backends import crashing, crashing_in_backward, scaled, wrong_gradient
from torch import nn

import hp_eager
import hp_modules
from hp_modules._layers import rms_norm

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
FAMILIES = ("llama", "qwen3_moe", "qwen3_next", "deepseek_v4", "deepseek_v32")
pytestmark = pytest.mark.usefixtures("quick_checks")


def assert_ok(result):
    assert result.ok, str(result)
    assert (result.blame, result.switch, result.notes) == ([], None, [])


@pytest.mark.parametrize("dtype", [FP32, BF16, FP16], ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_no_false_alarm(family, dtype):
    assert_ok(hp_modules.check(tiny_model(family).to(dtype)))


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_no_false_alarm_on_many_small_batches(family, dtype):
    model = tiny_model(family).to(dtype)
    for _ in range(20):
        assert_ok(hp_modules.check(model, torch.randint(1, 96, (2, 12))))


def test_the_figures_are_those_of_the_real_steps():
    model, inputs = tiny_model(vocab_size=8192), batch(length=256)
    result = hp_modules.check(model, inputs, backend="rms_norm=eager")
    assert result.stock.loss == model(**inputs).loss.item()
    assert result.fused.loss == pytest.approx(result.stock.loss, rel=1e-5)
    assert result.backends["rms_norm"] == ["eager"]
    assert result.backends["linear_cross_entropy"] == ["torch"]
    logits = 2 * 256 * 8192 * 4  # Stock holds the log-probabilities and two gradients of that size at once.
    assert 3 * logits < result.stock.peak_bytes < 5 * logits
    assert result.fused.peak_bytes < result.stock.peak_bytes - logits
    assert min(result.stock.step_seconds, result.fused.step_seconds) > 0
    assert str(result).startswith("ok")
    assert f"{result.fused.loss:.5f}" in str(result)


def test_a_routers_flipped_picks_do_not_hide_a_fault_or_make_one(plant):
    """These routers' scores are all but equal, so each dtype and each kernel would pick other experts."""
    model = tiny_model("mixtral")
    for layer in model.model.layers:
        layer.mlp.gate.weight.data.mul_(0.02)
    model.to(BF16).gradient_checkpointing_enable()
    result = hp_modules.check(model)
    assert_ok(result)
    assert result.stock.gradient_error < 0.03
    assert hp_modules.check(model, backend=plant(swiglu=scaled("swiglu"))).blame == ["swiglu=planted"]


@pytest.mark.parametrize("set_up", ["dropout", "lora", "frozen", "tied", "autocast", "reentrant", "no_grad", "padded"])
@pytest.mark.exhaustive
def test_set_ups(set_up, plant):
    settings = {"dropout": {"attention_dropout": 0.5}, "tied": {"tie_word_embeddings": True}}.get(set_up, {})
    model, inputs = tiny_model("qwen3", **settings).to(FP32 if set_up == "autocast" else BF16), None
    if set_up == "lora":
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_dropout=0.5, target_modules="all-linear"))
    elif set_up == "frozen":
        model.model.layers[0].requires_grad_(False)
    elif set_up == "reentrant":
        model.gradient_checkpointing_enable({"use_reentrant": True})
    elif set_up == "padded":
        inputs = {"input_ids": batch()["input_ids"], "attention_mask": torch.ones(2, 12).tril(8)}
    with torch.autocast("cpu", enabled=set_up == "autocast"), torch.set_grad_enabled(set_up != "no_grad"):
        result = hp_modules.check(model, inputs)
        assert_ok(result)
        assert 1e-3 < result.stock.gradient_error < 0.03
        assert not hp_modules.check(model, inputs, backend=plant(rms_norm=scaled("rms_norm"))).ok


NORMS = {
    "forward": scaled("rms_norm"),
    "input's gradient": wrong_gradient("rms_norm", "x"),
    "weight's gradient": wrong_gradient("rms_norm", "weight"),
    "nan": scaled("rms_norm", torch.nan),
    "nan in backward": wrong_gradient("rms_norm", "weight", torch.nan),
    "no gradient": lambda weight, **others: hp_eager.rms_norm(weight=weight.detach(), **others),
    "crash": crashing,
    "crash in backward": crashing_in_backward("rms_norm"),
}


@pytest.mark.parametrize(
    ("family", "fault"),
    [*(("llama", fault) for fault in NORMS), *((family, "input's gradient") for family in FAMILIES[2:4])],
)
def test_a_faulty_norm_is_blamed_in_bf16(family, fault, plant):
    backend = plant(rms_norm=NORMS[fault], silu_mul=scaled("silu_mul", 1))
    result = hp_modules.check(tiny_model(family).to(BF16), backend=backend)
    assert (result.ok, result.blame, result.switch) == (False, ["rms_norm=planted"], "planted,rms_norm=torch")
    assert ("RuntimeError: error 507015" in str(result)) == ("crash" in fault)
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["blame"] == result.blame


def misplaced(**arguments):
    return hp_eager.compressed_causal_topk(**arguments | {"query": -arguments["query"]})


@pytest.mark.parametrize(
    ("family", "kernels"),
    [
        ("llama", {"rms_norm": crashing, "silu_mul": scaled("silu_mul"), "linear_cross_entropy": crashing}),
        ("llama", {"rotary_mul": crashing}),
        ("qwen3_moe", {"grouped_matmul": scaled("grouped_matmul"), "moe_token_unpermute": crashing}),
        ("qwen3_moe", {"swiglu": wrong_gradient("swiglu", "x")}),
        ("deepseek_v32", {"compressed_causal_topk": misplaced}),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else value,
)
def test_every_culprit_is_named_and_the_printed_switch_works(family, kernels, plant):
    stock = tiny_model(family)
    backend = plant(attention=scaled("attention", 1), **kernels)
    result = hp_modules.check(stock, batch(), backend=backend)
    assert result.blame == sorted(f"{operator}=planted" for operator in kernels)
    model = copy.deepcopy(stock)
    exec(re.search(r"hp_modules\.fuse\(.*", str(result))[0], {"hp_modules": hp_modules, "model": model})
    assert_same_training(stock, model)
    assert f"hp-fuse --backend {result.switch} " in str(result)


def test_a_back_end_that_refuses_is_blamed(plant):
    backend = plant(rms_norm=scaled("rms_norm", 1), refuse=lambda chip, **_: "not on this chip")
    result = hp_modules.check(tiny_model(), batch(), backend=backend)
    assert result.blame == ["rms_norm=planted"]
    assert "not on this chip" in result.problems[0]


def test_a_back_end_that_auto_took_is_avoided_by_the_environment(plant, monkeypatch):
    """The fault shows only on this model's width, so `auto`'s own small case passes."""

    def run(x, **others):
        return hp_eager.rms_norm(x, **others) * (1.05 if x.shape[:2] == (2, 12) else 1)

    plant(rms_norm=run, priority={"cpu": 5})
    stock = tiny_model()
    result = hp_modules.check(stock, batch())
    assert result.blame == ["rms_norm=planted"]
    monkeypatch.setenv(*str(result).splitlines()[-1].strip().split("=", 1))
    model = copy.deepcopy(stock)
    hp_modules.fuse(model, quiet=True)
    assert_same_training(stock, model)


def test_a_back_end_that_auto_passes_over_is_neither_listed_nor_blamed(plant):
    plant(silu_mul=scaled("silu_mul"), priority={"cpu": 5})
    with pytest.warns(Warning, match="planted"):
        result = hp_modules.check(tiny_model(), batch())
    assert (result.ok, result.backends["silu_mul"]) == (True, ["torch"])


def test_a_back_end_from_the_environment_is_blamed(plant, monkeypatch):
    monkeypatch.setenv("HP_OPS_BACKEND", f"silu_mul={plant(silu_mul=crashing)}")
    assert hp_modules.check(tiny_model(), batch()).blame == ["silu_mul=planted"]


def test_the_torch_back_end_can_be_blamed_too(monkeypatch):
    right = rms_norm._normalise
    monkeypatch.setattr(rms_norm, "_normalise", lambda *args: right(*args) * (1 if args[2] == "eager" else 1.05))
    result = hp_modules.check(tiny_model("qwen3_moe"), batch())
    assert (result.blame, result.switch) == (["rms_norm=torch"], "rms_norm=eager")


def test_a_fault_of_fusing_itself_blames_no_back_end(monkeypatch):
    right, stock = rms_norm._normalise, tiny_model("qwen3")
    monkeypatch.setattr(rms_norm, "_normalise", lambda *args: right(*args) * 1.05)
    result = hp_modules.check(stock, batch())
    assert (result.ok, result.blame, result.skip) == (False, [], ["RMSNorm"])
    assert "fusing itself differs" in str(result)
    assert "hp-fuse --skip RMSNorm COMMAND" in str(result)
    model = copy.deepcopy(stock)
    exec(re.search(r"hp_modules\.fuse\(.*", str(result))[0], {"hp_modules": hp_modules, "stock_model": model})
    assert_same_training(stock, model)


def test_a_crash_that_the_device_does_not_survive_is_not_put_down_to_fusing(plant):
    model, crashes = tiny_model(), []
    model.register_forward_pre_hook(lambda *_: crashing() if crashes else None)
    result = hp_modules.check(model, batch(), backend=plant(rms_norm=lambda **_: crashes.append(1) or crashing()))
    assert (result.ok, result.blame, result.skip) == (False, [], [])
    assert "the device has not recovered" in result.notes[0]


def test_a_fused_model_is_checked_as_it_is(plant):
    model = tiny_model("qwen3")
    hp_modules.fuse(model, plant(rms_norm=scaled("rms_norm")), skip=["*.mlp", "*.q_norm"], quiet=True)
    assert hp_modules.check(model, batch()).blame == ["rms_norm=planted"]
    result = hp_modules.check(model, batch(), backend="rms_norm=eager")
    assert_ok(result)
    assert (result.backends["rms_norm"], "silu_mul" in result.backends) == (["eager"], False)


@hp_modules.module_replacement
class OwnNorm(nn.Module):
    def __init__(self, *, module, module_fqn="", context=None, factor=1.0):
        super().__init__()
        self.weight, self.factor = module.weight, factor

    def forward(self, x):
        return self.factor * nn.functional.rms_norm(x, x.shape[-1:], self.weight, 1e-6)


@pytest.mark.parametrize("factor", [1.0, 1.05])
def test_a_users_factory_is_checked(factor):
    model, target = tiny_model(), {"_target_": f"{__name__}.OwnNorm", "factor": factor}
    plan = {"plan_overrides": [{"match": "model.norm", "replace_module": target}]}
    hp_modules.apply_plan(model, hp_modules.load_plan(plan, allow_imports=[__name__]), quiet=True)
    result = hp_modules.check(model, batch())
    assert (result.ok, result.blame, type(model.model.norm)) == (factor == 1, [], OwnNorm)


class Regression(nn.Module):
    def __init__(self, **unused):
        super().__init__()
        self.linear, self.unused = nn.Linear(4, 1), nn.ModuleDict(unused)

    def forward(self, x):
        return self.linear(x).square().mean()


def test_a_check_that_tested_nothing_is_not_ok():
    inputs, broken = {"x": torch.randn(3, 4)}, tiny_model()
    broken.model.norm.weight.data[0] = torch.nan
    results = {
        "nothing in this model was fused": hp_modules.check(Regression(), inputs),
        "no fused operator ran": hp_modules.check(Regression(norm=tiny_model().model.norm), inputs),
        "stock step's own loss or gradients are not finite": hp_modules.check(broken),
    }
    for reason, result in results.items():
        assert not result.ok
        assert reason in str(result)
        json.dumps(result.to_dict(), allow_nan=False)


def test_a_model_that_cannot_run_in_a_wider_dtype(plant):
    def only_bf16(module, args):
        if args[0].dtype != BF16:
            raise TypeError("only bf16")

    model = tiny_model().to(BF16)
    model.model.layers[0].mlp.up_proj.register_forward_pre_hook(only_bf16)
    result = hp_modules.check(model)
    assert (result.ok, result.reference) == (True, "bfloat16")
    assert "TypeError: only bf16" in result.notes[0]
    assert hp_modules.check(model, backend=plant(rms_norm=scaled("rms_norm"))).blame == ["rms_norm=planted"]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda model: hp_modules.check("Qwen/Qwen3-8B"), TypeError, "model must be an nn.Module"),
        (lambda model: hp_modules.check(model, "some text"), TypeError, "inputs must be token ids or"),
        (lambda model: hp_modules.check(model, backend="tritn"), ValueError, "unknown backend 'tritn'"),
        (lambda model: hp_modules.check(model, {"past_key_values": []}), ValueError, "must not hold a cache"),
        (lambda model: hp_modules.check(model.model), ValueError, "returned no loss"),
        (lambda model: hp_modules.check(model.to("meta")), ValueError, "needs real weights"),
        (lambda model: hp_modules.check(model.requires_grad_(False)), ValueError, "no parameter of the model requires"),
        (lambda model: hp_modules.check(Regression()), ValueError, "has no token embedding"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(tiny_model())

"""Run by `nox -s qlora`: fusing and the census against QLoRA, with the real bitsandbytes and PEFT on the CPU."""

import bitsandbytes
import peft
import pytest
import torch
import transformers
from census_support import language_loss, real_model, real_peak_bytes, storage_bytes
from training_support import fused_kinds, with_operators

import hp_modules
from hp_census import census

WIDE = {"hidden_size": 256, "head_dim": 64, "intermediate_size": 768, "num_hidden_layers": 3}
EXPERTS = {"hidden_size": 128, "num_hidden_layers": 2}
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
RANK = 8


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    found = {}
    for model_type, changes in (("llama", WIDE), ("qwen3_moe", EXPERTS)):
        found[model_type] = tmp_path_factory.mktemp(model_type)
        real_model(model_type, torch.bfloat16, **changes).save_pretrained(found[model_type])
    return found


def load(folder, quantize, double_quant=True, dtype=torch.bfloat16):
    config = transformers.BitsAndBytesConfig(load_in_8bit=True)
    if quantize != "int8":
        config = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type=quantize,
            bnb_4bit_use_double_quant=double_quant,
            bnb_4bit_compute_dtype=dtype,
        )
    return transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, dtype=dtype)


def adapt(model, targets=None):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=RANK, target_modules=targets or "all-linear", init_lora_weights=False)
    return peft.get_peft_model(model, config).train()


def scales_of(model):
    """bitsandbytes keeps these beside the parameters. An 8-bit layer has them in its state after its first call."""
    for module in model.modules():
        if isinstance(module, bitsandbytes.nn.Linear8bitLt):
            yield module.state.SCB if module.weight.SCB is None else module.weight.SCB
        elif isinstance(module, bitsandbytes.nn.Linear4bit):
            state = module.weight.quant_state
            yield from (state.absmax, state.state2.absmax) if state.nested else (state.absmax,)


def real_peak(model, seq_len, autocasts=True):
    compute_loss, inputs = language_loss(model, seq_len)
    mixed = torch.autocast("cpu", torch.bfloat16, autocasts)(compute_loss)
    return real_peak_bytes(model, mixed, inputs) + storage_bytes(scales_of(model))


def assert_close_to(report, real, label):
    print(f"{label}: {report.peak_bytes:,} against {real:,}, {report.peak_bytes / real - 1:+.1%}")
    assert report.unpriced == []
    assert report.peak_bytes == pytest.approx(real, rel=0.05)


PRICED = [
    {"quantize": "nf4"},
    {"quantize": "nf4", "recompute": "full"},
    {"quantize": "nf4", "recompute": "full", "seq_len": 16},  # The dequantized weight matters most here.
    {"quantize": "fp4", "double_quant": False, "lora_targets": ["q_proj", "v_proj"]},
    {"quantize": "nf4", "recompute": "full", "fp32_frozen": True},
    {"quantize": "nf4", "precision": "pure"},
    {"quantize": "int8"},
    {"quantize": "int8", "recompute": "full"},
    {"quantize": "nf4", "plan": "fused"},
    {"quantize": "nf4", "plan": "fused", "recompute": "full"},
    {"quantize": "int8", "plan": "fused", "recompute": "full"},
    {"quantize": "nf4", "model": "qwen3_moe", "lora_targets": ATTENTION, "recompute": "full"},
]


@pytest.mark.parametrize("options", PRICED, ids=lambda options: "-".join(map(str, options.values())))
def test_the_census_gives_the_peak(folders, options):
    options = {"plan": "none", "seq_len": 128, **options}
    folder = folders[options.pop("model", "llama")]
    model = load(folder, options["quantize"], options.get("double_quant", True))
    if options.get("fp32_frozen"):
        peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)
    if options["plan"] == "fused":
        hp_modules.fuse(model, quiet=True)
    if "recompute" in options:
        model.gradient_checkpointing_enable({"use_reentrant": False})
        model.disable_input_require_grads()
    model = adapt(model, options.get("lora_targets"))
    real = real_peak(model, options["seq_len"], "precision" not in options)
    report = census(folder, lora=RANK, device="cpu", **options)
    assert_close_to(report, real, options)
    assert report.parameter_bytes == storage_bytes([*model.parameters(), *scales_of(model)])


@pytest.mark.parametrize("quantize", ["nf4", "int8"])
def test_a_checkpoint_that_bitsandbytes_saved_is_priced_from_its_config(folders, tmp_path, quantize):
    load(folders["llama"], quantize).save_pretrained(tmp_path)
    model = adapt(transformers.AutoModelForCausalLM.from_pretrained(tmp_path))
    report = census(tmp_path, lora=RANK, device="cpu", plan="none", seq_len=64)
    assert report.settings["quantize"] == quantize
    assert_close_to(report, real_peak(model, 64), f"saved in {quantize}")


def loss_and_gradients(model, tokens, autocasts):
    with torch.autocast("cpu", torch.bfloat16, autocasts):
        loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    return loss, {name: each.grad for name, each in model.named_parameters() if each.requires_grad}


@pytest.mark.parametrize("first", ["fuse", "adapt"])
@pytest.mark.parametrize(
    ("model_type", "quantize", "dtype", "targets", "prepares"),
    [
        ("llama", "nf4", torch.float32, None, False),
        ("llama", "nf4", torch.float32, ["q_proj", "v_proj"], False),  # The MLP's quantized layers are then bare.
        ("llama", "int8", torch.float32, ["q_proj", "up_proj"], True),
        ("llama", "nf4", torch.bfloat16, None, False),
        ("llama", "nf4", torch.bfloat16, None, True),
        ("qwen3_moe", "nf4", torch.float32, ATTENTION, True),
    ],
    ids=str,
)
def test_a_fused_model_has_the_loss_and_the_gradients_of_stock(
    folders, model_type, quantize, dtype, targets, prepares, first
):
    stock, fused = (load(folders[model_type], quantize, dtype=dtype) for _ in range(2))
    if prepares:  # This widens what is not quantized, and turns checkpointing on.
        stock, fused = map(peft.prepare_model_for_kbit_training, (stock, fused))
    if first == "fuse":
        hp_modules.fuse(fused, quiet=True)
    stock, fused = adapt(stock, targets), adapt(fused, targets)
    if first == "adapt":
        hp_modules.fuse(fused, quiet=True)
    tokens, is_half = torch.randint(5, 512, (2, 24)), dtype == torch.bfloat16
    expected_loss, expected = loss_and_gradients(stock, tokens, is_half)
    (loss, gradients), calls = with_operators(loss_and_gradients, fused, tokens, is_half)
    assert {"rms_norm", "rotary_mul_qk", "attention", "linear_cross_entropy"} <= fused_kinds(calls)
    assert ("experts" if model_type == "qwen3_moe" else "silu_mul") in fused_kinds(calls)
    torch.testing.assert_close(loss, expected_loss, rtol=2e-3 if is_half else 1e-5, atol=0)
    assert gradients.keys() == expected.keys()
    for name, gradient in expected.items():
        assert (gradients[name] - gradient).norm() < (5e-2 if is_half else 1e-4) * gradient.norm(), name

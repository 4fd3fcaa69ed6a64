"""A fixed sample of the fusion sweep, and proof that the sweep catches a wrong fusion."""

import json
import re
from types import SimpleNamespace

import pytest
import torch
import transformers

import hp_census
import hp_modules
from tools.fusion_sweep import __main__ as command
from tools.fusion_sweep import render, results
from tools.fusion_sweep.__main__ import main
from tools.fusion_sweep.check import check
from tools.fusion_sweep.compare import differences, training_step
from tools.fusion_sweep.models import TYPES
from tools.fusion_sweep.price import price

PARTS = ("norms", "mlp", "attention", "loss")
SAMPLE = [
    *("qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "glm4", "glm4_moe", "glm_moe_dsa", "deepseek_v32", "minimax_m2"),
    *("gpt_oss", "gemma3", "phi3", "llama4", "olmo3", "ernie4_5", "seed_oss", "llama", "qwen3_moe", "mixtral"),
    *("deepseek_v3", "deepseek_v4", "qwen3_next", "qwen3_5", "helium", "gemma2", "cohere", "granite"),
]


@pytest.mark.parametrize("model_type", [name for name in SAMPLE if name in TYPES])
def test_fused_model_equals_stock(model_type):
    result = check(model_type)
    assert result.outcome == "right", result.detail
    assert result.text_compared, result.notes
    # In 5.2, from_pretrained leaves a table of stock Llama 4's vision tower on the meta device.
    if (model_type, transformers.__version__[:4]) != ("llama4", "5.2."):
        assert result.images == result.vision_language, result.notes
    if transformers.__version__.startswith("5.27."):  # What older releases let us fuse differs from type to type.
        assert {*PARTS} - {*result.fused_parts} == ({"norms"} if model_type == "cohere" else set())
        assert result.parts["attention"].fused == ("partly" if model_type == "gemma2" else "wholly")
        assert ("recurrent" in result.fused_parts) == (model_type in ("qwen3_next", "qwen3_5"))
        assert result.packing in ("apart", "refused")
    if not transformers.__version__.startswith("4."):
        assert result.parts["mlp"].fused == "wholly", result.parts


def planted(fault):
    def fuse(model):
        fault(model)
        return hp_modules.fuse(model, quiet=True)

    return fuse


def set_config(**settings):
    return lambda model: model.config.update(settings)


def forget_norm_weight(model):
    torch.nn.init.ones_(model.model.norm.weight)


def scale_one_gradient(model):
    model.model.norm.weight.register_hook(lambda gradient: gradient * 1.0003)


def forget_padding(model):
    model.register_forward_pre_hook(lambda _, args, kwargs: (args, kwargs | {"attention_mask": None}), with_kwargs=True)


def forget_attention_cap(model):
    for layer in model.model.layers:
        layer.self_attn.attn_logit_softcapping = None


def negate_in_evaluation(model):
    model.model.norm.register_forward_hook(lambda module, _, output: output if module.training else -output)


@pytest.mark.parametrize(
    ("model_type", "fault", "beginning"),
    [
        ("llama", forget_norm_weight, "unpadded: loss"),
        ("llama", scale_one_gradient, "unpadded: model.norm.weight 3.0e-04;"),
        ("llama", forget_padding, "padded: loss"),
        ("llama", negate_in_evaluation, "the greedy text differs"),
        ("gemma2", set_config(final_logit_softcapping=None), "unpadded: loss"),
        ("gemma2", forget_attention_cap, "(eager attention, )?unpadded: loss"),
        ("granite", set_config(logits_scaling=1.0), "unpadded: loss"),
        ("mixtral", set_config(sliding_window=20), "unpadded:"),
    ],
)
def test_planted_wrong_fusion_is_caught(model_type, fault, beginning):
    result = check(model_type, fuse=planted(fault))
    assert result.outcome == "WRONG"
    assert re.match(beginning, result.detail), result.detail
    assert "fails in float64" not in result.detail


def test_float64_run_excuses_only_rounding():
    class Cancelling(torch.nn.Module):
        """The gradient of `shift` is zero but for rounding, as softmax ignores a shift."""

        def __init__(self):
            super().__init__()
            self.logits, self.shift = torch.nn.Parameter(torch.randn(64, 50)), torch.nn.Parameter(torch.zeros(64, 1))

        def forward(self):
            return SimpleNamespace(loss=(self.logits + self.shift).float().softmax(-1)[:, 0].sum())

    model = Cancelling()
    expected = training_step(model, {})
    noise = expected["shift"]
    assert differences(expected | {"shift": -noise}, expected, model, {}) == ({}, ["shift"])
    assert differences(expected | {"shift": 100 * noise}, expected, model, {})[0].keys() == {"shift"}


def test_crash_is_blamed_on_fusing():
    result = check("llama", fuse=planted(lambda model: delattr(model.model, "norm")))
    assert (result.outcome, result.failed) == ("CRASHED", True)


def test_report_alone_does_not_count_as_fusion():
    def only_report(model):
        report = hp_modules.fuse(torch.nn.Identity(), quiet=True)
        report.replaced |= {"model.norm": "RMSNorm", "": "CausalLMLoss"}
        return report

    result = check("llama", generate=False, fuse=only_report)
    assert (result.outcome, result.failed, result.fused_parts) == ("MISREPORTED", True, [])


def test_one_layer_that_is_wrongly_reported_is_caught():
    def overclaim(model):
        report = hp_modules.fuse(model, skip="model.layers.1.self_attn", quiet=True)
        report.replaced["model.layers.1.self_attn"] = "GQAAttention"
        return report

    result = check("llama", generate=False, fuse=overclaim)
    assert (result.outcome, result.detail) == ("MISREPORTED", f"{results.UNTRUE}: LlamaAttention")


def test_command_resumes_and_fails_on_a_wrong_result(tmp_path):
    path = tmp_path / "results.jsonl"
    arguments = ["llama", "--no-generate", "--resume", "--results", str(path)]
    assert main(arguments) == 0
    assert "attention=wholly" in render.line(*results.read(path))
    path.write_text(json.dumps(json.loads(path.read_text()) | {"outcome": "WRONG"}) + "\n")
    assert main(arguments) == 1


def test_page_has_the_censuses_ratios_and_redoing_a_type_keeps_the_others(tmp_path, monkeypatch):
    monkeypatch.setattr(command, "TYPES", ["gpt2", "llama"])
    monkeypatch.setattr(command, "PAGE", tmp_path / "coverage.md")
    path = tmp_path / "results.jsonl"
    results.append(path, results.Price("llama", transformers.__version__, True, "too slow"))
    arguments = ["gpt2", "--no-generate", "--write-docs", "--results", str(path)]
    assert main(arguments) == main([*arguments, "--columns", "checks"]) == 0
    done = [(type(record).__name__, record.model_type) for record in results.read(path)[1:]]
    assert done == [("Result", "gpt2"), ("Price", "gpt2"), ("Result", "llama"), ("Result", "gpt2")]
    report = hp_census.census("gpt2", seq_len=1024, precision="pure", optimizer="none", compare=True)
    step, saved = (
        report.cost["step_seconds"] / report.stock.cost["step_seconds"],
        report.saved_bytes / report.stock.saved_bytes,
    )
    page = command.PAGE.read_text()
    assert re.search(rf"`gpt2` \| no \| no \| \w+ \| - \| yes \| {step:.2f} \| {saved:.2f} \| .* GiB at 1,024 ", page)
    assert "| `llama` | yes | yes | yes | - | yes |  |  |  | not priced |" in page
    assert "longer than the sweep allows: `llama`." in page


@pytest.mark.exhaustive
def test_a_type_that_cannot_be_priced_says_why(tmp_path, monkeypatch):
    assert [price(name).outcome for name in ("jetmoe", "reformer")] == ["refused", "does not build"]
    assert price("mamba", seconds=0.5).outcome == "too slow"
    monkeypatch.setattr(command, "TYPES", ["gpt2", "jetmoe"])
    arguments = ["--columns", "prices", "--resume", "--results", str(tmp_path / "results.jsonl")]
    assert (main(arguments), main([*arguments, "jetmoe"])) == (1, 0)

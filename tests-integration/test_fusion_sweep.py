"""A fixed sample of the fusion sweep, and proof that the sweep catches a wrong fusion."""

import json
import re
from types import SimpleNamespace

import pytest
import torch
import transformers

import hp_modules
from tools.fusion_sweep import render, results
from tools.fusion_sweep.__main__ import main
from tools.fusion_sweep.check import check
from tools.fusion_sweep.compare import differences, training_step
from tools.fusion_sweep.models import TYPES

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
        assert result.fused_parts == [part for part in PARTS if (model_type, part) != ("cohere", "norms")]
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
    assert (result.outcome, result.fused_parts) == ("right", [])


def test_command_resumes_and_fails_on_a_wrong_result(tmp_path):
    path = tmp_path / "results.jsonl"
    arguments = ["llama", "--no-generate", "--resume", "--results", str(path)]
    assert main(arguments) == 0
    assert "| `llama` | yes | yes |" in render.page(results.read(path))
    path.write_text(json.dumps(json.loads(path.read_text()) | {"outcome": "WRONG"}) + "\n")
    assert main(arguments) == 1

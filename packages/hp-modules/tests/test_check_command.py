"""`hp-modules check`. The test with a real model, in a process of its own, is in tests-integration."""

import json
import os

import pytest
import torch
import transformers
from modules_support import tiny_model
from planted_backends import scaled

import hp_eager
from hp_modules._cli.loading import crop, load_model
from hp_modules._cli.main import main

pytestmark = pytest.mark.usefixtures("quick_checks")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    layer_types = ["linear_attention", "full_attention"] * 2
    tiny_model("qwen3_next", num_hidden_layers=4, layer_types=layer_types, mlp_only_layers=[0, 3]).save_pretrained(path)
    return str(path)


@pytest.fixture(autouse=True)
def _same_environment(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))


def test_a_cropped_model_is_ok(folder, capfd):
    assert main(["check", folder, "--layers", "2", "--seq-len", "16", "--dtype", "fp32", "--skip", "*.mlp"]) == 0
    heading, verdict, *rest = capfd.readouterr().out.splitlines()
    assert heading == f"{folder}: 2 layers, float32, 2 x 16 tokens, on cpu"
    assert verdict.startswith("ok")
    assert "Note: left alone: skip names *.mlp" in rest


def test_a_fault_gives_status_1_and_only_strict_json_on_standard_output(folder, plant, capfd):
    def noisy(**arguments):
        print("from Python")
        os.write(1, b"from a compiler\n")
        return hp_eager.rms_norm(**arguments) * torch.nan

    assert main(["check", folder, "--layers", "1", "--seq-len", "8", "--backend", plant(rms_norm=noisy), "--json"]) == 1
    result = json.loads(capfd.readouterr().out, parse_constant=pytest.fail)
    assert (result["ok"], result["blame"], result["backends"]["rms_norm"]) == (False, ["rms_norm=planted"], ["planted"])
    assert result["fused"]["loss"] is None
    assert min(result["stock"][key] for key in ("loss", "step_seconds", "peak_bytes")) > 0


def test_a_plan_is_checked(folder, plant, tmp_path, capfd):
    backend = plant(rms_norm=scaled("rms_norm"))
    plan = (
        f"plan_overrides: [{{match: model.norm, replace_module: {{_target_: hp_modules.RMSNorm, backend: {backend}}}}}]"
    )
    (tmp_path / "plan.yaml").write_text(plan)
    assert main(["check", folder, "--layers", "1", "--seq-len", "8", "--plan", str(tmp_path / "plan.yaml")]) == 1
    printed = capfd.readouterr().out
    assert "Back ends:\n  planted: rms_norm\nNote: an entry of the plan" in printed


def test_only_the_first_layers_are_built(folder):
    built = []
    with torch.nn.modules.module.register_module_module_registration_hook(lambda _, name, __: built.append(name)):
        model = load_model(folder, 2, torch.float32, False)
    assert built.count("input_layernorm") == 2
    whole = transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict()
    assert all(torch.equal(value, whole[name]) for name, value in model.state_dict().items())


@pytest.mark.parametrize(
    "model_type", ["qwen3_5", "gemma3n", "gemma4", "llama4", "smollm3", "deepseek_v4", "glm_moe_dsa", "gpt2"]
)
def test_a_cropped_config_is_a_valid_one(model_type):
    config = transformers.AutoConfig.for_model(model_type)
    before = config.get_text_config().to_dict()
    crop(config, 3)
    assert type(config).from_dict(config.to_dict()).get_text_config().num_hidden_layers == 3
    after = config.get_text_config()
    for name in before.keys() & {"layer_types", "mlp_layer_types", "no_rope_layers", "indexer_types"}:
        assert getattr(after, name) == before[name][:3]


@pytest.mark.parametrize(
    ("arguments", "config", "message"),
    [
        (["MODEL", "--backend", "rms_norm=tritn"], None, "unknown backend 'tritn'"),
        (["MODEL", "--layers", "0"], None, "--layers must be at least 1"),
        (["MODEL", "--seq-len", "1"], None, "--seq-len must be at least 2"),
        (["MODEL", "--device", "gpu"], None, "device 'gpu' cannot be used"),
        (["MODEL", "--plan", "absent.yaml"], None, "No such file or directory: 'absent.yaml'"),
        (["./absent/\x1b[2J"], None, "is neither a folder nor a Hub id"),
        (["."], None, "give the folder that holds config.json"),
        (["."], "{", "not a valid JSON file"),
        (["."], '{"model_type": "llama"}', "no file named model.safetensors"),
        (["."], '{"model_type": "vit"}', "vit is not a causal language model"),
        (["."], '{"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}', "add --trust-remote-code"),
    ],
)
def test_mistakes_get_one_line_and_status_2(arguments, config, message, folder, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    if config is not None:
        (tmp_path / "config.json").write_text(config)
    assert main(["check", *(folder if each == "MODEL" else each for each in arguments), "--json"]) == 2
    printed = capfd.readouterr()
    assert (printed.out, printed.err.count("\n")) == ("", 1)
    assert message in printed.err
    assert "\x1b" not in printed.err

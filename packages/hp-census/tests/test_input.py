"""Flags, configs and train.yaml files, as people write and save them."""

import json

import pytest
import transformers
import yaml
from census_support import SMALL_MODELS
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from hp_census import CensusError, census
from hp_census._census import OPTIONS
from hp_census._inputs.config import load_model_spec
from hp_census._inputs.devices import GIB
from hp_census._inputs.files import read_mapping
from hp_census._inputs.locate import RawConfig, locate
from hp_census._inputs.options import flag_of

LLAMA = {"model_type": "llama", **SMALL_MODELS["llama"]}
TRAIN = """\
model:
  pretrained_model_name_or_path: tiny
  torch_dtype: float16
training: {micro_batch_size: "2", global_batch_size: 64}
accelerator: {tp_size: 2, cp_size: 1, ep_size: 1, pp_size: 1}
fsdp_config: {dp_shard_size: 4}
activation_checkpoint: {mode: off}
dataset:
  data_transform: {max_seq_len: 2048}  # longueur écrite à la main
"""


def read(name, value):
    return OPTIONS[name].kind.read(flag_of(name), value)


@pytest.fixture
def train_yaml(tmp_path):
    (tmp_path / "tiny").mkdir()
    (tmp_path / "tiny" / "config.json").write_text(json.dumps(LLAMA))
    (tmp_path / "train.yaml").write_text(TRAIN, encoding="utf-8")
    return tmp_path / "train.yaml"


def config_of(keys, **overrides):
    return load_model_spec(RawConfig("config.json", keys, "."), overrides, False)


@pytest.mark.parametrize(
    ("setting", "written", "meant"),
    [
        ("seq_len", "32k", 32768),
        ("seq_len", " 1.5K ", 1536),
        ("seq_len", "4,096", 4096),
        ("seq_len", 4096.0, 4096),
        ("seq_len", "1m", 1 << 20),
        ("dtype", "BF16", "bfloat16"),
        ("dtype", "torch.float16", "float16"),
        ("memory", "64GiB", 64 * GIB),
        ("memory", "60.5 gb", 60.5 * GIB),
        ("memory", 1 << 30, GIB),
        ("recompute", False, "none"),
        ("recompute", "Full", "full"),
        ("fit", "seq_len", "seq-len"),
    ],
)
def test_spellings(setting, written, meant):
    assert read(setting, written) == meant


def test_a_chips_name_as_the_driver_prints_it():
    assert read("device", "Ascend910B4").name == "910b4"


@pytest.mark.parametrize(
    ("setting", "written"),
    [
        *(("seq_len", text) for text in ("0", "-1", "4.096", "1,5", "many", "99m", True)),
        *(("memory", text) for text in ("64", "0GiB", "lots")),
        ("dtype", "int8"),
        ("recompute", True),
        ("device", "310p"),
        ("cann", "new"),
        ("plan", "missing.yaml"),
    ],
)
def test_a_wrong_value_names_its_flag(setting, written):
    with pytest.raises(CensusError, match=f"^--{setting.replace('_', '-')} must be"):
        read(setting, written)


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.sampled_from(["seq_len", "memory"]), st.text("0123456789.,_ kKmMgGiB-e٣"))
def test_any_text_is_a_positive_number_or_a_clear_error(setting, text):
    try:
        number = read(setting, text)
    except CensusError:
        return
    assert type(number) is int
    assert number > 0


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_train_yaml_gives_the_job(train_yaml, encoding):
    train_yaml.write_bytes(TRAIN.replace("\n", "\r\n").encode(encoding))
    (train_yaml.parent / "tiny" / "config.json").write_bytes(json.dumps(LLAMA).encode(encoding))
    source, job = locate(str(train_yaml), {})
    assert source.keys == LLAMA
    assert (job.seq_len, job.batch_size, job.dtype, job.recompute) == (2048, 2, "float16", "none")
    assert (job.fsdp, job.tp, job.plan.name) == (4, 2, "none")


def test_flags_override_a_train_yaml(train_yaml):
    report = census(train_yaml, seq_len=16, dtype="fp32", fsdp=1, tp=1, recompute="full", device="cpu")
    expected = {"seq_len": 16, "batch_size": 2, "dtype": "float32", "fsdp": 1, "tp": 1, "recompute": "full"}
    assert expected.items() <= report.settings.items()


def test_a_missing_model_is_traced_to_the_train_yaml(train_yaml):
    train_yaml.write_text(TRAIN.replace("tiny", "/cluster/models/tiny"), encoding="utf-8")
    with pytest.raises(CensusError, match=r"the model that .*train.yaml names .* '/cluster/models/tiny'"):
        census(train_yaml)


def _alias_bomb():
    return "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("big.json", lambda: " " * (8 << 20) + "{}", "larger than 8 MiB"),
        ("bomb.yaml", _alias_bomb, "aliases written out"),
        ("loop.yaml", lambda: "a: &a [*a]", "aliases written out"),
        ("deep.yaml", lambda: "a: " + "[" * 100_000, "nest"),
        ("deep.json", lambda: "[" * 1_000_000, "nested too deeply"),
        ("code.yaml", lambda: "a: !!python/name:os.getcwd", "could not determine a constructor"),
        ("tag.yaml", lambda: "a: 1\nb: !!bool maybe", "'maybe' is not a valid bool at line 2"),
        ("date.yaml", lambda: "a: 2026-13-45", "is not a valid timestamp at line 1"),
        ("cut.json", lambda: '{\n"a": ', "not valid JSON: .* line 2"),
        ("twice.yaml", lambda: "a: 1\nb: 2\na: 3", "'a' is given twice"),
        ("empty.yaml", lambda: "", "is empty"),
        ("list.yaml", lambda: "- a", "holds a list"),
    ],
)
def test_a_file_that_is_no_configuration(tmp_path, name, content, reason):
    (tmp_path / name).write_text(content())
    with pytest.raises(CensusError, match=reason):
        read_mapping(tmp_path / name)


def test_a_config_that_python_can_parse_but_not_copy(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama", "a": ' + "[" * 600 + "]" * 600 + "}")
    with pytest.raises(CensusError, match="nested too deeply"):
        census(tmp_path, plan="none")


def test_ordinary_aliases_are_fine(tmp_path):
    (tmp_path / "a.yaml").write_text("base: &base {x: 1}\nother: {<<: *base, y: 2}")
    assert read_mapping(tmp_path / "a.yaml")["other"] == {"x": 1, "y": 2}


def test_a_plan_is_no_model(tmp_path):
    (tmp_path / "plan.yaml").write_text(yaml.safe_dump({"plan_overrides": []}))
    with pytest.raises(CensusError, match="add --plan FILE"):
        census(tmp_path / "plan.yaml", plan="none")


def test_quoted_numbers_and_letter_case_in_a_config():
    config = config_of({**LLAMA, "model_type": "Llama", "hidden_size": "64", "vocab_size": 512.0}).config
    assert (config.model_type, config.hidden_size, config.vocab_size) == ("llama", 64, 512)


def test_set_reads_types_aliases_and_nested_keys():
    changes = {"rms_norm_eps": "1e-3", "mlp_bias": "True", "rope_parameters.rope_theta": "5e5", "hidden_act": "gelu"}
    config = config_of(LLAMA, **changes).config
    assert (config.rms_norm_eps, config.mlp_bias, config.hidden_act) == (1e-3, True, "gelu")
    assert config.rope_parameters["rope_theta"] == 5e5
    assert config_of({"model_type": "gpt2", "n_layer": 9}, num_hidden_layers="2").config.n_layer == 2


@pytest.mark.parametrize("written", ["16k", "16K", "16,384", "16384"])
def test_set_reads_counts_as_the_other_flags_do(written):
    assert config_of(LLAMA, intermediate_size=written).config.intermediate_size == 16384


LINEAR_ROPE = {"rope_type": "linear", "factor": 2.0}


@pytest.mark.parametrize("key", ["rope_theta", "rope_parameters.rope_theta", "rope_scaling.rope_theta"])
@pytest.mark.parametrize(
    "rope",
    [
        {"rope_theta": 1e6, "rope_scaling": LINEAR_ROPE},
        {"rope_parameters": {"rope_theta": 1e6, **LINEAR_ROPE}},
        {"rope_theta": 1e6, "rope_scaling": None, "rope_parameters": {"rope_theta": 1e6, **LINEAR_ROPE}},
    ],
)
def test_set_reaches_rope_by_its_old_and_its_new_keys(rope, key):
    config = config_of({**LLAMA, **rope}, **{key: "500", "rope_scaling.factor": "4.0"}).config
    assert config.rope_parameters == {"rope_type": "linear", "factor": 4.0, "rope_theta": 500}


def test_set_takes_a_key_that_transformers_converts_as_it_loads():
    keys = {"model_type": "qwen3_next", "num_hidden_layers": 2, "full_attention_interval": 4}
    assert config_of(keys, full_attention_interval="1").config.layer_types == ["full_attention"] * 2


def test_every_causal_type_is_read_as_transformers_reads_what_it_saved(tmp_path, monkeypatch):
    # Looking the model's class up would import every model's code, which takes minutes.
    monkeypatch.setattr("hp_census._inputs.config._causal_lm", lambda source, config, notes: (config, None))
    compared = 0
    for model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        folder = tmp_path / model_type
        try:
            transformers.AutoConfig.for_model(model_type).save_pretrained(folder)
            expected = transformers.AutoConfig.from_pretrained(folder)
        except Exception:  # A few types have no default config.
            continue
        config = load_model_spec(locate(str(folder), {"plan": "none"})[0], {}, False).config
        assert type(config) is type(expected), model_type
        expected.__dict__.pop("quantization_config", None)
        assert config.to_json_string(use_diff=False) == expected.to_json_string(use_diff=False), model_type
        compared += 1
    assert compared >= 0.95 * len(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)


def test_a_type_that_transformers_loads_as_another_is_built_as_that():
    keys = {**LLAMA, "model_type": "mistral", "layer_types": ["full_attention", "sliding_attention"] * 2}
    assert config_of(keys).model_class is transformers.MinistralForCausalLM


def test_a_config_file_for_this_version_of_transformers_is_preferred(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({**LLAMA, "configuration_files": ["config.4.0.0.json"]}))
    (tmp_path / "config.4.0.0.json").write_text(json.dumps({**LLAMA, "vocab_size": 99}))
    assert load_model_spec(locate(str(tmp_path), {"plan": "none"})[0], {}, False).config.vocab_size == 99


@pytest.mark.parametrize("depth", [1, 5])
def test_setting_the_depth_cuts_or_repeats_the_layer_types(depth):
    types = ["linear_attention", "full_attention"]
    keys = {"model_type": "qwen3_next", "num_hidden_layers": 2, "layer_types": types}
    assert config_of(keys, num_hidden_layers=str(depth)).config.layer_types == (types * 3)[:depth]


@pytest.mark.parametrize(
    ("keys", "overrides", "reason"),
    [
        ({"model_type": "lama"}, {}, "'lama' is not a model type .* did you mean llama"),
        (LLAMA, {"num_hiden_layers": "2"}, "no key 'num_hiden_layers'; did you mean num_hidden_layers"),
        (LLAMA, {"hidden_size": "wide"}, "Transformers refuses the config .*hidden_size"),
        (LLAMA, {"hidden_size.x": "1"}, "has no keys of its own"),
        (LLAMA, {"num_hidden_layers": "1000000"}, "from 1 to 4,096"),
        ({**LLAMA, "num_hidden_layers": 10**9}, {}, "from 1 to 4,096"),
        ({**LLAMA, "num_hidden_layers": "1e9"}, {}, "from 1 to 4,096"),
        ({"model_type": "longcat_flash", "num_layers": 10**9}, {}, "num_layers must be from 1 to 4,096"),
        ({"model_type": "llava", "text_config": {"model_type": "gpt2", "n_layer": 1e9}}, {}, "n_layer must be from"),
        (LLAMA, {"model_type": "qwen3"}, "--set model_type has no effect"),
        (LLAMA, {"torch_dtype": "float32"}, "has no effect: use --dtype"),
        (LLAMA, {"dtype": "float32"}, "has no effect: use --dtype"),
        ({"model_type": "vit"}, {}, "not a causal language model"),
    ],
)
def test_a_wrong_config(keys, overrides, reason):
    with pytest.raises(CensusError, match=reason):
        config_of(keys, **overrides)


def test_set_from_python_is_a_dict():
    with pytest.raises(CensusError, match="set must be a dict"):
        census("llama", set=["num_hidden_layers=2"], plan="none")


def test_a_quantized_checkpoint_is_priced_unquantized_and_says_so(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({**LLAMA, "quantization_config": {"quant_method": "aqlm"}}))
    report = census(tmp_path, seq_len=8, plan="none", device="cpu")
    assert report.parameter_bytes == 4 * report.parameters
    assert "unquantized weights are priced" in report.unpriced[0]


def test_a_nested_text_config_takes_set_and_is_priced(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llava", "text_config": LLAMA}))
    options = {"seq_len": 8, "plan": "none", "device": "cpu"}
    nested = census(tmp_path, set={"num_hidden_layers": 2}, **options)
    alone = census("llama", set={**SMALL_MODELS["llama"], "num_hidden_layers": 2}, **options)
    assert nested.peak_bytes == alone.peak_bytes
    assert any("text_config" in note for note in nested.notes)


OWN_CODE = """\
import pathlib
from transformers import LlamaConfig, LlamaForCausalLM
pathlib.Path({marker!r}).touch()
class OwnConfig(LlamaConfig):
    model_type = "own"
class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_a_models_own_code_runs_only_when_asked(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    marker, options = tmp_path / "ran", {"seq_len": 8, "plan": "none", "device": "cpu"}
    (tmp_path / "own.py").write_text(OWN_CODE.format(marker=str(marker)))
    keys = {**LLAMA, "auto_map": {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}}
    (tmp_path / "config.json").write_text(json.dumps(keys))
    known = census(tmp_path, **options)
    assert any("auto_map" in note for note in known.notes)
    (tmp_path / "config.json").write_text(json.dumps({**keys, "model_type": "own"}))
    with pytest.raises(CensusError, match="--trust-remote-code"):
        census(tmp_path, **options)
    assert not marker.exists()
    assert census(tmp_path, trust_remote_code=True, **options).peak_bytes == known.peak_bytes
    assert marker.exists()

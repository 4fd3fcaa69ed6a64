"""Nothing that a config or a file asks for is dropped in silence, and no firm verdict rests on what is unpriced."""

import json

import pytest
import torch
import transformers
import yaml
from census_support import SMALL_MODELS, real_model, small_census

from hp_census import CensusError, Report, census
from hp_census._census import from_config
from hp_census._inputs.config import load_model_spec
from hp_census._inputs.locate import locate
from hp_census._inputs.unpriced import may_lower

FACTORY = {"model_name_or_path": "config.json", "dataset": "chat", "bf16": True, "cutoff_len": 16}
SWIFT = {"model": "config.json", "dataset": "chat", "max_length": 16}
AQLM = {"quantization_config": {"quant_method": "aqlm"}}


@pytest.fixture
def write(tmp_path):
    """Writes a small Llama's config with other keys, and a job if one is given. Returns the path of the last."""

    def write(config=None, job=None):
        path = tmp_path / "config.json"
        path.write_text(json.dumps({"model_type": "llama", **SMALL_MODELS["llama"], **(config or {})}))
        if job is not None:
            (path := tmp_path / "job.yaml").write_text(yaml.safe_dump(job))
        return str(path)

    return write


def spec_of(path, **changes):
    return load_model_spec(locate(path, {"plan": "none"})[0], changes, False)


def unpriced_of(path, **changes):
    return from_config(path, {"plan": "none"}, changes, False, lambda stage: None)[1].unpriced


@pytest.mark.parametrize(
    ("config", "job"),
    [
        (AQLM, FACTORY),
        ({}, FACTORY | {"quantization_bit": 4, "quantization_method": "hqq"}),
        ({}, SWIFT | {"ENV": {"ASCEND_RT_VISIBLE_DEVICES": "0"}, "device_map": "sequential"}),
        ({}, SWIFT | {"deepspeed": "zero3"}),  # On more ranks than the one that is priced, it may fit.
    ],
    ids=["checkpoint", "qlora", "device map", "ranks"],
)
def test_a_job_that_may_need_less_is_unknown_and_gets_no_remedy(write, config, job):
    report = census(write(config, job), memory="64KiB")
    assert (report.verdict, report.fits, report.remedy) == ("unknown", None, None)
    assert [stage["verdict"] for stage in report.stages] == ["unknown"]
    for view in (str(report), report.to_html()):
        assert "may save memory" in view
        assert "Does not fit" not in view
        assert "What to change" not in view


@pytest.mark.parametrize("question", [{"fit": "batch-size"}, {"search": True}], ids=str)
def test_fit_and_search_do_not_say_that_nothing_fits_a_quantized_job(write, question):
    report = census(write(AQLM, FACTORY), memory="256KiB", **question)
    assert (report.verdict, report.remedy) == ("unknown", None)
    assert "Unknown: " in str(report)
    assert "\nNo " not in str(report)


def test_the_longest_sequence_is_firm_for_a_file_that_gives_no_length(write):
    path = write({"num_hidden_layers": 1}, {"model": "config.json", "dataset": "chat"})
    report = census(path, fit="seq-len", memory="64KiB", world_size=1)
    assert (report.verdict, report.unpriced) == ("does_not_fit", [])


def test_what_can_only_add_leaves_does_not_fit_firm(write):
    path = write(job=FACTORY | {"val_size": 0.1, "per_device_train_batch_size": 1})
    verdicts = [census(path, seq_len=8, memory=size, remedy=False).verdict for size in ("64KiB", "1GiB")]
    assert verdicts == ["does_not_fit", "unknown"]


@pytest.mark.parametrize(
    ("config", "key"),
    [
        (AQLM, "quantization_config"),
        ({"compression_config": {"format": "int"}}, "compression_config"),
        ({"quantize": "w8a8"}, "quantize"),
        ({"quant_config": {"w_bit": 4}}, "quant_config"),
        ({"load_in_4bit": True}, "load_in_4bit"),
        ({"model_type": "llava", **AQLM, "text_config": {"quantization_config": None}}, "quantization_config"),
        ({"model_type": "llava", "text_config": AQLM}, "text_config.quantization_config"),
        ({"thinker_config": {"text_config": AQLM}}, "thinker_config.text_config.quantization_config"),
    ],
    ids=str,
)
def test_quantization_in_a_config_is_listed_until_it_is_set_aside(write, config, key):
    (entry,) = unpriced_of(write(config))
    assert f"--set {key}=null" in entry
    assert may_lower([entry])
    for spelling in (key, key.rpartition(".")[2]):
        assert unpriced_of(write(config), **{spelling: "null"}) == ()


@pytest.mark.parametrize("name", ["quantize_config.json", "hf_quant_config.json", "quant_model_description_w8a8.json"])
def test_a_quantizer_s_file_beside_the_config_is_listed(write, tmp_path, name):
    (tmp_path / name).write_text("{}")
    (entry,) = unpriced_of(write())
    assert name in entry
    assert unpriced_of(write(), quantization_config="null") == ()


@pytest.mark.parametrize(
    ("keys", "devices"),
    [
        ({"ENV": {"CUDA_VISIBLE_DEVICES": "0, 1, 2, 3", "NPROC_PER_NODE": 2}}, 2),
        ({"ENV": {"ASCEND_RT_VISIBLE_DEVICES": [0, 1, 2, 3]}}, 4),
        ({"ENV": {"ASCEND_RT_VISIBLE_DEVICES": "0,1", "NPROC_PER_NODE": 2, "NNODES": 4}}, 1),
        ({"ENV": {"ASCEND_RT_VISIBLE_DEVICES": 0}}, 1),
        ({"ENV": {"ASCEND_VISIBLE_DEVICES": "0-2,5"}}, 4),
        ({"ENV": {"HIP_VISIBLE_DEVICES": "0,1"}}, 2),
        ({"ENV": {"ASCEND_RT_VISIBLE_DEVICES": "0,1,2,3", "NPROC_PER_NODE": 2}, "deepspeed": "zero3"}, 1),
        ({"ENV": {"ASCEND_RT_VISIBLE_DEVICES": "0,1", "SWIFT_SINGLE_DEVICE_MODE": 1}}, 1),
    ],
    ids=str,
)
def test_ms_swift_splits_a_model_over_a_process_s_devices(write, keys, devices):
    job = locate(write(job=SWIFT | keys), {})[1]
    assert (job.device_map, job.unpriced) == (devices, ())


def test_ms_swift_widens_frozen_weights_for_fsdp_on_an_npu_only(write):
    path = write(job=SWIFT | {"fsdp": "fsdp2"})
    jobs = [locate(path, {"world_size": 2, **flags})[1] for flags in ({}, {"device": "h100"})]
    assert [(job.precision, job.fp32_frozen) for job in jobs] == [("mixed", True), ("mixed", False)]


def test_ms_swift_s_packing_leaves_no_padding_and_sets_the_length(write):
    keys = SWIFT | {"per_device_train_batch_size": 2, "packing_length": 64}
    jobs = [locate(write(job=keys | {"packing": packs}), {})[1] for packs in (True, False)]
    assert [(job.padded_from, job.seq_len, job.unpriced) for job in jobs] == [(None, 64, ()), (2, 16, ())]


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("a.json", '{"fsdp": "full_shard auto_wrap", "fsdp_config": {}}', "FSDP config of ms-swift"),
        ("a.yaml", "model_name_or_path: a/b\nstage: SFT\ntrain_dataset_path: c", "Paddle"),
        ("a.yaml", "model: {model_name: a/b}\ndata: {train: {}}\ntraining: {}", "Oumi"),
        ("a.sh", "python pretrain_gpt.py --tensor-model-parallel-size 2", "shell script for Megatron"),
        ("a.slurm", "key: value", "shell script"),
        ("launch", "#!/bin/bash\nset -e\n", "shell script"),
        ("a.toml", '[model]\nflavor = "8B"', "torchtitan"),
        ("a.py", "import nemo_run", "Python script"),
        ("a.yaml", "base_model: a/b\nmodel_type: LlamaForCausalLM\ndatasets: []", "axolotl"),
        ("a.yaml", "model: {_component_: torchtune.models.llama3.llama3_8b}", "torchtune"),
        ("a.yaml", "num-layers: 2\nmicro-batch-size: 1", "Megatron"),
        ("a.yaml", "model: {pretrained_model_name_or_path: a/b}\nstep_scheduler: {}", "NeMo"),
        ("a.yaml", "model: {model_path: a/b}\ntrain: {micro_batch_size: 1}", "VeOmni"),
        ("a.yaml", "model: {model_name_or_path: a/b}\nparallel: {}\ntraining: {}", "MindSpeed"),
        ("a.yaml", "model: a/b\ntrain_dataset: c\nmicro_batch_size: 1", "LLaMA-Factory's v1"),
        ("a.json", '{"zero_optimization": {"stage": 3}}', "--deepspeed FILE"),
        ("a.yaml", "distributed_type: FSDP\nfsdp_config: {}", "--accelerate FILE"),
        ("a.yaml", "model: {name: x}\nepochs: 3", "neither a config's model_type nor"),
    ],
)
def test_another_trainer_s_file_is_refused_by_name(tmp_path, name, text, words):
    (tmp_path / name).write_text(text)
    for config in (None, "llama"):
        with pytest.raises(CensusError, match=words):
            census(tmp_path / name, config=config)


def test_a_comment_with_a_command_does_not_make_a_job_a_script(write, tmp_path):
    path = write(job=FACTORY)
    (tmp_path / "job.yaml").write_text(f"# llamafactory-cli train job.yaml\n{yaml.safe_dump(FACTORY)}")
    assert locate(path, {})[1].trainer.name == "llamafactory"


@pytest.mark.parametrize(
    ("key", "size"),
    [
        *((key, 10**9) for key in ("num_experts", "head_dim", "hidden_size", "num_attention_heads", "q_lora_rank")),
        ("vocab_size", 10**15),
        ("max_position_embeddings", "1e15"),
        ("intermediate_size", [64, 10**12]),
        ("hidden_size", 0),
        ("vocab_size", -5),
        *((key, 10**9) for key in ("mamba_d_state", "mamba_expand", "moe_topk", "intermediate_size_mlp", "H_cycles")),
        *((key, -1) for key in ("intermediate_size", "head_dim", "num_experts", "num_experts_per_tok")),
        *((key, -8) for key in ("kv_lora_rank", "linear_num_key_heads", "sliding_window")),
        ("num_key_value_heads", 0),
        ("hidden_size", float("nan")),
    ],
)
def test_an_absurd_size_is_refused_by_its_key(write, key, size):
    with pytest.raises(CensusError, match=f"^{key} must be from 1 to"):
        spec_of(write({key: size}))
    with pytest.raises(CensusError, match=f"^text_config.{key} must be from 1 to"):
        spec_of(write({"model_type": "llava", "text_config": {key: size}}))


def test_a_loaded_model_is_priced_as_one_that_is_training(tmp_path):
    (built := real_model("llama")).save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert census(loaded, seq_len=8).peak_bytes == census(built, seq_len=8).peak_bytes
    assert not loaded.training
    loaded.hf_device_map = {"model": 0, "lm_head": 1}
    assert census(loaded, seq_len=8, memory="64KiB").verdict == "unknown"


def test_a_named_model_is_priced_in_mixed_precision_and_a_module_as_it_is():
    by_name = small_census("llama", seq_len=8, dtype="bf16", precision=None)
    assert (by_name.settings["precision"], by_name.parameter_bytes) == ("mixed", 4 * by_name.parameters)
    assert census(real_model("llama", torch.bfloat16), seq_len=8).parameter_bytes == 2 * by_name.parameters
    flags = ({"dtype": "fp32"}, {"zero": 2}, {"precision": "pure"})
    assert [locate("llama", {"plan": "none", **each})[1].precision for each in flags] == ["pure", "master", "pure"]


def test_lora_s_base_stays_in_half_precision_unless_the_precision_is_given():
    flags = ({}, {"precision": "mixed"}, {"fp32_frozen": True})
    jobs = [locate("llama", {"plan": "none", "lora": 8, **each})[1] for each in flags]
    assert [(job.precision, job.fp32_frozen) for job in jobs] == [("mixed", False), ("mixed", True), ("mixed", True)]


def test_json_of_an_earlier_release_is_still_a_report():
    report = small_census("llama", seq_len=8)
    stored = {key: value for key, value in report.to_dict().items() if key not in ("schema", "imbalance_bytes")}
    assert str(Report(**json.loads(json.dumps(stored)))) == str(report)

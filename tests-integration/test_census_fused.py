"""The census of fused and adapted models against real runs on the CPU, and its choices on other devices."""

import json
import sys

import peft
import pytest
import torch
import transformers
import yaml
from census_support import (
    SMALL_MODELS,
    language_loss,
    real_held_bytes,
    real_model,
    real_peak_bytes,
    real_saved_bytes,
    small_census,
    storage_bytes,
)
from modules_support import tiny_model

import hp_modules
import hp_ops.simulation
from hp_census import CensusError, census
from hp_census._cli import main
from hp_census._inputs import job
from hp_census._inputs.devices import DEVICES
from hp_census._setup.training import enable_recompute
from hp_ops._core.backends import names
from hp_ops._core.chips import CHIPS

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SEQ_LEN = 136


def fused_model(model_type, dtype=torch.float32, **changes):
    model = real_model(model_type, dtype, **changes)
    assert hp_modules.fuse(model, quiet=True).replaced
    return model


def assert_as_real(report, model, seq_len=SEQ_LEN, batch_size=2):
    loss, inputs = language_loss(model, seq_len, batch_size)
    plain = report.settings["recompute"] == "none"
    assert report.saved_bytes == (real_saved_bytes(model, loss) if plain else real_held_bytes(model, loss, inputs))
    assert report.peak_bytes == pytest.approx(real_peak_bytes(model, loss, inputs), rel=0.02)


@pytest.mark.parametrize(
    ("dtype", "recompute"),
    [(torch.float32, "none"), (torch.bfloat16, "none"), (torch.float32, "full"), (torch.float32, "selective")],
    ids=str,
)
@pytest.mark.parametrize("model_type", SMALL_MODELS)
def test_fused(model_type, dtype, recompute):
    report = small_census(model_type, seq_len=SEQ_LEN, batch_size=2, dtype=dtype, plan="fused", recompute=recompute)
    model = fused_model(model_type, dtype)
    if recompute != "none":
        enable_recompute(model, recompute)
    assert_as_real(report, model)


@pytest.mark.parametrize(
    ("plan", "dtype", "recompute"),
    [("none", torch.bfloat16, "none"), ("fused", torch.float32, "none"), ("fused", torch.float32, "full")],
    ids=str,
)
@pytest.mark.parametrize("model_type", SMALL_MODELS)
def test_lora_against_peft(model_type, plan, dtype, recompute):
    report = small_census(
        model_type, seq_len=SEQ_LEN, batch_size=2, dtype=dtype, plan=plan, recompute=recompute, lora=4
    )
    model = (real_model if plan == "none" else fused_model)(model_type, dtype)
    if recompute != "none":
        enable_recompute(model, recompute)
    # PEFT's adapter fails on DeepSeek-V4's grouped projection.
    excluded = ["o_a_proj"] if model_type == "deepseek_v4" else None
    peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear", exclude_modules=excluded))
    assert report.parameter_bytes == storage_bytes(model.parameters())
    assert_as_real(report, model)


@pytest.mark.parametrize(
    ("model_type", "targets"),
    [("qwen3_moe", ["gate_proj", "up_proj"]), ("qwen3_moe", ["q_proj"]), ("llama", ["embed_tokens", "q_proj"])],
)
def test_lora_targets_mean_what_they_do_to_peft(model_type, targets):
    report = small_census(model_type, seq_len=16, lora=4, lora_targets=targets)
    model = peft.get_peft_model(real_model(model_type), peft.LoraConfig(r=4, target_modules=targets))
    assert (report.gradient_bytes, report.unpriced) == (4 * model.get_nb_trainable_parameters()[0], [])


def test_expert_parallelism_splits_the_experts_adapters():
    options = {"seq_len": 16, "lora": 4, "lora_targets": "down_proj"}
    whole, split = (small_census("qwen3_moe", ep=ep, **options) for ep in (1, 2))
    assert (split.parameters, split.gradient_bytes) == (whole.parameters, whole.gradient_bytes // 2)


def test_a_trainer_that_names_the_linear_layers_itself_leaves_these_experts_alone(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3_moe", **SMALL_MODELS["qwen3_moe"]}))
    (tmp_path / "job.yaml").write_text(
        "model_name_or_path: config.json\ndataset: chat\ncutoff_len: 16\nlora_target: all"
    )
    attention = small_census("qwen3_moe", seq_len=16, lora=8, lora_targets="q_proj,k_proj,v_proj,o_proj")
    assert census(tmp_path / "job.yaml").parameters == attention.parameters


@pytest.mark.parametrize("options", [{"tp": 2}, {"loss_chunk": 4}], ids=str)
def test_a_model_that_peft_wraps_is_priced_as_one_with_lora(options):
    plain, wrapped = (real_model("llama", num_hidden_layers=1) for _ in range(2))
    wrapped = peft.get_peft_model(wrapped, peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM"))
    theirs, ours = census(wrapped, seq_len=8, **options), census(plain, seq_len=8, lora=4, **options)
    assert (theirs.parameter_bytes, theirs.peak_bytes) == (ours.parameter_bytes, ours.peak_bytes)
    with pytest.raises(CensusError, match="adapters already"):
        census(wrapped, seq_len=8, lora=4)


def test_without_peft_lora_on_experts_is_unpriced(monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    report = small_census("qwen3_moe", seq_len=16, lora=4)
    assert report.verdict == "unknown"
    assert "the stacked experts" in report.unpriced[0]


@pytest.mark.parametrize("model_type", SMALL_MODELS)
def test_with_norms_computed_again_in_backward(model_type, monkeypatch):
    monkeypatch.setattr("hp_modules._core.recompute.MIN_BYTES", 1)
    report = small_census(model_type, seq_len=SEQ_LEN, batch_size=2, dtype=torch.float32, plan="fused")
    assert_as_real(report, fused_model(model_type))


@pytest.mark.parametrize(
    ("model_type", "dtype", "recompute"),
    [
        ("kimi_linear", torch.bfloat16, "none"),
        *(
            pytest.param(model_type, *mode, marks=pytest.mark.exhaustive)
            for model_type in ("kimi_linear", "bailing_hybrid", "glm5_next")
            for mode in ((torch.float32, "none"), (torch.bfloat16, "full"))
        ),
    ],
    ids=str,
)
def test_kimi_delta_attention(model_type, dtype, recompute, monkeypatch, tmp_path):
    monkeypatch.setattr("hp_modules._core.recompute.MIN_BYTES", 1)
    stock = tiny_model(model_type)
    stock.config.save_pretrained(tmp_path)
    options = {"device": "cpu", "plan": "fused", "precision": "pure", "remedy": False, "recompute": recompute}
    report = census(tmp_path, seq_len=SEQ_LEN, batch_size=2, dtype=dtype, **options)
    model = type(stock)._from_config(stock.config, dtype=dtype).train()
    hp_modules.fuse(model, quiet=True)
    if recompute != "none":
        enable_recompute(model, recompute)
    assert_as_real(report, model)


_MAMBA = {"attn_layer_indices": [1], "mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 16}
_LLAMA4 = {"num_local_experts": 4, "intermediate_size_mlp": 64, "head_dim": 16, "pad_token_id": 0}


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [("bamba", _MAMBA), pytest.param("llama4_text", _LLAMA4, marks=pytest.mark.exhaustive)],
    ids=["bamba", "llama4"],
)
def test_mamba_2_and_llama_4s_experts(model_type, changes):
    sizes = SMALL_MODELS["llama"] | changes
    sizes = {name: size for name, size in sizes.items() if (model_type, name) != ("bamba", "head_dim")}
    report = small_census(model_type, sizes, seq_len=SEQ_LEN, batch_size=2, dtype=torch.bfloat16, plan="fused")
    assert_as_real(report, fused_model(model_type, torch.bfloat16, **sizes))


@pytest.mark.parametrize(
    ("top_k", "recompute"),
    [
        (64, "none"),  # The masked route.
        *(pytest.param(*case, marks=pytest.mark.exhaustive) for case in ((4, "none"), (30, "none"), (64, "full"))),
    ],
)
def test_hy_v4_on_each_route(top_k, recompute):
    sizes = {"vocab_size": 512, "hidden_size": 64, "num_hidden_layers": 2, "intermediate_size": 64, "pad_token_id": 0}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 4, "q_lora_rank": 32, "kv_lora_rank": 64}
    sizes |= {"qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16, "index_head_dim": 16}
    sizes |= {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "index_topk": top_k}
    sizes |= {"indexer_types": ["full", "shared"]}
    report = small_census("hy_v4", sizes, seq_len=SEQ_LEN, batch_size=2, plan="fused", recompute=recompute)
    model = fused_model("hy_v4", **sizes)
    if recompute != "none":
        enable_recompute(model, recompute)
    assert_as_real(report, model)


def test_qwen3_8b_saves_at_most_two_fifths():
    sizes = {"intermediate_size": 12288, "num_hidden_layers": 36, "num_key_value_heads": 8}
    report = census("qwen3", set=sizes, seq_len=8192, device="910b3", precision="pure", compare=True)
    assert round(report.parameters / 1e9, 1) == 8.2
    assert report.saved_bytes <= 0.40 * report.stock.saved_bytes


def test_an_operators_scratch_sets_the_peak_over_many_tiles():
    changes = {"vocab_size": 32768, "num_hidden_layers": 1}
    report = small_census("llama", changes, seq_len=1024, plan="fused", optimizer="adamw")
    assert_as_real(report, fused_model("llama", **changes), 1024, 1)


def test_smollm2_stock_and_fused(capsys):
    assert main([SMOLLM2, "--seq-len", "128", "--dtype", "fp32", "--device", "cpu", "--compare", "--json"]) == 0
    fused = json.loads(capsys.readouterr().out)
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32).train()
    loss, inputs = language_loss(model, 128)
    assert fused["stock"]["saved_bytes"] == real_saved_bytes(model, loss)
    hp_modules.fuse(model, quiet=True)
    assert fused["saved_bytes"] == real_saved_bytes(model, loss)
    assert fused["peak_bytes"] == pytest.approx(real_peak_bytes(model, loss, inputs), rel=0.02)


def test_smollm2_at_1024_tokens_holds_under_two_fifths_in_activations():
    report = census(SMOLLM2, seq_len=1024, device="cpu", precision="pure", compare=True)
    assert report.stock.saved_bytes >> 20 == 918
    head_gradient = 49152 * 576 * 2  # the loss finishes it in its forward
    assert report.saved_bytes - head_gradient <= 0.40 * report.stock.saved_bytes
    assert max(map(len, str(report).splitlines())) <= 80
    assert report.to_html().count("<polyline") == 2


@pytest.mark.exhaustive
@pytest.mark.parametrize("model_type", ["qwen3_next", "deepseek_v3", "deepseek_v4"])
def test_the_largest_models_trace_few_layers_whatever_the_depth_and_length(model_type, monkeypatch):
    """The count of operators that reach the tracer stands in for the time."""
    from hp_census._trace.tracer import Tracer

    calls, compute = [], Tracer._compute
    monkeypatch.setattr(Tracer, "_compute", lambda *arguments: calls.append(1) or compute(*arguments))

    def cost(**options):
        calls.clear()
        return census(model_type, remedy=False, **options), len(calls)

    base, operators = cost()
    assert base.parameters > 79e9
    assert cost(set={"num_hidden_layers": 120})[1] < 1.1 * operators
    # V4's sparse attention multiplies its tiles with torch's calls, whose number grows with the length.
    assert cost(seq_len=40960)[1] < (4 if model_type == "deepseek_v4" else 2) * operators


@pytest.mark.parametrize(
    ("device", "backend", "expected"),
    [("910b3", "auto", "ascendc"), ("910b3", "triton", "triton"), ("cuda", "auto", "triton"), ("cpu", "auto", "torch")],
)
def test_each_device_gets_its_own_back_ends(device, backend, expected):
    report = small_census("llama", seq_len=64, dtype="bf16", plan="fused", device=device, backend=backend)
    assert report.backends["rms_norm"] == [expected]
    assert f"{expected}: " in str(report)


def test_a_back_end_that_refuses_the_job_is_an_error():
    with pytest.raises(CensusError, match="ascendc"):
        small_census("llama", seq_len=64, plan="fused", backend="ascendc")


@pytest.mark.parametrize("hook", ["simulate", "find_custom_op"])
def test_a_missing_hook_of_hp_ops_is_an_error_and_no_lower_figure(hook, monkeypatch):
    monkeypatch.delattr(hp_ops.simulation, hook)
    with pytest.raises(CensusError, match=hook):
        small_census("llama", seq_len=8, plan="fused")


def test_hp_ops_first_imported_in_a_forward_is_not_priced_as_on_a_cpu(monkeypatch):
    class Late(torch.nn.Linear):
        def forward(self, x):
            sys.modules["hp_ops"] = hp_ops
            return super().forward(x)

    monkeypatch.delitem(sys.modules, "hp_ops")
    with pytest.raises(CensusError, match="import hp_ops before"):
        census(Late(4, 4), torch.ones(4))


def test_the_census_knows_the_chips_and_back_ends_of_hp_ops():
    known = {"cuda" if device.type == "cuda" else name: device.type for name, device in DEVICES.items()}
    assert known == {name: chip.device_type for name, chip in CHIPS.items()}
    assert ("auto", *names()) == job.BACKENDS


NORM = "hyper_parallel.components.modules.RMSNorm"


@pytest.mark.parametrize(
    "entry",
    [
        {"module_type": "transformers.models.llama.modeling_llama.LlamaRMSNorm", "replace_module": {"_target_": NORM}},
        {"replace": {"kind": "module", "implementation": NORM}},
    ],
)
def test_a_train_yamls_plan_in_either_form_even_for_some_layers_only(entry, tmp_path):
    train = {
        "model": {"pretrained_model_name_or_path": "llama", "torch_dtype": "float32"},
        "training": {"micro_batch_size": 2},
        "dataset": {"data_config": {"seq_length": SEQ_LEN}},
        "plan_overrides": [{"match": "model.layers.[12].*_layernorm", **entry}],
    }
    (tmp_path / "train.yaml").write_text(yaml.safe_dump(train))
    report = census(tmp_path / "train.yaml", set=SMALL_MODELS["llama"], device="cpu")
    assert report.replaced == {"RMSNorm": 4}
    model = real_model("llama")
    hp_modules.apply_plan(model, hp_modules.load_plan(train), quiet=True)
    assert_as_real(report, model)


def test_a_plan_that_matches_nothing_is_an_error(tmp_path):
    (tmp_path / "plan.yaml").write_text(f"plan_overrides: [{{match: nowhere, replace: {{implementation: {NORM}}}}}]")
    with pytest.raises(CensusError, match=r"cannot apply the plan .*nowhere"):
        small_census("llama", plan=tmp_path / "plan.yaml")


def test_a_plan_that_only_partly_fuses_still_counts(tmp_path):
    entry = {"match": "*.self_attn", "replace_module": {"_target_": "hp_modules.GQAAttention"}}
    (tmp_path / "plan.yaml").write_text(yaml.safe_dump({"plan_overrides": [entry]}))
    settings = SMALL_MODELS["llama"] | {"attention_dropout": 0.1}
    report = census("llama", set=settings, seq_len=16, plan=tmp_path / "plan.yaml", backend="torch")
    assert any("only its RoPE is fused" in note for note in report.notes)
    assert not any("replaces nothing" in note or "there are none" in note for note in report.notes)


def test_fit_beside_stock():
    report = small_census("llama", seq_len=16, plan="fused", compare=True, fit="batch-size", memory="8MiB")
    assert report.fit["value"] > report.stock.fit["value"]
    assert report.stock.settings["batch_size"] == report.fit["value"]
    assert (report.fits, report.stock.fits) == (True, False)


def test_a_train_yamls_targets_that_we_lack_are_listed_and_the_rest_is_applied(tmp_path):
    def entry(match, target, **keys):
        return {"match": match, "replace_module": {"_target_": target}, **keys}

    entries = [
        entry("*_layernorm", "hyper_parallel.models.llama.adapter.replace_llama_rms_norm"),
        entry("*.self_attn", "hyper_parallel.auto_models.modules.GatedGQAAttention"),
        entry("*.engram", "hyper_parallel.components.modules.engram.EngramModule"),
        entry("*.mlp", "mine.FastMLP"),
        entry("model.norm", "hyper_parallel.components.modules.GroupedExperts"),
        entry("*.attn_hc", NORM, module_type="hyper_parallel.models.own.Connection"),
    ]
    train = {"model": {"config_path": "llama"}, "dataset": {"seq_len": 16}, "plan_overrides": entries}
    (tmp_path / "train.yaml").write_text(yaml.safe_dump(train))
    report = census(tmp_path / "train.yaml", set=SMALL_MODELS["llama"])
    assert report.replaced == {"RMSNorm": 8, "GQAAttention": 4}
    assert [line.split(":")[0] for line in report.unpriced] == [f"plan_overrides[{index}]" for index in (2, 3, 4, 5)]
    assert report.verdict == "unknown"


@pytest.mark.parametrize(
    "recompute",
    [
        pytest.param("none", marks=pytest.mark.exhaustive),
        "alternate",
        pytest.param("full", marks=pytest.mark.exhaustive),
    ],
)
@pytest.mark.parametrize("model_type", ["qwen3_moe", "qwen3_next"])
def test_a_fused_model_takes_every_degree_and_saves_no_more_than_stock(model_type, recompute):
    layout = {"fsdp": 4, "ep": 2, "cp": 2, "pp": 2, "precision": "master", "dtype": "bf16", "device": "910b3"}
    report = small_census(model_type, seq_len=512, plan="fused", compare=True, recompute=recompute, **layout)
    assert (report.unpriced, len(report.stages)) == ([], 2)
    assert report.saved_bytes <= report.stock.saved_bytes


@pytest.mark.exhaustive
def test_a_thousand_ranks_take_one_trace_and_one_for_the_mfu(monkeypatch):
    """The count of operators that reach the tracer stands in for the time."""
    from hp_census._trace.tracer import Tracer

    calls, compute = [], Tracer._compute
    monkeypatch.setattr(Tracer, "_compute", lambda *arguments: calls.append(1) or compute(*arguments))
    census("deepseek_v3")
    alone = len(calls)
    report = census("deepseek_v3", world_size=1024, fsdp=128, ep=64, pp=8)
    assert len(report.stages) == 8
    assert len(calls) - alone < 2.5 * alone


@pytest.mark.parametrize(
    ("dtype", "recompute"),
    [(torch.bfloat16, "none"), pytest.param(torch.float32, "full", marks=pytest.mark.exhaustive)],
    ids=str,
)
def test_gated_residual_streams_and_ngrams(dtype, recompute, monkeypatch):
    monkeypatch.setattr("hp_modules._core.recompute.MIN_BYTES", 1)
    sizes = {**SMALL_MODELS["qwen3_next"], "hc_lowrank": 8, "indexer_head_dim": 16, "indexer_budget": 32}
    sizes |= {"ple_layer_ids": [1], "ple_embed_dim": 32, "ngram_vocab_size_base": 50, "eos_token_id": 3}
    options = {"seq_len": SEQ_LEN, "batch_size": 2, "dtype": dtype, "plan": "fused", "recompute": recompute}
    report, model = small_census("qwen4_moe_text", sizes, **options), fused_model("qwen4_moe_text", dtype, **sizes)
    if recompute != "none":
        enable_recompute(model, recompute)
    assert report.replaced["GatedResiduals"] == 9 + 4 + 1
    assert_as_real(report, model)

"""Multi-token prediction layers: priced where a job trains them, and noted where Transformers leaves them out."""

import copy
import json

import pytest
import torch
import yaml
from census_support import SMALL_MODELS, real_model, real_peak_bytes, small_census

from hp_census import CensusError
from hp_census._census import from_config

TWO_LAYERS = {"num_hidden_layers": 2}
FACTORY = {"model_name_or_path": "config.json", "dataset": "chat", "bf16": True}


def job_of(folder, config, changes=None, job=None, **flags):
    (path := folder / "config.json").write_text(json.dumps({"model_type": "llama", **SMALL_MODELS["llama"], **config}))
    if job is not None:
        (path := folder / "job.yaml").write_text(yaml.safe_dump(job))
    return from_config(str(path), {"plan": "none", **flags}, changes or {}, False, lambda stage: None)[1]


@pytest.mark.parametrize(
    ("config", "key"),
    [
        *(
            ({key: 1}, key)
            for key in ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers", "mtp_num_layers")
        ),
        ({"use_mtp": True, "num_mtp_modules": "1"}, "num_mtp_modules"),
        ({"num_mtp_layers": 1, "mtp_shares_layers": False}, "num_mtp_layers"),
        ({"mtp_config": {"num_layers": 1}}, "mtp_config.num_layers"),
        ({"model_type": "llava", "text_config": {"mtp_num_hidden_layers": 1}}, "text_config.mtp_num_hidden_layers"),
    ],
    ids=str,
)
def test_a_checkpoint_s_layers_get_a_note_and_those_that_are_set_are_priced(tmp_path, config, key):
    left_out, asked_for, dropped = (job_of(tmp_path, config, each) for each in ({}, {key: "2"}, {key: "0"}))
    assert (left_out.mtp_layers, left_out.unpriced) == (0, ())
    assert "--mtp-layers 1 prices" in left_out.notes[0]
    assert [(job.mtp_layers, job.notes) for job in (asked_for, dropped)] == [(2, ()), (0, ())]


@pytest.mark.parametrize(
    "config", [{"num_mtp_layers": 0}, {"use_mtp": False, "num_mtp_modules": 3}, {"mtp_loss_scaling_factor": 0.1}]
)
def test_a_config_without_such_layers_has_no_note(tmp_path, config):
    assert job_of(tmp_path, config).notes == ()


def test_only_a_trainer_that_can_train_them_takes_them_from_a_changed_config(tmp_path):
    config = {"num_nextn_predict_layers": 1}
    assert job_of(tmp_path, config, config, FACTORY).mtp_layers == 0
    recipe = {"model": {"config_path": "config.json", "config_overrides": config}, "training": {}}
    assert job_of(tmp_path, config, job=recipe).mtp_layers == 1


def real_loss(model, depth, tokens):
    """DeepSeek-V3's equations 21 to 24, on parts of the model. Returns the added modules too."""
    decoder, width = model.model, model.config.hidden_size
    parts = [
        decoder.norm,
        decoder.norm,
        torch.nn.Linear(2 * width, width, bias=False),
        decoder.layers[-1],
        decoder.norm,
    ]
    added = torch.nn.ModuleList(torch.nn.ModuleList(map(copy.deepcopy, parts)) for _ in range(depth))

    def scored(hidden):
        return model.loss_function(model.lm_head(hidden), tokens, model.config.vocab_size)

    def loss():
        hidden = decoder(tokens, use_cache=False).last_hidden_state
        total = scored(hidden)
        for first_norm, second_norm, projection, layer, final_norm in added:
            hidden = projection(torch.cat([first_norm(decoder.embed_tokens(tokens)), second_norm(hidden)], -1))
            rotation = decoder.rotary_emb(hidden, torch.arange(tokens.shape[1])[None])
            hidden = final_norm(layer(hidden, position_embeddings=rotation))
            total = total + 0.1 * scored(hidden)
        return total

    return added, loss


@pytest.mark.parametrize(
    ("model_type", "depth"), [("llama", 2), pytest.param("qwen3_moe", 1, marks=pytest.mark.exhaustive)]
)
def test_the_peak_is_that_of_a_real_run(model_type, depth):
    model, tokens = real_model(model_type, **TWO_LAYERS), torch.randint(5, 512, (1, 128))
    added, loss = real_loss(model, depth, tokens)
    whole = torch.nn.ModuleList([model, added])
    report = small_census(model_type, TWO_LAYERS, seq_len=128, mtp_layers=depth)
    assert report.parameters == sum(parameter.numel() for parameter in whole.parameters())
    assert report.peak_bytes == pytest.approx(real_peak_bytes(whole, loss, [tokens]), rel=0.02)
    assert f"{depth} MTP layer" in str(report)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("llama", {"fsdp": 2, "recompute": "full", "loss_chunk": 16}),
        ("llama", {"tp": 2, "sequence_parallel": True, "loss_parallel": True, "cp": 2, "pp": 2}),
        ("qwen3_moe", {"ep": 2, "pp": 2, "zero": 0}),
        ("qwen3_next", {"lora": 4, "lora_targets": "q_proj"}),
        ("deepseek_v4", {}),
    ],
    ids=str,
)
def test_the_last_stage_holds_them_in_any_layout(model_type, options):
    plain, more = (small_census(model_type, seq_len=64, mtp_layers=each, **options) for each in (0, 1))
    assert more.unpriced == plain.unpriced
    assert more.stages[-1]["peak_bytes"] > plain.stages[-1]["peak_bytes"]
    assert more.cost["step_seconds"] > plain.cost["step_seconds"]
    assert [stage["parameter_bytes"] for stage in more.stages[:-1]] == [
        stage["parameter_bytes"] for stage in plain.stages[:-1]
    ]


def test_an_objective_that_does_not_train_them_is_refused():
    with pytest.raises(CensusError, match="--dpo is not priced with --mtp-layers"):
        small_census("llama", dpo=True, mtp_layers=1)

"""The census of stock models against real runs of them on the CPU."""

import pytest
import torch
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

from hp_census import census
from hp_census._setup.training import enable_recompute

SEQ_LEN = 136  # no multiple of a chunk, and past DeepSeek-V4's widest compression


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("model_type", SMALL_MODELS)
def test_saved_bytes_are_exact_and_the_peak_is_within_2_percent(model_type, dtype):
    report = small_census(model_type, seq_len=SEQ_LEN, batch_size=2, dtype=dtype)
    model = real_model(model_type, dtype)
    loss, inputs = language_loss(model, SEQ_LEN, 2)
    assert report.saved_bytes == real_saved_bytes(model, loss)
    assert report.peak_bytes == pytest.approx(real_peak_bytes(model, loss, inputs), rel=0.02)
    assert sum(report.peak["bytes"].values()) == report.peak_bytes
    assert sum(report.saved_by_kind.values()) == sum(report.saved_by_module.values()) == report.saved_bytes


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("gpt2", {"n_embd": 64, "n_layer": 3, "n_head": 4, "vocab_size": 512}),  # dropout, learned positions
        (
            "opt",
            {"hidden_size": 64, "word_embed_proj_dim": 64, "ffn_dim": 96, "num_attention_heads": 4, "vocab_size": 512},
        ),
        ("mistral", {**SMALL_MODELS["llama"], "sliding_window": 32}),  # a mask that cannot be skipped
        ("qwen3_moe", {"output_router_logits": True}),  # every layer hands a tensor to the loss
        ("llama", {"tie_word_embeddings": True, "vocab_size": 16384}),
        ("llama", {"attn_implementation": "eager"}),
    ],
)
def test_other_architectures_and_options(model_type, changes):
    report = small_census(model_type, changes, seq_len=48)
    model = real_model(model_type, **changes)
    loss, inputs = language_loss(model, 48)
    assert report.saved_bytes == real_saved_bytes(model, loss)
    assert report.peak_bytes == pytest.approx(real_peak_bytes(model, loss, inputs), rel=0.02)


@pytest.mark.parametrize("mode", ["full", pytest.param("selective", marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("model_type", SMALL_MODELS)
def test_recompute(model_type, mode):
    report = small_census(model_type, seq_len=SEQ_LEN, batch_size=2, recompute=mode)
    model = real_model(model_type)
    enable_recompute(model, mode)
    loss, inputs = language_loss(model, SEQ_LEN, 2)
    assert report.peak_bytes == pytest.approx(real_peak_bytes(model, loss, inputs), rel=0.02)
    assert report.saved_bytes == real_held_bytes(model, loss, inputs)


def _optimizers(name, model):
    if name != "muon":
        return {"adamw": [torch.optim.AdamW(model.parameters())], "sgd": [torch.optim.SGD(model.parameters())]}.get(
            name, []
        )
    matrices = {parameter for parameter in model.model.layers.parameters() if parameter.dim() == 2}
    in_order = [[p for p in model.parameters() if (p in matrices) == wanted] for wanted in (True, False)]
    return [torch.optim.Muon(in_order[0]), torch.optim.AdamW(in_order[1])]


@pytest.mark.parametrize("name", ["adamw", "sgd", "none", *(["muon"] if hasattr(torch.optim, "Muon") else [])])
def test_optimizers_where_the_weights_set_the_peak(name):
    changes = {"hidden_size": 128, "intermediate_size": 512}
    report = small_census("llama", changes, seq_len=8, optimizer=name)
    model = real_model("llama", **changes)
    loss, inputs = language_loss(model, 8)
    optimizers = _optimizers(name, model)
    assert report.peak_bytes == pytest.approx(real_peak_bytes(model, loss, inputs, optimizers), rel=0.02)
    state = [tensor for optimizer in optimizers for entry in optimizer.state.values() for tensor in entry.values()]
    assert report.optimizer_bytes == storage_bytes(state)
    assert report.parameter_bytes == report.gradient_bytes == storage_bytes(model.parameters())


def test_an_accelerators_update_of_all_parameters_at_once():
    changes = {"hidden_size": 128, "intermediate_size": 512}
    report = small_census("llama", changes, seq_len=8, device="cuda")
    model = real_model("llama", **changes)
    real = real_peak_bytes(model, *language_loss(model, 8), [torch.optim.AdamW(model.parameters(), foreach=True)])
    assert report.peak["phase"] == "optimizer"
    assert report.peak_bytes == pytest.approx(real, rel=0.005)


def test_the_peak_under_gradient_accumulation():
    report = small_census("llama", seq_len=64)
    model = real_model("llama")
    real = real_peak_bytes(model, *language_loss(model, 64), micro_batches=2)
    assert real > 1.1 * report.peak_bytes
    assert report.accumulating_peak_bytes == pytest.approx(real, rel=0.02)


def test_a_loaded_model_is_priced_like_its_config():
    by_module = census(real_model("llama"), seq_len=32, device="cpu")
    by_config = small_census("llama", seq_len=32)
    assert (by_module.saved_bytes, by_module.peak_bytes) == (by_config.saved_bytes, by_config.peak_bytes)

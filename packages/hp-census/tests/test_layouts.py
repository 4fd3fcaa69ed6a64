"""The degrees of parallelism and the options of training: what each changes, and what each refuses."""

import math

import pytest
import torch
from census_support import language_loss, real_held_bytes, real_model, real_peak_bytes, small_census
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from hp_census import CensusError, census
from hp_census._inputs.layout import Layout
from hp_census._setup.chunked_loss import chunk_loss
from hp_census._setup.training import enable_recompute

DEGREES = st.sampled_from([1, 2, 3, 4, 8])


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(DEGREES, DEGREES, DEGREES, DEGREES, DEGREES)
def test_the_default_world_is_the_smallest_that_the_degrees_divide(fsdp, tp, ep, cp, pp):
    degrees = {"fsdp": fsdp, "tp": tp, "ep": ep, "cp": cp, "pp": pp}
    layout = Layout(**degrees)
    layout.check_degrees()
    assert layout.ranks == pp * tp * cp * layout.dp == pp * tp * fsdp * layout.replicas
    assert layout.ranks == pp * ep * layout.expert_shards * layout.expert_replicas or ep == 1
    for prime in (2, 3):
        if layout.ranks % prime == 0:
            with pytest.raises(CensusError, match="does not divide"):
                Layout(**degrees, world_size=layout.ranks // prime).check_degrees()


@pytest.mark.parametrize(
    ("model_type", "options", "message"),
    [
        ("llama", {"world_size": 8, "pp": 3}, "--pp 3 does not divide --world-size, 8"),
        ("llama", {"world_size": 8, "tp": 2, "fsdp": 8}, "--fsdp 8 does not divide --world-size over --tp, 4"),
        ("llama", {"world_size": 8, "pp": 2, "ep": 8}, "--ep 8 does not divide the ranks of a pipeline stage, 4"),
        (
            "llama",
            {"world_size": 8, "ep": 4, "expert_fsdp": 4},
            "--expert-fsdp 4 does not divide --world-size over --ep, 2",
        ),
        ("llama", {"cp": 3}, "--cp 3 does not divide --seq-len, 64"),
        ("llama", {"cp": 8}, "--cp 8 does not divide the attention heads of a rank, 4"),
        ("llama", {"cp": 4, "ulysses_degree": 3}, "--ulysses-degree 3 does not divide --cp, 4"),
        ("llama", {"fsdp": 4, "global_batch": 6}, "makes 4 sequences, which does not divide --global-batch, 6"),
        ("llama", {"tp": 2, "sequence_parallel": True, "seq_len": 63}, "--tp 2 does not divide a rank's tokens"),
        ("llama", {"pp": 8}, "--pp 8 makes 8 stages, which is more than the model's 4 layers"),
        ("llama", {"pp": 2, "pp_split": "1,2"}, "--pp-split must list the first layer of 1 stages"),
        ("llama", {"pp": 2, "pp_split": "4"}, "--pp-split must rise"),
        ("llama", {"pp": 2, "pp_chunks": 2}, "needs --pp-schedule interleaved"),
        (
            "llama",
            {"pp": 2, "pp_schedule": "interleaved", "global_batch": 5},
            "--pp 2 does not divide the micro-batches",
        ),
        ("llama", {"ep": 2}, "--ep 2 needs stacked experts"),
        ("qwen3_moe", {"ep": 3}, "--ep 3 does not divide the model's number of experts, 4"),
        ("llama", {"recompute_layers": "2-4"}, "reaches layer 4, and the model's last is 3"),
        ("llama", {"recompute_layers": 2, "recompute": "none"}, "--recompute, which is none"),
        ("llama", {"loss_chunk": 8, "tp": 2}, "--loss-chunk needs the whole output head"),
        ("llama", {"vision": True}, "--vision needs a vision-language model"),
        ("llama", {"ep_imbalance": "0.5"}, "--ep-imbalance must be a number from 1"),
        ("llama", {"offload": "weights"}, "--offload must be one of"),
    ],
)
def test_an_impossible_layout_names_its_cause(model_type, options, message):
    with pytest.raises(CensusError, match=message):
        small_census(model_type, **{"seq_len": 64, **options})


def test_the_ranks_that_are_left_over_replicate():
    sharded, replicated = (small_census("llama", seq_len=16, fsdp=2, world_size=ranks) for ranks in (2, 64))
    assert (replicated.settings["replicas"], replicated.settings["global_batch"]) == (32, 64)
    # On older torch the replicas are composed, which leaves out the optimizer's step counters.
    assert replicated.peak_bytes == pytest.approx(sharded.peak_bytes, abs=0 if torch.__version__ >= "2.9" else 256)


def test_expert_parallelism_cuts_the_experts_weights_and_imbalance_adds_activations():
    experts = 4 * 4 * 3 * 64 * 32 * 4
    whole, split, sharded, uneven, worst = (
        small_census("qwen3_moe", seq_len=64, **options)
        for options in ({}, {"ep": 2}, {"ep": 2, "fsdp": 4}, *({"ep": 2, "ep_imbalance": x} for x in (1.5, 100)))
    )
    assert whole.parameters == split.parameters
    assert (whole.experts, split.experts) == (4, 4)
    assert split.parameter_bytes == whole.parameter_bytes - experts // 2
    assert sharded.parameter_bytes == whole.parameter_bytes // 4
    # No rank can get more than all the routes of both, which is twice its share.
    assert worst.saved_bytes - split.saved_bytes == 2 * (uneven.saved_bytes - split.saved_bytes) > 0


@pytest.mark.parametrize("model_type", ["llama", "qwen3_next"])
def test_ulysses_saves_about_what_a_shorter_sequence_does_and_gathering_saves_all_keys(model_type):
    short, ulysses, gathered, hybrid = (
        small_census(model_type, device="910b3", **options)
        for options in (
            {"seq_len": 64},
            {"seq_len": 256, "cp": 4},
            {"seq_len": 256, "cp": 4, "cp_scheme": "gather"},
            {"seq_len": 256, "cp": 4, "ulysses_degree": 2},
        )
    )
    assert [report.unpriced for report in (ulysses, gathered, hybrid)] == [[]] * 3
    assert ulysses.saved_bytes == pytest.approx(short.saved_bytes, rel=0.03)
    layers = 4 if model_type == "llama" else 1
    causal_masks, keys_and_values = layers * 2048 * 2048, layers * 2 * (2 * 64 * 16 * 4)
    extra = layers * 64 * 256 + 3 * keys_and_values
    assert gathered.saved_bytes == pytest.approx(short.saved_bytes - causal_masks + extra, rel=0.05)


def test_context_parallelism_around_an_attention_that_it_cannot_reach_is_unpriced():
    report = small_census("llama", {"attn_implementation": "eager"}, seq_len=64, cp=2)
    assert report.verdict == "unknown"
    assert report.unpriced == ["context parallelism in LlamaAttention, which does not call torch's fused attention"]


def test_sequence_and_loss_parallelism_split_what_tensor_parallelism_leaves_whole():
    plain, both = (
        small_census("llama", seq_len=64, tp=2, sequence_parallel=on, loss_parallel=on) for on in (False, True)
    )
    assert both.saved_by_kind["LlamaRMSNorm"] == plain.saved_by_kind["LlamaRMSNorm"] // 2
    assert plain.saved_by_module[""] - both.saved_by_module[""] == pytest.approx(64 * 512 * 4 // 2, rel=0.01)


def test_every_degree_at_once():
    options = {"fsdp": 2, "tp": 2, "ep": 4, "cp": 2, "pp": 2, "sequence_parallel": True, "loss_parallel": True}
    options["lora_targets"] = "q_proj,k_proj,v_proj,o_proj"  # Only PEFT could price adapters on the experts.
    report = small_census("qwen3_moe", seq_len=64, recompute="alternate", lora=4, device="910c", **options)
    assert (report.settings["world_size"], len(report.stages), report.verdict) == (8, 2, "fits")


def test_alternate_recompute_repeats_every_other_product_and_is_as_a_real_run():
    def flops(mode):
        model = real_model("llama", num_hidden_layers=1)
        if mode:
            enable_recompute(model, mode)
        with FlopCounterMode(display=False) as counter:
            language_loss(model, 32)[0]().backward()
        return counter.get_flop_counts()["Global"][torch.ops.aten.mm]

    # Of q, k, v, o, gate, up and down, it keeps the results of q, v, gate and down.
    assert flops("alternate") - flops(None) == 2 * 32 * 64 * (32 + 64 + 160)
    model = real_model("llama")
    enable_recompute(model, "alternate")
    loss, inputs = language_loss(model, 128)
    report = small_census("llama", seq_len=128, recompute="alternate")
    assert report.saved_bytes == real_held_bytes(model, loss, inputs)
    assert report.peak_bytes == pytest.approx(real_peak_bytes(model, loss, inputs), rel=0.02)


@pytest.mark.parametrize(
    ("layers", "numbers"), [(1, [0]), ("1,3", [1, 3]), ("2-3", [2, 3]), ("2,", [2]), ([0, 2], [0, 2])]
)
def test_recomputing_some_layers_is_as_a_real_run(layers, numbers):
    model = real_model("llama")
    model.activation_checkpointing_enable({"use_reentrant": False})
    for number, layer in enumerate(model.model.layers):
        layer.gradient_checkpointing = number in numbers
    report = small_census("llama", seq_len=64, recompute_layers=layers)
    assert report.settings["recompute_layers"] == numbers
    assert report.peak_bytes == pytest.approx(real_peak_bytes(model, *language_loss(model, 64)), rel=0.02)


def test_a_chunked_loss_holds_the_logits_of_one_chunk():
    changes, options = {"vocab_size": 8192, "num_hidden_layers": 1}, {"seq_len": 512, "optimizer": "none"}
    small, large = (small_census("llama", changes, loss_chunk=positions, **options) for positions in (256, 512))
    assert large.peak_bytes - small.peak_bytes == pytest.approx(3 * 256 * 8192 * 4, rel=0.1)
    assert large.gradient_bytes == large.parameter_bytes
    with pytest.raises(CensusError, match="needs a language model"):
        chunk_loss(torch.nn.Linear(2, 2), 4)


def test_a_dense_mask_is_saved_by_every_attention_on_an_npu():
    plain, dense = (small_census("llama", seq_len=4096, device="910b3", dense_mask=on) for on in (False, True))
    assert dense.saved_bytes - plain.saved_bytes >= 4 * (4096**2 - 2048**2)


def test_a_module_takes_the_new_settings_too():
    model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(4)))
    report = census(model, torch.empty(32, 64), precision="master", pp=2, global_batch=4, device="cpu")
    assert [stage["parameter_bytes"] for stage in report.stages] == [2 * 2 * math.prod((65, 64))] * 2
    assert next(model.parameters()).dtype == torch.float32


def test_a_config_whose_heads_differ_by_layer_is_priced_and_each_layer_limits_tp():
    model = real_model("llama")
    model.config.per_layer_config = {2: {"num_key_value_heads": 1}}
    for layer in model.model.layers:  # Llama reads its heads only when it is built.
        layer.self_attn.config = model.config.per_layer_config[0]
    assert census(model, seq_len=8, device="cpu").verdict == "fits"
    with pytest.raises(CensusError, match="--tp 2 does not divide the model's num_key_value_heads, 1"):
        census(model, seq_len=8, device="cpu", tp=2)

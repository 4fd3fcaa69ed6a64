"""Every key of a train.yaml is priced, known to be harmless, or listed as unpriced."""

import json

import pytest
import yaml
from census_support import SMALL_MODELS, small_census

from hp_census import CensusError, census
from hp_census._inputs.locate import locate

MIX = {"param_dtype": "bfloat16", "reduce_dtype": "float32"}
CP_WRAPPERS = "hyper_parallel.distributed.context_parallel.wrappers"


@pytest.fixture
def write(tmp_path):
    """Writes a train.yaml of a small Llama. A keyword is a section, and `model` adds to the one that is there."""

    def write(model=None, **sections):
        (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", **SMALL_MODELS["llama"]}))
        train = {"model": {"config_path": "config.json", **(model or {})}, "dataset": {"seq_len": 32}, **sections}
        (tmp_path / "train.yaml").write_text(yaml.safe_dump(train))
        return str(tmp_path / "train.yaml")

    return write


def cp_entry(wrapper, **options):
    return {"match": "*.self_attn", "when": "cp", "inner_wrapper": {"_target_": f"{CP_WRAPPERS}.{wrapper}", **options}}


def module_entry(target, **options):
    return {"match": "*.x", "replace": {"implementation": {"_target_": f"hyper_parallel.modules.{target}", **options}}}


def cp_plan(*entries):
    return {"accelerator": {"cp_size": 4}, "plan_overrides": list(entries)}


@pytest.mark.parametrize(
    ("sections", "expected"),
    [
        ({"codegen": True, "modeling_backend": "gen", "model": {"load_base_model": False}}, {}),
        ({"fsdp_config": {"defer_fsdp_grad_sync": True}}, {"defers_reduction": True}),
        ({"gradient_checkpointing": {"activation_checkpoint": "full"}}, {"recompute": "full"}),
        ({"optimizer": {"_target_": "hyper_models.components.optim.optimizer.AdamW"}}, {"update_kernel": "fused"}),
        ({"data_transform": {"seq_len": 64}, "tokenizer": {"use_fast": True}, "collate_fn": {"a": 1}}, {"seq_len": 64}),
        ({"activation_checkpoint": {"mode": "off", "selection": {"source": "own", "layer_count": 0}}}, {}),
        (
            {
                "dataset": {"data_config": {"seq_length": 8, "create_attention_mask_in_dataloader": True}},
                "dataloader": {"get_batch": {"attention_mode": "compressed"}},
            },
            {"dense_mask": False},
        ),
        (cp_plan(module_entry("GroupedQueryAttention")), {"head_groups": 4}),
        (cp_plan(module_entry("GroupedQueryAttention", ulysses_degree=1)), {"head_groups": 1}),
        (cp_plan(module_entry("GatedGroupedQueryAttention", ulysses_degree=2)), {"head_groups": 2}),
        (
            cp_plan(module_entry("GatedDeltaNet", ulysses_degree=None), cp_entry("sdpa_hf_cp_wrapper")),
            {"head_groups": 1},
        ),
        (
            {"model_init_dtype": "float32", "fsdp_config": {"mix_precision": MIX}},
            {"precision": "mixed", "dtype": "bfloat16"},
        ),
        (
            {"model_init_dtype": "float32", "optimizer": {"fp32_main_params": True}},
            {"precision": "pure", "dtype": "float32"},
        ),
        ({"optimizer": {"fp32_main_params": "true"}}, {"precision": "master", "reduced_in": "float32"}),
        ({"fsdp_config": {"mix_precision": MIX}}, {"precision": "pure", "reduced_in": "float32"}),
        ({"dataloader": {"collate_fn": {"Max_Seq_Len": "128"}}}, {"seq_len": 128}),
        ({"plan_overrides": [{"match": "model.language_model.*.mlp", "when": "ep"}]}, {"vision": True}),
        ({"optimizer": "sgd"}, {"optimizer": "sgd", "momentum": False}),
        ({"optimizer": {"_target_": "torch.optim.SGD", "momentum": 0.9}}, {"momentum": True}),
        ({"optimizer": {"_target_": "torch.optim.AdamW", "amsgrad": True, "lr": 0.1}}, {"amsgrad": True}),
        ({"optimizer": {"_target_": "torch.optim.AdamW", "fused": True}}, {"update_kernel": "fused"}),
        ({"optimizer": {"_target_": "hyper_parallel.components.optim.AdamW"}}, {"update_kernel": "fused"}),
        ({"optimizer": {"_target_": "optim.Muon", "adamw_config": {"adamw_lr": 0.1}}}, {"optimizer": "muon"}),
        ({"optimizer": {"_target_": "optim.AdamW", "muon_config": {"lr": 0.1}}}, {"optimizer": "adamw"}),
        (
            {"optimizer": {"_target_": "optim.Composed", "adamw": {"lr": 0.1}, "muon": {"lr": 0.1}}},
            {"optimizer": "muon"},
        ),
        ({"optimizer": {"name": "adamw", "use_muon": False}}, {"optimizer": "adamw"}),
        ({"optimizer": {"swap": {"enabled": True, "swap_times": 16}}}, {"offload": ("optimizer",)}),
        ({"optimizer": {"swap": {"enabled": False, "swap_times": 2}}}, {"offload": ()}),
        (
            {"activation_swap": "attention", "fsdp_config": {"enable_offload": True}},
            {"offload": ("parameters", "attention")},
        ),
        (
            {"activation_checkpoint": {"mode": "selective", "swap_inputs": True}},
            {"recompute": "alternate", "offload": ("activations",)},
        ),
        ({"activation_checkpoint": {"mode": "full", "selection": {"layer_count": 2}}}, {"recompute_layers": (0, 1)}),
        ({"activation_checkpoint": {"mode": "full", "selection": {"layer_indices": [2]}}}, {"recompute_layers": (2,)}),
        ({"loss_fn": {"_target_": "hyper_parallel.components.losses.ChunkedCausalLMLoss"}}, {"loss_chunk": 1024}),
        ({"training": {"global_batch_size": 8}, "fsdp_config": {"dp_shard_size": 2}}, {"micro_batches": 4}),
        (
            {
                "fsdp_config": {
                    "requires_grad_sync": False,
                    "reshard_after_backward": False,
                    "backward_prefetch_depth": 2,
                }
            },
            {"defers_reduction": True, "stays_gathered": True, "prefetch": 2},
        ),
        ({"fsdp_config": {"wrapper_class": ["Embedding"]}}, {"fsdp_units": ("Embedding",)}),
        (
            {
                "accelerator": {"tp_size": 2, "cp_size": 2, "ep_size": 4},
                "fsdp_config": {"dp_shard_size": 2, "edp_shard_size": 2},
            },
            {"ranks": 8, "dp": 2, "replicas": 2, "expert_shards": 2},
        ),
        (
            {"accelerator": {"ep_size": 2}, "fsdp_config": {"dp_shard_size": 8}},
            {"expert_shards": 1, "expert_replicas": 4},
        ),
        (
            {"accelerator": {"pp_size": 2}, "pipeline": {"schedule": "interleaved_1f1b", "split_points": [1, 2, 3]}},
            {"chunks": 2, "pp_split": (1, 2, 3)},
        ),
        ({"accelerator": {"pp_size": 3}, "pipeline": {"enabled": True, "split": [1, 2, 1]}}, {"pp_split": (1, 3)}),
        (
            {"accelerator": {"cp_size": 4}, "plan_overrides": [cp_entry("sdpa_hf_ulysses_cp_wrapper")]},
            {"head_groups": 4},
        ),
        ({"accelerator": {"cp_size": 4}, "plan_overrides": [cp_entry("sdpa_hf_cp_wrapper")]}, {"head_groups": 1}),
        (
            {
                "accelerator": {"cp_size": 4},
                "plan_overrides": [cp_entry("sdpa_hf_hybrid_cp_wrapper", ulysses_degree=2)],
            },
            {"head_groups": 2},
        ),
        ({"plan_overrides": [cp_entry("ring_attention")]}, {"cp": 1}),
        (
            {"dataset": {"data_config": {"seq_length": 8, "create_attention_mask_in_dataloader": True}}},
            {"dense_mask": True},
        ),
        ({"compile": {"enabled": False, "mode": "default"}, "peft": None, "checkpoint": {"save_ckpt": True}}, {}),
        ({"dataloader": {"num_workers": 4}, "training": {"seed": 1, "train_iters": 9}}, {}),
    ],
    ids=str,
)
def test_what_a_key_sets(write, sections, expected):
    job = locate(write(**sections), {"plan": "none"})[1]
    assert {name: getattr(job, name) for name in expected} == expected
    assert job.unpriced == ()


@pytest.mark.parametrize(
    ("sections", "listed"),
    [
        ({"compile": {"enabled": True}}, "compile.enabled: true"),
        ({"training": {"gradient_accumulation_steps": 4}}, "gradient_accumulation_steps: 4"),
        ({"peft": {"r": 8}}, "peft.r: 8"),
        ({"modeling_backend": "custom"}, "modeling_backend: custom"),
        ({"new_section": {"size": 2}}, "new_section.size: 2"),
        ({"fsdp_config": {"reshard_sometimes": False}}, "fsdp_config.reshard_sometimes: false"),
        ({"fsdp_config": {"replicate_params": ["lm_head"]}}, "fsdp_config.replicate_params"),
        ({"fsdp_config": {"mix_precision": {"param_dtype": "float32"}}}, "param_dtype: float32"),
        ({"training": {"low_precision": {"enabled": True}}}, "training.low_precision.enabled"),
        ({"optimizer": {"_target_": "bitsandbytes.optim.AdamW8bit"}}, "AdamW8bit"),
        ({"optimizer": {"_target_": "torch.optim.Adafactor"}}, "Adafactor"),
        ({"optimizer": {"swap": {"enabled": True, "swap_times": 2}}}, "optimizer.swap.swap_times: 2"),
        ({"loss_fn": {"_target_": "mine.Distillation"}}, "mine.Distillation"),
        ({"activation_swap": "mlp"}, "activation_swap: mlp"),
        ({"model": {"_target_": "mine.build_model"}}, "mine.build_model"),
        ({"dataset": {"data_path": "a.jsonl"}}, "the sequence length"),
        ({"dataloader": {"max_batch_tokens": 9000}}, "dataloader.max_batch_tokens"),
        ({"dataset": {"seq_len": 8, "_target_": "hyper_parallel.data.omni.build_dataset"}}, "images"),
        ({"accelerator": {"pp_size": 2}, "pipeline": {"schedule": "mpipe"}}, "pipeline.schedule: mpipe"),
        ({"accelerator": {"cp_size": 2}, "plan_overrides": [cp_entry("ring_attention")]}, "ring_attention"),
        ({"plan_overrides": [{"match": "*.mlp", "local_compute_fn": {"_target_": "mine.mlp"}}]}, "mine.mlp"),
        (
            {
                "accelerator": {"ep_size": 2},
                "plan_overrides": [{"when": "ep", "local_compute_fn": "a.deepep_ep_compute_fn"}],
            },
            "deepep",
        ),
    ],
    ids=str,
)
def test_what_is_listed_as_unpriced(write, sections, listed):
    (entry,) = locate(write(**sections), {"plan": "none"})[1].unpriced
    assert listed in entry


def test_an_unpriced_key_makes_the_verdict_unknown_and_the_rest_is_priced(write):
    report = census(write(compile={"enabled": True}), device="cpu")
    assert (report.verdict, report.fits) == ("unknown", True)
    assert report.peak_bytes == small_census("llama", seq_len=32, dtype="bf16").peak_bytes
    for view in (str(report), report.to_html()):
        assert "compile.enabled: true" in view
        assert "Fits" not in view


@pytest.mark.parametrize(
    ("model", "changes"),
    [
        ({"num_hidden_layers": 2}, {"num_hidden_layers": 2}),
        (
            {"config_overrides": {"num_hidden_layers": 2, "vocab_size": "1k"}},
            {"num_hidden_layers": 2, "vocab_size": 1024},
        ),
        ({"attn_implementation": "eager"}, {"attn_implementation": "eager"}),
        ({"attn_implementation": "flash_attention_2"}, {}),
        ({"attn_implementation": {"_target_": "hyper_parallel.models.register_npu_packed_attention"}}, {}),
        ({"config_path": None, "config": {"pretrained_model_name_or_path": "config.json"}}, {}),
    ],
    ids=str,
)
def test_the_model_section_changes_the_model(write, model, changes):
    report, expected = census(write(model), device="cpu"), small_census("llama", changes, seq_len=32, dtype="bf16")
    assert (report.peak_bytes, report.unpriced) == (expected.peak_bytes, [])


def test_set_comes_before_the_files_changes_and_a_key_that_the_config_lacks_is_unpriced(write):
    path = write({"config_overrides": {"num_hidden_layers": 2, "engram_size": 9}})
    report = census(path, set={"num_hidden_layers": 3}, device="cpu")
    assert (report.stages[0]["layers"], report.unpriced) == ([0, 1, 2], ["the model's engram_size: 9"])


def test_config_replaces_a_model_that_is_only_on_the_cluster(write, tmp_path):
    path = write({"config_path": "/cluster/models/tiny"})
    with pytest.raises(CensusError, match="--config gives another"):
        census(path)
    assert census(path, config=tmp_path / "config.json").settings["seq_len"] == 32


def test_a_vision_language_builder_trains_the_encoder(write):
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
    text = {key: value for key, value in SMALL_MODELS["qwen3_next"].items() if "expert" not in key and "moe" not in key}
    changes = {"vision_config": vision, "text_config": {**text, "intermediate_size": 64}}
    model = {"config_path": "qwen3_5", "config_overrides": changes}
    alone = census(write(model), device="cpu")
    whole = census(
        write({**model, "_target_": "hyper_parallel.models.HyperAutoModelForImageTextToText.from_pretrained"})
    )
    assert (alone.unpriced, whole.unpriced) == ([], [])
    assert whole.parameters > alone.parameters
    assert whole.optimizer_bytes == 2 * whole.gradient_bytes == 2 * whole.parameter_bytes


def test_a_files_global_batch_is_rounded_up_for_more_ranks(write):
    report = census(write(training={"global_batch_size": 2}), fsdp=4)
    assert report.settings["global_batch"] == 4
    assert any("does not divide among the ranks" in note for note in report.notes)

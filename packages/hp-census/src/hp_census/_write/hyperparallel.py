"""Writes a HyperParallel train.yaml, with the entries of `plan_overrides` that its degrees need."""

from collections.abc import Mapping
from typing import Any, ClassVar

from hp_census._errors import CensusError
from hp_census._inputs.job import Job
from hp_census._inputs.job_file import JobFile
from hp_census._inputs.train_yaml import KEYS, MODEL_KEYS, length_keys
from hp_census._write.edits import FILL_IN, REMOVED, Appended, Edits
from hp_census._write.launch import Nodes, as_argument, as_options
from hp_census._write.writer import Changes, Model, Settings, Writer

_WRAPPERS, _RECIPES = "distributed.context_parallel.wrappers", "distributed.expert_parallel.recipes"
_ADAPTER = "adapter.distributed.expert_parallel"
# The function that dispatches each family's tokens. HyperParallel never chooses one by itself.
_DISPATCHERS = {
    "qwen3_moe": f"models.qwen3_moe.{_ADAPTER}.qwen3moe_ep_compute_fn",
    "qwen3_5_moe": f"models.qwen3_5_moe.{_ADAPTER}.qwen3_5_moe_ep_compute_fn",
    "qwen2_moe": f"{_RECIPES}.qwen2moe_ep_compute_fn",
    "mixtral": f"{_RECIPES}.mixtral_ep_compute_fn",
    "deepseek_v3": f"{_RECIPES}.deepseekv3_ep_compute_fn",
    "glm4_moe": f"{_RECIPES}.deepseekv3_ep_compute_fn",
}
_DENSE_LAYERS = {"deepseek_v3": 3, "glm4_moe": 1}  # Unless the config has `first_k_dense_replace`.
_WITH_DELTA_NETS = ("qwen3_5", "qwen3_5_moe")
_WITH_PLAIN_ATTENTION = ("llama", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "mixtral", "glm4_moe", *_WITH_DELTA_NETS)
_WITH_CHUNKED_LOSS = ("qwen3_moe", *_WITH_DELTA_NETS)  # It needs an adapter for the model's forward.
_SWITCHES = {"reshard_after_backward": "fsdp_config.reshard_after_backward", "pp_schedule": "pipeline.schedule"}
_MODES = {"none": "off", "alternate": "selective"}


class HyperParallel(Writer):
    name, title, model_key = "hyperparallel", "HyperParallel", MODEL_KEYS[0]
    other_model_keys = MODEL_KEYS[1:]
    blanks: ClassVar = {"dataset.data_path": "a JSONL file whose rows have a `text`, or the id of a data set"}

    def new_job(self, model: Model, settings: Settings, job: Job) -> dict[str, Any]:
        def built(target: str, **options: Any) -> dict[str, Any]:
            return {"_target_": f"hyper_parallel.{target}", **options}

        named = {"pretrained_model_name_or_path": model.name}
        loading = {"torch_dtype": "bfloat16", "attn_implementation": "sdpa", "force_hf": True}
        tokenizer = built("data.text.build_tokenizer.AutoTokenizer.from_pretrained", **named)
        text = {"data_type": "plaintext", "text_keys": "text", "max_seq_len": job.seq_len}
        steps = {"train_iters": 1000, "global_batch_size": job.batch_size * job.dp * job.micro_batches}
        return {
            "model": built("models.HyperAutoModelForCausalLM.from_pretrained", **named, **loading),
            "training": steps | {"micro_batch_size": 1, "backend": "hccl", "init_device": "meta"},
            "accelerator": {f"{degree}_size": 1 for degree in ("tp", "cp", "ep", "pp")},
            "fsdp_config": {"dp_shard_size": 1},
            "activation_checkpoint": {"mode": "off"},
            "dataset": built(
                "data.text.build_dataset.build_online_text_mapping_dataset",
                data_path=FILL_IN,
                model_assets={"tokenizer": tokenizer},
                data_transform=built("data.text.text_transform.build_text_transform", **text),
                data_config={"labels_are_shifted": True, "create_attention_mask_in_dataloader": True},
            ),
            "dataloader": built(
                "data.batching.TokenBatchLoader",
                collate_fn=built("data.batching.build_online_text_collate_fn"),
                get_batch=built("data.batching.TextParallelBatch", source_type="online", attention_mode="dense"),
            ),
            "optimizer": built("components.optim.AdamW", fp32_main_params=True, adamw_config={"adamw_lr": 1e-5}),
        }

    def change(self, changes: Changes, settings: Settings, job: Job) -> None:
        differing = {name: value for name, value in settings.items() if value != getattr(job, name)}
        for name, value in differing.items():
            changes.set(_keys_for(name, list(value) if isinstance(value, tuple) else value, changes))
        if {"dtype", "precision"} & set(differing):
            changes.set(_precision_keys(*(settings.get(name, getattr(job, name)) for name in ("dtype", "precision"))))
        if "pp" in differing:  # The file's cut is for another number of stages.
            changes.set(
                {"pipeline.split": REMOVED} | ({} if "pp_split" in settings else {KEYS["pp_split"][0]: REMOVED})
            )
        entries = []
        for degree in ("cp", "ep"):
            if settings.get(degree, 1) > 1 and job.trainer is not None and degree not in job.trainer.keys:
                found = entries_for(degree, changes, settings.get("cp_scheme", job.cp_scheme))
                if not found:
                    raise CensusError(f"HyperParallel needs an entry of plan_overrides for --{degree} with this model")
                entries += found
        changes.set({"plan_overrides": Appended(entries)} if entries else {})

    def command(self, changes: Changes, job: Job, nodes: Nodes) -> tuple[dict[str, object], list[object]]:
        script = "scripts/train_vl.py" if job.vision else "scripts/train_lm.py"
        return {}, ["torchrun", *as_options(nodes.for_torchrun()), script, as_argument(changes.target.absolute())]

    def notes(self, changes: Changes, job: Job) -> list[str]:
        return [
            "the command runs in HyperParallel's checkout. Its keys follow that project's recipes, and were not run"
        ]


def has_chunked_loss(changes: Changes) -> bool:
    """HyperParallel replaces no model's own forward by an entry, so its loss stands in for our fused one."""
    own = str(changes.peek("loss_fn._target_") or "ModelOutputLoss")
    return _family(changes) in _WITH_CHUNKED_LOSS and own.endswith(("ModelOutputLoss", "ChunkedCausalLMLoss"))


def entries_for(degree: str, changes: Changes, scheme: str = "gather") -> list[dict[str, Any]]:
    """The entries that "cp" or "ep" needs. None are known for other families, or beside the file's own."""
    family, own = _family(changes), changes.peek("plan_overrides") or []
    if not isinstance(own, list) or not all(
        isinstance(entry, Mapping) and entry.get("when") != degree for entry in own
    ):
        return []
    if degree == "ep":
        targets = dict.fromkeys(_expert_blocks(changes), _DISPATCHERS.get(family))
    else:
        # The wrappers intercept calls of torch's attention, which a replaced module does not make.
        is_plain = changes.peek("model.attn_implementation") in (None, "sdpa") and "self_attn" not in str(own)
        wrapper = "sdpa_hf_ulysses_cp_wrapper" if scheme == "ulysses" else "sdpa_hf_cp_wrapper"
        targets = {"*.self_attn": f"{_WRAPPERS}.{wrapper}"} if is_plain and family in _WITH_PLAIN_ATTENTION else {}
        if targets and family in _WITH_DELTA_NETS:
            targets["*.linear_attn"] = f"{_WRAPPERS}.gdn_ulysses_cp_wrapper"
    is_older = any({"replace_module", "inner_wrapper", "local_compute_fn"} & set(entry) for entry in own)
    return [_entry(degree, match, {"_target_": f"hyper_parallel.{name}"}, is_older) for match, name in targets.items()]


def _entry(degree: str, match: str, target: dict[str, str], is_older: bool) -> dict[str, Any]:
    """In the form that the file's other entries have."""
    if not is_older:
        return {"match": f"{match}.forward", "when": degree, "replace": {"kind": "method", "implementation": target}}
    action = {"local_compute_fn": target} if degree == "ep" else {"inner_target": "self", "inner_wrapper": target}
    return {"match": match, "when": degree, "region_dispatch": False, **action}


def _family(changes: Changes) -> str:
    return str(changes.config.get("model_type")).lower().replace("-", "_").removesuffix("_text")


def _expert_blocks(changes: Changes) -> list[str]:
    """Patterns that match the layers' expert blocks, and no dense MLP."""
    config, family = changes.config, _family(changes)
    if family not in _DISPATCHERS or config.get("mlp_only_layers") or config.get("decoder_sparse_step", 1) != 1:
        return []
    dense = int(config.get("first_k_dense_replace", _DENSE_LAYERS.get(family, 0)))
    if dense == 0 or dense > 9:
        return [] if dense else ["*.mlp"]
    is_deep = int(config.get("num_hidden_layers", 11)) > 10
    return [f"model.layers.[{dense}-9].mlp", *(["model.layers.[1-9][0-9].mlp"] if is_deep else [])]


def _keys_for(name: str, value: Any, changes: Changes) -> Edits:
    match name:
        case "seq_len":
            return dict.fromkeys(length_keys(JobFile(changes.target, changes.original, {})), value)
        case "recompute" if value == "selective":  # What HyperParallel calls so is the census's `alternate`.
            return {}
        case "recompute_layers":  # Only some of its releases can choose the layers.
            return {}
        case "grad_sync":
            return {"fsdp_config.requires_grad_sync": value == "every"}
        case "loss_chunk" if has_chunked_loss(changes):
            return {
                "loss_fn._target_": "hyper_parallel.components.losses.ChunkedCausalLMLoss",
                "loss_fn.chunk_size": value,
            }
        case "optimizer" if changes.is_new and value == "muon":
            return {"optimizer._target_": "hyper_parallel.components.optim.Muon", "optimizer.muon_config.muon_lr": 3e-5}
        case _ if name in _SWITCHES:
            return {_SWITCHES[name]: "interleaved_1f1b" if value == "interleaved" else value}
        case _ if name in KEYS:
            key = next((key for key in KEYS[name] if changes.peek(key) is not None), KEYS[name][0])
            return {key: _MODES.get(value, value) if name == "recompute" else value}
    return {}


def _precision_keys(dtype: str, precision: str) -> Edits:
    policy = "fsdp_config.mix_precision"
    keys: Edits = {"model.torch_dtype": dtype, "model_init_dtype": "float32" if precision == "mixed" else dtype}
    keys |= {f"{policy}.param_dtype": dtype, f"{policy}.reduce_dtype": dtype if precision == "pure" else "float32"}
    return keys | {"optimizer.fp32_main_params": precision == "master"}

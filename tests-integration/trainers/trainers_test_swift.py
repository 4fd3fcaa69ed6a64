"""Run by `nox -s ms-swift`."""

import shutil

import pytest
import torch
import trainer_support as support
import yaml
from trainer_support import SUMS, assert_fused, assert_same_logs, save_tiny_model, stock_and_fused, write_lines

from hp_census import census

JOB = {
    "model": "model", "model_type": "qwen3", "template": "qwen3_nothinking", "dataset": "sums.jsonl",
    "torch_dtype": "float32", "output_dir": "out", "max_steps": 5, "learning_rate": 1e-2, "logging_steps": 1,
    "gradient_accumulation_steps": 1, "save_strategy": "no", "report_to": "none", "use_cpu": True,
    "dataloader_num_workers": 0, "check_model": False,
}  # fmt: skip


@pytest.mark.parametrize(
    "job",
    [
        {"tuner_type": "full", "per_device_train_batch_size": 1},
        {"tuner_type": "lora", "per_device_train_batch_size": 4, "split_dataset_ratio": 0.25, "eval_strategy": "epoch"},
    ],
    ids=["full", "lora"],
)
def test_sft_keeps_its_token_accuracy_and_the_fused_loss(tmp_path, job):
    save_tiny_model(tmp_path / "model")
    write_lines(tmp_path / "sums.jsonl", [{"query": question, "response": answer} for question, answer, _ in SUMS])
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(JOB | job))
    stock, fused = (run.ranks[0][0] for run in stock_and_fused(["swift", "sft", "job.yaml"], tmp_path))
    assert_same_logs(stock, fused, "token_acc")
    assert any(entry.get("token_acc") for entry in stock["logs"])
    assert_fused(fused, passes=2, losses=1)  # Its checkpointing runs the forward again.


GRPO = {"rlhf_type": "grpo", "reward_funcs": ["format"], "num_generations": 2, "per_device_train_batch_size": 4}
GRPO |= {"max_length": 128, "max_completion_length": 128, "truncation_strategy": "delete"}
GKD = {"rlhf_type": "gkd", "teacher_model": "teacher", "teacher_model_type": "qwen3", "lmbda": 1}
GKD |= {"max_length": 128, "max_completion_length": 128, "truncation_strategy": None, "per_device_train_batch_size": 2}
GKD_ON_DATA = GKD | {"lmbda": 0, "max_length": 256, "loss_scale": "all"}
RERANKER = {"tuner_type": "full", "loss_type": "pointwise_reranker"}
PRICED = {
    "lora": ("sft", {"per_device_train_batch_size": 2}, "none"),
    "qlora": ("sft", {"per_device_train_batch_size": 2, "quant_method": "bnb", "quant_bits": 4}, "none"),
    "full": ("sft", {"tuner_type": "full", "gradient_accumulation_steps": 2}, "none"),
    "full-fused": ("sft", {"tuner_type": "full", "per_device_train_batch_size": 4}, "fused"),
    "copies": ("sft", {"modules_to_save": ["embed_tokens", "lm_head"]}, "none"),
    "dora-new-tokens": ("sft", {"use_dora": True, "new_special_tokens": [f"<{n}>" for n in range(500)]}, "none"),
    "reranker": ("sft", RERANKER | {"task_type": "reranker"}, "none"),
    "reranker-generative": ("sft", RERANKER | {"task_type": "generative_reranker"}, "none"),
    "dpo": ("rlhf", {"tuner_type": "full", "beta": 0.1}, "none"),
    "dpo-lora-fused": ("rlhf", {"rlhf_type": "dpo"}, "fused"),
    "orpo": ("rlhf", {"rlhf_type": "orpo"}, "none"),
    "kto": ("rlhf", {"rlhf_type": "kto", "per_device_train_batch_size": 2}, "none"),
    "gkd-long-prompts": ("rlhf", GKD, "none"),
    "gkd-reverse": ("rlhf", GKD_ON_DATA | {"beta": 1}, "fused"),
    "gkd-forward": ("rlhf", GKD_ON_DATA | {"beta": 0}, "none"),
    "grpo": ("rlhf", GRPO | {"tuner_type": "full"}, "none"),
    "grpo-fused": ("rlhf", GRPO | {"tuner_type": "full"}, "fused"),
}


def sample(name, number, texts):
    question, answer, worse = texts
    if name.startswith("grpo"):
        return {"query": answer[: 108 + number % 2]}  # The template adds 19 tokens.
    if name == "gkd-long-prompts":  # By default it passes over the prompts that are too long.
        return {"query": answer if number % 3 == 0 else answer[: 108 + number % 2], "response": "No"}
    if name.startswith("gkd"):
        return {"query": "Hi", "response": answer[: 232 + number % 2]}
    if name.startswith("reranker"):  # It has more negative documents than a batch takes, and a short positive one.
        query = [{"role": "user", "content": question}]
        positive, negative = ([{"role": "assistant", "content": text}] for text in (answer[:9], worse))
        return {"messages": query, "positive_messages": [positive], "negative_messages": [negative] * 9}
    others = {"dpo": {"rejected_response": worse}, "kto": {"label": number % 2 == 0}}
    return {"query": question, "response": answer} | others.get("dpo" if name == "orpo" else name[:3], {})


@pytest.mark.parametrize("name", PRICED)
def test_the_census_of_the_same_file_gives_its_peak(tmp_path, name):
    action, job, plan = PRICED[name]
    save_tiny_model(tmp_path / "model", torch.bfloat16, support.SIZES["vocab_size"], **support.SIZES)
    write_lines(tmp_path / "sums.jsonl", [sample(name, *row) for row in enumerate(support.LONG_SUMS)])
    job = JOB | {"max_length": 256, "truncation_strategy": "left", "max_steps": 4} | job
    job = {key: value for key, value in job.items() if key != "torch_dtype" and value is not None}
    if "teacher_model" in job:
        shutil.copytree(tmp_path / "model", tmp_path / "teacher")
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(job))
    command = [*["hp-fuse"] * (plan == "fused"), "swift", action, "job.yaml"]
    answers = {"GENERATIVE_RERANKER_POSITIVE_TOKEN": "y", "GENERATIVE_RERANKER_NEGATIVE_TOKEN": "n"}
    real = support.run(command, tmp_path, "probe", PROBE_PEAKS="1", **answers)
    report = census(tmp_path / "job.yaml", device="cpu", plan=plan, world_size=1)
    support.assert_same_peak(report, real.ranks[0], name)

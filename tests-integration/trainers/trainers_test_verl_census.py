"""Run by `nox -s verl`: the census of verl's heads, against real steps on one CPU rank.

verl's engine runs only on accelerators, so these steps call its patched forward and its functions as that would.
"""

import pytest
import torch
import yaml
from census_support import real_model, real_peak_bytes
from verl.models.transformers.monkey_patch import apply_monkey_patch
from verl.utils import torch_functional

from hp_census import census

ROWS, PROMPT, RESPONSE, VOCABULARY = 2, 128, 384, 4096


def loss_of(model, tokens, has_fused_kernels, with_entropy, temperature):
    if has_fused_kernels:
        output = model(input_ids=tokens, use_cache=False, temperature=temperature, return_dict=True)
        log_probs, entropy = output.log_probs, output.entropy
    else:
        output = model(input_ids=tokens, use_cache=False)
        logits = output.logits.flatten(0, 1)
        if temperature != 1:
            logits = logits / torch.full((tokens.numel(), 1), temperature).to(logits.dtype)
        entropy = torch_functional.entropy_from_logits(logits) if with_entropy else None
        log_probs = torch_functional.logprobs_from_logits(logits, tokens.flatten())
    return log_probs.mean() + (entropy.mean() if with_entropy else 0)


@pytest.mark.parametrize("with_entropy", [False, True])
@pytest.mark.parametrize(("has_fused_kernels", "temperature"), [(False, 1.0), (False, 0.8), (True, 0.8)])
def test_the_census_gives_the_peak_of_an_update(tmp_path, has_fused_kernels, temperature, with_entropy):
    model = real_model("llama", torch.bfloat16, vocab_size=VOCABULARY, num_hidden_layers=2)
    model.config.save_pretrained(tmp_path)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    actor = {"strategy": "fsdp2", "ppo_mini_batch_size": ROWS, "ppo_micro_batch_size_per_gpu": ROWS}
    actor |= {"calculate_entropy": with_entropy, "fsdp_config": {"model_dtype": "bf16"}}
    job = {
        "algorithm": {"adv_estimator": "grpo", "rollout_correction": {"bypass_mode": True}},
        "data": {"max_prompt_length": PROMPT, "max_response_length": RESPONSE},
        "actor_rollout_ref": {"actor": actor, "model": {"path": str(tmp_path), "use_fused_kernels": has_fused_kernels}},
        "trainer": {"n_gpus_per_node": 1},
    }
    job["actor_rollout_ref"]["rollout"] = {"temperature": temperature}
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(job))
    report = census(tmp_path / "job.yaml", device="cpu", rollout="none")
    tokens, stock_forward = torch.randint(5, VOCABULARY, (ROWS, PROMPT + RESPONSE)), type(model).forward
    try:
        apply_monkey_patch(model, 1, False, use_fused_kernels=has_fused_kernels, fused_kernels_backend="torch")
        real = real_peak_bytes(
            model, lambda: loss_of(model, tokens, has_fused_kernels, with_entropy, temperature), [tokens]
        )
    finally:
        type(model).forward = stock_forward
    print(f"fused kernels {has_fused_kernels}, entropy {with_entropy}: {report.peak_bytes / real - 1:+.1%}")
    assert report.unpriced == []
    assert report.peak_bytes == pytest.approx(real, rel=0.05)

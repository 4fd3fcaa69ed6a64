"""verl's patched forward and PPO loss for an actor and a reference, in the order of its FSDP engine's calls.

That engine runs only on accelerators. The argument is verl's `impl_backend`. The probe does not see a `Trainer`
here, so this script reports to it.
"""

import sys
from types import SimpleNamespace

import sitecustomize as probe
import torch
from step_peaks import StepPeaks
from tensordict import TensorDict
from transformers import AutoModelForCausalLM
from verl.models.transformers.monkey_patch import apply_monkey_patch
from verl.utils import tensordict_utils
from verl.workers.config import ActorConfig
from verl.workers.utils.losses import ppo_loss
from verl.workers.utils.padding import no_padding_2_padding

SAMPLES, PROMPT, RESPONSE = 4, 32, 128


def load(folder):
    model = AutoModelForCausalLM.from_pretrained(folder)
    apply_monkey_patch(model, use_remove_padding=False, use_fused_kernels=True, fused_kernels_backend=sys.argv[1])
    return model


def forward(model, tokens):
    output = model(input_ids=tokens, use_cache=False, temperature=0.8, return_dict=True)
    return {"log_probs": output.log_probs.flatten(), "entropy": output.entropy.flatten()}


actor, reference = load("model").train(), load("reference")
optimizer = torch.optim.AdamW(actor.parameters(), lr=1e-3)
config = ActorConfig(strategy="fsdp2", rollout_n=1, use_dynamic_bsz=True, entropy_coeff=0.1, use_kl_loss=True)
generator, state = torch.Generator().manual_seed(0), SimpleNamespace(global_step=0, log_history=[])
peaks = probe.measured["peaks"] = StepPeaks()
while state.global_step < 3:
    probe.counts.clear()
    peaks.begin(None, None, state)
    tokens = torch.randint(actor.config.vocab_size, (SAMPLES, PROMPT + RESPONSE), generator=generator)
    fields = {"prompts": tokens[:, :PROMPT], "responses": tokens[:, PROMPT:], "attention_mask": torch.ones_like(tokens)}
    data = TensorDict(fields | {"response_mask": torch.ones(SAMPLES, RESPONSE)}, [SAMPLES])
    data["advantages"] = torch.randn(SAMPLES, 1, generator=generator).expand(-1, RESPONSE)
    tensordict_utils.assign_non_tensor(data, dp_size=1, batch_num_tokens=SAMPLES * RESPONSE, global_batch_size=SAMPLES)
    with torch.no_grad():
        for name, model in (("old_log_probs", actor), ("ref_log_prob", reference)):
            data[name] = no_padding_2_padding(forward(model, tokens)["log_probs"], data)
    loss, metrics = ppo_loss(config, forward(actor, tokens), data)
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(actor.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    logged = {name: float(value.aggregate()) for name, value in metrics.items() if hasattr(value, "aggregate")}
    state.log_history.append({"loss": loss.item(), "grad_norm": norm.item(), **logged})
    state.global_step += 1
    peaks.end(None, None, state)
probe.last_step.update(probe.counts)
probe.write(None, None, state)

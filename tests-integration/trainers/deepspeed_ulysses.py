"""Calls a model on each rank's part of a row, under DeepSpeed's Ulysses. Start it with torchrun."""

import sys

import deepspeed
import torch
import transformers
from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPAttentionHF

deepspeed.init_distributed("gloo")
model = transformers.AutoModelForCausalLM.from_pretrained("model").train()
UlyssesSPAttentionHF.register_with_transformers(
    model, core_attn_implementation="sdpa", sequence_parallel_size=2, micro_batch_size=1, seq_length_is_variable=True
)
own = torch.arange(16).chunk(2)[torch.distributed.get_rank()][None]
try:
    model(own, position_ids=own, use_cache=False)
except ValueError as error:
    sys.stderr.write(f"{error}\n")
torch.distributed.barrier()

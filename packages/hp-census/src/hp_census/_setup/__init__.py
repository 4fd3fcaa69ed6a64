"""Stage 2: builds the model, and sets it up as the job trains it: fused, adapted, checkpointed and sharded."""

"""Makes the model that a job trains: built, replaced, adapted, checkpointed and sharded."""

"""Runs a training step on tensors that have no memory, and records the life of every storage."""

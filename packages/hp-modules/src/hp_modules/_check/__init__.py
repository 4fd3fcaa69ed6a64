"""`check`: the same training step, stock and fused, on the user's own model and device."""

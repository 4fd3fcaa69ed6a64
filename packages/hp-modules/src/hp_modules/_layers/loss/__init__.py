"""The loss of a causal language model, with no logits held."""

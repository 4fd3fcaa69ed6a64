"""Context parallelism: what the ranks that share a sequence send each other."""

"""Qwen4's residual streams: the gates that read them, the layers that write them, and its n-gram embeddings."""

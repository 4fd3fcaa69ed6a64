"""Deciding whether a module computes what a fused forward does."""

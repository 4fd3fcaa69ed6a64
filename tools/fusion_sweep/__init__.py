"""Shrinks each model type of Transformers, fuses it, and compares it with stock."""

"""Stage 3: runs one training step on tensors without data, and records every allocation.

docs/census-internals.md explains how the modules of this folder work together.
"""

"""The factories. `fuse` and plans find every `@builtin` function in this folder; rms_norm.py is the one to follow."""

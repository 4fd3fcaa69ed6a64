"""Attention over the tokens, or groups of tokens, that an indexer picks, as in DeepSeek-V3.2 and Qwen4.

From Transformers 5.26 these layers are given running counts of real tokens. Before that they are given causal masks.
Only `factory` and `versions` are imported with the package, because the other files import Transformers.
"""

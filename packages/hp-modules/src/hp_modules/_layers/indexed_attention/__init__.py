"""Latent attention over the tokens that an indexer picks, as in DeepSeek-V3.2.

Only `factory` and `versions` are imported with the package, because the other files import Transformers.
"""

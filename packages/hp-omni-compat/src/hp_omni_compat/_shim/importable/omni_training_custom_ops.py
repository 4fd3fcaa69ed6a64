"""hp-omni-compat's stand-in for Omni's package. As with that one, importing it defines `torch.ops.custom.*`."""

from hp_omni_compat._shim import aggregate, indexer, mhc, sparse_attention  # noqa: F401

_HP_OMNI_COMPAT_SHIM = True

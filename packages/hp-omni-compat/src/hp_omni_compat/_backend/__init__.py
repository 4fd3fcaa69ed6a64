"""hp-ops' back end `omni`, which it finds through an entry point.

Each call to Omni sits in a custom op of ours, `torch.ops.hp_omni.*`. Omni has no fake rule for several of its backward
operators, and these give fake tensors and torch.compile one.
"""

from hp_omni_compat._backend.aggregate import aggregate_hidden
from hp_omni_compat._backend.limits import (
    refuse_aggregate_hidden,
    refuse_mhc_post,
    refuse_mhc_pre,
    refuse_sinkhorn,
    refuse_sparse_attention_with_sink,
)
from hp_omni_compat._backend.mhc import mhc_post, mhc_pre, sinkhorn
from hp_omni_compat._backend.scalar_sink import sparse_attention_with_sink
from hp_omni_compat._library import import_omni, is_shim
from hp_ops._core.simulation import is_dry_run

__all__ = [
    "aggregate_hidden",
    "load",
    "mhc_post",
    "mhc_pre",
    "refuse_aggregate_hidden",
    "refuse_mhc_post",
    "refuse_mhc_pre",
    "refuse_sinkhorn",
    "refuse_sparse_attention_with_sink",
    "sinkhorn",
    "sparse_attention_with_sink",
    "stand_in",
]


def load() -> None:
    if not is_dry_run():  # which needs the fake rules alone
        import_omni()


def stand_in() -> str | None:
    """Why `auto` should pass over a back end that would run if it were named."""
    try:
        module = import_omni()
    except ImportError as error:
        return str(error)
    return "omni_training_custom_ops is hp-omni-compat's shim, which runs hp-ops itself" if is_shim(module) else None

"""hp-ops' back end `omni`, which is registered when hp-ops imports this module through its entry point.

Each call to Omni sits in a custom op of ours, `torch.ops.hp_omni.*`. Omni has no fake rule for several of its backward
operators, and these give fake tensors and torch.compile one.
"""

from hp_omni_compat._backend import aggregate, limits, mhc, scalar_sink
from hp_omni_compat._library import import_omni, is_shim
from hp_ops.backends import Backend, Kernel, constant_when_compiled, register
from hp_ops.simulation import is_dry_run


def _load() -> None:
    if not is_dry_run():  # A dry run needs only the fake rules.
        import_omni()


@constant_when_compiled
def stand_in() -> str | None:
    """Why `auto` should pass over this back end although it would run if it were named: Omni itself is not there."""
    try:
        module = import_omni()
    except ImportError as error:
        return str(error)
    return "omni_training_custom_ops is hp-omni-compat's shim, which runs hp-ops itself" if is_shim(module) else None


_KERNELS = {
    run.__name__: Kernel(run, refuse, avoid=lambda **_: stand_in())
    for run, refuse in (
        (aggregate.aggregate_hidden, limits.refuse_aggregate_hidden),
        (mhc.mhc_pre, limits.refuse_mhc_pre),
        (mhc.sinkhorn, limits.refuse_sinkhorn),
        (mhc.mhc_post, limits.refuse_mhc_post),
        (scalar_sink.sparse_attention_with_sink, limits.refuse_sparse_attention_with_sink),
    )
}
BACKEND = Backend("omni", _KERNELS, priority={"npu": 20}, load=_load, distributions=("omni_training_custom_ops",))
register(BACKEND)

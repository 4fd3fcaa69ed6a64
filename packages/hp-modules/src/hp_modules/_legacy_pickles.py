"""Loading fused models that hp-modules 0.1.0 pickled. Those files name private modules that no longer exist.

Each such module is given a stand-in here. Only the record of which factory ran matters, because `restore` runs that
factory again; every other name may resolve to a placeholder.
"""

import sys
from types import ModuleType, SimpleNamespace
from typing import Any

from torch import nn

import hp_ops
from hp_modules._stored import restore

_FACTORIES = (
    "attention_residuals causal_lm_loss gated_delta_net grouped_experts hyper_connections rms_norm sparse_attention "
    "sparse_attention.attention sparse_attention.compression sparse_attention.window swiglu_mlp triton_gdn"
)
_MODULES = "_attention _attention.decoder _attention.layer _delta_net _factories _fusion _residual_form"


class _Placeholder(tuple[Any, ...]):
    """Stands for a function, or for a named tuple, whose values it keeps."""

    def __new__(cls, *values: Any) -> "_Placeholder":
        return super().__new__(cls, values)


def _restore(module: nn.Module, fusion: SimpleNamespace) -> None:
    backends = list(fusion.backends.values())
    if fusion.factory == "TritonGDN":  # It turned `auto` into `triton` for its first operator.
        del backends[0]
    request = {"backend": next((backend for backend in backends if backend != "auto"), "auto")}
    if fusion.factory == "AttentionResiduals":
        request["norm_eps"] = fusion.settings["form"][2]
    restore(
        module, fusion.factory, request, {"config": fusion.settings["config"]} if "config" in fusion.settings else {}
    )


def _find(name: str) -> Any:
    if name.startswith("__"):  # The import system and `inspect` ask every module for such names.
        raise AttributeError(name)
    return {"Fusion": SimpleNamespace, "_restore": _restore, "_rule": hp_ops.chunk_gated_delta_rule}.get(
        name, _Placeholder
    )


for _name in (*_MODULES.split(), *(f"_factories.{name}" for name in _FACTORIES.split())):
    _stand_in = sys.modules[f"hp_modules.{_name}"] = ModuleType(f"hp_modules.{_name}")
    vars(_stand_in)["__getattr__"] = _find

from typing import Any

from torch import Tensor, nn

import hp_ops
from hp_modules._core.factory import Context, builtin
from hp_modules._core.forwards import call_stock
from hp_modules._core.fusion import fusion_of, replacement
from hp_modules._core.guards import are_plain, can_skip_call
from hp_modules._core.recompute import recomputing
from hp_modules._recognition.activation import require_silu
from hp_modules._recognition.classes import require_known, transformers_classes
from hp_ops.layers import glu_linear

_CLAMPED = transformers_classes("MLP", "deepseek_v4")
_CLASSES = [
    *transformers_classes("MLP", "llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "deepseek_v3"),
    *transformers_classes("MLP", "qwen3_next", "qwen3_5", "qwen3_5_moe"),
    *_CLAMPED,
]


@builtin(classes=_CLASSES, operators=["silu_mul"], targets=["replace_qwen3_swiglu_mlp"])
def SwiGLUMLP(*, module: nn.Module, module_fqn: str = "", context: Context = None) -> nn.Module:
    """A gated MLP that saves gate and up. Where `down_proj` is a plain Linear it does not save their product."""
    clamped, activation = require_known(module, _CLASSES) in _CLAMPED, require_silu(module)
    notes = []
    if not can_skip_call(module.get_submodule("down_proj"), nn.Linear):  # FSDP's weights become plain only at the call.
        notes.append("an MLP saves the input of its down_proj while that is adapted, hooked, wrapped or sharded")
    return replacement(module, context, _forward, notes=notes, activation=activation, clamped=clamped)


def _forward(module: Any, x: Tensor) -> Any:
    fusion = fusion_of(module)
    if not can_skip_call(module.act_fn, fusion.settings["activation"]):
        return call_stock(module, x)
    with recomputing(module, x):
        gate, up = module.gate_proj(x), module.up_proj(x)
    down = module.down_proj
    limit = module.limit if fusion.settings["clamped"] else None
    if not are_plain(gate, up):
        return down(hp_ops.silu_mul(gate, up, limit=limit, backend="eager"))
    backend = fusion.backends["silu_mul"]
    if can_skip_call(down, nn.Linear) and are_plain(down.weight, down.bias):
        return glu_linear(gate, up, down.weight, down.bias, limit=limit, backend=backend)
    return down(hp_ops.silu_mul(gate, up, limit=limit, backend=backend))

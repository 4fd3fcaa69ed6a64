from torch import nn

from hp_modules._core.factory import Context, builtin
from hp_modules._core.fusion import replace_children
from hp_modules._layers.gated_residuals.block import GATES, may_be_block, replace_block
from hp_modules._layers.gated_residuals.gates import replace_gates
from hp_modules._layers.gated_residuals.ngrams import may_be_ngram_layer, replace_ngram_layer
from hp_modules._recognition.gated_residuals import may_be_gated_residual


@builtin(
    claims=lambda module: may_be_gated_residual(module) or may_be_block(module) or may_be_ngram_layer(module),
    named="GatedResidual$",
    operators=["gated_mean", "mhc_post"],
)
def GatedResiduals(*, module: nn.Module, module_fqn: str = "", context: Context = None) -> nn.Module:
    """Residual streams such as Qwen4's, with neither their norm nor their gates saved.

    It takes the gates that read the streams, a layer of n-gram embeddings, or a decoder layer. A decoder layer holds
    the step that writes the streams, and gets those children replaced as well.
    """
    if may_be_block(module):
        fused = replace_block(module, context)
        replace_children(fused, (*GATES, "ple"), GatedResiduals, context)
        return fused
    return replace_ngram_layer(module, context) if may_be_ngram_layer(module) else replace_gates(module, context)

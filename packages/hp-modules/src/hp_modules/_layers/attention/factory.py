from contextlib import suppress

from torch import nn

from hp_modules._core.errors import LeftAlone
from hp_modules._core.factory import Context, builtin
from hp_modules._core.function_copy import used_globals
from hp_modules._core.fusion import replace_children, replacement
from hp_modules._layers.rms_norm import RMSNorm
from hp_modules._recognition import attention
from hp_modules._recognition.rope import recognise_rope, rope_helpers


def _claims(module: nn.Module) -> bool:
    return (
        attention.interface_name(module) is not None
        or attention.may_be_decoder(module)
        or attention.decoder_given_masks(module) is not None
    )


@builtin(
    claims=_claims,
    named="Attention$",
    operators=["rotary_mul", "rotary_mul_qk", "attention"],
    targets=["*GroupedQueryAttention", "GatedGQAAttention", "replace_*_flash_attention"],
    last_resort=True,
)
def GQAAttention(
    *, module: nn.Module, module_fqn: str = "", context: Context = None, ulysses_degree: int = 1
) -> nn.Module:
    """An attention layer with fused RoPE and q/k norms, whose "sdpa" implementation is `hp_ops.attention`.

    Given the decoder that holds such layers, it makes that describe padding, packing and windows without a mask of
    one sequence by another. `ulysses_degree` is HyperParallel's context parallelism, which must be off.
    """
    if ulysses_degree != 1:
        raise ValueError(f"GQAAttention does not split sequences: ulysses_degree must be 1, not {ulysses_degree!r}")
    # These import Transformers, which a module that this factory claims has loaded by now.
    from hp_modules._layers.attention import decoder, layer, outer_model, stock_work
    from hp_modules._layers.packing.implementations import require_shipped_sdpa

    if attention.may_be_decoder(module):
        return decoder.replace_decoder(module, context)
    if (child := attention.decoder_given_masks(module)) is not None:
        return outer_model.replace_outer_model(module, child, context)
    if not getattr(module, "is_causal", True):
        raise LeftAlone("it is not causal self-attention")
    require_shipped_sdpa()
    notes, ropes, with_sinks = [], [], None
    for name, helper in rope_helpers(module).items():
        try:
            ropes.append((name, recognise_rope(helper), helper))
        except LeftAlone as refusal:
            notes.append(f"{type(module).__name__} keeps its own {name}: {refusal}")
    eager = used_globals(type(module).forward).get(attention.EAGER)
    absent = attention.absent_sinks(module)
    if eager is not None and (module._parameters or absent):
        with suppress(LeftAlone):
            with_sinks = attention.recognise_sinks(module, eager, absent), eager
    overrides = layer.LayerOverrides(attention.interface_name(module), tuple(ropes), with_sinks)
    described = (("sdpa", "eager") if with_sinks else ("sdpa",)) if attention.only_attends_with_mask(module) else ()
    options = attention.options_given(module, tuple(stock_work.UNSERVED))
    work = stock_work.StockWork(bool(ropes), "eager" in described, options)
    settings = layer.AttentionSettings(described, overrides.registry, with_sinks[0] if with_sinks else None, work)
    fused = replacement(
        module, context, layer.forward, overrides=overrides, notes=notes, partly=work.reason(module), settings=settings
    )
    replace_children(fused, list(module._modules), RMSNorm, context)
    return fused

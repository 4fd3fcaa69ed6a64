"""Whether a decoder can be split as it now is. Adapters, hooks and patches may come at any time, so each call asks."""

import contextlib
from collections.abc import Iterator

from torch import nn

from hp_modules._core.forwards import has_known_forward, runs_fused_forward
from hp_modules._core.fusion import find_fusion, fusion_of, is_in_effect
from hp_modules._core.guards import own_class
from hp_modules._parallel.splittable import CannotSplit, Splittable, cannot_split
from hp_modules._parallel.state import ContextParallel
from hp_modules._parallel.trial import require_no_other_mixer
from hp_ops.simulation import is_dry_run

_ROPE_BY_LENGTH = ("dynamic", "longrope")


def splittable_layers(decoder: nn.Module, parallel: ContextParallel) -> dict[nn.Module, Splittable]:
    """The layers that mix tokens, with their settings. Raises `CannotSplit` unless all of them can be split."""
    if not getattr(decoder.config, "is_causal", True):
        raise cannot_split(decoder, "it is not causal")
    modules, layers = list(decoder.modules()), {}
    for module in modules:
        fusion = find_fusion(module)
        if fusion is not None and isinstance(fusion.settings, Splittable):
            layers[module] = _checked(module)
        if "rope_type" in vars(module) and any(kind in str(module.rope_type) for kind in _ROPE_BY_LENGTH):
            raise cannot_split(module, "its frequencies follow the largest position, which differs among the ranks")
    structure = [(own_class(each).forward, has_known_forward(each), each in layers) for each in modules]
    # A dry run's own stand-ins for other kinds of parallelism come after the first trial, and mix no tokens.
    if structure != parallel.tried and not (is_dry_run() and parallel.tried):
        require_no_other_mixer(decoder, parallel, layers)
        parallel.tried = structure
    return layers


def _checked(layer: nn.Module) -> Splittable:
    if not is_in_effect(layer):
        refusal = fusion_of(layer).refusal
        raise cannot_split(layer, "it is no longer fused" + (f": {refusal.reason}" if refusal else ""))
    if not runs_fused_forward(layer):
        raise cannot_split(layer, "something else has replaced its forward")
    settings: Splittable = fusion_of(layer).settings
    if (reason := settings.why_not_split(layer)) is not None:
        raise cannot_split(layer, reason)
    return settings


@contextlib.contextmanager
def naming(decoder: nn.Module, prefix: str) -> Iterator[None]:
    """Gives a refusal the name of its module. `prefix` is the decoder's own."""
    try:
        yield
    except CannotSplit as refusal:
        name = next((name for name, each in decoder.named_modules(prefix=prefix) if each is refusal.layer), "")
        raise CannotSplit(refusal.layer, refusal.reason, name) from refusal.__cause__

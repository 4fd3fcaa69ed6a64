"""Finding a model's decoder, and the functions with which its layers are checkpointed."""

from collections.abc import Iterator

from torch import nn

from hp_modules._core.guards import unwrapped, wrappers_of

# The attributes that hold the checkpoint function: Transformers', and that of torch's `checkpoint_wrapper`.
_TRANSFORMERS, _WRAPPER = "_gradient_checkpointing_func", "checkpoint_fn"


def find_decoder(model: nn.Module) -> nn.Module | None:
    """The module whose own lists of layers have the most weights."""

    def weights(module: nn.Module) -> int:
        return sum(getattr(each, "ds_numel", each.numel()) for layer in _layers(module) for each in layer.parameters())

    decoder = max(model.modules(), key=weights)
    return decoder if weights(decoder) else None


def checkpoints_of_decoder(decoder: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    """The module and the attribute of each checkpoint function."""
    if _uses_transformers_checkpoint(decoder):  # Older models' decoders checkpoint the layers themselves.
        yield decoder, _TRANSFORMERS
    for layer in dict.fromkeys(_layers(decoder)):
        yield from outermost_checkpoint(layer) or (
            each for part in unwrapped(layer).children() for each in outermost_checkpoint(part)
        )


def outermost_checkpoint(layer: nn.Module) -> list[tuple[nn.Module, str]]:
    """A list of one, or an empty one if no checkpoint lies around the whole layer."""
    for module in wrappers_of(layer):
        if _WRAPPER in vars(module):
            return [(module, _WRAPPER)]
        if _uses_transformers_checkpoint(module):
            return [(module, _TRANSFORMERS)]
    return []


def _layers(decoder: nn.Module) -> list[nn.Module]:
    return [layer for child in decoder.children() if isinstance(child, nn.ModuleList) for layer in child.children()]


def _uses_transformers_checkpoint(module: nn.Module) -> bool:
    return _TRANSFORMERS in vars(module) and bool(getattr(module, "gradient_checkpointing", False))

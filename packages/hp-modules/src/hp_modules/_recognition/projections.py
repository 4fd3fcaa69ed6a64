"""A module's linear layers, which a fused forward calls too, so that a trial need not look inside them."""

from typing import Any

from torch import Tensor, nn

from hp_modules._recognition.structure import children_of


def projections_of(module: nn.Module) -> dict[str, tuple[int, int]]:
    """The input and output widths of each child that is a linear layer, or an adapter or wrapper around one."""
    widths = {}
    for name, child in children_of(module).items():
        layers: list[Any] = [
            part for part in child.modules() if hasattr(part, "in_features") and hasattr(part, "out_features")
        ]
        if layers and (layers[0] is child or len({(each.in_features, each.out_features) for each in layers}) == 1):
            widths[name] = layers[0].in_features, layers[0].out_features
    return widths


class Projection(nn.Module):
    """Stands for a projection in a trial. It returns a given tensor, and keeps its input in `calls`."""

    def __init__(self, name: str, output: Tensor, calls: list[tuple[str, Tensor]]) -> None:
        super().__init__()
        self.name, self.output, self.calls = name, output, calls
        vars(self)["_call_impl"] = self.forward

    def forward(self, x: Tensor) -> Tensor:
        self.calls.append((self.name, x))
        return self.output

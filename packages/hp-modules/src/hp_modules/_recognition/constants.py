"""Numbers in a module's formula, such as a norm's epsilon, which users may change after fusing."""

from typing import Any, NamedTuple

from torch import nn


class Constant(NamedTuple):
    value: float
    attribute: str | None = None  # the module's attribute that held the value, if one did

    @classmethod
    def of(cls, module: nn.Module, value: float) -> "Constant":
        holders = [name for name, held in vars(module).items() if type(held) in (int, float) and held == value]
        return cls(value, holders[0] if len(holders) == 1 else None)

    def read(self, module: nn.Module) -> Any:
        return self.value if self.attribute is None else getattr(module, self.attribute)

"""Numbers in a module's formula, such as a norm's epsilon, which users may change after fusing."""

import math
from typing import Any, NamedTuple

from torch import nn

from hp_modules._core.function_copy import names_in
from hp_modules._recognition.memo import reachable_functions


class Constant(NamedTuple):
    value: float
    attribute: str | None = None  # the module's attribute that held the value, if one did

    @classmethod
    def of(cls, module: nn.Module, value: float) -> "Constant":
        """An attribute that the code never reads may equal the value by chance, as `layer_idx` 0 does a rate of 0."""
        # `reachable_functions` leaves out torch's code, such as the forward of nn.RMSNorm.
        functions = [type(module).forward, *reachable_functions(module)]
        read = {name for function in functions if hasattr(function, "__code__") for name in names_in(function.__code__)}
        numbers = {name: held for name, held in vars(module).items() if name in read and type(held) in (int, float)}
        # torch's rms_norm rounds its epsilon to fp32 before a trial sees it.
        holders = [name for name, held in numbers.items() if math.isclose(held, value, rel_tol=1e-7)]
        return cls(value, holders[0] if len(holders) == 1 else None)

    def read(self, module: nn.Module) -> Any:
        return self.value if self.attribute is None else getattr(module, self.attribute)

"""An operator with an option that only Huawei's kernel has a use for."""

from collections.abc import Callable
from typing import Any, TypeVar

from hp_ops._core.operator import Operator

_Result = TypeVar("_Result")


class OperatorWithVendorOption(Operator[_Result]):
    """Other back ends get 0 for the argument `option`, so it never costs a plug-in a call."""

    def __init__(self, reference: Callable[..., _Result], fused: Callable[..., _Result], option: str) -> None:
        super().__init__(reference, fused)
        self._option = option

    def takes_option(self, backend: str, arguments: dict[str, Any]) -> bool:
        return backend == "ascendc" and next(iter(arguments.values())).numel() > 0

    def _given_to(self, backend: str, arguments: dict[str, Any]) -> dict[str, Any]:
        if not arguments[self._option] or self.takes_option(backend, arguments):
            return arguments
        return {**arguments, self._option: 0}

    def run(self, backend: str, arguments: dict[str, Any]) -> _Result:
        return super().run(backend, self._given_to(backend, arguments))

    def reason_to_pass_over(self, backend: str, arguments: dict[str, Any], may_run: bool) -> str | None:
        return super().reason_to_pass_over(backend, self._given_to(backend, arguments), may_run)

    def _objection(self, backend: str, arguments: dict[str, Any], automatic: bool) -> str | None:
        return super()._objection(backend, self._given_to(backend, arguments), automatic)

"""Which kernels exist, and in which forms the operators' launch code asks for them."""

import importlib
import pkgutil
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from hp_ops import _ops
from hp_ops._conformance.cases import Suite
from hp_ops._conformance.launches import planned_launches
from hp_ops._core.backends import Refused
from hp_ops._core.chips import Chip
from hp_ops._core.launch import Launch
from tools.compile_check.walk.program import Work

_POINTERS = {
    torch.float32: "*fp32",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.int64: "*i64",
    torch.int32: "*i32",
    torch.int8: "*i8",
    torch.uint8: "*u8",
    torch.bool: "*i1",
}


@dataclass
class Variant:
    """One compilation: a kernel, specialised on its arguments as Triton's launcher would."""

    launch: Launch
    origin: str
    signature: dict[str, str] = field(default_factory=dict)
    constants: dict[str, Any] = field(default_factory=dict)
    aligned: set[str] = field(default_factory=set)  # divisible by 16
    others: dict[str, Launch] = field(default_factory=dict)  # The launches with other arguments, by their sizes.

    def __post_init__(self) -> None:
        self.constants.update(self.launch.constants)
        for parameter, value in zip(self.launch.kernel.params, self.launch.arguments, strict=False):
            name, specialised = parameter.name, not parameter.do_not_specialize
            if isinstance(value, torch.Tensor):
                if not specialised:
                    raise TypeError(
                        f"{self.kernel_name}: the pointer {name} is named like a count, and loses alignment"
                    )
                self.signature[name] = _POINTERS[value.dtype]
                if value.storage_offset() * value.element_size() % 16 == 0:
                    self.aligned.add(name)
            elif isinstance(value, (bool, float)):
                self.signature[name] = "i1" if isinstance(value, bool) else "fp32"
            elif value is None or (value == 1 and specialised):
                self.constants[name] = value
            else:
                self.signature[name] = "i32" if -(2**31) <= value < 2**31 else "i64"
                if value % 16 == 0 and specialised:
                    self.aligned.add(name)

    @property
    def launches(self) -> list[Launch]:
        return [self.launch, *self.others.values()]

    def add(self, launch: Launch) -> int:
        """Take in another launch of this variant, and return its place in `launches`."""
        if _sizes(launch) == _sizes(self.launch):
            return 0
        self.others.setdefault(_sizes(launch), launch)
        return 1 + list(self.others).index(_sizes(launch))

    @property
    def kernel_name(self) -> str:
        return short_name(self.launch.module, self.launch.name)

    @property
    def key(self) -> str:
        return repr((self.launch.module, self.launch.name, self.signature, self.constants, self.launch.ascend))


@dataclass
class Outcome:
    on_chip_bytes: int | None = None
    faults: list[str] = field(default_factory=list)
    remark: str = ""
    works: list[Work] = field(default_factory=list)  # of the variant's launches, if they could all be walked
    planned: str | None = None  # the module that an Ascend compiler planned

    @property
    def work(self) -> Work | None:
        """That of the variant's own launch."""
        return self.works[0] if self.works else None


def short_name(module: str, name: str) -> str:
    return f"{module.removeprefix(_ops.__name__ + '.').replace('.triton_kernels', '').replace('.triton_', '.')}.{name}"


def all_kernel_names() -> set[str]:
    """Every `@kernel` under the operator folders."""
    return {
        short_name(module.name, name)
        for module in pkgutil.walk_packages(_ops.__path__, f"{_ops.__name__}.")
        for name, value in vars(importlib.import_module(module.name)).items()
        if getattr(value, "is_entry_point", False) and value.fn.__module__ == module.name
    }


@dataclass
class Collection:
    variants: list[Variant] = field(default_factory=list)
    refusals: dict[str, str] = field(default_factory=dict)  # why the Triton back end declined, by origin


def _sizes(launch: Launch) -> str:
    arguments = [(each.shape, each.stride()) if isinstance(each, torch.Tensor) else each for each in launch.arguments]
    return repr((launch.programs, arguments))


def collect_variants(
    suites: Iterable[Suite], chip: Chip, dtypes: Iterable[torch.dtype], cases: str = "", cann: str | None = None
) -> Collection:
    """The distinct variants that the model sizes with `cases` in their name launch."""
    found: dict[str, Variant] = {}
    refusals = {}
    for suite, dtype in ((suite, dtype) for suite in suites for dtype in dtypes):
        sizes = {name: (suite.function, case) for name, case in suite.model_sizes.items()}
        for name, (function, case) in {**sizes, **suite.private_sizes}.items():
            if cases not in name:
                continue
            origin = f"{suite.operator}, {name}, {str(dtype).removeprefix('torch.')}"
            try:
                launches = planned_launches(suite, case, chip, dtype, function, cann)
            except Refused as error:
                refusals[origin] = str(error).partition(": ")[2]
                continue
            for launch in launches:
                variant = Variant(launch, origin)
                found.setdefault(variant.key, variant).add(launch)
    return Collection(list(found.values()), refusals)

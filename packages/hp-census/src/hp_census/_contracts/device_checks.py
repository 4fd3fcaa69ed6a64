"""Lets code that demands the device type "npu" run on the host.

Such code compares `tensor.device.type` with the literal "npu", often in the middle of a long function. A device's type
cannot be overridden, and the functions move from revision to revision. So it is the literal that is changed: for the
length of a block, each function runs a copy of its code in which the compared constant reads "cpu".
"""

import contextlib
import dis
import gc
from collections.abc import Iterator
from itertools import pairwise
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any

import torch

from hp_census import _internals

HYPER_PARALLEL = "hyper_parallel.components"


@contextlib.contextmanager
def passing_npu_checks(package: str = HYPER_PARALLEL) -> Iterator[None]:
    """Make the functions of a package or module take CPU tensors, fake or real, for tensors on an NPU.

    It reaches the modules that are imported by now. Use it inside `npu_contracts`, whose kernels they will then call.
    """
    functions = [each for each in gc.get_objects() if type(each) is FunctionType and _is_in(each, package)]
    with contextlib.ExitStack() as stack:
        for function in functions:
            if (code := _comparing_with_cpu(function.__code__)) != function.__code__:
                stack.enter_context(_internals.replacing(function, {"__code__": code}))
        if "npu" not in vars(torch):  # Behind such a check, code may ask which chip it has.
            vars(torch)["npu"] = SimpleNamespace(is_available=lambda: False, get_device_name=lambda *_: "Ascend910B3")
            stack.callback(vars(torch).pop, "npu")
        yield


def _is_in(function: FunctionType, package: str) -> bool:
    return f"{function.__globals__.get('__name__')}.".startswith(f"{package}.")


def _comparing_with_cpu(code: CodeType) -> CodeType:
    constants = [_comparing_with_cpu(each) if isinstance(each, CodeType) else each for each in code.co_consts]
    if any(_with_cpu(each) != each for each in constants):  # This spares nearly every function the disassembly.
        steps = (step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG")
        for load, use in pairwise(steps):
            if load.opname == "LOAD_CONST" and load.arg is not None and use.opname in ("COMPARE_OP", "CONTAINS_OP"):
                constants[load.arg] = _with_cpu(constants[load.arg])
    return code.replace(co_consts=tuple(constants))


def _with_cpu(constant: Any) -> Any:
    if isinstance(constant, tuple | frozenset):
        return type(constant)(map(_with_cpu, constant))
    return "cpu" if isinstance(constant, str) and constant == "npu" else constant

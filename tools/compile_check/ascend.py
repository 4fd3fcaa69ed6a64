"""One variant through triton-ascend's lowering and Huawei's compiler, and the faults that show on the way."""

import subprocess
import threading

from triton._C.libtriton import ir
from triton.backends.ascend import compiler as triton_ascend
from triton.backends.compiler import GPUTarget
from triton.compiler.compiler import ASTSource

from hp_ops._core.cann import RELEASES
from tools.compile_check import mlir
from tools.compile_check.arguments import walk_arguments
from tools.compile_check.compilers import COMPILERS, TARGETS
from tools.compile_check.variants import Outcome, Variant
from tools.compile_check.walk.program import walk
from tools.compile_check.walk.syntax import WalkError, parse

_front_end = threading.Lock()
_lowered: dict[str, str] = {}


def lower(variant: Variant) -> str:
    """The variant in the linalg dialect, which is the same for every chip and compiler."""
    if variant.key not in _lowered:
        target = GPUTarget("npu", TARGETS["910b3"], 0)
        backend = triton_ascend.AscendBackend(target)
        options = backend.parse_options(variant.launch.ascend)
        metadata = {"target": target, **vars(options)}
        with _front_end:
            context = ir.context()
            ir.load_dialects(context)
            source = ASTSource(variant.launch.kernel, variant.signature, variant.constants)
            module = source.make_ir(options, backend.get_codegen_implementation(), backend.get_module_map(), context)
            triton_ir = str(triton_ascend.make_ttir(module, metadata, options))
        linalg = triton_ascend.ttir_to_linalg(triton_ir, metadata, options, named_ops=True)
        _lowered[variant.key] = str(triton_ascend._parse_linalg_metadata(linalg, metadata)[0])
    return _lowered[variant.key]


def _walk_launches(planned: str, variant: Variant, outcome: Outcome) -> None:
    try:
        module = parse(planned)
        works = [walk(module, walk_arguments(variant, launch), launch.programs) for launch in variant.launches]
    except WalkError as error:
        outcome.faults.append(str(error))
        return
    outcome.works = works
    if all(work.idle_loops for work in works):
        outcome.remark = f"{outcome.remark}; a loop made no trip, so it is not checked".removeprefix("; ")


def compile_variant(variant: Variant, chip: str, cann: str) -> Outcome:
    try:
        linalg = lower(variant)
    except subprocess.CalledProcessError as error:
        return Outcome(faults=[f"not lowered: {mlir.first_error(error.stderr.decode(errors='replace'))}"])
    outcome = Outcome()
    if mlir.has_elementwise_access(linalg):
        outcome.faults.append("element-by-element access in a loop")
    if mlir.has_products(linalg) and mlir.has_atomics(linalg) and variant.launch.ascend.get("multibuffer", True):
        outcome.faults.append("products with atomics: launch it with ascend=SINGLE_BUFFERED")
    if RELEASES[cann].triton_ascend != "3.2.0":
        linalg = mlir.with_atomic_stores(linalg)
    compiler = COMPILERS[cann]
    options = compiler.options(chip, variant.launch.ascend)
    planned, messages = compiler.plan(linalg, chip, options)
    if planned is not None:
        outcome.planned = planned
        outcome.on_chip_bytes = mlir.reported_bytes(messages) or mlir.unified_buffer_bytes(planned)
        if options["multibuffer"] and "enable-auto-multi-buffer to false" in messages:
            outcome.faults.append("lost double buffering: it fits only without")
        elif "enable-code-motion to false" in messages:
            outcome.remark = "fits only without hoisting out of loops"
        _walk_launches(planned, variant, outcome)
        return outcome
    needed = mlir.overflow(messages)
    if needed is None:
        outcome.faults.append(f"not compiled: {mlir.first_error(messages)}")
    elif options["multibuffer"] and compiler.plan(linalg, chip, {**options, "multibuffer": False})[0] is not None:
        outcome.faults.append(f"lost double buffering: {needed}")
    else:
        outcome.faults.append(f"buffer overflow: {needed}")
    return outcome

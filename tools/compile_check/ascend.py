"""Huawei's compiler, through lowering, on-chip memory planning and pipeline synchronisation.

The last stage, machine code, needs CANN. The compiler stops there, leaving the module that it would have assembled.
"""

import os
import subprocess
import tempfile
import threading
from pathlib import Path

import ascendnpuir
from triton._C.libtriton import ir
from triton.backends.ascend import compiler
from triton.backends.compiler import GPUTarget
from triton.compiler.compiler import ASTSource

from tools.compile_check import mlir
from tools.compile_check.variants import Outcome, Variant

TARGETS = {"910b3": "Ascend910B3", "910c": "Ascend910_9382", "950": "Ascend950PR_9599"}

_PROGRAMS = Path(ascendnpuir.__file__).with_name("bin")
_FLAGS = ("auto-bind-sub-block", "hfusion-compile", "hivm-compile", "triton-kernel-compile")
# The 950's compiler plans five times over when the assembler is missing, unless in tuning mode, which hides errors.
# Its planned module is too low-level to read sizes from, so it is asked for them.
_FIRST_TRY_950 = ("tuning-mode", "print-memory-allocated-size")
_front_end = threading.Lock()


def _lower(variant: Variant, target_name: str) -> str:
    target = GPUTarget("npu", target_name, 0)
    backend = compiler.AscendBackend(target)
    options = backend.parse_options({})
    metadata = {"target": target, **vars(options)}
    with _front_end:
        context = ir.context()
        ir.load_dialects(context)
        source = ASTSource(variant.launch.kernel, variant.signature, variant.constants)
        module = source.make_ir(options, backend.get_codegen_implementation(), backend.get_module_map(), context)
        triton_ir = str(compiler.make_ttir(module, metadata, options))
    linalg = compiler.ttir_to_linalg(triton_ir, metadata, options, named_ops=True)
    return str(compiler._parse_linalg_metadata(linalg, metadata)[0])


def _plan(linalg: str, chip: str, *options: str) -> tuple[str | None, str]:
    """The planned module, if the compiler got that far, and its messages."""
    flags = [f"--enable-{flag}=true" for flag in (*_FLAGS, *options)]
    if "auto-multi-buffer" not in options:
        flags.append("--enable-auto-multi-buffer=false")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.mlir").write_text(linalg)
        done = subprocess.run(
            [
                _PROGRAMS / "bishengir-compile",
                "kernel.mlir",
                f"--target={TARGETS[chip]}",
                *flags,
                f"--save-temps={folder}",
                "-o",
                "kernel",
            ],
            cwd=folder,
            env={**os.environ, "PATH": f"{_PROGRAMS}{os.pathsep}{os.environ.get('PATH', '')}"},
            capture_output=True,
            text=True,
            errors="replace",
            check=False,
        )
        planned = Path(folder, "module.hivm.opt.mlir")
        return planned.read_text() if planned.exists() else None, done.stdout + done.stderr


def compile_variant(variant: Variant, chip: str) -> Outcome:
    try:
        linalg = _lower(variant, TARGETS[chip])
    except subprocess.CalledProcessError as error:
        return Outcome(faults=[f"not lowered: {mlir.first_error(error.stderr.decode(errors='replace'))}"])
    outcome = Outcome(faults=["element-by-element access in a loop"] if mlir.has_elementwise_access(linalg) else [])
    planned, messages = _plan(linalg, chip, "auto-multi-buffer", *(_FIRST_TRY_950 if chip == "950" else ()))
    if planned is not None:
        outcome.on_chip_bytes = mlir.reported_bytes(messages) or mlir.unified_buffer_bytes(planned)
        if "enable-auto-multi-buffer to false" in messages:
            outcome.faults.append("lost double buffering: it fits only without")
        elif "enable-code-motion to false" in messages:
            outcome.remark = "fits only without hoisting out of loops"
        return outcome
    if chip == "950":
        messages = _plan(linalg, chip, "auto-multi-buffer")[1]
    needed = mlir.overflow(messages)
    if needed is None:
        outcome.faults.append(f"not compiled: {mlir.first_error(messages)}")
    else:
        fits_single = _plan(linalg, chip)[0] is not None
        outcome.faults.append(f"{'lost double buffering' if fits_single else 'buffer overflow'}: {needed}")
    return outcome

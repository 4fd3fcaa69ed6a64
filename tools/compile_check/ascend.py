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
_FLAGS = ("auto-bind-sub-block", "auto-multi-buffer", "hfusion-compile", "hivm-compile", "triton-kernel-compile")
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


def _plan(linalg: str, target_name: str, *, retries: bool) -> tuple[str | None, str]:
    """The planned module, if the compiler got that far, and its messages. Its retries give up double buffering."""
    flags = [f"--enable-{flag}=true" for flag in _FLAGS] + [f"--enable-tuning-mode={str(not retries).lower()}"]
    if target_name == TARGETS["950"]:  # its planned module is too low-level to read sizes from
        flags.append("--enable-print-memory-allocated-size=true")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.mlir").write_text(linalg)
        done = subprocess.run(
            [
                _PROGRAMS / "bishengir-compile",
                "kernel.mlir",
                f"--target={target_name}",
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
    planned, messages = _plan(linalg, TARGETS[chip], retries=False)
    if planned is not None:
        outcome.on_chip_bytes = mlir.reported_bytes(messages) or mlir.unified_buffer_bytes(planned)
        return outcome
    planned, more_messages = _plan(linalg, TARGETS[chip], retries=True)
    needed = mlir.overflow(messages + more_messages)
    if planned is not None:
        outcome.faults.append(f"lost double buffering: {needed or 'it fits only without'}")
    elif needed is not None:
        outcome.faults.append(f"buffer overflow: {needed}")
    else:
        outcome.faults.append(f"not compiled: {mlir.first_error(more_messages)}")
    return outcome

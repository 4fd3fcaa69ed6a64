"""Triton's own compiler, down to machine code for sm_90."""

import re
import subprocess
import tempfile
from pathlib import Path

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from tools.compile_check.variants import Outcome, Variant

_SHARED_BYTES = 227 * 1024
_CUOBJDUMP = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"


def compile_variant(variant: Variant) -> Outcome:
    kernel = variant.launch.kernel
    signature = {name: variant.signature.get(name, "constexpr") for name in kernel.arg_names}
    aligned = {(kernel.arg_names.index(name),): [["tt.divisibility", 16]] for name in variant.aligned}
    compiled = triton.compile(
        ASTSource(kernel, signature, variant.constants, aligned),
        target=GPUTarget("cuda", 90, 32),
        options={"num_warps": variant.launch.warps},
    )
    with tempfile.NamedTemporaryFile(suffix=".cubin") as binary:
        binary.write(compiled.asm["cubin"])
        binary.flush()
        usage = subprocess.run([_CUOBJDUMP, "-res-usage", binary.name], capture_output=True, text=True, check=True)
    registers, stack = map(int, re.findall(r"REG:(\d+) STACK:(\d+)", usage.stdout)[0])
    shared = compiled.metadata.shared
    return Outcome(
        on_chip_bytes=shared + 4 * registers * 32 * variant.launch.warps,
        faults=[f"buffer overflow: {shared:,} bytes of shared memory"] if shared > _SHARED_BYTES else [],
        remark=f"{registers} registers" + (f", spills {stack} bytes a thread" if stack else ""),
    )

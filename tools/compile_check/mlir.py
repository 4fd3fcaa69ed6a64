"""Reading the Ascend compiler's intermediate code and messages."""

import math
import re

_BUFFER = re.compile(r"pointer_cast\(([^)]*)\).*? : memref<((?:\d+x)*)[a-z]+(\d+),.*address_space<ub>")
_CONSTANT = re.compile(r"(%[\w-]+) = arith\.constant (\d+) : i64")
# A view of one element of global memory, whatever is then done with it: a load, a store or an atomic.
_SCALAR_ACCESS = re.compile(r"memref\.reinterpret_cast .* sizes: \[1(?:, 1)*\]")
_ATOMIC_ADD = re.compile(
    r"linalg\.generic .* ins\((?P<target>%\w+), (?P<source>%\w+) : (?P<type>memref<.*>), memref<.*>\) outs.*"
    r'GenericAtomicRMW = "f?add".*\n(?:.*\n){3} *}'
)


def unified_buffer_bytes(planned: str) -> int:
    """The end of the highest buffer in a planned module. Each function names its own constants."""
    end = 0
    for function in planned.split("func.func"):
        constants = dict(_CONSTANT.findall(function))
        for addresses, shape, bits in _BUFFER.findall(function):
            size = -(-math.prod(int(side) for side in shape.split("x") if side) * int(bits) // 8)
            end = max([end, *(int(constants[name]) + size for name in addresses.split(", ") if name in constants)])
    return end


def reported_bytes(messages: str) -> int:
    return max((int(bits) // 8 for bits in re.findall(r"Allocated UB size = (\d+) bits", messages)), default=0)


def overflow(messages: str) -> str | None:
    match = re.search(r"(\w+) overflow, requires (\d+) bits while (\d+) bits", messages)
    return None if match is None else f"{match[1]} needs {int(match[2]) // 8:,} bytes of {int(match[3]) // 8:,}"


def has_products(linalg: str) -> bool:
    return re.search(r"linalg\.(batch_)?matmul", linalg) is not None


def has_atomics(linalg: str) -> bool:
    return re.search(r"GenericAtomic|atomic_(rmw|cas|xchg)", linalg) is not None


def with_atomic_stores(linalg: str) -> str:
    """Restate unmasked atomic adds as triton-ascend lowers them from 3.2.1 on.

    The compilers that go with those releases overlook 3.2.0's form when they keep stores to one vector core.
    """

    def restate(add: re.Match[str]) -> str:
        made = re.findall(rf"{add['source']} = bufferization\.to_memref (%\w+) : memref(<\w+>)", linalg[: add.start()])
        if not made:
            return add[0]
        tensor, shape = made[-1]
        return f"hivm.hir.store ins({tensor} : tensor{shape}) outs({add['target']} : {add['type']}) atomic = <add>"

    return _ATOMIC_ADD.sub(restate, linalg)


def has_elementwise_access(linalg: str) -> bool:
    """Whether, inside a loop of the kernel, a load or store became a loop that moves one element a trip.

    The adapter marks the loops that it makes. One that copies a row a trip is a fine gather.
    """
    loops: list[tuple[int, list[str]]] = []  # the open ones: indentation, and the lines directly inside
    found: list[int] = []  # the indentation of each outermost loop that was made for such an access
    for line in linalg.splitlines():
        indent = len(line) - len(line.lstrip())
        if loops and indent == loops[-1][0] and line.lstrip().startswith("}"):
            body = loops.pop()[1]
            if "ExtractedLoadOrStore" not in line:
                if any(depth > indent for depth in found):
                    return True
            elif any(_SCALAR_ACCESS.search(inner) for inner in body):
                found.append(indent)
            if not loops:
                found.clear()
        elif re.search(r"\bscf\.(for|while)\b", line):
            loops.append((indent, []))
        elif loops:
            loops[-1][1].append(line)
    return False


def first_error(messages: str) -> str:
    lines = [line.strip() for line in messages.splitlines() if line.strip() and "hivmc" not in line]
    causes = [line for line in lines if "error:" in line.lower() or "Assertion" in line]
    causes.sort(key=lambda line: "error: Failed to run" in line)  # That one only names the pipeline.
    return (causes[0] if causes else " ".join(lines[:3]))[:400]

"""`hp-ops build`: compile our Ascend C kernels."""

import sys

from hp_ops._bundled.build import BuildError, build_libraries
from hp_ops._core.text import one_line


def build() -> int:
    try:
        cache = build_libraries(lambda folder: print(f"Compiling {folder}", flush=True))
    except BuildError as error:
        for line in (*error.log.splitlines(), f"hp-ops: {error}"):
            print(one_line(line), file=sys.stderr)
        return 1
    print(f"Built for Atlas A2 and A3 in {one_line(str(cache))}")
    print("Try them on your NPU with `hp-ops check --backend ascendc_bundled`.")
    return 0

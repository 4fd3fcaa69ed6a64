"""Starts `hp-ops`. It stands outside the package, whose import imports torch."""

import os


def main() -> int:
    # torch imports torch_npu by itself and dies if CANN is not set up, which is just what `doctor` must report.
    os.environ.setdefault("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
    from hp_ops._cli.main import main as run

    return run()

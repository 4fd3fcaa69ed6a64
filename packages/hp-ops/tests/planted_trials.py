"""Trials with a broken kernel. They live in a module of their own because a worker process imports them."""

import os
import signal
from unittest import mock

from hp_ops._cli.trial import run_trial

_PLANTS = {
    "rms_norm": ("rms_norm.torch_backend.rms_norm_forward", lambda *_: os.kill(os.getpid(), signal.SIGKILL)),
    "silu_mul": ("swiglu.torch_backend.silu_mul_forward", mock.Mock(side_effect=RuntimeError("aicore\n\x1b[2Jfault"))),
    "rotary_mul": ("rotary_mul.torch_backend.rotary_mul_backward", lambda *arguments: arguments[-1].fill_(1)),
}


def run_planted_trial(trial, *arguments):
    if trial.operator not in _PLANTS:
        return run_trial(trial, *arguments)
    target, replacement = _PLANTS[trial.operator]
    with mock.patch(f"hp_ops._ops.{target}", replacement):
        return run_trial(trial, *arguments)

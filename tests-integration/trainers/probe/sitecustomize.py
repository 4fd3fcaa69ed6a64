"""A user's own `sitecustomize`. It appends each training run's logs, and its last step's fused operators, to a file.

With PROBE_PEAKS set, it adds the peak of each steady step. PROBE_FSDP and PROBE_ZERO let accelerate shard on the
CPU, and PROBE_LOOP measures a script that has no `Trainer`.
"""

import atexit
import json
import os
import sys
from collections import Counter
from types import SimpleNamespace

from _hp_fuse import after_import

counts, last_step, measured = Counter(), {}, {}


def before(owner, name, action):
    method = getattr(owner, name)

    def wrapper(*args, **kwargs):
        action(*args)
        return method(*args, **kwargs)

    setattr(owner, name, wrapper)


def write(handler, arguments, state, *_):
    with open(f"{os.environ['PROBE_FILE']}.{os.environ.get('RANK', '0')}", "a") as file:
        print(json.dumps({"logs": state.log_history, "operators": last_step, **measured}), file=file)


def watch_operators():
    before(sys.modules["hp_ops._core.kernel_op"].KernelOp, "run", lambda op, *_: counts.update([op._name]))


def watch_trainers():
    handler = sys.modules["transformers.trainer_callback"].CallbackHandler
    before(handler, "on_step_begin", lambda *_: (counts.clear(), last_step.clear()))
    before(handler, "on_step_end", lambda *_: last_step.update(counts))
    before(handler, "on_train_end", write)
    if os.environ.get("PROBE_PEAKS"):
        from step_peaks import StepPeaks

        peaks = measured["peaks"] = StepPeaks()
        before(handler, "on_step_begin", peaks.begin)
        before(handler, "on_step_end", peaks.end)


def watch_loop():
    """A step ends once the gradients are cleared."""
    from step_peaks import StepPeaks

    optimizer, state = sys.modules["torch.optim"].AdamW, SimpleNamespace(global_step=0, log_history=[])
    peaks, zero_grad = measured.setdefault("peaks", StepPeaks()), optimizer.zero_grad

    def between_steps(self):
        zero_grad(self)
        state.global_step += 1
        peaks.end(None, None, state)
        if state.global_step < int(os.environ["PROBE_LOOP"]):
            peaks.begin(None, None, state)

    optimizer.zero_grad = between_steps
    atexit.register(write, None, None, state)


def let_ranks_shard():
    from census_ranks import let_gloo_finish_first

    let_gloo_finish_first(int(os.environ["RANK"]))
    if os.environ.get("PROBE_FSDP"):
        from cpu_fsdp import allow_fsdp

        allow_fsdp()


def let_deepspeed_see_ranks():
    accelerate = sys.modules["accelerate"]
    accelerate.PartialState._prepare_backend = lambda *_: ("gloo", accelerate.DistributedType.MULTI_CPU)


if "RANK" in os.environ and os.environ.get("PROBE_LOOP"):
    after_import("hp_modules", lambda: (watch_loop(), let_ranks_shard()))
if "RANK" in os.environ and os.environ.get("PROBE_FSDP"):
    after_import("transformers.trainer", let_ranks_shard)
if "RANK" in os.environ and os.environ.get("PROBE_ZERO"):
    after_import("accelerate", let_deepspeed_see_ranks)
after_import("hp_ops._core.kernel_op", watch_operators)
after_import("transformers.trainer_callback", watch_trainers)

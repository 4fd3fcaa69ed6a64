"""accelerate turns FSDP on only among accelerators, though torch's FSDP2 runs on gloo too."""

import os

from accelerate import DistributedType
from accelerate.state import AcceleratorState, PartialState


def use_fsdp2():
    """For a script that torchrun has started."""
    # These are what `accelerate launch` makes of the tests' config.
    os.environ |= {"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "2", "FSDP_RESHARD_AFTER_FORWARD": "true"}
    os.environ |= {"FSDP_AUTO_WRAP_POLICY": "TRANSFORMER_BASED_WRAP", "FSDP_CPU_RAM_EFFICIENT_LOADING": "false"}
    allow_fsdp()


def allow_fsdp():
    initialize = AcceleratorState.__init__

    def as_on_accelerators(state, *args, fsdp_plugin=None, **kwargs):
        initialize(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, fsdp_plugin
            PartialState._shared_state["distributed_type"] = DistributedType.FSDP  # Each new state starts from it.
            if state.mixed_precision != "no":
                fsdp_plugin.set_mixed_precision(state.mixed_precision)

    AcceleratorState.__init__ = as_on_accelerators

"""Mamba-2 mixers: which helpers of a layer's forward are the chunked scan and the causal convolution.

A fused mixer runs its own forward, so only those two need recognising.
"""

import ast
import inspect
import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import hp_eager
from hp_modules._core.dependencies import depend_on_code
from hp_modules._core.errors import LeftAlone
from hp_modules._core.function_copy import used_globals
from hp_modules._recognition.attention import makes_masks_for_blocks, mask_functions
from hp_modules._recognition.delta_nets import Convolution, calls_of, convolution_of
from hp_modules._recognition.memo import remembered
from hp_modules._recognition.probe import Outcome, Watch, on_the_host, random
from hp_modules._recognition.source import syntax_of, undecorated
from hp_modules._recognition.structure import class_forward

SCAN = "mamba2_chunk_scan"
# This helper keeps the cache, and stands between the forward and the scan from Transformers 5.25 on.
CALLER = "mamba2_scan_forward"
# A kernel for the whole layer may take this helper's place. Transformers' own returns None.
SHORTCUT = "mamba2_split_conv1d_scan_combined"
_SCAN_OPERATORS = ("cumsum", "tril", "softplus", "repeat_interleave")
_LIMITS = (0.4, 1.1)


class MambaForm(NamedTuple):
    convolution: Convolution
    caller: Callable[..., Any] | None  # the code of `CALLER`, if the forward goes through it
    reads_samples: bool  # the layer's keywords reach both the scan and the convolution


def may_be_mamba(module: nn.Module) -> bool:
    return "A_log" in module._parameters and bool(used_globals(class_forward(module)).keys() & {SCAN, CALLER})


def may_be_mamba_decoder(module: nn.Module) -> bool:
    """Whether this is a decoder of such mixers with no attention. That of a hybrid is GQAAttention's."""
    return (
        makes_masks_for_blocks(module)
        and mask_functions(module).keys() == {"create_recurrent_attention_mask"}
        and any(map(may_be_mamba, module.modules()))
    )


def recognise_mamba(layer: nn.Module) -> MambaForm:
    if sys.modules.get("mamba_ssm") is not None:
        raise LeftAlone("mamba_ssm is installed, and has kernels for it")
    forward = type(layer).forward
    helpers = used_globals(forward)
    if SHORTCUT in helpers and ast.unparse(syntax_of(helpers[SHORTCUT]).body[0]) != "return None":
        raise LeftAlone(f"its {SHORTCUT} is not one that we know")
    caller = undecorated(helpers[CALLER]) if CALLER in helpers else None
    function = caller or forward
    depend_on_code(function)
    calls = calls_of(function, SCAN)
    if not calls:
        raise LeftAlone(f"its forward does not call {SCAN}")
    known = {*inspect.signature(scan_operands).parameters, "z"}
    for call in calls:
        if unknown := sorted({*call.keywords} - known):
            raise LeftAlone(f"it gives its scan {', '.join(unknown)}, which ours does not take")
    try:
        _try_scan(undecorated(used_globals(function)[SCAN]))
    except LeftAlone as refusal:
        raise LeftAlone(f"its {SCAN} is not one that we know: {refusal}") from refusal
    convolution = convolution_of(layer, forward)
    if convolution is None or convolution.stock is None:
        raise LeftAlone("its convolution is not one that we know")
    on_the_way = [*calls, *(calls_of(forward, CALLER) if caller else ())]
    return MambaForm(convolution, caller, convolution.gets_boundaries and all("**" in c.handed_on for c in on_the_way))


def scan_operands(
    hidden_states: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, chunk_size: int, D: Tensor | None = None,
    dt_bias: Tensor | None = None, initial_states: Tensor | None = None, dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf), return_final_states: bool = False, **ignored: Any,
) -> dict[str, Any]:  # fmt: skip
    """From the arguments of Transformers' scan to those of `mamba_chunk_scan`."""
    dt = dt.to(torch.promote_types(dt.dtype, torch.float32))
    dt = dt if dt_bias is None else dt + dt_bias
    dt = (nn.functional.softplus(dt) if dt_softplus else dt).clamp(*dt_limit)
    operands = {"x": hidden_states, "dt": dt, "g": A * dt, "b": B, "c": C, "skip": D}
    return {**operands, "initial_state": initial_states, "output_final_state": return_final_states}


@remembered
def _try_scan(scan: Callable[..., Any]) -> None:
    with on_the_host():
        for is_on in (True, False):
            x, dt, rate = random(2, 7, 4, 3), random(2, 7, 4), random(4, scale=0.5)
            b, c, skip, bias, state = random(2, 7, 2, 5), random(2, 7, 2, 5), random(4), random(4), random(2, 4, 3, 5)
            options: dict[str, Any] = {"D": skip, "dt_bias": bias, "initial_states": state} if is_on else {}
            options |= {"dt_softplus": is_on, "dt_limit": _LIMITS, "return_final_states": is_on}

            def run(function: Callable[..., Any]) -> Any:
                # Small chunks let seven tokens cross a chunk's edge.
                return function(x, dt, -rate.exp(), b, c, 4, **options)  # noqa: B023

            watch = Watch(_SCAN_OPERATORS, may_branch_on_sizes=True)
            outcome = Outcome(lambda: run(scan), [x, dt, rate, b, c, skip, bias, state], nn.Module(), watch)
            if watch.bounds != {*_LIMITS} or not outcome.matches(lambda: run(_reference)):
                raise LeftAlone("it does not compute Mamba-2's scan")


def _reference(*args: Any, **options: Any) -> list[Tensor]:
    return [result for result in hp_eager.mamba_chunk_scan(**scan_operands(*args, **options)) if result is not None]

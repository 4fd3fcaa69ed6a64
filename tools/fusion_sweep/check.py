"""The whole check of one model type."""

import copy
import time
from collections.abc import Callable
from typing import Any

import transformers

import hp_modules
from tools.fusion_sweep.attempts import OutOfTime, describe, time_limit
from tools.fusion_sweep.batches import Batches, with_images
from tools.fusion_sweep.compare import differences, greedy_tokens, packing, training_step
from tools.fusion_sweep.coverage import coverage
from tools.fusion_sweep.models import CAUSAL, VISION_LANGUAGE, reloaded, tiny_model
from tools.fusion_sweep.results import UNTRUE, Result


def _fuse(model: Any) -> Any:
    return hp_modules.fuse(model, quiet=True)


def check(model_type: str, *, generate: bool = True, seconds: float = 60, fuse: Callable[[Any], Any] = _fuse) -> Result:
    """`seconds` limits the CPU time. `fuse` changes a model in place and returns the report."""
    result = Result(model_type, transformers.__version__, model_type in CAUSAL, model_type in VISION_LANGUAGE)
    start = time.process_time()
    try:
        with time_limit(seconds):
            _check(result, generate, fuse)
    except (Exception, OutOfTime) as error:
        result.detail = describe(error)
    result.cpu_seconds = round(time.process_time() - start, 1)
    return result


def _check(result: Result, generate: bool, fuse: Callable[[Any], Any]) -> None:
    """Before each stage, `result.outcome` is set to what an error in that stage means."""
    stock = tiny_model(result.model_type)
    result.outcome = "stock failed"
    batches = Batches(stock)
    if result.vision_language:
        try:
            batches, result.images = with_images(stock), True
        except Exception as error:
            result.notes.append(f"text only, as stock took no image: {describe(error)}")
    faults = _compare(result, stock, batches, generate, fuse)
    # In some releases the default attention ignores this cap.
    if getattr(stock.config.get_text_config(), "attn_logit_softcapping", None):
        result.outcome = "stock failed"
        eager = reloaded(stock, attn_implementation="eager")
        faults += [f"eager attention, {fault}" for fault in _compare(result, eager, batches, generate, fuse)]
    untrue = [reason for part in result.parts.values() for reason in part.reasons if reason.startswith(UNTRUE)]
    result.outcome = "WRONG" if faults else "MISREPORTED" if untrue else "right"
    result.detail = "; ".join([*faults, *untrue])


def _compare(result: Result, stock: Any, batches: Batches, generate: bool, fuse: Callable[[Any], Any]) -> list[str]:
    # Some models cache tensors that cannot be copied in their first step.
    fused, untouched = copy.deepcopy(stock).eval(), copy.deepcopy(stock)
    inputs = {"unpadded": batches.unpadded(), "padded": batches.padded()}
    expected = {name: training_step(stock, batch) for name, batch in inputs.items()}
    if not all(tensor.isfinite().all() for step in expected.values() for tensor in step.values()):
        raise ValueError("stock's loss or a gradient is not finite")
    text = None
    if generate:
        try:
            text = greedy_tokens(stock, batches.prompt())
        except Exception as error:
            result.notes.append(f"no text compared, as stock cannot generate: {describe(error)}")
    probe = Batches(stock).unpadded()
    if batches.images:
        try:
            stock(**probe)
        except Exception:
            probe = inputs["unpadded"]
            result.notes.append("stock needs an image, so the operators seen include the vision tower's")

    result.outcome = "CRASHED"
    report = fuse(fused)
    announced = set(report.replaced)
    faults = []
    for name, batch in inputs.items():
        wrong, noisy = differences(training_step(fused, batch), expected[name], untouched, batch)
        if wrong:
            faults.append(f"{name}: " + ", ".join(f"{tensor} {error:.1e}" for tensor, error in wrong.items()))
        if noisy:
            result.notes.append(f"{name}: right by a float64 run of stock: {', '.join(noisy)}")
    if text is not None:
        result.text_compared = True
        if greedy_tokens(fused, batches.prompt()) != text:
            faults.append("the greedy text differs")
    result.packing = packing(fused.train(), stock.train(), Batches(stock).unpadded()["input_ids"][:1])
    if result.packing == "WRONG":
        faults.append("packed samples give neither their own results nor stock's")
    result.parts = result.parts or coverage(fused, report, probe)
    if late := sorted({report.partly[name] for name in announced & report.partly.keys()}):
        result.notes.append(f"the report said so only once the model ran: {'; '.join(late)}")
    return faults

"""The course of a check: the reference, the stock step, the fused step, and on a fault the search for its cause."""

import dataclasses
import os
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from hp_modules._check.blame import Attempt, find_blame, find_factories
from hp_modules._check.errors import Errors, Reference
from hp_modules._check.inputs import as_keywords
from hp_modules._check.judge import Judge, is_finite, relative_error
from hp_modules._check.result import CheckResult, Side
from hp_modules._check.step import Step, same_random_state
from hp_modules._check.variants import Variants
from hp_modules._core.backend_text import as_text, overlaid
from hp_modules._core.guards import are_plain, belongs_to_fsdp, unwrapped
from hp_modules._core.swap import snapshot
from hp_ops.backends import backend_for, check_backend_text, record_backends

# Gradients in fp16 underflow unless the loss is scaled, as a trainer scales it. The first that stock can bear is used.
_FP16_LOSS_SCALES = (2.0**10, 2.0**5, 1.0)
_FURTHER_STOCK_STEPS = 5


def check(model: nn.Module, inputs: Mapping[str, Any] | Tensor | None = None, *, backend: str = "auto") -> CheckResult:
    """Run one training step stock and fused, and compare the loss and every gradient. The model stays as it was.

    `inputs` are the keywords of the model's call, or `[B, S]` token ids. The default is a short batch of English text.
    A stock model is checked as `fuse(model, backend)` would leave it. A fused model is checked as it is, except for
    the back ends that `backend` names. An error of the fused step is part of the result, and one of stock's is raised.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
    check_backend_text(backend)
    auto_setting()
    model = _without_wrappers(model)
    _require_whole(model)
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(same_random_state({each.device for each in model.parameters()}))
        stack.callback(snapshot(model))
        step = Step(model, as_keywords(model, inputs, next(model.parameters()).device))
        return _Check(step, Variants(model, backend), _working_dtype(model), backend).run()


def auto_setting() -> str:
    """The text of HP_OPS_BACKEND. A bad one raises ValueError here, so that it is not taken for a kernel's fault."""
    text = os.environ.get("HP_OPS_BACKEND", "").strip() or "auto"
    try:
        check_backend_text(text)
    except ValueError as error:
        raise ValueError(f"HP_OPS_BACKEND: {error}") from error
    return text


def _without_wrappers(model: nn.Module) -> nn.Module:
    """The steps are one rank's own, so they go around DDP."""
    while isinstance(model, (nn.parallel.DistributedDataParallel, nn.DataParallel)) or "_orig_mod" in model._modules:
        model = unwrapped(model) if "_orig_mod" in model._modules else model.module  # type: ignore[assignment]
    return model


def _require_whole(model: nn.Module) -> None:
    parameters = list(model.parameters())
    is_sharded = any(hasattr(each, "ds_id") or hasattr(each, "device_mesh") for each in parameters)
    if is_sharded or any(belongs_to_fsdp(kind) for module in model.modules() for kind in type(module).__mro__):
        raise ValueError("check needs whole weights: call it before sharding, or run `hp-modules check --layers N`")
    if any(each.is_meta for each in parameters):
        raise ValueError("check needs real weights, but some are on the meta device or offloaded")
    if not any(each.requires_grad and are_plain(each) for each in parameters):
        raise ValueError("check compares gradients, but no parameter of the model requires one")


def _working_dtype(model: nn.Module) -> torch.dtype:
    """The coarsest dtype in which the step computes."""
    dtypes = {each.dtype for each in model.parameters() if each.is_floating_point() and each.itemsize > 1}
    kinds = {each.device.type for each in model.parameters()}
    dtypes |= {torch.get_autocast_dtype(kind) for kind in kinds if torch.is_autocast_enabled(kind)}
    if any("_original_forward" in vars(module) for module in model.modules()):
        dtypes.add(torch.float16)  # Accelerate's autocast hides its dtype, and fp16's treatment suits bf16 too.
    return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)


class _Check:
    def __init__(self, step: Step, variants: Variants, dtype: torch.dtype, backend: str) -> None:
        self._step, self._variants, self._dtype, self._backend = step, variants, dtype, backend
        self._result = CheckResult()
        self._has_run_own_module = False  # A user's module need not call any of our operators.

    def run(self) -> CheckResult:
        result, variants = self._result, self._variants
        variants.make_stock()
        stock = self._run_stock()
        result.stock = self._side(stock)
        if objection := self._judge.objection():
            result.problems.append(objection)
            return result
        if not variants.fusions and not variants.own_modules:
            result.problems.append("nothing in this model was fused, so nothing was checked; `fuse` reports why")
            return result
        attempt = self._confirmed(self._attempt({}))
        result.backends = {operator: sorted(names) for operator, names in sorted(attempt.backends.items())}
        result.problems += attempt.problems
        if attempt.errors is not None:
            try:
                result.fused = self._side(attempt.errors)
            except Exception as error:
                result.problems.append(f"the fused step raised {_described(error)} when it was run again")
        if attempt.problems:
            self._explain(attempt)
        elif not attempt.backends and not self._has_run_own_module:
            result.problems.append("no fused operator ran in this step, so nothing was checked")
        return result

    def _run_stock(self) -> Errors:
        step, dtype = self._step, self._dtype
        # An NPU has no float64.
        has_float64 = all(device.type in ("cpu", "cuda") for device in step.devices)
        wide = torch.float32 if dtype.itemsize == 2 else torch.float64 if has_float64 else None
        reference, failure = None, None
        try:
            reference = None if wide is None else step.reference(wide)
        except Exception as error:  # If the inputs are at fault, the stock step raises this again.
            wide, failure = None, _described(error)
        for step.loss_scale in _FP16_LOSS_SCALES if dtype == torch.float16 else (1.0,):
            self._reference: Reference = reference or step.reference(None)
            stock = step.errors(self._reference)
            if is_finite(stock):
                break
        if failure is not None and dtype.itemsize == 2:
            self._result.notes.append(f"the reference is not in a wider dtype, in which the step raised {failure}")
        self._result.reference = str(wide or dtype).removeprefix("torch.")
        self._judge = Judge(self._reference.loss, stock, dtype)
        return stock

    def _side(self, errors: Errors) -> Side:
        return dataclasses.replace(self._step.measured(), gradient_error=relative_error(errors))

    def _attempt(self, changes: dict[str, str], without: Collection[str] = ()) -> Attempt:
        self._variants.make_fused(as_text(changes), without)
        with ExitStack() as stack:
            for module in self._variants.own_modules:
                stack.enter_context(module.register_forward_hook(self._note_own_call))
            ran = stack.enter_context(record_backends())
            try:
                errors = self._step.errors(self._reference)
            except Exception as error:
                return Attempt([f"the fused step raised {_described(error)}"], ran, None)
        return Attempt(self._judge.mismatches(errors), ran, errors)

    def _note_own_call(self, *_: object) -> None:
        self._has_run_own_module = True

    def _confirmed(self, attempt: Attempt) -> Attempt:
        """One token can make most of a step's rounding error, so one stock step may be too lucky to judge by."""
        for seed in range(_FURTHER_STOCK_STEPS):
            if attempt.errors is None or not attempt.problems:
                break
            self._variants.make_stock()
            self._judge.add(self._step.errors(self._reference, (self._dtype, seed)))
            attempt = attempt._replace(problems=self._judge.mismatches(attempt.errors))
        self._variants.make_fused()
        return attempt

    def _explain(self, failed: Attempt) -> None:
        result, fusions = self._result, self._variants.fusions
        asked = self._named_backends()
        texts = {fusion.request["backend"] for fusion in fusions}
        base = texts.pop() if len(texts) == 1 else self._backend
        blame = find_blame(failed, asked, self._attempt)
        if blame is not None and not blame.culprits:
            result.notes.append(
                "the same step was right when it ran again, so a kernel's result varies from run to run"
            )
        elif blame is not None:
            result.blame, result.switch = blame.culprits, overlaid(base, as_text(blame.switch))
            result.named_backends = base != "auto" or auto_setting() != "auto" or any(asked[op] for op in blame.switch)
        elif not self._stock_still_runs():
            result.notes.append("the device has not recovered, so the cause is unknown: check one back end at a time")
        else:
            result.notes.append(
                "no back end is to blame: the step is wrong on torch and eager too, so fusing itself differs"
            )
            factories = {fusion.factory for fusion in fusions}
            result.skip = find_factories(factories, lambda without: not self._attempt({}, without).problems)
            result.switch = base if result.skip and base != "auto" else None

    def _stock_still_runs(self) -> bool:
        try:
            self._variants.make_stock()
            self._step.errors(self._reference)
        except Exception:
            return False
        return True

    def _named_backends(self) -> dict[str, set[str]]:
        """For each operator of the fused model, the back ends that are named for it, by a factory or by the setting."""
        asked: dict[str, set[str]] = {}
        for fusion in self._variants.fusions:
            for operator, chosen in fusion.backends.items():
                if operator != "moe_experts":  # Its steps are listed too.
                    chosen = backend_for(operator, auto_setting()) if chosen == "auto" else chosen
                    asked.setdefault(operator, set()).update({chosen} - {"auto"})
        return asked


def _described(error: Exception) -> str:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return ": ".join([type(error).__name__, *lines[:1]])[:400]

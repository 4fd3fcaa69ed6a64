"""A training step and greedy text, and where a fused model's differ from stock's."""

import copy
import math
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tools.fusion_sweep.batches import Inputs

TOLERANCE = 1e-4
# Two fp32 runs round differently, so one may be a few times further from the float64 result than the other.
NOISE_RATIO = 4
NEW_TOKENS = 4

Step = dict[str, Tensor]


def training_step(model: Any, inputs: Inputs) -> Step:
    """The loss and each parameter's gradient, by name."""
    torch.manual_seed(0)
    model.train().zero_grad()
    loss = model(**copy.deepcopy(inputs)).loss
    loss.backward()
    return {"loss": loss.detach()} | {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def greedy_tokens(model: Any, prompt: Inputs) -> list[list[int]]:
    tokens = model.eval().generate(
        **copy.deepcopy(prompt), max_new_tokens=NEW_TOKENS, min_new_tokens=NEW_TOKENS, do_sample=False, use_cache=True
    )
    return list(tokens.tolist())


@torch.no_grad()
def packing(fused: Any, stock: Any, tokens: Tensor) -> str:
    """What becomes of two samples packed into `tokens`, `[1, S]`, and marked only by their positions.

    They stay "apart", are "refused", mix "as in stock", or the result is "WRONG".
    """
    samples = tokens.tensor_split([11], 1)
    positions = [torch.arange(sample.shape[1])[None] for sample in samples]
    packed = {"position_ids": torch.cat(positions, 1), "use_cache": False}
    masked = packed | {"attention_mask": torch.ones_like(tokens)}
    try:
        # The positions are passed here too, because some models' own do not begin at 0.
        each = zip(samples, positions, strict=True)
        alone = torch.cat([stock(input_ids=ids, position_ids=at, use_cache=False).logits for ids, at in each], 1)
        # A model that scales attention by a token's place in the row gives Transformers' own packed result instead.
        right, mixed = (alone, stock(input_ids=tokens, **packed).logits), stock(input_ids=tokens, **masked).logits
    except Exception:
        return "not tried"
    try:
        actual = fused(input_ids=tokens, **masked).logits
    except ValueError as error:
        if "cannot be kept apart" not in str(error):
            raise
        return "refused"
    after_another = fused(input_ids=torch.cat([samples[0].flip(1), samples[1]], 1), **masked).logits
    if _error(after_another[:, 11:], actual[:, 11:]) <= TOLERANCE:
        return "apart" if min(_error(actual, expected) for expected in right) <= TOLERANCE else "WRONG"
    return "as in stock" if _error(actual, mixed) <= TOLERANCE else "WRONG"


def differences(actual: Step, expected: Step, stock: Any, inputs: Inputs) -> tuple[dict[str, float], list[str]]:
    """The wrong tensors with their relative errors, and those that only a float64 run of stock shows to be right."""
    errors = {name: _error(actual.get(name), expected.get(name)) for name in expected | actual}
    wrong = {name: error for name, error in errors.items() if not error <= TOLERANCE}
    if not wrong:
        return {}, []
    try:
        exact = _float64_step(stock, inputs)
    except Exception as error:
        return {f"{name} (stock fails in float64: {type(error).__name__})": wrong[name] for name in wrong}, []
    noisy = []
    for name in wrong.keys() & actual.keys() & exact.keys():
        noise = _error(expected[name], exact[name], scale=expected[name])
        bound = NOISE_RATIO * noise if noise > TOLERANCE else TOLERANCE
        if _error(actual[name], exact[name], scale=expected[name]) <= bound:
            noisy.append(name)
    return {name: error for name, error in wrong.items() if name not in noisy}, sorted(noisy)


def _error(actual: Tensor | None, expected: Tensor | None, scale: Tensor | None = None) -> float:
    """The relative norm error. A gradient that only one model has is wrong, as the optimizer would treat it apart."""
    if actual is None or expected is None or actual.shape != expected.shape:
        return math.inf
    size = (expected if scale is None else scale).double().norm().clamp(min=torch.finfo(torch.float32).tiny)
    return float((actual.double() - expected.double()).norm() / size)


class _Float64(TorchFunctionMode):
    """Transformers casts to fp32 inside norms, softmax and the loss, which would bring the rounding back."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widen(value: Any) -> Any:
            return torch.float64 if value is torch.float32 else value

        func = Tensor.double if func is Tensor.float else func
        return func(*map(widen, args), **{name: widen(value) for name, value in (kwargs or {}).items()})


def _float64_step(stock: Any, inputs: Inputs) -> Step:
    model = copy.deepcopy(stock).double()
    if hasattr(model, "set_experts_implementation"):  # torch's grouped product has no float64.
        model.set_experts_implementation("eager")
    inputs = {name: v.double() if torch.is_tensor(v) and v.is_floating_point() else v for name, v in inputs.items()}
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with _Float64():
            return training_step(model, inputs)
    finally:
        torch.set_default_dtype(default)

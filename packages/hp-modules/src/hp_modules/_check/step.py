"""One training step that can be run again and again, and changes nothing."""

import functools
import itertools
import traceback
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from hp_modules._check import measure
from hp_modules._check.choices import Choices
from hp_modules._check.errors import Errors, Reference, errors_of
from hp_modules._check.result import Side
from hp_modules._check.weights import Weights, widened
from hp_modules._core.swap import snapshot


class Step:
    def __init__(self, model: nn.Module, inputs: Mapping[str, Any]) -> None:
        self._model, self._inputs, self._weights, self._choices = model, inputs, Weights(model), Choices()
        self.devices = {each.device for each in model.parameters()}
        self.loss_scale = 1.0
        tensors = [each for each in tree_leaves(dict(inputs)) if isinstance(each, Tensor) and each.dim() > 1]
        self._length = tensors[0].shape[1] if tensors else 0

    def reference(self, dtype: torch.dtype | None) -> Reference:
        """The step in a wider `dtype`, or else as it is. Each gradient goes to the host as soon as it is ready."""
        gradients: dict[str, Tensor] = {}

        def to_host(name: str, parameter: Tensor) -> None:
            assert parameter.grad is not None
            gradient = parameter.grad.to_dense().to("cpu", torch.promote_types(parameter.dtype, torch.float32))
            gradients[name] = gradient.div_(self.loss_scale).add_(gradients.get(name, 0))
            parameter.grad = None

        with self._borrowed(dtype) as trained, self._choices.pinned(self._model, self._length), ExitStack() as stack:
            if dtype is not None:
                stack.enter_context(self._without_autocast())
                stack.enter_context(_in_plain_torch(self._model))
            for name, parameter in trained.items():
                parameter.register_post_accumulate_grad_hook(functools.partial(to_host, name))
            try:
                loss = self._run(dtype)
            except BaseException as error:
                # The frames hold the step's tensors, and the weights need that room to come back.
                traceback.clear_frames(error.__traceback__)
                raise
        self._choices.replay()
        return Reference(loss, gradients)

    def errors(self, reference: Reference, rounding: tuple[torch.dtype, int] | None = None) -> Errors:
        """With `rounding`, a dtype and a seed, the embeddings get one more rounding error, so all later ones differ."""
        with self._borrowed() as trained, self._choices.pinned(self._model, self._length) as picks:
            for module in self._model.modules():
                if rounding is not None and isinstance(module, nn.Embedding):
                    module.register_forward_hook(functools.partial(_rounded_again, *rounding))
            loss = self._run()
            gradients = {name: parameter.grad for name, parameter in trained.items()}
            return errors_of(loss, gradients, self.loss_scale, picks, reference)

    def measured(self) -> Side:
        """The step as a user would run it, with its own choices of experts and keys."""
        with self._borrowed() as trained:
            losses = []

            def run() -> None:
                losses.append(self._run())
                for parameter in trained.values():
                    parameter.grad = None

            rise = measure.peak_rise(run, self.devices)
            seconds = measure.median_seconds(run, self.devices)
        held = sum(each.nbytes for each in itertools.chain(self._model.parameters(), self._model.buffers()))
        return Side(losses[0], seconds, None if rise is None else held + rise)

    @contextmanager
    def _borrowed(self, dtype: torch.dtype | None = None) -> Iterator[dict[str, nn.Parameter]]:
        with ExitStack() as stack:
            stack.callback(snapshot(self._model))
            stack.enter_context(same_random_state(self.devices))
            yield stack.enter_context(self._weights.lent(self._model, dtype))

    def _run(self, dtype: torch.dtype | None = None) -> float:
        inputs = tree_map_only(Tensor, lambda each: widened(each.detach().clone(), dtype), dict(self._inputs))
        try:
            loss = _loss_of(self._model(**inputs))
            with self._without_autocast():
                (loss * self.loss_scale).backward()
        finally:
            torch.clear_autocast_cache()  # Inside the caller's autocast block it would outlive the step.
        measure.synchronize(self.devices)  # A kernel's fault must be raised by the step that launched it.
        return loss.item()

    def _without_autocast(self) -> ExitStack:
        stack = ExitStack()
        for kind in {device.type for device in self.devices}:
            stack.enter_context(torch.autocast(kind, enabled=False))
        return stack


@contextmanager
def same_random_state(devices: set[torch.device]) -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        for device in devices:
            if device.type != "cpu":
                library = torch.get_device_module(device)
                stack.callback(library.set_rng_state, library.get_rng_state(device), device)
        yield


def _rounded_again(dtype: torch.dtype, seed: int, module: nn.Module, args: object, out: Tensor) -> Tensor:
    noise = torch.rand(out.shape, generator=torch.Generator().manual_seed(seed), device="cpu") - 0.5
    return out + (out.detach() * noise.to(out.device) * torch.finfo(dtype).eps).to(out.dtype)


def _loss_of(output: Any) -> Tensor:
    loss = output[0] if isinstance(output, tuple) else output
    loss = loss.get("loss") if isinstance(loss, Mapping) else getattr(loss, "loss", loss)
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise ValueError("the model returned no loss: check a model that has a head, with inputs that have its labels")
    return loss


@contextmanager
def _in_plain_torch(model: nn.Module) -> Iterator[None]:
    """Flash attention, grouped products and Accelerate's autocast would each refuse a wide dtype, or narrow it."""
    with ExitStack() as stack:
        for module in model.modules():
            if "_original_forward" in vars(module):
                vars(module)["forward"] = vars(module)["_original_forward"]
            settings = getattr(vars(module).get("config"), "__dict__", {})
            changes = {}
            if "flash" in str(settings.get("_attn_implementation_internal")):
                changes["_attn_implementation_internal"] = (
                    "sdpa" if getattr(module, "_supports_sdpa", True) else "eager"
                )
            if settings.get("_experts_implementation_internal") not in (None, "eager"):
                changes["_experts_implementation_internal"] = "eager"
            stack.callback(settings.update, {name: settings[name] for name in changes})
            settings.update(changes)
        yield

"""Lending a model's weights to a step, so that the step leaves no mark on them.

Each step gets Parameter objects of its own. The user's gradients, and the hooks by which DDP or an optimizer acts
during backward, belong to the real ones and are never touched.
"""

import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from hp_modules._core.guards import are_plain


class Weights:
    """A model's parameters, and a copy of them on the host."""

    def __init__(self, model: nn.Module) -> None:
        self._names = {parameter: name for name, parameter in model.named_parameters()}
        # A quantized weight is a subclass with state of its own. It is frozen, so steps use it as it is.
        self._copies = {each: each.detach().to("cpu", copy=True) for each in self._names if are_plain(each)}

    @contextmanager
    def lent(self, model: nn.Module, dtype: torch.dtype | None = None) -> Iterator[dict[str, nn.Parameter]]:
        """Give the model stand-ins for its parameters and buffers, in `dtype` if given. Yields those that train.

        The caller must put the model's own back.
        """
        with ExitStack() as stack:
            stack.callback(self.repair)
            stand_ins: dict[Tensor, Tensor] = {}
            for parameter, saved in self._copies.items():
                if dtype is None or parameter.dtype == dtype or not parameter.is_floating_point():
                    values = parameter.data
                else:
                    stack.enter_context(_out_of_the_way(parameter, saved))
                    values = saved.to(parameter.device).to(dtype)
                stand_ins[parameter] = nn.Parameter(values, parameter.requires_grad)
                vars(stand_ins[parameter]).update(vars(parameter))
                if values.dtype != parameter.dtype:  # The wide copy must go before the weight comes back.
                    stack.callback(_release, stand_ins[parameter])
                del values
            for buffer in model.buffers():
                stand_ins[buffer] = widened(buffer.detach().clone(), dtype)
            for module in model.modules():
                for table in (module._parameters, module._buffers):
                    for name, tensor in list(table.items()):
                        table[name] = stand_ins.get(tensor, tensor)  # type: ignore[assignment,arg-type]
            yield {self._names[each]: stand_ins[each] for each in self._copies if each.requires_grad}  # type: ignore[misc]

    def repair(self) -> None:
        """Undo any write to a weight, as by a faulty kernel."""
        for parameter, saved in self._copies.items():
            if not torch.equal(_bytes(parameter.detach().cpu()), _bytes(saved)):
                parameter.data.copy_(saved)


def widened(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    return tensor.to(dtype) if dtype is not None and tensor.is_floating_point() else tensor


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.contiguous().view(-1).view(torch.uint8)


def _release(parameter: Tensor) -> None:
    parameter.data = parameter.new_empty(0)


def is_short_of_room(device: torch.device) -> bool:
    return device.type != "cpu"


@contextmanager
def _out_of_the_way(parameter: nn.Parameter, saved: Tensor) -> Iterator[None]:
    """Free a weight's memory on the accelerator while a wider copy stands in for it."""
    if not is_short_of_room(parameter.device):
        yield
        return
    storage, layout = (
        weakref.ref(parameter.untyped_storage()),
        (parameter.storage_offset(), parameter.shape, parameter.stride()),
    )
    try:
        _release(parameter)
        yield
    finally:
        # Whatever else holds the storage, such as a flat buffer or a state_dict, must go on sharing it.
        alive = storage()
        parameter.data = (
            saved.to(parameter.device, copy=True) if alive is None else parameter.new_empty(0).set_(alive, *layout)
        )

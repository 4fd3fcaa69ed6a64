"""Stand-ins for the linear layers of bitsandbytes and GPT-QModel, which allocate what those do and compute nothing.

Both libraries have kernels for a GPU, and bitsandbytes has them for a CPU too. Elsewhere they run torch's operators,
each of which leaves a temporary as large as the weight, or larger.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from hp_census import _internals
from hp_census._inputs.job import Job

_BLOCK, _NESTED_BLOCK = 64, 256  # How many values share a scale, and how many of those scales share another.


class QuantizedLinear(nn.Linear):
    """Its `weight` holds the packed values and `scales` the rest. Only their sizes mean anything."""

    scales: Tensor

    def __init__(self, inputs: int, outputs: int, bias: nn.Parameter | None, job: Job) -> None:
        super().__init__(inputs, outputs, bias=False, device="meta")
        self.register_parameter("bias", bias)
        self.device_type, self.quantization, self.double_quant = job.device.type, job.quantization, job.double_quant
        self.compute_dtype: torch.dtype = getattr(torch, job.quantization.compute_dtype or job.dtype)
        packed, scales = (torch.empty(size, dtype=torch.uint8, device="meta") for size in self.sizes())
        del self.weight
        is_sharded = job.uses_fsdp or job.zero == 3  # Both leave buffers whole.
        if is_sharded and can_be_sharded(job):
            self.weight = nn.Parameter(packed.new_empty(-(-len(packed) // 2), dtype=torch.bfloat16), False)
        else:
            self._keep("weight", packed, is_sharded)
        self._keep("scales", scales, is_sharded)

    def _keep(self, name: str, tensor: Tensor, as_buffer: bool) -> None:
        if as_buffer:
            self.register_buffer(name, tensor)
        else:
            self.register_parameter(name, nn.Parameter(tensor, requires_grad=False))

    @property
    def values(self) -> int:
        return self.in_features * self.out_features

    def sizes(self) -> tuple[int, int]:
        """The bytes of the packed values and of their scales."""
        raise NotImplementedError

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        """The weight, `[out_features, in_features]`."""
        raise NotImplementedError

    def unpack(self, dtype: torch.dtype) -> Tensor:
        """One kernel, which writes a whole weight."""
        first = self.weight.view(torch.uint8)[:1]
        return first.expand(self.out_features, self.in_features).to(dtype, memory_format=torch.contiguous_format)

    def product(self, x: Tensor) -> Tensor:
        return linear(x, self.dequantize(x.dtype), None if self.bias is None else self.bias.to(x.dtype))


def can_be_sharded(job: Job) -> bool:
    return job.quantize in ("nf4", "fp4") and job.quantization.has_float_storage


class RecomputedInputs:
    """The inputs that a layer's 8-bit projections keep under a reentrant checkpoint, whose graph lasts one backward.

    A trace's checkpoints are not reentrant, so this holds what the recomputation makes until the last of them is done.
    """

    def __init__(self) -> None:
        self._tensors: list[Tensor] = []
        self._waiting = 0

    def add(self, x: Tensor) -> None:
        if _internals.running_node() is None:
            self._waiting += 1
        else:
            self._tensors.append(x.detach())

    def release(self) -> None:
        self._waiting -= 1
        if not self._waiting:
            self._tensors.clear()


class _DequantizedTwice(torch.autograd.Function):
    """The backward dequantizes the weight again, so nothing needs saving."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: QuantizedLinear) -> Tensor:
        ctx.layer, ctx.dtype = layer, x.dtype
        # An 8-bit layer keeps its input all the same, as long as its graph, and where no saved-tensor hook sees it.
        if isinstance(layer, Linear8bit) and layer.recomputed is None:
            ctx.x = x.detach()
        elif isinstance(layer, Linear8bit) and layer.recomputed is not None and ctx.needs_input_grad[0]:
            layer.recomputed.add(x)
        return layer.product(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        result = gradient @ ctx.layer.dequantize(ctx.dtype).to(gradient.dtype)
        if isinstance(ctx.layer, Linear8bit) and ctx.layer.recomputed is not None:
            ctx.layer.recomputed.release()
        return result, None


def _dequantizing_twice(x: Tensor, layer: QuantizedLinear) -> Tensor:
    result: Tensor = _DequantizedTwice.apply(x, layer)  # type: ignore[no-untyped-call]
    return result


class Linear4bit(QuantizedLinear):
    def sizes(self) -> tuple[int, int]:
        blocks = -(-self.values // _BLOCK)
        return -(-self.values // 2), blocks + 4 * -(-blocks // _NESTED_BLOCK) if self.double_quant else 4 * blocks

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        scales = self.scales[: -(-self.values // _BLOCK)].float() + 1 if self.double_quant else self.scales
        if self.device_type != "npu":
            return self.unpack(dtype)
        looked_up = self.unpack(torch.int32).float()
        return (looked_up * scales[:1]).to(dtype)

    def forward(self, x: Tensor) -> Tensor:
        return _dequantizing_twice(x.to(self.compute_dtype), self).to(x.dtype)


class Linear8bit(QuantizedLinear):
    recomputed: RecomputedInputs | None = None  # Under a reentrant checkpoint, those of its whole layer.

    def sizes(self) -> tuple[int, int]:
        return self.values, 4 * self.out_features

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        return self.unpack(dtype).mul_(self.scales.view(torch.float32)[:, None] / 127)

    def product(self, x: Tensor) -> Tensor:
        """An accelerator quantizes the input too, and scales a product of integers. An NPU makes that in fp32."""
        if self.device_type == "cpu":
            return super().product(x)
        narrow = x.to(torch.float16).round().to(torch.int8)
        dtype = torch.float32 if self.device_type == "npu" else torch.float16
        with torch.autocast("cpu", enabled=False):
            sums = linear(narrow.to(dtype), self.unpack(dtype)).to(torch.int32)
        return (sums * torch.ones_like(sums, dtype=dtype) * 2 if self.device_type == "npu" else sums).to(x.dtype)

    def forward(self, x: Tensor) -> Tensor:
        return _dequantizing_twice(x, self)


class GroupedLinear(QuantizedLinear):
    """AWQ's and GPTQ's. A group of inputs has a scale and a zero point for each output."""

    def sizes(self) -> tuple[int, int]:
        bits, size = self.quantization.bits, self.quantization.group_size
        groups = self.out_features * (1 if size == -1 else -(-self.in_features // size))
        return math.ceil(self.values * bits / 8), math.ceil(groups * (2 + bits / 8))

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        if self.device_type == "cuda":
            return self.unpack(dtype)
        codes = self.unpack(torch.int32).to(torch.int8) & 15
        return (self.unpack(torch.float16) * (codes - self.unpack(torch.int8))).to(dtype)

    def forward(self, x: Tensor) -> Tensor:
        """Off a GPU the product is torch's own, for which autograd saves the dequantized weight."""
        return _dequantizing_twice(x, self) if self.device_type == "cuda" else self.product(x)


LAYERS = {"nf4": Linear4bit, "fp4": Linear4bit, "int8": Linear8bit, "awq": GroupedLinear, "gptq": GroupedLinear}

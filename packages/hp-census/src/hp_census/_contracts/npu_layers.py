"""torch_npu's norms, SwiGLU and rotary embedding."""

from typing import Any

from torch import Tensor

from hp_census._contracts.catalog import Catalog, alike, fp32, like, require, tensors
from hp_census._contracts.derivative import Derivative
from hp_census._contracts.releases import Release


def add_layers(npu: Catalog, release: Release) -> None:
    norm = Derivative(
        saves=("self", "gamma", "result1"),
        of=("self", "gamma"),
        backward=lambda call: npu.npu_rms_norm_backward(call.grad0, call.self, call.gamma, call.result1),
    )
    npu.add(f"npu_rms_norm(Tensor self, Tensor gamma, float epsilon=1e-06) -> {tensors(2)}", norm)(
        lambda self, gamma, **_: (like(self), _rstd("npu_rms_norm", self, gamma))
    )
    npu.add(f"npu_rms_norm_backward(Tensor dy, Tensor self, Tensor gamma, Tensor rstd) -> {tensors(2)}")(
        lambda self, gamma, **_: (like(self), fp32(gamma, *gamma.shape))
    )
    npu.add(f"npu_add_rms_norm(Tensor x1, Tensor x2, Tensor gamma, float epsilon=1e-06) -> {tensors(3)}")(
        lambda x1, gamma, **_: (like(x1), _rstd("npu_add_rms_norm", x1, gamma), like(x1))
    )

    swiglu = Derivative(("self",), ("self",), lambda call: npu.npu_swiglu_backward(call.grad0, call.self, call.dim))
    npu.add("npu_swiglu(Tensor self, int dim=-1) -> Tensor", swiglu)(_swiglu)
    npu.add("npu_swiglu_backward(Tensor grad_output, Tensor self, int dim=-1) -> Tensor")(lambda self, **_: like(self))

    def rotary_backward(call: Any) -> Any:
        if "rotate" in call.operands:
            raise RuntimeError("npu_rotary_mul has no derivative when it is given `rotate`")
        return npu.npu_rotary_mul_backward(call.grad0, call.self, call.r1, call.r2, call.rotary_mode)

    operands = "Tensor self, Tensor r1, Tensor r2, str rotary_mode='half'"
    rotate = ", Tensor? rotate=None" if release >= (9, 0) else ""
    rotary = Derivative(("self", "r1", "r2"), ("self", "r1", "r2"), rotary_backward)
    npu.add(f"npu_rotary_mul({operands}{rotate}) -> Tensor", rotary)(_rotary)
    npu.add(f"npu_rotary_mul_backward(Tensor grad, {operands}) -> {tensors(3)}")(
        lambda self, r1, r2, **_: (*alike(self), self.new_zeros(r1.shape), self.new_zeros(r2.shape))
    )


def _rstd(kernel: str, x: Tensor, gamma: Tensor) -> Tensor:
    leading = x.dim() - gamma.dim()
    what = f"a gamma that covers the last axes of {list(x.shape)}, not {list(gamma.shape)}"
    require(leading >= 0 and x.shape[leading:] == gamma.shape, kernel, what)
    return fp32(x, *x.shape[:leading], *[1] * gamma.dim())


def _swiglu(self: Tensor, dim: int) -> Tensor:
    require(self.size(dim) % 2 == 0, "npu_swiglu", f"an even size on axis {dim}, not {self.size(dim)}")
    shape = list(self.shape)
    shape[dim] //= 2
    return self.new_zeros(shape)


def _rotary(self: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str, **_: Any) -> Tensor:
    require(rotary_mode in ("half", "interleave"), "npu_rotary_mul", f"'half' or 'interleave', not {rotary_mode!r}")
    what = f"tables as wide as x, {self.shape[-1]}, not {r1.shape[-1]} and {r2.shape[-1]}"
    require(r1.shape[-1] == r2.shape[-1] == self.shape[-1], "npu_rotary_mul", what)
    return like(self)

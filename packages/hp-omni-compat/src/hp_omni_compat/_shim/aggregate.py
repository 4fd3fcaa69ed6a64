from torch import Tensor

import hp_ops
from hp_eager.checks import check_shape
from hp_omni_compat._backend.aggregate import aggregate_hidden
from hp_omni_compat._outputs import like
from hp_omni_compat._shim.define import define
from hp_omni_compat._shim.own_kernels import call, gradients


@define(
    "npu_aggregate_hidden(Tensor input, Tensor weight, *, Tensor? mask=None) -> Tensor",
    fake=lambda input, **_: like(input)[0],
    differentiable=lambda input, weight, mask: aggregate_hidden(input, weight, mask),
)
def _forward(input: Tensor, weight: Tensor, mask: Tensor | None) -> Tensor:
    out: Tensor = call(hp_ops.aggregate_hidden, input, weight, mask)
    return out


@define(
    "npu_aggregate_hidden_grad(Tensor grad_output, Tensor input, Tensor weight, *, Tensor? mask=None)"
    " -> (Tensor, Tensor)",
    fake=lambda input, weight, **_: like(input, weight),
)
def _backward(grad_output: Tensor, input: Tensor, weight: Tensor, mask: Tensor | None) -> tuple[Tensor, ...]:
    check_shape("grad_output", grad_output, input.shape)
    return gradients(lambda input, weight: _forward(input, weight, mask), grad_output, input, weight)

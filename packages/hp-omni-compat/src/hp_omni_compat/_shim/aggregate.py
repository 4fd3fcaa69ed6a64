from torch import Tensor

import hp_ops
from hp_eager._checks import check_shape
from hp_omni_compat import _backend
from hp_omni_compat._outputs import like
from hp_omni_compat._shim.define import define, own_backend
from hp_ops._ops.causal_filter.op import causal_filter_backward


@define(
    "npu_aggregate_hidden(Tensor input, Tensor weight, *, Tensor? mask=None) -> Tensor",
    fake=lambda input, **_: like(input)[0],
    differentiable=lambda input, weight, mask: _backend.aggregate_hidden(input, weight, mask),
)
def _forward(input: Tensor, weight: Tensor, mask: Tensor | None) -> Tensor:
    backend = own_backend("aggregate_hidden", input_tensor=input, weight=weight, mask=mask)
    return hp_ops.aggregate_hidden(input, weight, mask, backend=backend)


@define(
    "npu_aggregate_hidden_grad(Tensor grad_output, Tensor input, Tensor weight, *, Tensor? mask=None)"
    " -> (Tensor, Tensor)",
    fake=lambda input, weight, **_: like(input, weight),
)
def _backward(grad_output: Tensor, input: Tensor, weight: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
    backend = own_backend("aggregate_hidden", input_tensor=input, weight=weight, mask=mask)
    check_shape("grad_output", grad_output, input.shape)
    d_input, d_weight, _ = causal_filter_backward(
        grad_output.transpose(0, 1), input.transpose(0, 1), weight, bias=None, mask=mask, cu_seqlens=None, silu=False,
        sequence_first=True, filter_trains=True, backend=backend,
    )  # fmt: skip
    return d_input.transpose(0, 1), d_weight

from torch import Tensor

from hp_eager._checks import check_floating, check_integer, check_number, check_square
from hp_eager.precision import compute_dtype


def sinkhorn(logits: Tensor, *, iters: int = 20, eps: float = 1e-6) -> Tensor:
    """Normalise rows and columns in turn, towards a doubly stochastic matrix.

    The first row step is a softmax, and the last step is on columns. logits is `[..., n, n]`; returns its shape
    and dtype.
    """
    check_sinkhorn(logits, iters, eps)
    matrix = logits.to(compute_dtype(logits)).softmax(-1) + eps
    for axis in [-2] + [-1, -2] * (iters - 1):
        matrix = matrix / (matrix.sum(axis, keepdim=True) + eps)
    return matrix.to(logits.dtype)


def check_sinkhorn(logits: Tensor, iters: int, eps: float) -> None:
    check_floating(logits=logits)
    check_square("logits", logits)
    check_integer("iters", iters, at_least=1)
    check_number("eps", eps, at_least=0)

"""torch_npu's fused attention."""

from typing import Any

from torch import Tensor

from hp_census._contracts.catalog import Catalog, alike, fp32, like, require, tensors
from hp_census._contracts.derivative import Derivative
from hp_census._contracts.releases import Release

_KERNEL = "npu_fusion_attention"
_LAYOUTS = ("BNSD", "BSND", "BSH", "SBH", "TND")
_LANES = 8  # The kernel repeats each fp32 softmax statistic to fill 32 bytes.
# These say which pairs of a query and a key the kernel visits.
_VISITED = ("pre_tockens", "next_tockens", "actual_seq_qlen", "actual_seq_kvlen", "sparse_mode")

_MASKS = "Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None"
_BAND = "float keep_prob=1., int pre_tockens=2147483647, int next_tockens=2147483647, int inner_precise=0"
_REST = (
    "int[]? prefix=None, int[]? actual_seq_qlen=None, int[]? actual_seq_kvlen=None, int sparse_mode=0,"
    ' bool gen_mask_parallel=True, bool sync=False, str softmax_layout=""'
)


def add_attention(npu: Catalog, release: Release) -> None:
    sink = ("sink",) if release >= (8, 5) else ()
    optional = ("pse", "padding_mask", "atten_mask", *sink)
    rest = _REST + (", Tensor? sink=None" if sink else "")

    def backward(call: Any) -> Any:
        return npu.npu_fusion_attention_grad(
            call.query, call.key, call.value, call.grad0, call.head_num, call.input_layout, softmax_max=call.result1,
            softmax_sum=call.result2, softmax_in=call.result3, attention_in=call.result0,
            **{name: getattr(call, name) for name in (*optional, *_VISITED)},
        )  # fmt: skip

    # The mask is saved without a copy, so a mask that all layers share counts once.
    saves = ("query", "key", "value", *optional, "result0", "result1", "result2", "result3")
    trained = ("query", "key", "value", "pse", *sink)
    dropout = ", Tensor? dropout_mask=None, int seed=0, int offset=0" if release >= (9, 0) else ""
    npu.add(
        f"{_KERNEL}(Tensor query, Tensor key, Tensor value, int head_num, str input_layout, {_MASKS}, float scale=1.,"
        f" {_BAND}, {rest}{dropout}) -> (Tensor, Tensor, Tensor, Tensor, int, int, int)",
        Derivative(saves, trained, backward),
        attention=True,
    )(_forward)
    npu.add(
        f"{_KERNEL}_grad(Tensor query, Tensor key, Tensor value, Tensor dy, int head_num, str input_layout, *,"
        f" {_MASKS}, Tensor? softmax_max=None, Tensor? softmax_sum=None, Tensor? softmax_in=None,"
        f" Tensor? attention_in=None, float scale_value=1., {_BAND}, int seed=0, int offset=0, int numels=0, {rest})"
        f" -> {tensors(len(trained))}"
    )(_backward)


def _forward(query: Tensor, key: Tensor, value: Tensor, head_num: int, input_layout: str, **rest: Any) -> Any:
    layout = input_layout.upper()
    require(layout in _LAYOUTS, _KERNEL, f"an input_layout among {', '.join(_LAYOUTS)}, not {input_layout!r}")
    shapes = f"{list(query.shape)}, {list(key.shape)} and {list(value.shape)}"
    require(query.dim() == key.dim() == value.dim() == len(layout), _KERNEL, f"{layout} tensors, not {shapes}")
    require(query.dtype == key.dtype == value.dtype, _KERNEL, "query, key and value in one dtype")
    size = dict(zip(layout, query.shape, strict=True))
    if "H" in layout:  # In BSH and SBH, heads and features share the last axis.
        require(head_num > 0 and size["H"] % head_num == 0, _KERNEL, f"a head_num that divides {size['H']}")
        width = size["H"] * value.shape[-1] // max(key.shape[-1], 1)
    else:
        require(size["N"] == head_num, _KERNEL, f"head_num to be the query's {size['N']} heads, not {head_num}")
        width = value.shape[-1]
    if layout == "TND":
        given = rest["actual_seq_qlen"] and rest["actual_seq_kvlen"]
        require(bool(given), _KERNEL, "actual_seq_qlen and actual_seq_kvlen for TND")
    rows = (size["T"], head_num) if layout == "TND" else (size["B"], head_num, size["S"])
    out = query.new_zeros(*query.shape[:-1], width)
    return out, fp32(query, *rows, _LANES), fp32(query, *rows, _LANES), query.new_zeros(0), 0, 0, 0


def _backward(query: Tensor, key: Tensor, value: Tensor, **rest: Any) -> Any:
    """Returns gradients for query, key and value, None for the bias `pse`, and the sink's if the release has one."""
    gradients = *alike(query, key, value), None
    if "sink" not in rest:
        return gradients
    return *gradients, fp32(query, 0) if rest["sink"] is None else like(rest["sink"])

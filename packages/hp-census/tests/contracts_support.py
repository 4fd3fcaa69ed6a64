"""A call for each of torch_npu's contracts, and a way to see what a call saves."""

import torch

HALF = torch.bfloat16
RELEASES = ("8.3.RC1", "8.5.0", "9.0.0", "9.1.0", "9.2.0")


def trained(*shape, dtype=HALF):
    return torch.ones(shape, dtype=dtype, requires_grad=True)


def fp32(*shape):
    return trained(*shape, dtype=torch.float32)


def integers(*shape, dtype=torch.int32):
    return torch.zeros(shape, dtype=dtype)


def attention(layout, **options):
    """Batch 2, 6 heads on 3, 5 queries, 7 keys, 16 features and 8 value features."""

    def operand(heads, length, width):
        sizes = {"B": 2, "N": heads, "S": length, "T": length, "D": width, "H": heads * width}
        return trained(*(sizes[axis] for axis in layout))

    operands = {"query": operand(6, 5, 16), "key": operand(3, 7, 16), "value": operand(3, 7, 8)}
    return operands | {"head_num": 6, "input_layout": layout} | options


def mhc_pre(*tokens, **options):
    return {"x": trained(*tokens, 4, 16), "phi": fp32(24, 64), "alpha": fp32(3), "bias": fp32(24)} | options


def mhc_post(*tokens):
    streams = {"x": trained(*tokens, 4, 16), "h_res": fp32(*tokens, 4, 4)}
    return streams | {"h_out": trained(*tokens, 16), "h_post": fp32(*tokens, 4)}


def matmul(x, weight, **options):
    return {"x": [trained(*shape) for shape in x], "weight": [trained(*shape) for shape in weight]} | options


def groups():
    return integers(3, dtype=torch.int64)


def permute(**options):
    return {"tokens": trained(5, 16), "indices": integers(5, 3, dtype=torch.int64)} | options


def unpermute(**options):
    return {"permuted_tokens": trained(15, 16), "sorted_indices": integers(15)} | options


def masks():
    hidden = {name: torch.ones(5, 7, dtype=torch.bool) for name in ("padding_mask", "atten_mask")}
    return hidden | {"pse": torch.ones(2, 6, 5, 7, dtype=HALF)}


def sparse_attention(*tokens, **options):
    """5 queries with 2 heads, which list 3 of 7 keys."""
    operands = {name: trained(*tokens, 5, 2, width) for name, width in (("query", 16), ("query_rope", 4))}
    operands |= {name: trained(*tokens, 7, 1, width) for name, width in (("key", 16), ("value", 16), ("key_rope", 4))}
    return operands | {"sparse_indices": integers(*tokens, 5, 1, 3), "scale_value": 0.5} | options


def indexer(**options):
    lengths = {"actual_seq_lengths_query": integers(2), "actual_seq_lengths_key": integers(2)}
    operands = {"query": trained(2, 5, 3, 16), "key": trained(2, 7, 1, 16), "weights": trained(2, 5, 3)}
    return operands | lengths | {"sparse_count": 4} | options


# By "kernel" or "kernel: what differs". Each builds keyword arguments.
CALLS = {
    "npu_rms_norm": lambda: {"self": trained(2, 5, 16), "gamma": trained(16)},
    "npu_rms_norm: two axes": lambda: {"self": trained(2, 5, 16), "gamma": fp32(5, 16)},
    "npu_add_rms_norm": lambda: {"x1": trained(2, 5, 16), "x2": trained(2, 5, 16), "gamma": trained(16)},
    "npu_swiglu": lambda: {"self": trained(2, 5, 16)},
    "npu_swiglu: first axis": lambda: {"self": trained(6, 5), "dim": 0},
    "npu_rotary_mul": lambda: {"self": trained(2, 3, 5, 16), "r1": fp32(1, 1, 5, 16), "r2": fp32(1, 1, 5, 16)},
    **{f"npu_fusion_attention: {name}": lambda name=name: attention(name) for name in ("BNSD", "BSND", "BSH", "SBH")},
    "npu_fusion_attention: TND": lambda: attention("TND", actual_seq_qlen=[2, 5], actual_seq_kvlen=[3, 7]),
    "npu_fusion_attention: masks": lambda: attention("BNSD", **masks()),
    "npu_fusion_attention: sink": lambda: attention("BNSD", sink=fp32(6)),
    "npu_sparse_flash_attention": lambda: sparse_attention(2, return_softmax_lse=True),
    "npu_sparse_flash_attention: TND": lambda: sparse_attention(
        layout_query="TND",
        layout_kv="TND",
        actual_seq_lengths_query=integers(2),
        actual_seq_lengths_kv=integers(2),
        return_softmax_lse=True,
    ),
    "npu_lightning_indexer": lambda: indexer(return_value=True),
    "npu_moe_token_permute": permute,
    "npu_moe_token_permute: one route": lambda: permute(indices=integers(5)),
    "npu_moe_token_permute: first rows": lambda: permute(num_out_tokens=4),
    "npu_moe_token_permute: more rows than routes": lambda: permute(num_out_tokens=40),
    "npu_moe_token_permute: last rows dropped": lambda: permute(num_out_tokens=-4),
    "npu_moe_token_unpermute": unpermute,
    "npu_moe_token_unpermute: probs": lambda: unpermute(probs=trained(5, 3)),
    "npu_grouped_matmul": lambda: matmul([(9, 16)], [(3, 16, 8)], group_list=groups(), split_item=3, group_type=0),
    "npu_grouped_matmul: dW": lambda: matmul([(16, 9)], [(9, 8)], group_list=groups(), split_item=2, group_type=2),
    "npu_grouped_matmul: pairs": lambda: matmul([(9, 16), (2, 4)], [(16, 8), (4, 6)], group_type=-1),
    "npu_grouped_matmul: listed": lambda: matmul(
        [(9, 16)], [(16, 8), (16, 8)], group_list=[4, 9], split_item=1, group_type=0
    ),
    "npu_mhc_pre": lambda: mhc_pre(2, 5, gamma=fp32(4, 16), out_flag=1),
    "npu_mhc_pre: one token axis": lambda: mhc_pre(5, out_flag=1),
    "npu_mhc_sinkhorn": lambda: {"x": fp32(2, 5, 4, 4), "eps": 1e-5, "num_iters": 3, "out_flag": 1},
    "npu_mhc_post": lambda: mhc_post(2, 5),
}


def kernel_of(case):
    return case.partition(":")[0]


def exists(case, cann):
    since_8_5 = "sink" in case.split() or "sparse" in case or "indexer" in case
    return not (("mhc" in case and cann < "9") or (since_8_5 and cann < "8.5"))


def as_tuple(results):
    return tuple(results) if isinstance(results, tuple | list) else (results,)


def layouts(results):
    return [(list(each.shape), each.dtype) if isinstance(each, torch.Tensor) else each for each in as_tuple(results)]


def saving(function, *args, **kwargs):
    """The results, and the tensors that autograd's hooks were given."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        return function(*args, **kwargs), saved


def saved_names(function, arguments):
    """The results, and what was saved: by argument name or as `result<i>`."""
    results, saved = saving(function, **arguments)
    names = {id(value): name for name, value in arguments.items()}
    # A result is saved detached, so only its storage tells which one it is.
    for position, result in enumerate(as_tuple(results)):
        if isinstance(result, torch.Tensor):
            aliases = (tensor for tensor in saved if tensor.untyped_storage() is result.untyped_storage())
            names = {id(alias): f"result{position}" for alias in aliases} | names
    return results, sorted(names.get(id(tensor), "something else") for tensor in saved)


def backward(results):
    outputs = [each for each in as_tuple(results) if isinstance(each, torch.Tensor) and each.requires_grad]
    torch.autograd.backward(outputs, [torch.ones_like(output) for output in outputs])

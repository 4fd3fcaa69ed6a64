"""`strict_omni` as an installed Omni: kernels for one device and contiguous tensors, with no fake rules or autograd."""

import strict_omni
import torch

_LIBRARY = torch.library.Library("custom", "DEF")


def _define(name, kernel, outputs, tensors, others=""):
    def checked(*args, **kwargs):
        assert all(value.is_contiguous() for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor))
        with torch.autocast("cpu", enabled=False):
            return kernel(*args, **kwargs)

    arguments = ", ".join(filter(None, [*(f"Tensor {tensor}" for tensor in tensors.split()), others]))
    _LIBRARY.define(f"npu_{name}({arguments}) -> ({', '.join(['Tensor'] * outputs)})")
    _LIBRARY.impl(f"npu_{name}", checked, "CPU")


_define("aggregate_hidden", strict_omni.aggregate_hidden, 1, "input weight", "*, Tensor? mask=None")
_define("aggregate_hidden_grad", strict_omni.aggregate_hidden_grad, 2, "grad input weight", "*, Tensor? mask=None")
_define(
    "manifold_constrained_hyper_connection_pre", strict_omni.pre, 6, "x phi alpha bias",
    "*, Tensor? gamma=None, int out_flag=0, float norm_eps=1e-6, float hc_eps=1e-6",
)  # fmt: skip
_define(
    "manifold_constrained_hyper_connection_pre_grad", strict_omni.pre_grad, 5,
    "x phi alpha d_in d_post d_res inv_rms mm_res h_pre h_post", "*, Tensor gamma, float hc_eps=1e-6",
)  # fmt: skip
_define("sinkhorn", strict_omni.sinkhorn, 3, "x", "*, int out_flag=0, float eps=1e-6, int num_iters=20")
_define("sinkhorn_grad", strict_omni.sinkhorn_grad, 1, "grad_output norm_out sum_out")
_define("ai_infra_manifold_constrained_hyper_connection_post", strict_omni.post, 1, "x h_res h_out h_post")
_define("ai_infra_mhc_post_grad", strict_omni.post_grad, 4, "grad_output x h_res h_out h_post")
# These two schemas are known only from call sites, so no default is assumed.
_define(
    "sparse_flash_attention_enhance", strict_omni.attention, 3, "query key value sparse_indices",
    "float scale_value, *, Tensor? block_table, Tensor actual_seq_lengths_query, Tensor actual_seq_lengths_kv,"
    " Tensor query_rope, Tensor key_rope, int sparse_block_size, str layout_query, str layout_kv, int sparse_mode,"
    " int attention_mode, bool return_softmax_lse",
)  # fmt: skip
_define(
    "sparse_flash_attention_grad_enhance", strict_omni.attention_grad, 5,
    "query key value sparse_indices d_out out softmax_max softmax_sum",
    "float scale_value, *, int sparse_block_size, Tensor query_rope, Tensor key_rope, Tensor actual_seq_qlen,"
    " Tensor actual_seq_kvlen, str layout, int sparse_mode, int attention_mode, bool deterministic",
)  # fmt: skip

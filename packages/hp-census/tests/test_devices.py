"""What changes with the device: rounding, capacity, and the kernels behind attention and dropout."""

import pytest
import torch
from census_support import SMALL_MODELS, small_census
from torch import nn
from torch.nn.functional import scaled_dot_product_attention
from transformers.integrations import sdpa_attention

from hp_census import CensusError, census
from hp_census._inputs.devices import DEVICES, GIB

B, N, S, D = 2, 4, 96, 64
HEADS = B * N * S * D * 2  # the bytes of one bf16 [B, N, S, D]


class Attention(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.shift, self.options = nn.Parameter(torch.zeros(3, 1, 1, 1, D, dtype=torch.bfloat16)), options

    def forward(self, x):
        return scaled_dot_product_attention(*(x + shift for shift in self.shift), **self.options)


def attention_on(device, cann=None, **options):
    return census(Attention(**options), torch.zeros(B, N, S, D, dtype=torch.bfloat16), device=device, cann=cann)


@pytest.mark.parametrize("layout", [{}, {"cp": 2, "cp_scheme": "ulysses"}], ids=str)
def test_flash_attention_builds_no_mask_for_a_window(layout):
    def peak(attention, window):
        changes = SMALL_MODELS["llama"] | {"attn_implementation": attention, "sliding_window": window}
        return small_census("mistral", changes, device="910b3", dtype="bf16", seq_len=8192, **layout).peak_bytes

    assert peak("flash_attention_2", 1024) == peak("flash_attention_2", None) < peak("sdpa", 1024) - 8192**2


def test_flash_attention_is_unpriced_in_a_model_without_sdpa():
    changes = {"n_layer": 1, "hidden_size": 32, "n_head": 2, "vocab_size": 128}
    eager = small_census("bloom", changes, seq_len=32)
    report = small_census("bloom", changes | {"attn_implementation": "flash_attention_2"}, seq_len=32)
    assert report.peak_bytes == eager.peak_bytes
    assert report.unpriced == ["fused attention in BloomForCausalLM, which has no sdpa; eager attention is priced"]


@pytest.mark.parametrize(
    ("device", "asked", "taken"),
    [
        ("910b3", 480, 512),
        ("910b3", 481, 1024),
        ("910b3", 1 << 20, (1 << 20) + 512),
        ("910b3", 0, 0),
        ("950", 512, 512),
        ("cuda", 513, 1024),
        ("cpu", 513, 513),
    ],
)
def test_allocator_rounding(device, asked, taken):
    assert DEVICES[device].rounded(asked) == taken


def test_the_peak_is_rounded_and_the_other_figures_are_not():
    report = census(nn.Linear(128, 1), torch.zeros(1, 128))
    assert (report.parameter_bytes, report.saved_bytes, report.optimizer_bytes) == (516, 512, 2 * 516)
    assert report.peak["bytes"]["parameters"] == 1024 + 512
    assert (report.settings["device"], report.capacity_bytes) == ("910b3", int(59.86 * GIB))
    assert report.headroom_bytes == report.capacity_bytes - report.peak_bytes


def test_causal_attention_on_an_npu_saves_what_the_fused_kernel_does():
    report = attention_on("910b3", is_causal=True)
    assert report.saved_bytes == 4 * HEADS + 2 * (B * N * S * 8 * 4) + 2048 * 2048
    assert report.backends == {"scaled_dot_product_attention": ["npu_fusion_attention"]}


def test_selective_recompute_on_an_npu_keeps_the_fused_kernels_results():
    x = torch.zeros(B, N, S, D, dtype=torch.bfloat16)
    report = census(nn.Sequential(Attention(is_causal=True)), x, recompute="selective")
    assert report.saved_bytes == 2 * HEADS + 2 * (B * N * S * 8 * 4)


def test_a_module_that_calls_torch_npu_is_priced_through_the_contracts():
    class Norm(nn.Linear):
        def forward(self, x):
            import torch_npu

            return torch_npu.npu_rms_norm(x, self.bias)[0]

    assert census(Norm(1, 64), torch.zeros(8, 64)).saved_bytes == 8 * 64 * 4 + 8 * 4


def test_an_additive_mask_on_an_npu_keeps_the_scores():
    report = attention_on("910b3", attn_mask=torch.zeros(S, S, dtype=torch.bfloat16))
    assert report.saved_bytes > B * N * S * S * 4
    assert report.backends == {"scaled_dot_product_attention": ["unfused"]}


def test_transformers_makes_an_additive_mask_boolean_on_an_npu_alone():
    class ThroughTransformers(Attention):
        def forward(self, x):
            mask = x.new_zeros(B, 1, S, S)
            return sdpa_attention.sdpa_attention_forward(self, *(x + shift for shift in self.shift), mask)[0]

    x = torch.zeros(B, N, S, D, dtype=torch.bfloat16)
    npu, cuda = (census(ThroughTransformers(), x, device=device) for device in ("910b3", "cuda"))
    assert npu.backends == {"scaled_dot_product_attention": ["npu_fusion_attention"]}
    assert npu.saved_bytes == 4 * HEADS + 2 * (B * N * S * 8 * 4) + B * S * S
    assert cuda.backends == {"scaled_dot_product_attention": ["memory-efficient attention"]}
    assert not sdpa_attention._is_torch_npu_available


@pytest.mark.parametrize("host", ["xpu", "mps"])
def test_the_accelerator_of_the_computer_that_runs_the_census_changes_no_figure(host, monkeypatch):
    def figures():
        options = {"num_hidden_layers": 1, "sliding_window": 8, "num_key_value_heads": 1, "hidden_size": 64}
        return small_census("mistral", {**options, "num_attention_heads": 4}, seq_len=32, device="cuda").to_dict()

    expected = figures()
    monkeypatch.setattr(sdpa_attention, f"_is_torch_{host}_available", True, raising=False)
    assert figures() == expected


@pytest.mark.parametrize(
    ("cann", "shape", "saved"),
    [
        ("9.1.0", (B, 1, 1, S), B * N * S * S),
        ("9.1.0", (1, N, S, S), B * N * S * S),
        ("9.1.0", (B, 1, S, S), B * S * S),
        ("9.1.0", (S, S), S * S),
        ("9.0.0", (B, 1, 1, S), B * S),
    ],
)
def test_newer_torch_npu_expands_a_mask_of_a_shape_that_its_kernel_lacks(cann, shape, saved):
    report = attention_on("910b3", cann, attn_mask=torch.ones(shape, dtype=torch.bool))
    assert report.saved_bytes == 4 * HEADS + 2 * (B * N * S * 8 * 4) + saved


@pytest.mark.parametrize(("cann", "kernel"), [("9.0.0", "npu_fusion_attention"), ("9.1.0", "unfused")])
def test_newer_torch_npu_does_not_fuse_fp32_heads_of_an_odd_width(cann, kernel):
    class Narrow(nn.Linear):
        def forward(self, x):
            return scaled_dot_product_attention(super().forward(x), x, x)

    assert census(Narrow(6, 6), torch.zeros(B, N, S, 6), cann=cann).backends["scaled_dot_product_attention"] == [kernel]


@pytest.mark.parametrize(
    ("options", "kernel", "mask_bytes"),
    [
        ({"is_causal": True, "dropout_p": 0.1}, "flash attention", 0),
        ({"attn_mask": torch.ones(S, S, dtype=torch.bool)}, "memory-efficient attention", S * S * 2),
    ],
)
def test_attention_on_a_gpu(options, kernel, mask_bytes):
    report = attention_on("cuda", **options)
    assert report.backends == {"scaled_dot_product_attention": [kernel]}
    assert report.saved_bytes == pytest.approx(4 * HEADS + B * N * S * 4 + mask_bytes, abs=32)  # and a seed


@pytest.mark.parametrize(("device", "mask_bytes"), [("cpu", 4 * 1024), ("cuda", 1024), ("910b3", 1024 // 8)])
def test_dropouts_mask(device, mask_bytes):
    report = census(nn.Sequential(nn.Linear(1, 1024), nn.Dropout()), torch.zeros(1, 1), device=device)
    assert report.saved_by_module["1"] == mask_bytes


def test_torch_is_as_before_after_a_census_that_fails():
    with pytest.raises(CensusError):
        attention_on("910b3", attn_mask=torch.zeros(5, 5))
    x = torch.ones(1, 1, 2, 8, requires_grad=True)
    assert torch.equal(scaled_dot_product_attention(x, x, x, is_causal=True), x)
    assert torch.UntypedStorage(4).resize_(8).size() == 8


def test_fsdp_shards_the_state_and_leaves_no_process_group():
    whole, sharded = (small_census("llama", seq_len=16, device="910b3", fsdp=ranks) for ranks in (1, 8))
    for name in ("parameter_bytes", "gradient_bytes", "optimizer_bytes"):
        assert 8 * getattr(sharded, name) == getattr(whole, name)
    assert sharded.saved_bytes == whole.saved_bytes
    assert not torch.distributed.is_initialized()


def test_fsdp_and_tp_together():
    split, both = (small_census("llama", seq_len=16, device="910b3", tp=2, fsdp=ranks) for ranks in (1, 4))
    assert 4 * both.parameter_bytes == split.parameter_bytes
    assert both.saved_bytes == split.saved_bytes


def test_fsdp_takes_a_model_that_keeps_some_weights_in_fp32():
    whole, sharded = (small_census("deepseek_v4", seq_len=16, dtype="bf16", fsdp=ranks) for ranks in (1, 2))
    assert sharded.parameter_bytes == pytest.approx(whole.parameter_bytes / 2, rel=0.01)

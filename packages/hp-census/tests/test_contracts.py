"""What each contract returns and saves."""

import contextlib
import gc
import weakref

import pytest
import torch
from contracts_support import (
    CALLS,
    HALF,
    RELEASES,
    attention,
    backward,
    fp32,
    integers,
    kernel_of,
    layouts,
    matmul,
    mhc_post,
    mhc_pre,
    permute,
    saved_names,
    saving,
    trained,
    unpermute,
)
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from hp_census import npu_contracts

F32, I32 = torch.float32, torch.int32
TENSORS = {"real": contextlib.nullcontext, "fake": FakeTensorMode, "meta": lambda: torch.device("meta")}
WITHOUT_DERIVATIVE = ("npu_add_rms_norm", "npu_grouped_matmul")


@pytest.fixture(scope="class")
def torch_npu():
    with npu_contracts("9.2.0") as stand_in:
        yield stand_in


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace != "aten":
            self.names.append(func.overloadpacket.__name__)
        return func(*args, **kwargs or {})


def assert_gradients_fit(arguments):
    for name, value in arguments.items():
        if isinstance(value, torch.Tensor) and value.requires_grad:
            assert layouts(value.grad) == layouts(value), name


class TestTorchNpu:
    @pytest.mark.parametrize("kind", TENSORS)
    @pytest.mark.parametrize("case", CALLS)
    def test_every_kind_of_tensor_gets_the_same_results_and_a_gradient(self, torch_npu, case, kind):
        expected = layouts(getattr(torch.ops.npu, kernel_of(case))(**CALLS[case]()))
        with TENSORS[kind]():
            arguments = CALLS[case]()
            results = getattr(torch_npu, kernel_of(case))(**arguments)
            assert layouts(results) == expected
            if kernel_of(case) in WITHOUT_DERIVATIVE:
                with pytest.raises(RuntimeError, match=f"{kernel_of(case)} has no derivative"):
                    backward(results)
            else:
                backward(results)
                assert_gradients_fit(arguments)

    @pytest.mark.parametrize(
        ("case", "results", "saved"),
        [
            ("npu_rms_norm", [([2, 5, 16], HALF), ([2, 5, 1], F32)], "gamma result1 self"),
            ("npu_swiglu", [([2, 5, 8], HALF)], "self"),
            ("npu_rotary_mul", [([2, 3, 5, 16], HALF)], "r1 r2 self"),
            ("npu_moe_token_permute", [([15, 16], HALF), ([15], I32)], "result1"),
            ("npu_moe_token_unpermute: probs", [([5, 16], HALF)], "permuted_tokens probs sorted_indices"),
            ("npu_grouped_matmul", [([9, 8], HALF)], ""),
            ("npu_grouped_matmul: dW", [([3, 16, 8], HALF)], ""),
            ("npu_mhc_sinkhorn", [([2, 5, 4, 4], F32), ([1920], F32), ([480], F32)], "result1 result2"),
            ("npu_mhc_post", [([2, 5, 4, 16], HALF)], "h_out h_post h_res x"),
        ],
    )
    def test_results_and_saved_tensors(self, torch_npu, case, results, saved):
        got, names = saved_names(getattr(torch_npu, kernel_of(case)), CALLS[case]())
        assert (layouts(got), names) == (results, saved.split())

    @pytest.mark.parametrize(
        ("layout", "out"), [("BNSD", [2, 6, 5, 8]), ("BSND", [2, 5, 6, 8]), ("BSH", [2, 5, 48]), ("SBH", [5, 2, 48])]
    )
    def test_attention_has_seven_results(self, torch_npu, layout, out):
        results, saved = saved_names(torch_npu.npu_fusion_attention, attention(layout))
        assert layouts(results) == [(out, HALF), *[([2, 6, 5, 8], F32)] * 2, ([0], HALF), 0, 0, 0]
        assert saved == ["key", "query", "result0", "result1", "result2", "result3", "value"]
        assert [result.requires_grad for result in results[:4]] == [True, False, False, False]

    def test_layers_that_share_a_mask_hold_no_copy_of_it(self, torch_npu):
        mask = torch.ones(2048, 2048, dtype=torch.bool)
        layers = [attention("BSND", atten_mask=mask, sparse_mode=3) for _ in range(3)]
        _, saved = saving(lambda: [torch_npu.npu_fusion_attention(**layer) for layer in layers])
        assert {tensor.data_ptr() for tensor in saved if tensor.dtype == torch.bool} == {mask.data_ptr()}

    def test_nothing_is_saved_without_a_gradient_to_compute(self, torch_npu):
        assert saving(torch_npu.npu_swiglu, torch.ones(2, 4))[1] == []
        for mode in (torch.no_grad, torch.inference_mode):
            with mode():
                assert saving(torch_npu.npu_swiglu, trained(2, 4))[1] == []

    def test_a_tensor_that_is_not_saved_is_not_held(self, torch_npu):
        tokens = trained(5, 16) * 2
        alive = weakref.ref(tokens)
        gc.disable()
        try:
            rows, _ = torch_npu.npu_moe_token_permute(tokens, integers(5, 3))
            del tokens
            assert alive() is None
        finally:
            gc.enable()
        assert rows.grad_fn.name() == "NpuMoeTokenPermuteBackward"

    @pytest.mark.parametrize(("selective", "runs"), [(False, 2), (True, 1)])
    def test_a_checkpoint_recomputes_a_kernel_unless_its_policy_keeps_it(self, torch_npu, selective, runs):
        def layer(x):
            x = x * 2
            return torch_npu.npu_swiglu(torch_npu.npu_fusion_attention(x, x, x, 2, "BNSD")[0])

        kept = [torch.ops.npu.npu_fusion_attention.default]
        options = {"context_fn": lambda: create_selective_checkpoint_contexts(kept)} if selective else {}
        x = trained(1, 2, 4, 8)
        with Operators() as operators:
            out, saved = saving(checkpoint, layer, x, use_reentrant=False, **options)
            backward(out)
        assert all(tensor is x or tensor.numel() == 0 for tensor in saved)
        assert operators.names.count("npu_fusion_attention") == runs
        assert operators.names[-2:] == ["npu_swiglu_backward", "npu_fusion_attention_grad"]

    def test_a_caller_may_bring_its_own_autograd(self, torch_npu):
        class Experts(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x, weight, ends):
                ctx.save_for_backward(x, weight, ends)
                return torch_npu.npu_grouped_matmul(
                    [x], [weight], bias=[], group_list=ends, split_item=3, group_type=0
                )[0]

            @staticmethod
            def backward(ctx, dy):
                x, weight, ends = ctx.saved_tensors
                (dx,) = torch_npu.npu_grouped_matmul([dy], [weight.mT], group_list=ends, split_item=3, group_type=0)
                (dw,) = torch.ops.npu.npu_grouped_matmul([x.T], [dy], group_list=ends, split_item=2, group_type=2)
                assert torch_npu.npu_grouped_matmul_add_(dw, x, dy, ends) is dw
                return dx, dw, None

        arguments = {"x": trained(9, 16), "weight": trained(3, 16, 8), "ends": integers(3, dtype=torch.int64)}
        backward(Experts.apply(*arguments.values()))
        assert_gradients_fit(arguments)

    @pytest.mark.parametrize(
        ("kernel", "arguments", "error", "complaint"),
        [
            ("npu_rms_norm", {"self": trained(2, 4), "gamma": trained(2)}, ValueError, "covers the last axes"),
            ("npu_rms_norm", {"self": trained(4), "gamma": trained(4), "eps": 0.1}, RuntimeError, "argument 'eps'"),
            ("npu_swiglu", {"self": trained(2, 5)}, ValueError, "even size"),
            ("npu_rotary_mul", {"self": trained(8), "r1": trained(4), "r2": trained(4)}, ValueError, "as wide"),
            ("npu_fusion_attention", attention("BNSD", input_layout="NSD"), ValueError, "input_layout"),
            ("npu_fusion_attention", attention("BNSD", input_layout="BSND"), ValueError, "head_num"),
            ("npu_fusion_attention", attention("BNSD", input_layout="BSH"), ValueError, "BSH tensors"),
            ("npu_fusion_attention", attention("TND"), ValueError, "actual_seq_qlen"),
            ("npu_moe_token_permute", permute(padded_mode=True), ValueError, "padded_mode"),
            ("npu_moe_token_permute", permute(indices=integers(4, 3)), ValueError, r"\[5, 16\] and \[4, 3\]"),
            ("npu_moe_token_unpermute", unpermute(probs=trained(5, 2)), ValueError, "probs"),
            ("npu_grouped_matmul", matmul([(9, 4)], [(3, 4, 8)]), ValueError, "group_type"),
            ("npu_grouped_matmul", matmul([(9, 4)], [(3, 8, 4)], group_type=0), ValueError, "ends in"),
            ("npu_grouped_matmul", matmul([(9, 4)], [(3, 4, 8)], group_type=0), NotImplementedError, "depend on"),
            (
                "npu_grouped_matmul",
                matmul([(9, 4)], [(3, 4, 8)], group_type=0, scale=[fp32(3, 8)]),
                NotImplementedError,
                "quantization",
            ),
        ],
    )
    def test_a_call_without_defined_results_is_refused(self, torch_npu, kernel, arguments, error, complaint):
        with pytest.raises(error, match=complaint):
            getattr(torch_npu, kernel)(**arguments)

    def test_a_backward_that_the_kernel_cannot_run_fails(self, torch_npu):
        for results, complaint in (
            (torch_npu.npu_mhc_pre(**mhc_pre(5)), "out_flag=1"),
            (torch_npu.npu_mhc_sinkhorn(fp32(5, 4, 4)), "out_flag=1"),
            (torch_npu.npu_rotary_mul(**CALLS["npu_rotary_mul"](), rotate=torch.eye(16)), "rotate"),
        ):
            with pytest.raises(RuntimeError, match=complaint):
                backward(results)


@pytest.mark.parametrize("cann", RELEASES)
def test_what_routing_saves_follows_the_release(cann):
    with npu_contracts(cann) as torch_npu:
        for kernel, arguments, saved in (
            (torch_npu.npu_moe_token_permute, permute(), "result1" if cann >= "9.1" else "indices result1 tokens"),
            (torch_npu.npu_moe_token_unpermute, unpermute(), "permuted_tokens " * (cann < "9.2") + "sorted_indices"),
            (torch_npu.npu_moe_token_unpermute, unpermute(probs=fp32(5, 3)), "permuted_tokens probs sorted_indices"),
        ):
            results, names = saved_names(kernel, arguments)
            assert names == saved.split()
            backward(results)
            assert_gradients_fit(arguments)
        assert hasattr(torch.ops.npu, "npu_moe_token_permute_grad_v2") == (cann >= "9.1")


def test_hyper_connections_come_with_9_0_and_train_from_9_1():
    with npu_contracts("8.5.0") as torch_npu, pytest.raises(AttributeError, match=r"CANN 8\.5 has no npu_mhc_post"):
        torch_npu.npu_mhc_post(**mhc_post(5))
    with npu_contracts("9.0.0") as torch_npu, pytest.raises(RuntimeError, match=r"no derivative .* CANN 9\.0"):
        backward(torch_npu.npu_mhc_post(**mhc_post(5)))


def test_a_backward_may_come_after_the_block():
    arguments = CALLS["npu_rms_norm"]()
    with npu_contracts() as torch_npu:
        results = torch_npu.npu_rms_norm(**arguments)
    backward(results)
    assert_gradients_fit(arguments)


@pytest.mark.usefixtures("torch_npu")
class TestOtherLibraries:
    def test_attention_residuals_save_two_tensors_that_they_do_not_return(self):
        from cann_ops_transformer import block_attention_residuals

        inputs = [trained(5, 16), trained(5, 3, 16), trained(1, 16), trained(16)]
        out, saved = saving(block_attention_residuals, *inputs, norm_eps=1e-5)
        assert layouts(out) == [([5, 16], HALF)]
        assert layouts(saved) == [*layouts(inputs), ([5, 4], F32), ([5, 4], F32)]
        backward(out)
        assert_gradients_fit(dict(enumerate(inputs)))
        with pytest.raises(ValueError, match=r"proj_weight \[1,H\]"):
            backward(block_attention_residuals(*inputs[:2], trained(16), inputs[3]))

    @pytest.mark.parametrize(
        ("kernel", "arguments", "saved"),
        [
            (
                "npu_aggregate_hidden",
                {"input": trained(5, 2, 8), "weight": trained(3, 8), "mask": torch.ones(2, 5, dtype=torch.bool)},
                "input mask weight",
            ),
            (
                "npu_manifold_constrained_hyper_connection_pre",
                mhc_pre(5, gamma=fp32(4, 16), out_flag=1),
                "alpha gamma phi result1 result3 result4 result5 x",
            ),
            ("npu_sinkhorn", {"x": fp32(5, 4, 4), "out_flag": 1}, "result1 result2"),
            ("npu_ai_infra_manifold_constrained_hyper_connection_post", mhc_post(5), "h_out h_post h_res x"),
            (
                "npu_sparse_flash_attention_enhance",
                {"query": trained(5, 2, 8), "key": trained(7, 1, 8), "value": trained(7, 1, 8)}
                | {"sparse_indices": integers(5, 1, 3), "scale_value": 1.0, "return_softmax_lse": True},
                "key query result0 result1 result2 sparse_indices value",
            ),
        ],
    )
    def test_omni_saves_what_its_backward_takes(self, kernel, arguments, saved):
        import omni_training_custom_ops  # noqa: F401

        results, names = saved_names(getattr(torch.ops.custom, kernel), arguments)
        assert names == saved.split()
        backward(results)
        assert_gradients_fit(arguments)

"""What the loss promises beyond the conformance suite."""

from unittest import mock

import pytest
import torch
from ops_support import (
    DEVICE,
    INTERPRETING,
    SUITES,
    assert_close,
    assert_matches_reference,
    draw_for,
    matmul_flops,
    on_backend,
    record_calls,
    saved_beyond_inputs,
)
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_leaves

import hp_eager
import hp_ops
from hp_ops._conformance.cases import Draw
from hp_ops._conformance.compare import evaluate, with_leaves
from hp_ops._core.chips import CHIPS
from hp_ops._core.kernel_op import ExpandKernelOps
from hp_ops._core.simulation import Simulation, simulate
from hp_ops._ops.linear_log_probs import chunks, scores, torch_backend, triton_backend

OWN = ["torch", "triton"]


class LargestTensor(ExpandKernelOps):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = super().__torch_dispatch__(func, types, args, kwargs)
        self.elements = max(
            [self.elements, *(leaf.numel() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor))]
        )
        return result


@pytest.mark.parametrize("return_accuracy", [False, True])
def test_the_loss_never_holds_the_whole_logits(return_accuracy):
    tokens, classes, draw = 2048, 8192, draw_for()
    arguments = {"hidden": draw(tokens, 4), "weight": draw(classes, 4), "labels": draw.integers(0, classes, tokens)}
    with simulate(Simulation(CHIPS["cpu"])), LargestTensor() as largest:
        evaluate(hp_ops.linear_cross_entropy, {**arguments, "return_accuracy": return_accuracy})
    assert largest.elements == 64 * classes


@pytest.mark.parametrize("backend", OWN)
@pytest.mark.parametrize("nan_classes", [[], [1500, 2070]])
def test_accuracy_follows_argmax_across_tiles(backend, nan_classes):
    """Small integers give exact logits with many ties, within a tile and between tiles."""
    draw = draw_for()
    hidden, weight = draw.integers(-2, 3, 24, 6).float().requires_grad_(), draw.integers(-2, 3, 2100, 6).float()
    weight[nan_classes] = torch.nan
    labels = (hidden @ weight.T).argmax(-1)
    assert labels.max() >= 1024
    labels[:4], labels[4:9] = -100, (labels[4:9] + 1) % 2100
    loss, accuracy = hp_ops.linear_cross_entropy(hidden, weight, labels, return_accuracy=True, backend=backend)
    assert (accuracy.item(), accuracy.dtype, accuracy.requires_grad) == (15 / 20, torch.float32, False)
    plain = hp_ops.linear_cross_entropy(hidden, weight, labels, backend=backend)
    torch.testing.assert_close(loss, plain, rtol=0, atol=0, equal_nan=True)


def test_accuracy_without_gradients_compiled_and_on_fake_tensors():
    arguments = SUITES["linear_cross_entropy"].cases["with accuracy"](draw_for())
    expected = hp_eager.linear_cross_entropy(**arguments)
    with torch.no_grad():
        torch.testing.assert_close(hp_ops.linear_cross_entropy(**arguments), expected)
    compiled = torch.compile(hp_ops.linear_cross_entropy, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_close(evaluate(compiled, arguments), evaluate(hp_eager.linear_cross_entropy, arguments), 1e-5)
    with FakeTensorMode(), simulate(Simulation(CHIPS["910b3"], dry_run=True)), ExpandKernelOps():
        hidden, weight, labels = torch.empty(5, 8), torch.empty(9, 8), torch.empty(5, dtype=torch.int32)
        _, accuracy = hp_ops.linear_cross_entropy(hidden, weight, labels, return_accuracy=True, backend="torch")
    assert (accuracy.shape, accuracy.dtype) == ((), torch.float32)


@pytest.mark.parametrize("backend", OWN)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("case", ["typical", "many classes", "confident", "all ignored"])
def test_the_loss_with_an_accelerators_half_precision_products(backend, dtype, case):
    suite = SUITES["linear_cross_entropy"]
    with simulate(Simulation(CHIPS["910b3"])):
        assert_matches_reference(suite, backend, suite.cases[case](draw_for(dtype)), dtype)


def test_the_loss_does_not_underflow_fp16_products():
    draw = draw_for(torch.float16)
    arguments = {"hidden": draw(256, 8), "weight": draw(49152, 8, shift=1.0), "labels": draw.integers(0, 49152, 256)}
    with simulate(Simulation(CHIPS["910b3"])):
        assert_matches_reference(SUITES["linear_cross_entropy"], "torch", arguments, torch.float16)


def outlier_batch(dtype, tokens=512):
    """One huge feature, and one label on most tokens, as unmasked padding gives: the weight's gradient adds up."""
    draw = draw_for(dtype)
    hidden, weight, labels = draw(tokens, 16), draw(32, 16, scale=0.02), draw.integers(0, 32, tokens)
    hidden[:, 0], weight[:, 0], labels[tokens // 4 :] = -4000, 0, 0
    return {"hidden": hidden, "weight": weight, "labels": labels}


@pytest.mark.parametrize("backend", OWN)
@pytest.mark.parametrize("scale", [8, 2**-4])
def test_the_loss_overflows_fp16_only_where_its_gradient_does(backend, scale):
    suite, arguments = SUITES["linear_cross_entropy"], outlier_batch(torch.float16)
    with simulate(Simulation(CHIPS["910b3"])):
        assert_matches_reference(
            suite, backend, arguments, torch.float16, gradient=lambda loss: torch.full_like(loss, scale)
        )


def test_a_grad_scaler_settles_where_it_does_for_a_linear_layer():
    def plain(hidden, weight, labels):
        return torch.nn.functional.cross_entropy((hidden @ weight.T).float(), labels)

    def train(loss_of):
        arguments = outlier_batch(torch.float32)
        weight = arguments["weight"].requires_grad_()
        optimizer, scaler = torch.optim.SGD([weight], lr=1e-9), torch.amp.GradScaler(DEVICE, init_scale=2.0**8)
        for _ in range(6):
            optimizer.zero_grad()
            with simulate(Simulation(CHIPS["910b3"])):
                with torch.autocast(DEVICE, torch.float16):
                    loss = loss_of(**arguments)
                scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        return scaler.get_scale(), {"d weight": weight.grad.cpu()}

    (scale, gradient), (plain_scale, plain_gradient) = train(hp_ops.linear_cross_entropy), train(plain)
    assert scale == plain_scale == 16
    assert_close(gradient, plain_gradient, 1e-2)


@pytest.mark.parametrize("backend", OWN if INTERPRETING else ["torch"])
@pytest.mark.parametrize("label", [30, -1])
def test_a_label_that_is_no_class_is_refused(backend, label):
    with pytest.raises(IndexError, match=f"labels holds {label}"):
        hp_ops.linear_cross_entropy(torch.ones(2, 4), torch.ones(30, 4), torch.tensor([3, label]), backend=backend)


def batch(tokens, width=16, classes=50, dtype=torch.float32):
    draw = draw_for(dtype)
    weight = draw(classes, width, scale=width**-0.5)
    return {"hidden": draw(tokens, width), "weight": weight, "labels": draw.integers(0, classes, tokens)}


def products(function, arguments, **options):
    """How many times the logits' FLOPs a forward and backward multiply."""
    calls = record_calls(lambda: evaluate(function, arguments, **options))
    return matmul_flops(calls) / (2 * arguments["hidden"].numel() * len(arguments["weight"]))


@pytest.mark.parametrize("chip", ["cpu", "910b3"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("tokens", [8, 300])
def test_the_loss_makes_the_products_of_a_linear_layer_for_the_tokens_that_count(chip, dtype, tokens):
    loss, arguments = on_backend(SUITES["linear_cross_entropy"], "torch"), batch(tokens, dtype=dtype)
    with simulate(Simulation(CHIPS[chip])):
        assert products(loss, arguments) == 3
        assert products(loss, arguments, frozen=["weight"]) == products(loss, arguments, frozen=["hidden"]) == 2
        assert products(loss, {**arguments, "reduction": "none"}, frozen=["weight"]) == 2
        assert products(torch.no_grad()(loss), arguments) == 1
        arguments["labels"][::2] = -100
        assert products(loss, arguments) == 1.5


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_compiled_loss_under_autocast_makes_three_products(dtype):
    def loss(**arguments):
        with torch.autocast(DEVICE, dtype, enabled=dtype != torch.float32):
            return hp_ops.linear_cross_entropy(**arguments) / 4

    torch._dynamo.reset()
    compiled, arguments = torch.compile(loss, fullgraph=True, backend="aot_eager"), batch(40)
    torch.testing.assert_close(evaluate(compiled, arguments), evaluate(loss, arguments))
    with mock.patch.object(chunks, "_project", wraps=chunks._project) as project:
        evaluate(compiled, arguments)
    assert project.call_count == 1
    assert products(loss, arguments) == 3


def test_the_weights_gradient_exists_once_and_a_retained_graph_keeps_its_own():
    def run(retain):
        leaves = with_leaves(batch(40))
        loss = hp_ops.linear_cross_entropy(**leaves, reduction="sum")
        saved = [tensor for tensor in loss.grad_fn.saved_tensors[2:] if tensor is not None]
        (made,) = [tensor.data_ptr() for tensor in saved if tensor.shape == leaves["weight"].shape]
        del saved
        for scale in (3, 5) if retain else (8,):
            loss.backward(torch.full_like(loss, scale), retain_graph=retain)
        return leaves["weight"].grad, made

    (once, buffer), (twice, _) = run(retain=False), run(retain=True)
    assert once.data_ptr() == buffer
    torch.testing.assert_close(twice, once)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("backend", [torch_backend, triton_backend], ids=OWN)
@pytest.mark.parametrize("axes", ["rows", "columns", "both"])
def test_scaling_a_gradient_rounds_once(backend, dtype, axes):
    x, draw = draw_for(dtype)(70, 1100), draw_for()
    # Powers of two on one axis make the order of the two products immaterial.
    rows = None if axes == "columns" else draw(70)
    columns = None if axes == "rows" else draw(1100) if axes == "columns" else 2.0 ** draw.integers(-3, 3, 1100)
    expected = x.float() * (1 if rows is None else rows[:, None]) * (1 if columns is None else columns)
    with simulate(Simulation(CHIPS["910b3"])):
        backend.scale(x, rows, columns)
    assert x.equal(expected.to(dtype))


def test_few_tokens_hold_no_more_than_an_unfused_loss_until_backward():
    arguments = batch(8, 64, 1000, torch.bfloat16)
    with simulate(Simulation(CHIPS["910b3"])):
        assert saved_beyond_inputs(on_backend(SUITES["linear_cross_entropy"], "torch"), arguments) < 8 * 1000 * 4


def test_many_tokens_do_not_wear_down_a_bf16_gradient():
    suite, arguments = SUITES["linear_cross_entropy"], batch(50_000, 4, 6, torch.bfloat16)
    arguments["hidden"] += 1
    assert_matches_reference(suite, "torch", arguments, torch.bfloat16)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("tokens", [8, 300])
@pytest.mark.parametrize(
    ("hidden_size", "weight_size", "scale"), [(2**-12, 1, 2**16), (1, 2**-12, 2**14), (2**-12, 2**12, 2**2)]
)
def test_a_loss_scale_brings_extreme_fp16_gradients_into_range(reduction, tokens, hidden_size, weight_size, scale):
    arguments = {**batch(tokens, dtype=torch.float16), "reduction": reduction}
    arguments["hidden"] *= hidden_size
    arguments["weight"] *= weight_size
    if reduction == "none":
        scale /= 8
    with simulate(Simulation(CHIPS["910b3"])):
        assert_matches_reference(
            SUITES["linear_cross_entropy"], "torch", arguments, torch.float16,
            gradient=lambda loss: torch.full_like(loss, scale),
        )  # fmt: skip


@pytest.mark.parametrize("backend", OWN)
def test_an_ignored_token_is_never_read(backend):
    loss, arguments = on_backend(SUITES["linear_cross_entropy"], backend), batch(20, dtype=torch.float16)
    arguments["labels"][3] = -100
    clean = evaluate(loss, arguments)
    arguments["hidden"][3] = torch.nan
    torch.testing.assert_close(evaluate(loss, arguments), clean)


@pytest.mark.parametrize(("chip", "chunk_count"), [("910b3", 4), ("cuda", 8)])
def test_a_large_models_loss_takes_few_launches_in_half_precision(chip, chunk_count):
    launches = []
    # No dry run, which would shorten the loops: fake tensors, with the one value that is read supplied.
    with (
        FakeTensorMode(allow_non_fake_inputs=True),
        simulate(Simulation(CHIPS[chip], on_launch=launches.append)),
        mock.patch.object(scores, "host_integers", lambda tensor, assumed: assumed),
    ):
        draw = Draw(torch.bfloat16, values=False)
        arguments = {"hidden": draw(8192, 4096), "weight": draw(151_936, 4096), "labels": draw.integers(0, 9, 8192)}
        loss = on_backend(SUITES["linear_cross_entropy"], "triton")
        calls = record_calls(lambda: evaluate(loss, arguments, gradient=torch.ones_like))
    assert len(launches) == chunk_count
    assert len(calls) + len(launches) <= 120
    # An A2 would widen the whole gradient to fp32 for each `addmm_`.
    assert any(name == "addmm_" for name, _ in calls) == (chip == "cuda")
    assert matmul_flops(calls) == matmul_flops(calls, torch.bfloat16) == 6 * 8192 * 4096 * 151_936

"""The references of the dense operators, against torch's own functions and against complex arithmetic."""

import pytest
import torch
from torch.distributions import Categorical, kl_divergence
from torch.nn import functional

import hp_eager


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def test_rms_norm():
    x, weight, gate = randn(3, 4, 10), randn(10), randn(3, 4, 10)
    torch.testing.assert_close(hp_eager.rms_norm(x, weight, 0.1), functional.rms_norm(x, [10], weight, 0.1))
    torch.testing.assert_close(hp_eager.rms_norm(x, weight, offset=1), functional.rms_norm(x, [10], weight + 1, 1e-6))
    torch.testing.assert_close(hp_eager.rms_norm(x, None, offset=1), functional.rms_norm(x, [10], None, 1e-6))
    gated = functional.rms_norm(x, [10], weight, 0.1) * gate * gate.sigmoid()
    torch.testing.assert_close(hp_eager.gated_rms_norm(x, gate, weight, 0.1), gated)
    gated = functional.rms_norm(x, [10], weight, 0.1) * gate.sigmoid()
    torch.testing.assert_close(hp_eager.gated_rms_norm(x, gate, weight, 0.1, activation="sigmoid"), gated)


def test_half_precision_is_rounded_once():
    x, weight = randn(64, 64).bfloat16(), randn(64).bfloat16()
    assert torch.equal(hp_eager.rms_norm(x, weight), hp_eager.rms_norm(x.float(), weight.float()).bfloat16())
    assert torch.equal(hp_eager.silu_mul(x, x.T), hp_eager.silu_mul(x.float(), x.T.float()).bfloat16())


def test_swiglu_takes_the_gate_first():
    gate, up = randn(3, 5), randn(3, 5)
    expected = functional.glu(torch.cat((gate * up, gate), 0), 0)
    torch.testing.assert_close(hp_eager.swiglu(torch.cat((gate, up), 0), 0), expected)
    torch.testing.assert_close(hp_eager.silu_mul(gate, up), expected)


def test_the_limit_leaves_negative_gates_alone():
    gate, up = torch.tensor([9.0, -9.0, 1.0]), torch.tensor([1.0, 9.0, -9.0])
    expected = functional.silu(torch.tensor([2.0, -9.0, 1.0])) * torch.tensor([1.0, 2.0, -2.0])
    torch.testing.assert_close(hp_eager.silu_mul(gate, up, limit=2.0), expected)


@pytest.mark.parametrize("mode", ["half", "interleave"])
def test_rotary_mul_multiplies_pairs_by_unit_complex_numbers(mode):
    x, angles = randn(2, 5, 11), randn(5, 4)
    real, imaginary = (slice(0, 4), slice(4, 8)) if mode == "half" else (slice(0, 8, 2), slice(1, 8, 2))
    table = angles.repeat(1, 2) if mode == "half" else angles.repeat_interleave(2, 1)
    product = torch.complex(x[..., real], x[..., imaginary]) * torch.polar(torch.ones_like(angles), angles)
    expected = x.clone()
    expected[..., real], expected[..., imaginary] = product.real, product.imag
    torch.testing.assert_close(hp_eager.rotary_mul(x, table.cos(), table.sin(), mode), expected)


def test_linear_cross_entropy():
    hidden, weight, labels = randn(2, 3, 8), randn(11, 8), torch.tensor([[0, 7, 10], [7, 2, 3]])
    each = -(hidden @ weight.T).log_softmax(-1).gather(-1, labels[..., None])[..., 0] * (labels != 7)
    for reduction, expected in {"none": each, "sum": each.sum(), "mean": each.sum() / 4}.items():
        loss = hp_eager.linear_cross_entropy(hidden, weight, labels, ignore_index=7, reduction=reduction)
        torch.testing.assert_close(loss, expected)


def test_linear_log_probs():
    hidden, weight, bias, labels = randn(2, 3, 8), randn(11, 8), randn(11), torch.tensor([[0, 7, 10], [7, 2, 3]])
    logits = 9 * torch.tanh(2 * functional.linear(hidden, weight, bias) / 9) / 0.7
    labels[0, 0] = logits[0, 0].argmax()
    policy = Categorical(logits=logits)
    expected = {
        "log_sum_sq_probs": policy.probs.square().sum(-1).log(),
        "mean_logits": logits.mean(-1),
        "argmax": policy.mode,
        "is_top1": policy.mode == labels,
    }
    results = hp_eager.linear_log_probs(
        hidden, weight, labels, bias=bias, temperature=0.7, logit_scale=2, softcap=9, ignore_index=7,
        return_entropy=True, metrics=tuple(expected),
    )  # fmt: skip
    counted = [each * (labels != 7) for each in (policy.log_prob(labels), policy.entropy(), *expected.values())]
    torch.testing.assert_close(list(results), counted)


@pytest.mark.parametrize("beta", [0, 0.3, 1])
def test_linear_divergence(beta):
    hidden, weight, teacher_hidden, teacher_weight = randn(3, 8), randn(11, 8), randn(3, 4), randn(11, 4)
    q, p = Categorical(logits=hidden @ weight.T / 2), Categorical(logits=teacher_hidden @ teacher_weight.T / 4)
    m = Categorical(probs=beta * p.probs + (1 - beta) * q.probs)
    mixed = beta * kl_divergence(p, m) + (1 - beta) * kl_divergence(q, m)
    expected, mask = {0: kl_divergence(p, q), 1: kl_divergence(q, p)}.get(beta, mixed), torch.tensor([1, 0, 1]).bool()
    results = hp_eager.linear_divergence(
        hidden, weight, teacher_hidden, teacher_weight, beta=beta, temperature=2, teacher_logit_scale=0.5, mask=mask,
        return_entropy=True,
    )  # fmt: skip
    torch.testing.assert_close(results, (expected * mask, q.entropy() * mask))


@pytest.mark.parametrize(("labels", "expected"), [([1, 0, 2, 3], 2 / 3), ([1, 1, 2, 0], 1 / 4), ([3] * 4, 0)])
def test_accuracy_takes_the_first_of_equal_logits_and_skips_ignored_labels(labels, expected):
    logits = torch.tensor([[0, 1, 0, 0], [2, 2, 0, 0], [1, 0, 0, 0], [0, 0, 0, 1]]).double().requires_grad_()
    _, accuracy = hp_eager.linear_cross_entropy(
        logits, torch.eye(4).double(), torch.tensor(labels), ignore_index=3, return_accuracy=True
    )
    torch.testing.assert_close(accuracy, torch.tensor(expected, dtype=torch.float32))
    assert not accuracy.requires_grad


def test_norms_in_groups():
    x, weight, gate = randn(3, 12), randn(12), randn(3, 12)

    def by_groups(rows):
        return torch.cat([functional.rms_norm(group, [4], None, 1e-6) for group in rows.split(4, -1)], -1) * weight

    torch.testing.assert_close(hp_eager.rms_norm(x, weight, group_size=4), by_groups(x))
    after, before = (
        hp_eager.gated_rms_norm(x, gate, weight, group_size=4, norm_before_gate=on) for on in (True, False)
    )
    torch.testing.assert_close(after, by_groups(x) * functional.silu(gate))
    torch.testing.assert_close(before, by_groups(x * functional.silu(gate)))


def test_gated_mean():
    x, gate = randn(5, 3, 4), randn(5, 3, 4)
    expected = sum(functional.glu(torch.cat([x[:, stream], gate[:, stream]], -1)) for stream in range(3)) / 3
    torch.testing.assert_close(hp_eager.gated_mean(x, gate), expected)
    assert hp_eager.gated_mean(x.float(), gate.bfloat16()).dtype == torch.float32

"""The log-probabilities and the divergence against the two functions in which TRL computes them."""

import pytest
import torch
from trl.kernels.chunked_divergence import ChunkedDivergenceFunction
from trl.kernels.chunked_logprob import ChunkedLogProbFunction

import hp_ops
from hp_ops._conformance.cases import Draw
from hp_ops._conformance.compare import errors, evaluate
from hp_ops._ops.linear_log_probs.cases import labelled_case

METRICS = ("log_sum_sq_probs", "mean_logits", "is_top1")
TEACHER = ("teacher_hidden", "teacher_weight", "teacher_bias")


def assert_agree(ours, theirs):
    assert "d bias" in theirs
    assert {name: error for name, error in errors(ours, theirs).items() if error > 1e-5} == {}


@pytest.mark.parametrize("softcap", [None, 3.0])
def test_log_probs_and_every_metric(softcap):
    options = {"temperature": 0.7, "logit_scale": 1.5, "softcap": softcap}
    arguments = labelled_case((100,), 16, 300, biased=True, **options)(Draw(torch.float32))
    likeliest = torch.addmm(arguments["bias"], arguments["hidden"], arguments["weight"].T).argmax(1)
    arguments["labels"] = likeliest.where(arguments["labels"] < 0, arguments["labels"])

    def trl(hidden, weight, labels, bias, temperature, logit_scale, softcap):
        operands = (hidden, weight, bias, labels, temperature, 128, softcap, logit_scale)
        return ChunkedLogProbFunction.apply(*operands, ("entropy", *METRICS))

    ours = evaluate(hp_ops.linear_log_probs, {**arguments, "return_entropy": True, "metrics": METRICS})
    assert_agree(ours, evaluate(trl, arguments))


@pytest.mark.parametrize("beta", [0.0, 0.3, 1.0])
def test_divergence_with_a_bias_a_scale_and_a_cap_on_each_side(beta):
    draw = Draw(torch.float32)
    tensors = {"hidden": draw(100, 16), "weight": draw(300, 16, scale=0.3), "bias": draw(300)}
    tensors |= dict(zip(TEACHER, (draw(100, 24), draw(300, 24, scale=0.3), draw(300)), strict=True))
    options = {"beta": beta, "temperature": 2.0, "logit_scale": 1.5, "softcap": 3.0}
    options |= {"teacher_logit_scale": 0.5, "teacher_softcap": 4.0}

    def trl(**leaves):
        return ChunkedDivergenceFunction.apply(*leaves.values(), *options.values())

    ours = evaluate(hp_ops.linear_divergence, {**tensors, **options, "return_entropy": True}, frozen=TEACHER)
    assert_agree(ours, evaluate(trl, tensors, frozen=TEACHER))

"""A fused step's products with weights are at most stock's, and the operators' options match Transformers' modules."""

import peft
import pytest
import torch
import transformers
from modules_support import batch, fused_copy, tiny_model
from ops_support import matmul_flops, record_calls
from transformers.models.gemma2.modeling_gemma2 import Gemma2MLP
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.models.phi3.modeling_phi3 import Phi3MLP

import hp_ops
from hp_ops.layers import glu_linear

BACKENDS = ["eager", "torch", "triton"]


def step_flops(model, set_up):
    if "checkpointed" in set_up:
        model.activation_checkpointing_enable()
    if "LoRA" in set_up:
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))
    inputs = batch(length=64)
    calls = record_calls(lambda: model(**inputs).loss.backward())
    # These are the products with weights. The batched ones are attention's and the delta rule's own.
    return matmul_flops([(name, arguments) for name, arguments in calls if "bmm" not in name])


@pytest.mark.parametrize("set_up", ["plain", "checkpointed", "LoRA", "checkpointed LoRA"])
@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe", "qwen3_next"])
def test_a_fused_step_multiplies_by_weights_no_more_than_stock(family, set_up):
    stock = tiny_model(family)
    fused = fused_copy(stock)
    if family != "qwen3":
        stock.set_experts_implementation("eager")
    fused_flops, stock_flops = step_flops(fused, set_up), step_flops(stock, set_up)
    assert 0 < fused_flops <= stock_flops


def assert_same(ours, theirs, inputs):
    gradient = torch.randn_like(theirs)
    actual, expected = ([out, *torch.autograd.grad(out, inputs, gradient)] for out in (ours, theirs))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("backend", BACKENDS)
def test_gpt_oss_experts(backend):
    config = transformers.GptOssConfig(hidden_size=16, intermediate_size=24, num_local_experts=4)
    config._experts_implementation = "eager"
    experts = GptOssExperts(config)
    for parameter in experts.parameters():
        torch.nn.init.normal_(parameter)
    tokens, (probs, indices) = torch.randn(10, 16).mul(1.5).requires_grad_(), torch.rand(10, 4).topk(2)
    assert (tokens @ experts.gate_up_proj > experts.limit).any()
    ours = hp_ops.moe_experts(
        tokens, indices, probs.requires_grad_(), experts.gate_up_proj.mT, experts.down_proj.mT,
        gate_up_bias=experts.gate_up_proj_bias, down_bias=experts.down_proj_bias, limit=experts.limit,
        alpha=experts.alpha, up_offset=1.0, interleaved=True, backend=backend,
    )  # fmt: skip
    assert_same(ours, experts(tokens, indices, probs), [tokens, probs, *experts.parameters()])


@pytest.mark.parametrize("backend", BACKENDS)
def test_gemmas_and_phis_mlps(backend):
    sizes = {"hidden_size": 32, "intermediate_size": 24}
    gemma, phi = (
        Gemma2MLP(transformers.Gemma2Config(**sizes)),
        Phi3MLP(transformers.Phi3Config(**sizes, hidden_act="gelu")),
    )
    x = torch.randn(2, 5, 32).mul(3).requires_grad_()
    ours = glu_linear(
        gemma.gate_proj(x), gemma.up_proj(x), gemma.down_proj.weight, activation="gelu_tanh", backend=backend
    )
    assert_same(ours, gemma(x), [x, *gemma.parameters()])
    ours = glu_linear(phi.gate_up_proj(x), None, phi.down_proj.weight, activation="gelu", backend=backend)
    assert_same(ours, phi(x), [x, *phi.parameters()])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("family", "settings", "options"),
    [
        ("gemma2", {"final_logit_softcapping": 0.5}, {"softcap": 0.5}),
        ("cohere", {"logit_scale": 3.0}, {"logit_scale": 3.0}),
        ("phi", {}, {}),
    ],
)
def test_capped_scaled_and_biased_heads(backend, family, settings, options):
    sizes = {
        "vocab_size": 50,
        "hidden_size": 16,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    config = transformers.AutoConfig.for_model(
        family, **sizes, num_key_value_heads=2, initializer_range=0.2, **settings
    )
    model, tokens = transformers.AutoModelForCausalLM.from_config(config), torch.randint(50, (2, 9))
    head, hidden = model.lm_head, model.model(tokens).last_hidden_state
    if head.bias is not None:
        torch.nn.init.normal_(head.bias)
    ours = hp_ops.linear_cross_entropy(
        hidden[:, :-1], head.weight, tokens[:, 1:], bias=head.bias, **options, backend=backend
    )
    assert_same(ours, model(tokens, labels=tokens).loss, list(model.parameters()))

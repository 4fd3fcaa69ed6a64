"""Every known family, fused, against Transformers' own modules."""

import copy
from collections import Counter

import pytest
import torch
import transformers
from modules_support import (
    FAMILIES,
    assert_same_results,
    assert_same_text,
    assert_same_training,
    batch,
    fused_copy,
    kernel_calls,
    kernels_beside_attention,
    saved_bytes,
    tiny_config,
    tiny_model,
    training_step,
)
from torch._subclasses.fake_tensor import FakeTensorMode

import hp_modules

# The modules that no factory of these four is meant for.
_NOT_THEIRS = ("RMSNormGated", "DeepseekV4Attention", "Inkling2ForCausalLM", "Inkling2Sliding", "Inkling2Full")
_FACTORY_FOR = {"RMSNorm": "RMSNorm", "MLP": "SwiGLUMLP", "Attention": "GQAAttention", "ForCausalLM": "CausalLMLoss"}


@pytest.mark.parametrize("family", FAMILIES)
def test_fused_model_trains_and_generates_as_stock(family):
    stock = tiny_model(family)
    fused = copy.deepcopy(stock)
    report = hp_modules.fuse(fused, quiet=True)
    for name, module in fused.named_modules():
        kind = type(module).__name__
        for suffix, factory in _FACTORY_FOR.items():
            if kind.endswith(suffix) and not any(other in kind for other in _NOT_THEIRS):
                assert report.replaced[name] == factory
    assert_same_training(stock, fused)
    assert_same_text(stock, fused)
    assert saved_bytes(fused) < saved_bytes(stock)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"mlp_bias": True, "attention_bias": True, "tie_word_embeddings": True}),
        ("llama", {"hidden_act": "swish", "num_key_value_heads": 1, "rms_norm_eps": 0.1}),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 100.0}}),
        ("deepseek_v3", {"rope_interleave": False, "q_lora_rank": None}),
    ],
)
def test_variants_of_a_family(family, settings):
    stock = tiny_model(family, **settings)
    assert_same_training(stock, fused_copy(stock))


def test_vision_language_model_gets_the_fused_loss():
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    config = transformers.Qwen3_5Config(text_config=tiny_config("qwen3_5").to_dict(), vision_config=vision)
    stock = transformers.Qwen3_5ForConditionalGeneration(config).train()
    fused = fused_copy(stock)
    assert fused(**batch()).logits is None
    assert_same_training(stock, fused)


def test_each_operator_runs_as_often_as_the_model_has_use_for_it():
    calls = Counter(kernels_beside_attention(fused_copy(tiny_model("qwen3"))))
    assert calls == {
        "rms_norm_forward": 9,
        "rotary_mul_qk_forward": 2,
        "silu_mul_forward": 2,
        "linear_cross_entropy_forward": 1,
    }


@pytest.mark.parametrize("backend", ["eager", "torch", "triton"])
def test_a_named_backend_runs_every_operator_that_has_it(backend):
    if backend == "triton":
        pytest.importorskip("triton")
    stock = tiny_model("mistral", num_hidden_layers=1)
    fused, inputs = fused_copy(stock, backend), batch(rows=1, length=9)
    assert_same_training(stock, fused, inputs)
    calls = dict(kernel_calls(fused, **inputs))
    if backend == "eager":
        assert not calls
    else:
        assert calls.pop("attention_forward") == "torch"
        assert len(calls) == 4
        assert set(calls.values()) == {backend}


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5"])
@pytest.mark.parametrize("precision", ["bfloat16", "autocast", "autocast with fp32 norms"])
def test_half_precision_is_as_accurate_as_stock(family, precision):
    exact, stock = tiny_model(family), tiny_model(family)
    for name, parameter in stock.named_parameters():
        if precision == "bfloat16" or (precision != "autocast" and "norm" not in name):
            parameter.data = parameter.data.bfloat16()
    fused = fused_copy(stock)
    # Summed over tensors and batches: in one batch, stock's own worst error varies by a factor of two.
    errors, dtypes = {stock: 0.0, fused: 0.0}, {}
    for tokens in batch(rows=8)["input_ids"].split(2):
        inputs = {"input_ids": tokens, "labels": tokens, "use_cache": False}
        expected = training_step(exact, inputs)
        for model in (stock, fused):
            model.zero_grad()
            with torch.autocast("cpu", torch.bfloat16, enabled=precision != "bfloat16"):
                output = model(**inputs, output_hidden_states=True)
            output.loss.backward()
            dtypes[model] = [output.loss.dtype, *(state.dtype for state in output.hidden_states)]
            for name, parameter in model.named_parameters():
                errors[model] += float((parameter.grad - expected[name]).norm() / expected[name].norm())
    assert dtypes[fused] == dtypes[stock]
    assert errors[fused] < 1.25 * errors[stock]


@pytest.mark.parametrize("family", ["llama", "qwen3_next", "deepseek_v4"])
@pytest.mark.parametrize(("x_dtype", "weight_dtype"), [(torch.bfloat16, torch.float32), (torch.float32, torch.float16)])
def test_norm_keeps_the_stock_result_dtype(family, x_dtype, weight_dtype):
    stock, x = tiny_model(family).model.norm.to(weight_dtype), torch.randn(3, 32, dtype=x_dtype)
    torch.testing.assert_close(hp_modules.RMSNorm(module=stock)(x), stock(x), rtol=2e-2, atol=1e-3)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("enable_first", [False, True])
def test_gradient_checkpointing(reentrant, enable_first):
    stock = tiny_model("qwen2")
    fused = copy.deepcopy(stock) if enable_first else fused_copy(stock)
    fused.gradient_checkpointing_enable({"use_reentrant": reentrant})
    hp_modules.fuse(fused, quiet=True)
    assert_same_training(stock, fused)
    assert saved_bytes(fused) < saved_bytes(fused_copy(stock)) / 2


@pytest.mark.parametrize("family", FAMILIES)
def test_checkpointed_layers_save_no_more_than_stocks(family):
    stock = tiny_model(family)
    stock.activation_checkpointing_enable()
    assert saved_bytes(fused_copy(stock)) < saved_bytes(stock)


@pytest.mark.parametrize("family", ["qwen3", "mistral"])
def test_compiles_to_one_graph_that_holds_our_operators(family):
    stock = tiny_model(family, num_hidden_layers=1)
    fused, targets = fused_copy(stock), set()

    def backend(graph, inputs):
        for module in graph.modules():
            targets.update(str(node.target) for node in getattr(getattr(module, "graph", None), "nodes", ()))
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    fused.compile(backend=backend, fullgraph=True)
    assert_same_training(stock, fused)
    wanted = ["rms_norm", "rotary_mul_qk", "silu_mul", "linear_cross_entropy"] + ["attention"] * (family == "mistral")
    assert {f"hp.{name}_forward.default" for name in wanted} <= targets


@pytest.mark.parametrize(
    ("family", "recompute"),
    [
        ("deepseek_v4", False),
        ("qwen3_next", False),
        pytest.param("deepseek_v3", False, marks=pytest.mark.exhaustive),
        pytest.param("inkling2", False, marks=pytest.mark.exhaustive),
        pytest.param("mistral", True, marks=pytest.mark.exhaustive),
        pytest.param("deepseek_v4", True, marks=pytest.mark.exhaustive),
    ],
)
def test_compiles_for_dynamic_shapes(family, recompute):
    """Between them these use every factory. Python floats, such as a norm's epsilon, are symbolic here too."""
    stock = tiny_model(family, **({"hc_sinkhorn_iters": 1, "index_n_heads": 24} if family == "deepseek_v4" else {}))
    fused = fused_copy(stock)
    torch.compiler.reset()
    if recompute:
        fused.activation_checkpointing_enable()
    fused.compile(backend="eager", dynamic=True, fullgraph=not recompute)
    assert_same_training(stock, fused, batch(rows=2, length=17))
    with torch.compiler.set_stance("default" if recompute else "fail_on_recompile"):
        assert_same_training(stock, fused, batch(rows=3, length=19))


def test_fused_on_the_meta_device_then_loaded():
    stock = tiny_model("qwen3")
    with torch.device("meta"):
        fused = transformers.AutoModelForCausalLM.from_config(stock.config).train()
        hp_modules.fuse(fused, quiet=True)
    results = training_step(fused, {name: value.to("meta") for name, value in batch().items() if name != "use_cache"})
    assert results["lm_head.weight"].is_meta
    fused.zero_grad()
    fused.load_state_dict(copy.deepcopy(stock.state_dict()), assign=True)
    fused.model.rotary_emb = stock.model.rotary_emb
    assert_same_results(training_step(fused), training_step(stock))


@pytest.mark.parametrize("family", ["qwen3", "mistral"])
def test_fake_tensors_take_the_path_of_real_ones(family):
    real = fused_copy(tiny_model(family))
    expected = kernel_calls(training_step, real), saved_bytes(real)
    with FakeTensorMode():
        fake = transformers.AutoModelForCausalLM.from_config(real.config).train()
        hp_modules.fuse(fake, quiet=True)
        assert (kernel_calls(training_step, fake), saved_bytes(fake)) == expected

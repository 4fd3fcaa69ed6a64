"""The report lists a module as replaced only while our operators do its main work."""

import copy

import pytest
import torch
import transformers
from modules_support import (
    VOCABULARY,
    RecordShapes,
    assert_same_text,
    assert_same_training,
    batch,
    capped_config,
    fused_copy,
    tiny_model,
    training_step,
)

import hp_modules
from hp_ops.backends import record_backends

LAYERS = ["model.layers.0.self_attn", "model.layers.1.self_attn"]
LENGTH = 13  # No other axis has this size.
_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": VOCABULARY}
_SIZES |= {"intermediate_size": 48, "num_key_value_heads": 2, "initializer_range": 0.15, "pad_token_id": 0}


def model_of(model_type, **settings):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip("this release has no such model")
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(model_type, **_SIZES | settings)
        model = transformers.AutoModelForCausalLM.from_config(config)
        for name, weight in model.named_parameters():
            if name.endswith("sinks"):
                weight.normal_()
    return model.train()


def operators_of(model, **inputs):
    with record_backends() as ran:
        training_step(model, batch(length=LENGTH) | inputs)
    return ran.keys()


@pytest.mark.parametrize("model_type", ["doge", "bloom"])
def test_a_decoder_around_stock_attention_is_not_replaced(model_type):
    model = model_of(model_type)
    report = hp_modules.fuse(model, quiet=True)
    assert "GQAAttention" not in report.replaced.values()
    if not transformers.__version__.startswith("4."):  # There BLOOM makes its masks itself.
        assert "only looks for packed samples" in report.partly[model.base_model_prefix]
    assert "attention" not in operators_of(model)


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: transformers.Gemma2ForCausalLM._from_config(capped_config(), attn_implementation="eager"), "eager"),
        (lambda: tiny_model(attention_dropout=0.1), "because it has dropout; only its RoPE is fused"),
    ],
    ids=["eager", "dropout"],
)
def test_attention_that_will_run_stock_is_listed_apart_at_once(build, reason):
    model = build().train()
    report = hp_modules.fuse(model, quiet=True)
    announced = dict(report.partly)
    assert all(reason in announced[name] and name not in report.replaced for name in LAYERS)
    assert str(report).count(announced[LAYERS[0]]) == 1
    assert operators_of(model) & {"attention", "rotary_mul_qk"} == {"rotary_mul_qk"}
    assert report.partly == announced == hp_modules.fuse(model, quiet=True).partly


def test_the_report_follows_the_implementation():
    model = tiny_model()
    report = hp_modules.fuse(model, quiet=True)
    replaced, notes = dict(report.replaced), list(report.notes)
    model.set_attn_implementation("eager")
    assert "attention" not in operators_of(model)
    assert report.partly.keys() == replaced.keys() - report.replaced.keys() == {*LAYERS, "model"}
    model.set_attn_implementation("sdpa")
    assert "attention" in operators_of(model)
    assert (report.replaced, report.partly, report.notes) == (replaced, {}, notes)


def test_flash_attention_is_no_cause_for_alarm():
    model = tiny_model()
    model.config._attn_implementation_internal = "flash_attention_2"
    report = hp_modules.fuse(model, quiet=True)
    reason = "flash_attention_2 stays, since it builds no square scores; its RoPE is fused"
    assert (report.partly, report.replaced["model"]) == (dict.fromkeys(LAYERS, reason), "GQAAttention")


def test_the_journal_tells_what_turns_out_to_be_partly_fused(capsys):
    with hp_modules.fuse_on_load():
        model = model_of("llama")
    assert "computes its logits only if the trainer reads them" in capsys.readouterr().err
    model(batch(length=LENGTH)["input_ids"], attention_mask=torch.randn(2, 1, LENGTH, LENGTH))
    printed = capsys.readouterr().err
    assert printed.count("because it is given an additive mask") == 1
    assert "returns no logits" not in printed


def test_an_additive_mask_shows_in_the_report_and_generation_does_not():
    model = tiny_model()
    report = hp_modules.fuse(model, quiet=True)
    with torch.no_grad():
        model.eval()(**batch())
    assert not report.partly
    assert "attention" not in operators_of(model.train(), attention_mask=torch.randn(2, 1, LENGTH, LENGTH))
    assert all("additive mask" in report.partly[name] for name in LAYERS)


def test_a_loss_that_needs_the_logits_is_not_replaced():
    model = tiny_model()
    hook = model.lm_head.register_forward_hook(lambda *_: None)
    report = hp_modules.fuse(model, quiet=True)
    assert "needs the whole logits" in report.partly[""]
    assert "linear_cross_entropy" not in operators_of(model)
    hook.remove()
    assert "linear_cross_entropy" in operators_of(model)
    assert (report.replaced[""], report.partly) == ("CausalLMLoss", {})
    model(batch()["input_ids"])
    assert "without labels" in report.partly[""]


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [("granite_swa", {}), ("mimo_v2_flash", {"mlp_layer_types": ["dense"] * 2, "head_dim": 24, "v_head_dim": 8})],
    ids=["sinks by logsumexp", "sinks in some layers"],
)
def test_eager_attention_with_sinks_has_no_square_scores(model_type, settings):
    stock = model_of(model_type, layer_types=["full_attention", "sliding_attention"], sliding_window=5, **settings)
    fused = copy.deepcopy(stock)
    report = hp_modules.fuse(fused, quiet=True)
    with RecordShapes() as shapes:
        training_step(fused, batch(length=LENGTH))
    assert not report.partly
    assert (2, 4, LENGTH, LENGTH) not in shapes.seen
    assert_same_training(stock, fused)


def llama4(top_k=1):
    sizes = {"num_local_experts": 4, "intermediate_size_mlp": 48, "head_dim": 8}
    return model_of("llama4_text", num_experts_per_tok=top_k, **sizes)


@pytest.mark.parametrize("top_k", [1, 2])
def test_llama_4s_experts_run_only_on_their_own_tokens(top_k):
    stock = llama4(top_k)
    fused = copy.deepcopy(stock)
    reports = [hp_modules.fuse(fused, quiet=True) for _ in range(2)]
    assert not any(report.partly for report in reports)
    with RecordShapes() as shapes:
        assert "grouped_matmul" in operators_of(fused)
    assert (4 * 2 * LENGTH, 32) not in shapes.seen
    assert_same_training(stock, fused)
    assert_same_text(stock, fused)


def test_recording_outputs_leaves_llama_4s_experts_on_their_routes():
    stock, inputs = llama4(), batch() | {"output_hidden_states": True, "output_router_logits": True}
    fused = copy.deepcopy(stock)
    report = hp_modules.fuse(fused, quiet=True)
    ours, theirs = (model(**inputs) for model in (fused, stock))
    torch.testing.assert_close(ours.get("router_logits"), theirs.get("router_logits"))
    assert "grouped_matmul" in operators_of(fused)
    assert not report.partly


def test_llama_4s_block_has_stocks_dtype_under_autocast():
    stock, x = llama4().model.layers[0].feed_forward, torch.randn(2, 3, 32)
    with torch.autocast("cpu", torch.bfloat16):
        assert fused_copy(stock)(x)[0].dtype == stock(x)[0].dtype == torch.bfloat16


def test_llama_4s_experts_of_a_tensor_subclass_run_stock():
    class Quantised(torch.Tensor):
        pass

    block = fused_copy(llama4().model.layers[0].feed_forward)
    block.experts.down_proj = torch.nn.Parameter(block.experts.down_proj.detach().as_subclass(Quantised))
    with record_backends() as ran:
        block(torch.randn(2, 3, 32))
    assert "grouped_matmul" not in ran


def test_a_hook_that_changes_llama_4s_scores_is_obeyed_and_reported():
    stock = llama4()
    fused = copy.deepcopy(stock)
    report = hp_modules.fuse(fused, quiet=True)
    for model in (stock, fused):
        model.model.layers[0].feed_forward.router.register_forward_hook(lambda _, x, out: (out[1].sigmoid(), out[1]))
    assert_same_training(stock, fused)
    assert report.partly.keys() == {"model.layers.0.feed_forward", "model.layers.0.feed_forward.experts"}

import copy
import pickle
import weakref
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import transformers
from modules_support import (
    RecordShapes,
    assert_same_results,
    assert_same_text,
    assert_same_training,
    batch,
    fused_copy,
    kernel_calls,
    tiny_model,
    training_step,
)
from torch._subclasses.fake_tensor import FakeTensorMode
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as v4

import hp_modules
import hp_ops

pytestmark = pytest.mark.usefixtures("fused_prefill")

KINDS = ["sliding_attention", "heavily_compressed_attention", "compressed_sparse_attention"]
# The stock indexer breaks ties as it likes. With 24 heads no score is exactly zero, so there are none.
SETTINGS = {
    "num_hidden_layers": 3,
    "layer_types": KINDS,
    "mlp_layer_types": ["moe"] * 3,
    "index_n_heads": 24,
    "index_topk": 3,
    "hc_sinkhorn_iters": 2,
}
# Four heavily compressed entries, and nine from which the indexer takes three.
LENGTH = 37


def stock_model(**settings):
    model = tiny_model("deepseek_v4", **SETTINGS | settings)
    for name, parameter in model.named_parameters():
        if name.endswith("position_bias"):
            torch.nn.init.normal_(parameter)
    return model


def with_fused_layers(model, backend="auto"):
    """Nothing but the attention layers is replaced, so they are given dense masks."""
    fused = copy.deepcopy(model)
    for layer in fused.model.layers:
        layer.self_attn = hp_modules.SparseAttention(module=layer.self_attn, backend=backend)
    return fused


@pytest.fixture(params=[fused_copy, with_fused_layers])
def fuse(request):
    return request.param


def padded(spans):
    inputs = batch(2, LENGTH)
    mask = torch.ones_like(inputs["input_ids"])
    for row, span in enumerate(spans):
        mask[row, span] = 0
    return {**inputs, "attention_mask": mask, "labels": inputs["labels"].masked_fill(mask == 0, -100)}


INPUTS = {
    "plain": batch(2, LENGTH),
    "shorter than a group": batch(2, 3),
    "left padding": padded([slice(0, 11), slice(0, 2)]),
    "right padding and a hole": padded([slice(26, None), slice(9, 15)]),
}


def op_names(model, inputs=INPUTS["plain"]):
    return [name for name, _ in kernel_calls(model, **inputs)]


@pytest.mark.parametrize("inputs", INPUTS)
def test_loss_and_gradients_match(fuse, inputs):
    stock = stock_model()
    fused = fuse(stock)
    assert_same_training(stock, fused, INPUTS[inputs])
    names = op_names(fused, INPUTS[inputs])
    assert (names.count("sparse_attention_forward"), names.count("lightning_indexer")) == (3, 1)


@pytest.mark.parametrize("kind", ["no mask", "a mask of ones", "padded", "hooked scorer"])
def test_only_a_plain_batch_is_described_as_one(kind):
    """Huawei's kernels take only such calls, and trust the description."""
    fused = fused_copy(stock_model())
    inputs = {"a mask of ones": padded([]), "padded": INPUTS["left padding"]}.get(kind, INPUTS["plain"])
    if kind == "hooked scorer":
        fused.model.layers[2].self_attn.compressor.indexer.scorer.register_forward_hook(lambda _, __, out: out)
    with mock.patch.object(hp_ops, "sparse_attention_with_sink", wraps=hp_ops.sparse_attention_with_sink) as operator:
        fused(**inputs)
    sliding, heavy, indexed = operator.call_args_list
    assert [call.kwargs["compress_ratio"] for call in (sliding, heavy, indexed)] == [0, 8, 4]
    assert (sliding.kwargs["window_mask"] is None) == (heavy.args[2] is None) == (kind != "padded")
    assert indexed.kwargs["full_lists"] == (kind in ("no mask", "a mask of ones"))
    if indexed.kwargs["full_lists"]:
        complete = (torch.arange(LENGTH)[:, None] + 1) // 4
        assert ((indexed.args[2] >= 0) == (torch.arange(3) < complete)).all()


@pytest.mark.parametrize("backend", ["eager", "triton"])
def test_other_back_ends(backend):
    stock = stock_model(num_hidden_layers=1, layer_types=KINDS[2:], mlp_layer_types=["moe"])
    calls = kernel_calls(assert_same_training, stock, with_fused_layers(stock, backend), batch(1, 5))
    used = {chosen for name, chosen in calls if name.startswith("sparse_attention")}
    assert used == {backend} - {"eager"}  # which runs no custom op


def test_rotary_tables_that_scale():
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16, "attention_factor": 1.4}
    stock = stock_model(rope_parameters=yarn, max_position_embeddings=64)
    assert stock.model.rotary_emb.compress_attention_scaling == 1.4
    assert_same_training(stock, with_fused_layers(stock), INPUTS["plain"])


@pytest.mark.parametrize(
    "options",
    [{}, {"cache_implementation": "static"}, {"num_beams": 2}, {"prefill_chunk_size": 10}],
    ids=["dynamic", "static", "beams", "chunked prefill"],
)
def test_generation_matches_with_left_padding(options):
    stock = stock_model()
    assert_same_text(stock, fused_copy(stock), INPUTS["left padding"], new_tokens=9, **options)


@pytest.mark.parametrize("static", [False, True], ids=["dynamic", "static"])
@torch.no_grad()
def test_cached_steps_give_the_logits_of_one_pass(fuse, static):
    stock, inputs = stock_model().eval(), INPUTS["left padding"]
    fused, tokens, mask = fuse(stock), inputs["input_ids"], inputs["attention_mask"]
    cache = transformers.StaticCache(stock.config, 48) if static else transformers.DynamicCache(config=stock.config)
    steps = [
        fused(tokens[:, start:stop], attention_mask=mask[:, :stop], cache=cache, use_cache=True).logits
        for start, stop in [(0, 2), (2, 3), (3, 22), (22, 23), (23, 24), (24, LENGTH)]
    ]
    expected = stock(tokens, attention_mask=mask, use_cache=False).logits
    assert_same_results({"logits": torch.cat(steps, 1)[mask == 1]}, {"logits": expected[mask == 1]})


@torch.no_grad()
def test_later_tokens_never_change_earlier_logits():
    """With one indexer head half of all scores tie at zero."""
    fused, tokens = with_fused_layers(stock_model(index_n_heads=1)), batch(2, 80)["input_ids"]
    whole = fused(tokens, use_cache=False).logits
    for length in (21, 50):
        torch.testing.assert_close(fused(tokens[:, :length], use_cache=False).logits, whole[:, :length])


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant):
    stock = stock_model()
    fused = fused_copy(stock)
    fused.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": reentrant})
    assert_same_training(stock, fused, INPUTS["left padding"])


@pytest.mark.parametrize("autocast", [False, True], ids=["bf16 weights", "autocast"])
def test_half_precision_is_as_exact_as_stock(autocast):
    """Every entry is taken and every expert used, so that rounding cannot flip a choice."""
    exact = stock_model(index_topk=16, num_experts_per_tok=4)
    expected, half = training_step(exact, INPUTS["plain"]), copy.deepcopy(exact)
    half = half if autocast else half.bfloat16()

    def error(model):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = model(**INPUTS["plain"]).loss
        loss.backward()
        gradients = {name: parameter.grad for name, parameter in model.named_parameters() if name in expected}
        return torch.cat([(gradient - expected[name]).flatten() for name, gradient in gradients.items()]).norm()

    assert error(with_fused_layers(half)) < 1.25 * error(half)


def test_attention_weights_can_still_be_asked_for():
    stock, inputs = stock_model(), {**INPUTS["left padding"], "output_attentions": True}
    actual = fused_copy(stock)(**inputs).attentions
    assert len(actual) == 3
    torch.testing.assert_close(actual, stock(**inputs).attentions, rtol=1e-4, atol=1e-5)


def test_dropout_still_applies_in_training():
    stock = stock_model(attention_dropout=0.5)
    fused, results = fused_copy(stock), []
    for model in (fused, stock):
        torch.manual_seed(1)
        results.append(training_step(model, INPUTS["plain"]))
    assert_same_results(*results)
    assert "sparse_attention_forward" in op_names(fused.eval())


@pytest.mark.parametrize("kind", ["wider than the window", "with a bias", "by head"])
def test_a_mask_that_is_no_window_is_honoured(kind):
    stock = stock_model()
    distance = torch.arange(LENGTH)[:, None] - torch.arange(LENGTH)
    visible = (distance >= 0) & (distance < (5 if kind == "wider than the window" else 4))
    mask = torch.where(visible, -1.0 * distance if kind == "with a bias" else 0.0, -torch.inf)[None, None]
    if kind == "by head":
        stock = stock_model(layer_types=KINDS[:1] * 3)
        mask = torch.cat([mask, mask.mT, mask, mask], 1)
    masks = {"sliding_attention": mask, "compression": torch.arange(LENGTH + 1)[None]}
    assert_same_training(stock, fused_copy(stock), {**batch(1, LENGTH), "attention_mask": masks})


@pytest.mark.parametrize(
    "child", ["q_b_norm", "o_a_proj", "compressor.indexer.scorer", "compressor.indexer.scorer.weights_proj"]
)
def test_a_hook_added_after_fusing_takes_effect(child):
    # One gradient all but cancels here, and in fp32 even stock's is 1e-4 off. torch's grouped product has no float64.
    stock = stock_model(experts_implementation="eager").double()
    fused = with_fused_layers(stock)
    for model in (stock, fused):
        model.model.layers[2].self_attn.get_submodule(child).register_forward_hook(lambda _, __, out: out.flip(1))
    assert_same_training(stock, fused, INPUTS["plain"])


def test_a_hook_on_the_compressor_sees_the_stock_mask():
    stock = stock_model()
    fused = with_fused_layers(stock)
    for model in (stock, fused):
        model.model.layers[2].self_attn.compressor.register_forward_hook(lambda _, __, out: (out[0], ~out[1]))
    assert_same_training(stock, fused, INPUTS["plain"])


def test_a_layer_with_an_unknown_indexer_is_left_alone_and_gets_its_dense_mask():
    class Reversed(v4.DeepseekV4Indexer):
        def forward(self, *args, **kwargs):
            return super().forward(*args, **kwargs).flip(0)

    stock = stock_model()
    stock.model.layers[2].self_attn.compressor.indexer.__class__ = Reversed
    fused = copy.deepcopy(stock)
    report = hp_modules.fuse(fused, quiet=True)
    assert "Reversed.forward is not a version" in report.skipped["model.layers.2.self_attn"]
    assert_same_training(stock, fused, INPUTS["plain"])
    assert op_names(fused).count("sparse_attention_forward") == 2


def test_fusing_keeps_the_structure_and_survives_copies():
    stock = stock_model()
    fused = fused_copy(stock)
    assert not hp_modules.fuse(fused, quiet=True).replaced
    assert fused.state_dict().keys() == stock.state_dict().keys()
    assert not op_names(stock)
    layer = fused.model.layers[2].self_attn
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        fused.model.layers[2].self_attn = twin
        assert op_names(fused).count("lightning_indexer") == 1
        assert_same_training(stock, fused, INPUTS["plain"])


def test_compiles_to_one_graph():
    stock = stock_model(num_hidden_layers=1, layer_types=KINDS[2:], mlp_layer_types=["moe"])
    fused = fused_copy(stock)
    fused.model.compile(fullgraph=True, backend="eager")
    assert_same_training(stock, fused, INPUTS["left padding"])


def test_nothing_pairs_every_token_with_every_token_or_indexed_entry():
    def dense_shapes(model):
        with RecordShapes() as shapes:
            training_step(model, batch(1, 412))
        return [shape for shape in shapes.seen if 412 in shape and sum(size >= 103 for size in shape) > 1]

    stock = stock_model(index_head_dim=4, partial_rotary_factor=0.125, hc_mult=2)
    assert dense_shapes(stock)
    assert not dense_shapes(fused_copy(stock))


def held_bytes(module, call):
    """What the graph of the call's result holds, besides parameters and buffers. A dropped branch holds nothing."""
    packed = weakref.WeakSet()

    class Saved:
        def __init__(self, tensor):
            self.storage = tensor.untyped_storage()
            packed.add(self)

    with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: None):
        result = call()
    sizes = {saved.storage._cdata: saved.storage.nbytes() for saved in packed}
    del result
    for tensor in (*module.parameters(), *module.buffers()):
        sizes.pop(tensor.untyped_storage()._cdata, None)
    return sum(sizes.values())


@contextmanager
def fake_model(kinds):
    """Layers of these kinds at DeepSeek-V4's default sizes, in bf16."""
    config = transformers.DeepseekV4Config(num_hidden_layers=len(kinds), layer_types=kinds)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
    with FakeTensorMode():
        for module in model.modules():
            for name, old in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
                new = torch.empty(old.shape, dtype=old.dtype)
                setattr(module, name, torch.nn.Parameter(new) if old.requires_grad else new)
        yield model


@pytest.mark.parametrize("kind", KINDS)
def test_at_default_sizes_attention_saves_under_a_fifth_of_stock(kind):
    with fake_model([kind]) as language_model:
        model = language_model.model
        stock, hidden = model.layers[0].self_attn, torch.empty(1, 4096, 4096, dtype=torch.bfloat16, requires_grad=True)
        positions = torch.arange(4096)[None]
        tables = {name: model.rotary_emb(hidden, positions, name) for name in ("main", "compress")}
        masks = {"sliding_attention": hidden.new_empty(1, 1, 4096, 4096), "compression": torch.arange(4097)[None]}
        before, after = (
            held_bytes(layer, lambda layer=layer: layer(hidden, tables, positions, masks)[0])
            for layer in (stock, hp_modules.SparseAttention(module=stock))
        )
    assert 2 * 4096 * 64 * 512 * 2 < after < before / 5


def test_doubling_the_sequence_doubles_what_the_model_saves():
    with fake_model(KINDS[1:]) as model:
        hp_modules.fuse(model, quiet=True)
        short, long = (
            held_bytes(model, lambda tokens=tokens: model(input_ids=tokens, labels=tokens, use_cache=False).loss)
            for tokens in (torch.zeros(1, length, dtype=torch.long) for length in (4096, 8192))
        )
    assert short < long <= 2.1 * short

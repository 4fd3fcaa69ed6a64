"""`fuse_on_load`: which models are fused, what is reported, and what a trainer does to a model after loading it."""

import copy
import functools
import io
import sys
import types

import pytest
import torch
import transformers
from modules_support import assert_same_training, batch, kernel_calls, tiny_config, tiny_model, training_step
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, PreTrainedModel

import hp_modules


def operators(model):
    return {name for name, _ in kernel_calls(model.train(), **batch())}


@pytest.fixture
def stock():
    return tiny_model("qwen3")


@pytest.fixture
def folder(stock, tmp_path):
    stock.save_pretrained(tmp_path)
    return tmp_path


@pytest.fixture
def loaded(folder):
    with hp_modules.fuse_on_load():
        return AutoModelForCausalLM.from_pretrained(folder).train()


LOADERS = {
    "from_pretrained": AutoModelForCausalLM.from_pretrained,
    "with loading info": lambda path: AutoModelForCausalLM.from_pretrained(path, output_loading_info=True)[0],
    "from_config": lambda path: AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(path)),
    "constructor": lambda path: transformers.Qwen3ForCausalLM(transformers.AutoConfig.from_pretrained(path)),
}


@pytest.mark.parametrize("load", LOADERS.values(), ids=LOADERS)
def test_models_are_fused_inside_the_block_alone(folder, load, capsys):
    before = {name: getattr(member, "__func__", member) for name, member in vars(PreTrainedModel).items()}
    with hp_modules.fuse_on_load():
        torch.manual_seed(0)
        inside, state = load(folder), torch.get_rng_state()
    torch.manual_seed(0)
    after = load(folder)
    assert torch.equal(state, torch.get_rng_state())
    assert capsys.readouterr().err.count("hp-fuse:") == 1
    assert "linear_cross_entropy_forward" in operators(inside)
    assert not operators(after)
    assert_same_training(after, inside)
    assert {name: getattr(member, "__func__", member) for name, member in vars(PreTrainedModel).items()} == before


def test_a_bare_call_lasts_and_a_block_inside_it_has_its_own_back_end(folder):
    request = hp_modules.fuse_on_load()
    try:
        with hp_modules.fuse_on_load("eager"):
            assert not operators(AutoModelForCausalLM.from_pretrained(folder))
        assert operators(AutoModelForCausalLM.from_pretrained(folder))
    finally:
        request.__exit__(None, None, None)


def test_an_unknown_back_end_is_refused_at_once(folder):
    with pytest.raises(ValueError, match="unknown backend 'tritn'"):
        hp_modules.fuse_on_load("tritn")
    assert not operators(AutoModelForCausalLM.from_pretrained(folder))


def test_a_failed_load_does_not_end_the_fusing(folder, tmp_path):
    with hp_modules.fuse_on_load():
        with pytest.raises(OSError, match=r"(?i)no file named"):
            transformers.Qwen3ForCausalLM.from_pretrained(tmp_path.parent, config=tiny_config("qwen3"))
        assert operators(AutoModelForCausalLM.from_pretrained(folder))


def test_policy_reference_and_reward_models_share_one_report(folder, capsys):
    with hp_modules.fuse_on_load():
        AutoModelForCausalLM.from_pretrained(folder)
        reference = AutoModelForCausalLM.from_pretrained(folder)
        reward = AutoModelForSequenceClassification.from_pretrained(folder, num_labels=1)
    printed = capsys.readouterr().err
    assert (printed.count("Replaced"), printed.count(" too: ")) == (1, 2)
    assert all(kernel_calls(model, batch()["input_ids"]) for model in (reference, reward))


def test_other_ranks_print_nothing(folder, capsys, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    with hp_modules.fuse_on_load():
        assert operators(AutoModelForCausalLM.from_pretrained(folder))
    assert capsys.readouterr() == ("", "")


def test_a_model_that_cannot_be_fused_runs_as_stock(stock, folder, capsys, monkeypatch):
    def refuse(self):
        raise RuntimeError("no loss today")

    with hp_modules.fuse_on_load(), monkeypatch.context() as patch:
        patch.setattr(type(stock), "loss_function", property(refuse))  # This is read last, when all else is fused.
        model = AutoModelForCausalLM.from_pretrained(folder)
    assert "stays stock, because fusing it failed: RuntimeError('no loss today')" in capsys.readouterr().err
    assert not operators(model)


@pytest.mark.parametrize("patched", ["forward", "apply_rotary_pos_emb"])
@pytest.mark.parametrize("duplicate", [lambda model: model, copy.deepcopy], ids=["itself", "a copy"])
def test_code_that_is_patched_after_loading_wins(stock, loaded, patched, duplicate, monkeypatch, capsys):
    kind = type(stock.model.layers[0].self_attn)
    original, loaded = kind.forward, duplicate(loaded)
    if patched == "forward":
        monkeypatch.setattr(kind, "forward", lambda *args, **kwargs: (-original(*args, **kwargs)[0], None))
    else:
        monkeypatch.setattr(sys.modules[kind.__module__], patched, lambda q, k, *_: (q, k))
    assert_same_training(stock, loaded)
    said = "is not fused after all:" if patched == "forward" else "was fused anew, because"
    assert capsys.readouterr().err.count(f"Qwen3Attention {said} its {patched} was patched") == 1
    assert "linear_cross_entropy_forward" in operators(loaded)


def test_sequence_parallelism_gets_the_arguments_that_stock_gives_it(stock, loaded, monkeypatch):
    """Its attention gathers the whole sequence, so a rank's own positions must not become boundaries or a mask."""
    functions, masks = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS, []
    sdpa = functions["sdpa"]

    def attend(module, query, key, value, attention_mask, **options):
        masks.append(attention_mask)
        return sdpa(module, query, key, value, attention_mask, **options)

    monkeypatch.setitem(functions._local_mapping, "sdpa", attend)
    slices = {"position_ids": (torch.arange(12) % 7).expand(2, -1), "attention_mask": torch.ones(2, 12)}
    assert_same_training(stock, loaded, batch() | slices)
    assert masks == [None] * 4


def test_a_patch_wins_beneath_a_wrapper(stock, loaded, monkeypatch):
    fused_forward, kind = loaded.model.norm.forward, type(loaded.model.norm)
    loaded.model.norm.forward = functools.wraps(fused_forward)(lambda x: fused_forward(x))
    monkeypatch.setattr(kind, "forward", lambda self, x: x * self.weight)
    assert_same_training(stock, loaded)


def test_the_report_tells_of_another_librarys_kernel(loaded, capsys):
    for layer in loaded.model.layers:
        layer.mlp.forward = types.MethodType(lambda self, x: self.down_proj(self.up_proj(x)), layer.mlp)
    training_step(loaded)
    assert capsys.readouterr().err.splitlines() == [
        "hp-fuse: Qwen3MLP is not fused after all: it was given another forward after loading",
        "hp-fuse: after the first step",
        "Back ends:",
        "  torch: attention, linear_cross_entropy, rms_norm, rotary_mul_qk",
    ]


@pytest.mark.parametrize("way", ["decoder", "no labels", "hook", "fused"])
def test_the_report_tells_who_computes_the_loss(loaded, way, capsys):
    if way == "hook":
        loaded.lm_head.register_forward_hook(lambda *_: None)
    loaded.eval()(**batch())
    for _ in range(2):
        (loaded.train().model if way == "decoder" else loaded.train())(
            **{name: value for name, value in batch().items() if name != "labels" or way in ("hook", "fused")}
        )
    printed = capsys.readouterr().err
    assert printed.count("the fused loss is not in effect") == (way != "fused")
    assert ("lm_head is adapted, hooked or wrapped" in printed) == (way == "hook")


def test_a_stored_model_names_nothing_new(stock, loaded):
    file = io.BytesIO()
    torch.save(loaded, file)
    assert b"hp_modules._on_load" not in file.getvalue()
    assert b"loss.lazy" not in file.getvalue()
    assert_same_training(stock, torch.load(io.BytesIO(file.getvalue()), weights_only=False))

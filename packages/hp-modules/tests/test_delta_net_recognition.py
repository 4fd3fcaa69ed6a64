"""Delta nets are fused for what their helpers compute. Each case is an edited copy of Transformers' file."""

import copy
import importlib.util
import inspect
import sys

import pytest
import torch
from modules_support import assert_same_training, batch, kernel_calls, tiny_config
from transformers.models.qwen3_next import modeling_qwen3_next

import hp_modules

LAYER = "model.layers.0.linear_attn"
PACKED = {"position_ids": torch.tensor([[0, 1, 2, 3, 4, 0, 1, 2, 3, 4, 5, 6]]), "use_cache": False}


@pytest.fixture
def users_copy(tmp_path, monkeypatch):
    """Builds a model from a renamed copy of Qwen3-Next's code, in which `old` has become `new`."""

    def build(old="", new=""):
        source = inspect.getsource(modeling_qwen3_next)
        assert old in source
        source = source.replace(old, new).replace("from ... ", "from transformers ")
        source = source.replace("from ...", "from transformers.").replace("@auto_docstring\n", "\n")
        source = source.replace("from .conf", "from transformers.models.qwen3_next.conf")
        (path := tmp_path / "mine.py").write_text(source.replace("Qwen3NextGatedDeltaNet", "Recurrence"))
        specification = importlib.util.spec_from_file_location("mine", path)
        monkeypatch.setitem(sys.modules, "mine", mine := importlib.util.module_from_spec(specification))
        specification.loader.exec_module(mine)
        stock = mine.Qwen3NextForCausalLM(tiny_config("qwen3_next"))
        torch.nn.init.constant_(stock.get_submodule(LAYER).A_log, -4.0)
        fused = copy.deepcopy(stock)
        return stock, fused, hp_modules.fuse(fused, quiet=True)

    return build


def test_a_renamed_copy_is_fused_and_keeps_samples_apart(users_copy):
    stock, fused, _ = users_copy()
    calls = [name for name, _ in kernel_calls(fused.get_submodule(LAYER), torch.randn(2, 5, 32))]
    assert calls == ["causal_filter_forward", "gated_delta_rule_forward", "rms_norm_forward"]
    assert_same_training(stock, fused)
    tokens = batch(rows=1)["input_ids"]
    expected = stock(tokens[:, 5:], use_cache=False).logits
    torch.testing.assert_close(fused(tokens, **PACKED).logits[:, 5:], expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("query = query * scaling", "query = query * scaling * 1.01", "does not compute the gated delta rule"),
        ("decay = g ", "decay = g.clamp_min(-50) ", "does not compute the gated delta rule"),
        ("out = ACT2FN[activation](out)", "out = out.tanh()", "does not compute a causal convolution"),
        ("g=chunked_g,", "g=chunked_g, use_gate_in_kernel=True,", "gives its rule use_gate_in_kernel"),
    ],
    ids=["scale", "clamp", "activation", "option"],
)
def test_a_look_alike_is_left_alone(users_copy, old, new, reason):
    stock, fused, report = users_copy(old, new)
    assert reason in report.skipped[LAYER]
    assert_same_training(stock, fused)


@pytest.mark.parametrize("callee", ["causal_conv1d_forward", "causal_conv1d_fn", "self.linear_attn", "decoder_layer"])
def test_packed_samples_are_refused_if_a_call_on_the_way_drops_the_keywords(users_copy, callee):
    source = inspect.getsource(modeling_qwen3_next)
    start = source.index(f"= {callee}(")
    call = source[start : source.index("**kwargs", start)]
    stock, fused, report = users_copy(f"{call}**kwargs", call.rstrip(", \n"))
    assert report.replaced[LAYER] == "GatedDeltaNet"
    assert_same_training(stock, fused)
    with pytest.raises(ValueError, match="cannot be kept apart"):
        fused(batch(rows=1)["input_ids"], **PACKED)

"""These also run on older releases of Transformers, whose layers hold the rule as an attribute."""

import copy
import io
import subprocess
import sys

import pytest
import torch
import transformers
from modules_support import assert_same_text, assert_same_training, batch, kernel_calls, tiny_model
from torch import nn

import hp_eager
import hp_modules

pytestmark = pytest.mark.usefixtures("fused_prefill")

ON_TRITON = [("gated_delta_rule_forward", "triton")]
# Every head costs the interpreter a third of a second.
ONE_HEAD = {"linear_num_key_heads": 1, "linear_num_value_heads": 1}

chunk_gated_delta_rule = hp_eager.chunk_gated_delta_rule


class CallsGlobal(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(4, 14)

    def operands(self, x):
        q, k, v, g, beta = self.project(x)[:, :, None].split([4, 4, 4, 1, 1], -1)
        return q, k, v, -g[..., 0].exp(), beta[..., 0].sigmoid()

    def forward(self, x):
        return chunk_gated_delta_rule(*self.operands(x), scale=0.3, use_qk_l2norm_in_kernel=True)[0]


class CallsAttribute(CallsGlobal):
    def __init__(self):
        super().__init__()
        self.chunk_gated_delta_rule = hp_eager.chunk_gated_delta_rule

    def forward(self, x, **options):
        q, k, v, g, beta = self.operands(x)
        return self.chunk_gated_delta_rule(q=q, k=k, v=v, g=g, beta=beta, use_qk_l2norm_in_kernel=True, **options)[0]


def stock_layer():
    return tiny_model("qwen3_next", **ONE_HEAD).model.layers[0].linear_attn


every_shape = pytest.mark.parametrize(("build", "width"), [(CallsGlobal, 4), (CallsAttribute, 4), (stock_layer, 32)])


@every_shape
def test_a_copy_of_the_same_type_shares_the_weights_and_leaves_the_source_alone(build, width):
    source, x = build(), torch.randn(1, 5, width)
    attributes, scope = dict(vars(source)), dict(vars(sys.modules[type(source).__module__]))
    fused = hp_modules.TritonGDN(module=source, module_fqn="layers.0.gdn", context={})
    assert fused is not source
    assert type(fused) is type(source)
    assert [id(weight) for weight in fused.parameters()] == [id(weight) for weight in source.parameters()]
    assert fused.state_dict().keys() == source.state_dict().keys()
    assert vars(source) == attributes
    assert vars(sys.modules[type(source).__module__]) == scope
    assert kernel_calls(fused, x) == ON_TRITON
    assert kernel_calls(source, x) == []
    torch.testing.assert_close(fused(x), source(x))


@pytest.mark.parametrize("how", ["deepcopy", "pickle"])
def test_copies_stay_fused_on_their_own_weights(how):
    fused, x = hp_modules.TritonGDN(module=stock_layer()), torch.randn(1, 5, 32)
    if how == "deepcopy":
        twin = copy.deepcopy(fused)
    else:
        torch.save(fused, file := io.BytesIO())
        twin = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    expected = fused(x)
    nn.init.zeros_(fused.out_proj.weight)
    assert kernel_calls(twin, x) == ON_TRITON
    torch.testing.assert_close(twin(x), expected)


@pytest.mark.parametrize("family", [name for name in ("qwen3_next", "qwen3_5") if name in transformers.CONFIG_MAPPING])
def test_a_model_trains_and_generates_as_stock(family):
    stock = tiny_model(family, linear_num_key_heads=1, linear_num_value_heads=2)
    # With the initial decays, fp32 rounding alone parts Transformers' own two rules by more than the tolerance.
    nn.init.constant_(stock.model.layers[0].linear_attn.A_log, -2.0)
    fused = copy.deepcopy(stock)
    block = fused.model.layers[0]
    block.linear_attn = hp_modules.TritonGDN(module=block.linear_attn)
    assert_same_training(stock, fused, batch(rows=1, length=70))
    assert_same_text(stock, fused, batch(rows=1, length=7))


def test_the_target_of_hyperparallel_is_applied_once(tmp_path):
    path = tmp_path / "train.yaml"
    path.write_text(
        "plan_overrides:\n"
        "  - match: '*.linear_attn'\n"
        "    replace_module: {_target_: hyper_parallel.components.modules.TritonGDN}\n"
    )
    model, plan = tiny_model("qwen3_next", **ONE_HEAD), hp_modules.load_plan(path)
    assert hp_modules.apply_plan(model, plan, quiet=True).replaced == {"model.layers.0.linear_attn": "TritonGDN"}
    assert not hp_modules.apply_plan(model, plan, quiet=True).replaced
    assert kernel_calls(model, **batch(rows=1)) == ON_TRITON


@every_shape
def test_a_named_backend_takes_the_place_of_triton(build, width):
    fused = hp_modules.TritonGDN(module=build(), backend="torch")
    assert kernel_calls(fused, torch.randn(1, 5, width)) == [("gated_delta_rule_forward", "torch")]


def _with_attribute(value):
    module = nn.Linear(2, 2)
    module.chunk_gated_delta_rule = value
    return module


@pytest.mark.parametrize("module", [nn.Linear(2, 2), nn.Module(), _with_attribute(None), _with_attribute("fla"), "gdn"])
def test_anything_else_is_a_type_error_that_names_the_module(module):
    with pytest.raises(TypeError, match=r"model\.layers\.3\.mixer"):
        hp_modules.TritonGDN(module=module, module_fqn="model.layers.3.mixer")


def test_options_are_passed_on_dropped_or_refused():
    source, x = CallsAttribute(), torch.randn(1, 5, 4)
    fused, packing = hp_modules.TritonGDN(module=source, backend="torch"), {"cu_seqlens": torch.tensor([0, 2, 5])}
    torch.testing.assert_close(fused(x, **packing, chunk_size=32, head_first=False), source(x, **packing))
    with pytest.raises(ValueError, match="use_gate_in_kernel"):
        fused(x, use_gate_in_kernel=True)
    with pytest.raises(TypeError, match="by keyword"):
        fused.chunk_gated_delta_rule(*source.operands(x), 64)


def test_triton_is_not_loaded_until_the_layer_runs():
    script = (
        "import sys, torch, hp_modules\n"
        "module = torch.nn.Module()\n"
        "module.chunk_gated_delta_rule = print\n"
        "rule = hp_modules.TritonGDN(module=module).chunk_gated_delta_rule\n"
        "assert 'triton' not in sys.modules\n"
        "sys.modules['triton'] = None\n"
        "x = torch.ones(1, 1, 1, 1)\n"
        "rule(x, x, x, -x[0], x[0])\n"
    )
    error = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False).stderr
    assert "Install triton" in error.splitlines()[-1]


def test_the_whole_layer_masks_left_padding_in_a_batch_of_one():
    """Up to 5.14 Transformers itself does so only for several rows."""
    layer, x = hp_modules.GatedDeltaNet(module=stock_layer()), torch.randn(1, 9, 32)
    padded = layer(x, attention_mask=(torch.arange(9) >= 4)[None])
    torch.testing.assert_close(padded[:, 4:], stock_layer()(x[:, 4:]))

"""`unfuse` gives the stock model back, and leaves no trace."""

import copy
import functools
import gc
import pickle
import weakref

import peft
import pytest
import torch
from accelerate.hooks import ModelHook, add_hook_to_module, remove_hook_from_module
from modules_support import FAMILIES, assert_same_training, batch, kernel_calls, tiny_model, training_step
from torch import nn
from transformers import AutoModelForCausalLM

import hp_modules


def attributes(model):
    return [(name, type(module), dict(vars(module))) for name, module in model.named_modules()]


def assert_stock(model, stock):
    assert_same_training(stock, model, tolerance=0)
    assert not kernel_calls(training_step, model)
    data = pickle.dumps(model)
    assert not any(name in data for name in (b"hp_modules", b"hp_ops", b"_hp_"))
    for twin in (pickle.loads(data), copy.deepcopy(model)):
        assert_same_training(stock, twin, tolerance=0)


@pytest.mark.parametrize("family", [*FAMILIES, "deepseek_v32"])
def test_every_attribute_is_as_it_was_and_fusing_works_again(family):
    model = tiny_model(family)
    before = attributes(model)
    first = hp_modules.fuse(model, quiet=True)
    hp_modules.unfuse(model)
    assert attributes(model) == before
    assert hp_modules.fuse(model, quiet=True).replaced == first.replaced
    assert kernel_calls(model, **batch())


@pytest.mark.parametrize("way", ["on load", "pickled", "copied"])
def test_models_that_came_fused(way, tmp_path):
    stock = tiny_model("qwen3_next")
    stock.save_pretrained(tmp_path)
    with hp_modules.fuse_on_load():
        model = AutoModelForCausalLM.from_pretrained(tmp_path).train()
    model = {"on load": model, "pickled": pickle.loads(pickle.dumps(model)), "copied": copy.deepcopy(model)}[way]
    hp_modules.unfuse(model)
    assert_stock(model, stock)


def doubled(inner, x):
    return 2 * inner(x)


def test_hooks_and_wrappers_that_came_after_fusing_stay():
    stock, model, seen = tiny_model(), tiny_model(), []
    hp_modules.fuse(model, quiet=True)
    for each in (stock, model):
        each.model.norm.forward = functools.partial(doubled, each.model.norm.forward)
    add_hook_to_module(model.model.layers[0].mlp, ModelHook())
    handle = model.model.norm.register_forward_hook(lambda *_: seen.append(1))
    hp_modules.unfuse(model)
    assert_same_training(stock, model, tolerance=0)
    assert seen == [1]
    assert model.model.layers[0].mlp._old_forward.__func__ is type(model.model.layers[0].mlp).forward
    handle.remove()
    remove_hook_from_module(model.model.layers[0].mlp)
    assert_stock(model, stock)


def test_adapters_stay():
    def adapted(model):
        torch.manual_seed(0)
        options = {"target_modules": "all-linear", "modules_to_save": ["norm"], "init_lora_weights": False}
        return peft.get_peft_model(model, peft.LoraConfig(r=2, **options))

    model = tiny_model()
    hp_modules.fuse(model, quiet=True)
    model = adapted(model)
    hp_modules.unfuse(model)
    assert_stock(model, adapted(tiny_model()))


def test_a_compiled_module_follows():
    norm, x, graphs = tiny_model().model.norm, torch.randn(2, 32), []
    compiled = torch.compile(
        norm, fullgraph=True, backend=lambda graph, _: graphs.append(graph.print_readable(False)) or graph
    )
    hp_modules.fuse(norm, quiet=True)
    compiled(x)
    hp_modules.unfuse(compiled)
    compiled(x)
    assert ["rsqrt" in graph for graph in graphs] == [False, True]


@hp_modules.module_replacement
class OwnMLP(nn.Module):
    def __init__(self, *, module, module_fqn="", context=None):
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = module.gate_proj, module.up_proj, nn.Identity()
        self.down_proj.weight = module.down_proj.weight
        self.register_forward_hook(_negated)

    def forward(self, x):
        return (self.gate_proj(x) * self.up_proj(x)) @ self.down_proj.weight.T


def _negated(module, args, output):
    return -output


@hp_modules.module_replacement
def in_place(*, module, module_fqn="", context=None):
    module.act_fn, module.mark = nn.ReLU(), 1
    module.forward = functools.partial(doubled, module.forward)
    return module


@hp_modules.module_replacement
def on_ours(*, module, module_fqn="", context=None):
    fused = hp_modules.SwiGLUMLP(module=module, context=context)
    fused.mark = 1
    return fused


def apply(model, *factories):
    for factory in factories:
        entry = {"match": "*.mlp", "replace_module": f"{__name__}.{factory}"}
        hp_modules.apply_plan(
            model, hp_modules.load_plan({"plan_overrides": [entry]}, allow_imports=[__name__]), quiet=True
        )


@pytest.mark.parametrize("fused_first", [False, True])
@pytest.mark.parametrize("factories", [["OwnMLP"], ["in_place"], ["on_ours"], ["in_place", "OwnMLP"]], ids=str)
def test_a_users_factory_is_undone(factories, fused_first):
    stock, model, seen = tiny_model(), tiny_model(), []
    handle = model.model.layers[0].mlp.register_forward_hook(lambda *_: seen.append(1))
    parameters = dict(model.named_parameters())
    if fused_first:
        hp_modules.fuse(model, quiet=True)
    apply(model, *factories)
    hp_modules.unfuse(model)
    assert [(name, kind, set(state)) for name, kind, state in attributes(model)] == [
        (name, kind, set(state)) for name, kind, state in attributes(stock)
    ]
    assert all(parameter is parameters[name] for name, parameter in model.named_parameters())
    training_step(model)
    handle.remove()
    assert_stock(model, stock)
    assert seen == [1]


def test_the_record_of_a_replaced_module_holds_no_weights_and_is_pickled():
    stock, model = tiny_model(), tiny_model(initializer_range=0.3)
    apply(model, "OwnMLP")
    old = [weakref.ref(parameter) for parameter in model.parameters()]
    model.load_state_dict(copy.deepcopy(stock.state_dict()), assign=True)
    gc.collect()
    assert not any(reference() is not None for reference in old)
    model = pickle.loads(pickle.dumps(model))
    hp_modules.unfuse(model)
    assert_stock(model, stock)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda mlp: delattr(mlp, "_hp_original"), "a release before 0.3.0 made it"),
        (lambda mlp: mlp.register_parameter("extra", nn.Parameter(torch.ones(1))), r"would differ in \['extra'\]"),
        (lambda mlp: add_hook_to_module(mlp, ModelHook()), "sharded or dispatched since"),
    ],
)
def test_what_cannot_be_undone_changes_nothing(spoil, message):
    model = tiny_model()
    hp_modules.fuse(model, quiet=True)
    apply(model, "OwnMLP")
    spoil(model.model.layers[1].mlp)
    before, loss = attributes(model), model(**batch()).loss
    with pytest.raises(ValueError, match=rf"OwnMLP at model\.layers\.1\.mlp: .*{message}"):
        hp_modules.unfuse(model)
    assert attributes(model) == before
    assert model(**batch()).loss == loss

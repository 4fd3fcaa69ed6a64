"""Factories that users write with `module_replacement`."""

import copy

import pytest
import torch
from modules_support import assert_same_training, batch, kernel_calls, tiny_model, training_step
from torch import nn

import hp_modules


@hp_modules.module_replacement
class OwnNorm(nn.Module):
    def __init__(self, *, module, module_fqn="", context=None, eps=1e-6):
        super().__init__()
        self.weight, self.eps, self.given = module.weight, eps, (module_fqn, dict(context))

    def forward(self, x):
        return nn.functional.rms_norm(x, x.shape[-1:], self.weight, self.eps)


@hp_modules.module_replacement
class Tagged(nn.Module):
    def __new__(cls, *, module, module_fqn="", context=None, tag):
        fused = hp_modules.RMSNorm(module=module, module_fqn=module_fqn, context=context)
        fused.tag = tag
        return fused


@hp_modules.module_replacement
def faulty(*, module, module_fqn="", context=None, fault=""):
    if fault == "vandal":
        module.register_forward_hook(lambda *_: 0)
        module.weight = None
        raise RuntimeError("half way")
    return {"copy": copy.deepcopy(module), "wrap": nn.Sequential(module), "none": None}[fault]


@hp_modules.module_replacement
def shallow(*, module, module_fqn="", context=None):
    return copy.copy(module)


def apply(model, *entries):
    overrides = [
        {"match": match, "replace_module": {"_target_": f"{__name__}.{name}", **options}}
        for match, name, options in entries
    ]
    plan = hp_modules.load_plan({"plan_overrides": overrides}, allow_imports=[__name__])
    return hp_modules.apply_plan(model, plan, quiet=True)


def test_a_new_module_takes_every_place_of_the_old_one_and_its_hooks():
    stock, model, seen = tiny_model().eval(), tiny_model().eval(), []
    for each in (stock, model):
        each.model.layers[0].input_layernorm = each.model.norm
    handle = model.model.norm.register_forward_hook(lambda module, *_: seen.append(module))
    apply(model, ("model.norm", "OwnNorm", {"eps": "1e-6"}))
    norm = model.model.norm
    assert (type(norm), norm.training, norm.eps) == (OwnNorm, False, 1e-6)
    assert norm.given == ("model.layers.0.input_layernorm", {"backend": "auto"})
    assert_same_training(stock, model)
    handle.remove()
    training_step(model)
    assert seen == [norm, norm]


def test_neither_the_plan_nor_fuse_replaces_it_again():
    model = tiny_model()
    apply(model, ("model.norm", "OwnNorm", {}))
    norm = model.model.norm
    assert not apply(model, ("model.norm", "OwnNorm", {})).replaced
    assert hp_modules.fuse(model, quiet=True).unchanged == {"model.norm": f"{__name__}.OwnNorm"}
    assert model.model.norm is norm


def test_a_factory_may_build_on_ours():
    model = tiny_model()
    apply(model, ("model.norm", "Tagged", {"tag": "final"}))
    assert model.model.norm.tag == "final"
    assert kernel_calls(model, **batch()) == [("rms_norm_forward", "torch")]
    with pytest.raises(ValueError, match="Tagged needs the option tag"):
        apply(model, ("model.norm", "Tagged", {}))


def test_a_shallow_copy_of_a_fused_module_runs_on_its_own_children():
    model = tiny_model()
    hp_modules.fuse(model, quiet=True)
    apply(model, ("*.0.mlp", "shallow", {}))
    assert model.model.layers[0].mlp.forward.__self__ is model.model.layers[0].mlp
    assert_same_training(tiny_model(), model)


@pytest.mark.parametrize(
    ("entry", "error", "message"),
    [
        (("model.norm", "faulty", {"fault": "copy"}), ValueError, r"model\.norm: .* own tensors, but \['weight'\]"),
        (("model.norm", "faulty", {"fault": "wrap"}), ValueError, "state_dict keys would differ"),
        (("model.norm", "faulty", {"fault": "none"}), TypeError, "returned a NoneType"),
        (("model.norm", "faulty", {"fault": "vandal"}), RuntimeError, "half way"),
        (("", "shallow", {}), TypeError, "cannot be swapped in place"),
    ],
)
def test_a_faulty_factory_leaves_the_model_as_it_was(entry, error, message):
    model = tiny_model()
    before, loss = [*model.modules(), *model.parameters()], model(**batch()).loss
    with pytest.raises(error, match=message):
        apply(model, ("*_layernorm", "OwnNorm", {}), entry)
    assert list(map(id, [*model.modules(), *model.parameters()])) == list(map(id, before))
    assert torch.equal(model(**batch()).loss, loss)


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        (lambda module, context: module, "must take the keyword argument 'module_fqn'"),
        (lambda module, /, module_fqn, context: module, "must take the keyword argument 'module'"),
        (lambda module, module_fqn, context, **options: module, r"must not take \*\*kwargs"),
        ("name", "goes on a function or a class"),
    ],
)
def test_the_decorator_checks_the_signature(factory, message):
    with pytest.raises(TypeError, match=message):
        hp_modules.module_replacement(factory)

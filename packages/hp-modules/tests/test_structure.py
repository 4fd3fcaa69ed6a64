"""A replacement changes how a module computes, and nothing else about it."""

import copy
import inspect
import io
import pickle
import subprocess
import sys

import pytest
import torch
import transformers
from modules_support import assert_same_training, batch, fused_copy, kernel_calls, tiny_model, training_step
from torch import nn

import hp_modules

PARTS = {
    "RMSNorm": "model.norm",
    "SwiGLUMLP": "model.layers.0.mlp",
    "GQAAttention": "model.layers.0.self_attn",
    "CausalLMLoss": "",
}


def _attributes(model):
    return [
        {name: copy.copy(value) if isinstance(value, dict) else value for name, value in vars(module).items()}
        for module in model.modules()
    ]


def test_modules_parameters_keys_ties_and_signatures_stay():
    model = tiny_model("qwen3", tie_word_embeddings=True)

    def describe():
        modules = [(name, module, type(module)) for name, module in model.named_modules()]
        parameters = [(name, id(parameter)) for name, parameter in model.named_parameters(remove_duplicate=False)]
        signatures = [inspect.signature(module.forward) for module in model.modules()]
        return modules, parameters, signatures, list(model.state_dict()), repr(model), model.config.to_dict()

    before = describe()
    hp_modules.fuse(model, quiet=True)
    assert describe() == before
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_a_teacher_with_the_same_classes_and_config_stays_stock():
    student = tiny_model("mistral")
    teacher = type(student)(student.config).train()
    namespace = vars(sys.modules[type(student).__module__])
    classes = {type(module): dict(vars(type(module))) for module in student.modules()}
    before, loss = dict(namespace), teacher(**batch()).loss
    hp_modules.fuse(student, quiet=True)
    assert kernel_calls(training_step, student)
    assert not kernel_calls(training_step, teacher)
    assert teacher(**batch()).loss == loss
    assert teacher.config._attn_implementation == "sdpa"
    assert namespace == before
    assert all(dict(vars(kind)) == members for kind, members in classes.items())


def test_checkpoints_load_both_ways(tmp_path):
    stock = tiny_model(tie_word_embeddings=True)
    fused = fused_copy(stock)
    nn.init.normal_(fused.model.norm.weight)
    fused.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).train()
    assert_same_training(loaded, fused)
    fused.load_state_dict(stock.state_dict())
    assert_same_training(stock, fused)


def _through_torch_save(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), _through_torch_save])
def test_a_copy_is_fused_and_uses_its_own_weights(duplicate):
    stock = tiny_model("qwen2")
    original = fused_copy(stock)
    twin = duplicate(duplicate(original))
    expected_calls = kernel_calls(training_step, original)
    for parameter in original.parameters():
        nn.init.constant_(parameter, torch.nan)
    assert_same_training(stock, twin)
    assert kernel_calls(training_step, twin) == expected_calls
    assert not hp_modules.fuse(twin, quiet=True).replaced


def test_a_data_parallel_replica_uses_its_own_weights():
    norm = hp_modules.RMSNorm(module=tiny_model().model.norm)
    replica, x = norm._replicate_for_data_parallel(), torch.randn(2, 32)
    replica.weight = 2 * norm.weight  # as torch.nn.parallel.replicate goes on to do
    torch.testing.assert_close(replica(x), 2 * norm(x))


@pytest.mark.parametrize(("factory", "name"), PARTS.items())
def test_a_factory_returns_the_same_type_and_leaves_the_source_untouched(factory, name):
    stock, model = tiny_model("qwen3"), tiny_model("qwen3")
    source, before = model.get_submodule(name), _attributes(model)
    new = getattr(hp_modules, factory)(module=source, module_fqn=name, context={})
    new.register_forward_hook(lambda *_: None)
    assert new is not source
    assert type(new) is type(source)
    assert [id(parameter) for parameter in new.parameters()] == [id(parameter) for parameter in source.parameters()]
    assert _attributes(model) == before
    assert not kernel_calls(training_step, model)
    if name:
        model.set_submodule(name, new)
    fused = model if name else new
    assert kernel_calls(training_step, fused)
    assert_same_training(stock, fused)


@pytest.mark.parametrize("factory", PARTS)
def test_a_factory_names_the_module_that_it_does_not_know(factory):
    with pytest.raises(TypeError, match=rf"{factory} cannot replace blocks\.3: torch\S+Linear is not a class"):
        getattr(hp_modules, factory)(module=nn.Linear(2, 2), module_fqn="blocks.3")


@pytest.mark.parametrize("direct", [False, True])
def test_hooks_stay_and_their_handles_still_remove_them(direct):
    model, seen = tiny_model(), []
    norm = model.model.norm
    handles = [
        norm.register_forward_pre_hook(lambda module, args, kwargs: seen.append(module), with_kwargs=True),
        norm.register_forward_hook(lambda module, args, output: seen.append(module)),
        norm.register_full_backward_hook(lambda module, inputs, outputs: seen.append(module)),
    ]
    if direct:
        model.model.norm = hp_modules.RMSNorm(module=norm)
    else:
        hp_modules.fuse(model, quiet=True)
    training_step(model)
    assert seen == [model.model.norm] * 3
    for handle in handles:
        handle.remove()
    training_step(model)
    assert len(seen) == 3


def test_a_shared_module_stays_shared():
    stock = tiny_model()
    stock.model.layers[1].mlp = stock.model.layers[0].mlp
    fused = fused_copy(stock)
    assert fused.model.layers[1].mlp is fused.model.layers[0].mlp
    assert_same_training(stock, fused)


def test_parent_and_child_compose_in_either_order():
    stock = tiny_model("qwen3")
    parent_first = hp_modules.CausalLMLoss(module=copy.deepcopy(stock))
    parent_first.model.norm = hp_modules.RMSNorm(module=parent_first.model.norm)
    child_first = copy.deepcopy(stock)
    child_first.model.norm = hp_modules.RMSNorm(module=child_first.model.norm)
    for model in (parent_first, hp_modules.CausalLMLoss(module=child_first)):
        assert [name for name, _ in kernel_calls(model, **batch())] == [
            "rms_norm_forward",
            "linear_cross_entropy_forward",
        ]
        assert_same_training(stock, model)


def test_the_first_argument_may_be_given_by_its_own_name():
    x = torch.randn(2, 32)
    for family, keyword in (("llama", "hidden_states"), ("qwen3_next", "x")):
        stock = tiny_model(family).model.norm
        torch.testing.assert_close(hp_modules.RMSNorm(module=stock)(**{keyword: x}), stock(x))


def test_fusing_a_plain_torch_model_loads_no_optional_library():
    program = (
        "import sys, torch, hp_modules; hp_modules.fuse(torch.nn.Linear(2, 2));"
        "print([name for name in ('transformers', 'triton', 'torch_npu') if name in sys.modules])"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert result.stdout.splitlines() == ["Replaced nothing.", "[]"]

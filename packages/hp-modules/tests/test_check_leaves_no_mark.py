"""`check` leaves the model, and all around it, exactly as it was."""

import copy
import weakref

import pytest
import torch
from accelerate.utils import convert_outputs_to_fp32
from modules_support import batch, kernel_calls, tiny_model, training_step
from planted_backends import crashing, scaled
from torch import nn
from transformers import AutoModelForCausalLM

import hp_eager
import hp_modules
from hp_modules._check import weights

pytestmark = pytest.mark.usefixtures("quick_checks")


def state_of(model):
    """Modules' attributes and tensors by identity, and tensors by value too."""
    tensors = [
        *model.parameters(),
        *model.buffers(),
        *(each.grad for each in model.parameters() if each.grad is not None),
    ]
    attributes = [
        {
            name: (id(value), list(map(id, value.values())) if isinstance(value, dict) else None)
            for name, value in vars(module).items()
        }
        for module in model.modules()
    ]
    values = [
        (id(each), each.data_ptr(), each._version, each.detach().view(-1).view(torch.uint8).tolist())
        for each in tensors
    ]
    return attributes, values, copy.deepcopy(vars(model.config)), torch.get_rng_state().tolist()


def scribbling(x, weight, **others):
    weight.data.add_(1)
    return hp_eager.rms_norm(x, weight, **others)


def interrupting(**arguments):
    raise KeyboardInterrupt


def count_calls(module, args):
    module.calls += 1
    torch.rand(1)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("kernel", [scaled("rms_norm", 1), scribbling, crashing, interrupting])
def test_nothing_changes(kernel, fused, plant):
    model = tiny_model("qwen3_moe", tie_word_embeddings=True, attention_dropout=0.1).bfloat16()
    model.model.register_buffer("calls", torch.zeros(1))
    model.model.register_forward_pre_hook(count_calls)
    if fused:
        hp_modules.fuse(model, "silu_mul=eager", skip="*.0.self_attn", quiet=True)
    training_step(model)
    model.model.norm.weight.grad = None
    model.model.norm.weight.register_post_accumulate_grad_hook(lambda _: pytest.fail("an optimizer would have stepped"))
    model.eval().model.layers[0].train()
    calls, backend = kernel_calls(model, **batch()), plant(rms_norm=kernel)
    before = state_of(model)
    if kernel is interrupting:
        with pytest.raises(KeyboardInterrupt):
            hp_modules.check(model, batch(), backend=backend)
    else:
        assert hp_modules.check(model, batch(), backend=backend).ok == (kernel not in (scribbling, crashing))
    assert state_of(model) == before
    assert kernel_calls(model, **batch()) == calls
    assert not torch._C._len_torch_function_stack()


def test_an_error_of_the_stock_step_is_raised_and_changes_nothing():
    model = tiny_model("qwen3_moe").bfloat16()
    before = state_of(model)
    with pytest.raises(IndexError):
        hp_modules.check(model, torch.full((1, 4), 10**6))
    assert state_of(model) == before


def test_a_check_is_not_the_first_step_of_a_model_that_was_fused_on_load(tmp_path, capsys):
    tiny_model().save_pretrained(tmp_path)
    with hp_modules.fuse_on_load():
        model = AutoModelForCausalLM.from_pretrained(tmp_path)
    capsys.readouterr()
    assert hp_modules.check(model, batch(), backend="eager").ok
    assert "hp-fuse" not in capsys.readouterr().err
    assert model.train()(**batch()).logits is not None
    assert "torch: attention, linear_cross_entropy" in capsys.readouterr().err


def test_a_model_inside_accelerates_autocast(plant):
    model = tiny_model()
    hp_modules.fuse(model, plant(linear_cross_entropy=scaled("linear_cross_entropy")), quiet=True)
    model._original_forward = model.forward
    model.forward = convert_outputs_to_fp32(torch.autocast("cpu")(model.forward))
    result = hp_modules.check(torch.compile(model, backend=lambda *_: pytest.fail("nothing is compiled")), batch())
    assert result.blame == ["linear_cross_entropy=planted"]
    assert result.stock.gradient_error > 1e-3


def test_on_an_accelerator_the_wide_weights_take_the_place_of_the_models_own(monkeypatch):
    monkeypatch.setattr(weights, "is_short_of_room", lambda device: True)
    model, resident = tiny_model().bfloat16(), []
    values, alias = copy.deepcopy(model.state_dict()), model.lm_head.weight.detach()
    storages = [weakref.ref(each.untyped_storage()) for each in model.parameters()]
    accumulator = model.model.norm.weight.view(-1).grad_fn.next_functions[0][0]  # DDP's hooks hang on this node.
    model.model.embed_tokens.register_forward_pre_hook(
        lambda *_: resident.append(sum(each() is not None for each in storages))
    )
    assert hp_modules.check(model, batch()).ok
    assert resident[0] == 1
    torch.testing.assert_close(model.state_dict(), values, rtol=0, atol=0)
    assert alias.data_ptr() == model.lm_head.weight.data_ptr()
    assert model.model.norm.weight.view(-1).grad_fn.next_functions[0][0] is accumulator


def test_a_running_profiler_goes_on():
    with torch.profiler.profile() as profile:
        result = hp_modules.check(tiny_model(), batch())
        nn.functional.selu(torch.ones(1))
    assert (result.ok, result.fused.peak_bytes) == (True, None)
    assert "aten::selu" in {event.name() for event in profile.profiler.kineto_results.events()}

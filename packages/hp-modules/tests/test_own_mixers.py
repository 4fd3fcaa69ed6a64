"""Mixers of attention residuals that users write themselves, which a trial must recognise."""

import copy
import pickle

import pytest
import torch
from modules_support import (
    assert_same_results,
    fused_copy,
    residual_calls,
)
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.checkpoint import checkpoint

import hp_modules

WIDTH = 16


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.score = nn.RMSNorm(WIDTH, eps=1e-5), nn.Linear(WIDTH, 1, bias=False)
        nn.init.normal_(self.norm.weight)

    def mix(self, blocks):
        return (self.score(self.norm(blocks)).softmax(-2) * blocks).sum(-2)

    def forward(self, running, finished):
        return self.mix(torch.cat([finished, running.unsqueeze(-2)], -2))

    def arguments(self, prefix, history):
        return prefix, history


class FromList(Mixer):
    def forward(self, finished, running):
        return self.mix(torch.stack([*finished, running], -2))

    def arguments(self, prefix, history):
        return list(history.unbind(-2)), prefix


class BlocksFirst(Mixer):
    def forward(self, finished, running):
        blocks = torch.cat([finished, running[None]])
        return torch.einsum("nbs,nbsh->bsh", self.score(self.norm(blocks))[..., 0].softmax(0), blocks)

    def arguments(self, prefix, history):
        return history.movedim(-2, 0), prefix


class BareQuery(Mixer):
    """Scaled scores, normalised values, a result in fp32, and an epsilon that no attribute holds."""

    def __init__(self):
        nn.Module.__init__(self)
        self.query = nn.Parameter(torch.randn(WIDTH))

    def mix(self, blocks):
        normed = nn.functional.rms_norm(blocks.float(), [WIDTH], eps=1e-4)
        return ((normed @ self.query.float() / WIDTH**0.5).softmax(-1)[..., None] * normed).sum(-2)


def results_of(module, blocks=3):
    generator = torch.Generator().manual_seed(0)
    prefix = torch.randn(2, 5, WIDTH, generator=generator).requires_grad_()
    history = torch.randn(2, 5, blocks, WIDTH, generator=generator).requires_grad_()
    out = module(*module.arguments(prefix, history))
    leaves = {"prefix": prefix, **({"history": history, **dict(module.named_parameters())} if blocks else {})}
    gradients = torch.autograd.grad(out.sin().sum(), list(leaves.values()))
    return {"out": out.detach(), **dict(zip(leaves, gradients, strict=True))}


@pytest.mark.parametrize("kind", [Mixer, FromList, BlocksFirst, BareQuery])
def test_a_users_own_module(kind):
    stock = kind()
    fused = hp_modules.AttentionResiduals(module=stock)
    assert type(fused) is kind
    assert all(ours is theirs for ours, theirs in zip(fused.parameters(), stock.parameters(), strict=True))
    for blocks in (0, 3):
        assert_same_results(results_of(fused, blocks), results_of(stock, blocks))
    assert residual_calls(results_of, fused) == ["torch"]
    half = stock.bfloat16().arguments(torch.randn(2, 5, WIDTH).bfloat16(), torch.randn(2, 5, 3, WIDTH).bfloat16())
    assert fused(*half).dtype == stock(*half).dtype


@pytest.mark.parametrize("kind", [Mixer, FromList, BlocksFirst, BareQuery])
def test_fuse_finds_a_users_mixer(kind):
    model = nn.ModuleDict({"mixer": kind()})
    expected = results_of(model.mixer)
    assert hp_modules.fuse(model, quiet=True).replaced["mixer"] == "AttentionResiduals"
    assert_same_results(results_of(model.mixer), expected)
    assert residual_calls(results_of, model.mixer) == ["torch"]


class Windowed(FromList):
    def forward(self, finished, running):
        return super().forward(finished[-10:], running)


class Gapped(FromList):
    def forward(self, finished, running):
        return running if len(finished) == 40 else super().forward(finished, running)


class FirstAxis(Mixer):
    """Right for tokens `[T, H]` alone."""

    def mix(self, blocks):
        return (self.score(self.norm(blocks)).softmax(1) * blocks).sum(-2)


class Shortcut(Mixer):
    def forward(self, running, finished):
        return 2 * running if finished.shape[-2] == 0 else super().forward(running, finished)


@pytest.mark.parametrize(
    ("kind", "tokens", "blocks", "is_fused"),
    [
        (Windowed, (4,), 10, True),
        (Windowed, (4,), 11, False),
        (FromList, (4,), 70, True),
        (FromList, (4,), 257, False),
        (Gapped, (4,), 39, True),
        (Gapped, (4,), 40, False),
        (FirstAxis, (4,), 3, True),
        (FirstAxis, (2, 4), 3, False),
        (Shortcut, (4,), 1, True),
        (Shortcut, (4,), 0, False),
    ],
)
def test_a_call_that_no_trial_has_shown_runs_stock(kind, tokens, blocks, is_fused):
    stock = kind()
    fused = fused_copy(stock)
    arguments = stock.arguments(torch.randn(*tokens, WIDTH), torch.randn(*tokens, blocks, WIDTH))
    torch.testing.assert_close(fused(*arguments), stock(*arguments))
    assert bool(residual_calls(fused, *arguments)) == is_fused


def test_the_report_follows_whether_a_mixer_runs_stock():
    mixer, x = Windowed(), torch.randn(4, WIDTH)
    report = hp_modules.fuse(mixer, quiet=True)
    mixer([x] * 11, x)
    assert "no trial has shown" in report.partly[""]
    assert "" not in report.replaced
    mixer([x] * 10, x)
    assert (report.replaced[""], report.partly) == ("AttentionResiduals", {})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_torchs_default_epsilon(dtype):
    stock = Mixer()
    stock.norm.eps = None
    fused = fused_copy(stock.to(dtype))
    arguments = (1e-4 * torch.randn(4, WIDTH)).to(dtype), (1e-4 * torch.randn(4, 3, WIDTH)).to(dtype)
    ours, theirs = fused(*arguments).double(), stock(*arguments).double()
    assert (ours - theirs).norm() < max(4 * torch.finfo(dtype).eps, 1e-5) * theirs.norm()
    assert dtype != torch.float32 or residual_calls(fused, *arguments)


class Tower(nn.Module):
    """Sixteen sublayers in blocks of four, with the history as a list."""

    def __init__(self):
        super().__init__()
        self.mixers = nn.ModuleList(FromList() for _ in range(16))

    def forward(self, x):
        finished = []
        for index, mixer in enumerate(self.mixers):
            if index % 4 == 0:
                finished = [*finished, x]
            x = x + mixer(finished, x)
        return x


def test_a_model_saves_each_block_once():
    stock, x, storages = Tower(), torch.randn(2, 32, WIDTH, requires_grad=True), {}
    fused = fused_copy(stock)

    def pack(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        out = fused(x)
    large = [size for size in (each.untyped_storage().nbytes() for each in storages.values()) if size >= x.nbytes]
    assert large == [x.nbytes] * 32  # Each sublayer has a prefix and a result, and each block is some prefix.
    ours, theirs = (torch.autograd.grad(each.sin().sum(), x)[0] for each in (out, stock(x)))
    assert (ours - theirs).norm() < 1e-3 * theirs.norm()


def add_in_place(mixer, x):
    running = x.sin()
    for _ in range(2):
        running += mixer([x], running).tanh()
    return mixer([x], running).cos()


def fill_a_buffer(mixer, x):
    buffer = x.new_zeros(len(x), 3, WIDTH)
    for count in range(1, 4):
        buffer[:, count - 1] = x.sin()
        x = mixer(x, buffer[:, :count])
    return x.cos()


def change_a_block(mixer, x):
    block = x.sin()
    block += mixer([block], x)
    return block.cos()


def change_the_result(mixer, x):
    return mixer([x.sin()], x).mul_(2).cos()


def gradient_through(model, mixer, is_checkpointed):
    x = torch.randn(4, WIDTH, generator=torch.Generator().manual_seed(0)).requires_grad_()
    out = checkpoint(model, mixer, x, use_reentrant=False) if is_checkpointed else model(mixer, x)
    return torch.autograd.grad(out.sum(), x)[0]


@pytest.mark.parametrize("is_checkpointed", [False, True])
@pytest.mark.parametrize(("kind", "model"), [(FromList, add_in_place), (Mixer, fill_a_buffer)])
def test_a_model_may_go_on_writing_to_its_running_block_or_its_buffer(kind, model, is_checkpointed):
    stock = kind()
    fused = fused_copy(stock)
    ours, theirs = (gradient_through(model, each, is_checkpointed) for each in (fused, stock))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
    assert residual_calls(model, fused, torch.randn(4, WIDTH)) == ["torch"] * 3


@pytest.mark.parametrize("is_checkpointed", [False, True])
@pytest.mark.parametrize("model", [change_a_block, change_the_result])
def test_other_changes_in_place_raise_with_advice(model, is_checkpointed):
    with pytest.raises(RuntimeError, match="--skip AttentionResiduals"):
        gradient_through(model, fused_copy(FromList()), is_checkpointed)


class Particular(FromList):
    def forward(self, finished, running):
        if len(finished) > 12:
            raise LookupError("too many blocks")
        return super().forward([block for block in finished if block is not None], running)


def test_a_mixer_may_refuse_long_histories_and_pass_over_gaps():
    stock, (x, block) = Particular(), torch.randn(2, 4, WIDTH)
    fused = fused_copy(stock)
    assert residual_calls(fused, [block], x)
    torch.testing.assert_close(fused([None, block], x), stock([block], x))
    with pytest.raises(LookupError):
        fused([block] * 13, x)


def test_the_reason_for_a_mixer_of_lists_comes_from_a_trial_with_a_list():
    class Doubled(FromList):
        def forward(self, finished, running):
            return 2 * super().forward(finished, running)

    assert "does not compute that mixture" in hp_modules.fuse(Doubled(), quiet=True).skipped[""]


@pytest.mark.parametrize(
    "choose",
    [
        lambda finished, running: finished if finished and finished[-1] is running else [*finished, running],
        lambda finished, running: [*(block for block in finished if block is not running), running],
    ],
    ids=["last", "any"],
)
def test_a_mixer_that_counts_a_repeated_block_once_is_left_alone(choose):
    class Once(FromList):
        def forward(self, finished, running):
            return self.mix(torch.stack(self.choose(list(finished), running), -2))

    Once.choose = staticmethod(choose)
    stock, (embedded, running) = Once(), torch.randn(2, 4, WIDTH)
    fused = copy.deepcopy(stock)
    assert "given twice" in hp_modules.fuse(fused, quiet=True).skipped[""]
    torch.testing.assert_close(fused([embedded, running], running), stock([embedded, running], running))


def test_a_list_of_blocks_compiles():
    stock = FromList()
    compiled = torch.compile(fused_copy(stock), fullgraph=True, backend="aot_eager")
    prefix = torch.randn(4, WIDTH, requires_grad=True)
    blocks = [torch.randn(4, WIDTH), prefix]
    gradients = (torch.autograd.grad(each(blocks, prefix).sin().sum(), prefix) for each in (compiled, stock))
    torch.testing.assert_close(*gradients)


def test_arguments_by_keyword():
    stock, prefix, history = Mixer(), torch.randn(4, WIDTH), torch.randn(4, 2, WIDTH)
    fused = hp_modules.AttentionResiduals(module=stock)
    torch.testing.assert_close(fused(finished=history, running=prefix), stock(prefix, history))
    assert residual_calls(fused, prefix, finished=history)
    with pytest.raises(TypeError, match="older"):
        fused(prefix, older=history)


def variant(mix):
    return type("Variant", (Mixer,), {"mix": mix})()


@pytest.mark.parametrize(
    "mix",
    [
        lambda self, blocks: (self.score(self.norm(blocks)).sigmoid() * blocks).sum(-2),
        lambda self, blocks: (self.score(self.norm(blocks)).softmax(-2) * self.norm(blocks)).sum(-2),
        lambda self, blocks: Mixer.mix(self, blocks).clamp(-100, 100),
        lambda self, blocks: Mixer.mix(self, blocks[..., -2:, :]),
        lambda self, blocks: nn.functional.dropout(Mixer.mix(self, blocks), 0.1, self.training),
        lambda self, blocks: Mixer.mix(self, blocks) + blocks[..., -1, :],
        lambda self, blocks: (self.score(self.norm(blocks.detach())).softmax(-2) * blocks).sum(-2),
        lambda self, blocks: Mixer.mix(self, blocks) if blocks.shape[0] < 512 else blocks.mean(-2),
    ],
    ids=[
        "sigmoid",
        "weighted values",
        "clamp",
        "last blocks only",
        "dropout",
        "skip connection",
        "detached keys",
        "by size",
    ],
)
def test_a_module_that_computes_something_else_is_refused(mix):
    with pytest.raises(TypeError, match=r"cannot replace layers\.0: on trial inputs"):
        hp_modules.AttentionResiduals(module=variant(mix).eval(), module_fqn="layers.0")


@pytest.mark.parametrize(
    ("build", "options", "reason"),
    [
        (BareQuery, {"norm_eps": 1e-6}, "on trial inputs"),
        (lambda: nn.Linear(4, 4), {}, "must take a prefix and a history"),
        (lambda: nn.Bilinear(4, 4, 4), {}, "must hold a query"),
    ],
)
def test_refusals_give_their_reason(build, options, reason):
    with pytest.raises(TypeError, match=reason):
        hp_modules.AttentionResiduals(module=build(), **options)


def test_the_trial_leaves_no_trace():
    stock, seen = Mixer().eval(), []
    for part in stock.modules():
        part.register_forward_hook(lambda *_: seen.append(True))
    weights, random_state = copy.deepcopy(stock.state_dict()), torch.get_rng_state()
    hp_modules.AttentionResiduals(module=stock)
    assert not seen
    assert not any(part.training for part in stock.modules())
    assert torch.equal(torch.get_rng_state(), random_state)
    torch.testing.assert_close(stock.state_dict(), weights, rtol=0, atol=0)


@pytest.mark.parametrize("mode", [FakeTensorMode, lambda: torch.device("meta")], ids=["fake", "meta"])
def test_a_module_without_values_can_be_replaced(mode):
    with mode():
        fused = hp_modules.AttentionResiduals(module=Mixer())
        assert residual_calls(fused, torch.empty(4, WIDTH), torch.empty(4, 2, WIDTH)) == ["torch"]


def test_an_adapter_added_later_is_not_bypassed():
    stock = Mixer()
    fused = hp_modules.AttentionResiduals(module=stock)
    stock.score = fused.score = nn.Sequential(stock.score, nn.Tanh())
    assert_same_results(results_of(fused), results_of(stock))


def test_from_a_plan_twice_then_copied_and_compiled(tmp_path):
    path = tmp_path / "plan.yaml"
    path.write_text(
        "plan_overrides:\n- match: mixer\n  replace: {kind: module, implementation: hp_modules.AttentionResiduals}\n"
    )
    model, plan = nn.ModuleDict({"mixer": Mixer()}), hp_modules.load_plan(path)
    expected = results_of(model.mixer)
    assert list(hp_modules.apply_plan(model, plan, quiet=True).replaced) == ["mixer"]
    assert list(hp_modules.apply_plan(model, plan, quiet=True).unchanged) == ["mixer"]
    for module in (copy.deepcopy(model.mixer), pickle.loads(pickle.dumps(model.mixer))):
        assert_same_results(results_of(module), expected)
        assert residual_calls(results_of, module)
    model.mixer.compile(fullgraph=True, backend="aot_eager")
    assert_same_results(results_of(model.mixer), expected)

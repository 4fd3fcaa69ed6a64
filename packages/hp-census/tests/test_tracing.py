"""The tracer, on modules small enough to count by hand."""

import copy
import functools
import itertools
from typing import NamedTuple

import pytest
import torch
from census_support import allocations, real_model, real_peak_bytes, real_saved_bytes, small_census
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from hp_census import CensusError, _run, census
from hp_census._setup.structure import count_experts
from hp_census._trace.cpu_scratch import scratch_bytes

ROWS, WIDTH = 512, 32
ONE = ROWS * WIDTH * 4  # the bytes of one activation


class Formula(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(WIDTH))
        self.formula = formula

    def forward(self, x):
        return self.formula(x + self.weight)


def priced(model, **options):
    return census(model, torch.randn(ROWS, WIDTH), **{"device": "cpu", **options})


def assert_as_real(model):
    report, x = priced(model), torch.randn(ROWS, WIDTH)
    assert report.saved_bytes == real_saved_bytes(model, lambda: model(x).sum())
    assert report.peak_bytes == pytest.approx(real_peak_bytes(model, lambda: model(x).sum(), [x]), rel=0.002)


def test_a_storage_counts_once_and_whole():
    assert priced(Formula(lambda x: x[:1].sin() + x[1:2].cos() * 2)).saved_bytes == ONE


def test_a_graph_that_the_forward_drops_is_not_kept_alive():
    def formula(x):
        for _ in range(20):
            x.exp().exp().sum()
        return x.tanh()

    report = priced(Formula(formula))
    assert report.saved_bytes == ONE
    assert report.peak_bytes < 5 * ONE


def test_gradients_are_added_up_in_place_as_in_a_real_run():
    assert_as_real(Formula(lambda x: (x * 2).sum() + (x * 3).sum() + (x * 4).sum()))


def test_a_gathers_gradient_is_scattered_in_place_as_in_a_real_run():
    assert_as_real(Formula(lambda x: x.repeat(8, 1).gather(0, torch.zeros(1, WIDTH, dtype=torch.long))))


def test_the_operator_that_saved_a_tensor_is_named():
    model = nn.Sequential(nn.Linear(WIDTH, 8 * WIDTH), nn.Tanh(), nn.Linear(8 * WIDTH, 1))
    report = priced(model)
    assert report.saved_by_module == {"1": 8 * ONE, "0": ONE}
    held = {"bytes": 8 * ONE, "count": 1, "shape": [ROWS, 8 * WIDTH], "dtype": "float32", "saved": True}
    assert {**held, "module": "1", "operator": "tanh"} in report.largest_tensors


def test_code_that_branches_on_its_inputs_takes_the_real_branch():
    class Trimmed(Formula):
        def forward(self, x, keep):
            return (x + self.weight)[keep][: keep.sum().item() // 2].exp()

    keep = torch.arange(ROWS) < 64
    report = census(Trimmed(None), (torch.randn(ROWS, WIDTH), keep), device="cpu")
    assert report.saved_bytes == 32 * WIDTH * 4 + ROWS


@pytest.mark.parametrize(
    "formula",
    [
        lambda x: x * x.max().item(),
        lambda x: x[x > 0],
        lambda x: x[: x.argmax(1).tolist()[0]],
        lambda x: x[: torch.zeros(2, dtype=torch.long).add_(x[0, 0].long()).tolist()[0]],
    ],
)
def test_values_that_depend_on_the_weights_are_not_guessed(formula):
    with pytest.raises(CensusError, match=r"cannot price Sequential at 0: .*without weights those are not known"):
        priced(nn.Sequential(Formula(formula)))


def test_the_callers_module_and_random_state_are_untouched():
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Dropout()).eval()
    x = torch.randn(ROWS, WIDTH)
    before, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with torch.no_grad():
        report = census(model, x, device="cpu", dtype="bf16", recompute="full")
    assert report.parameter_bytes == 2 * (WIDTH * WIDTH + 3 * WIDTH)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert not model.training
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize(
    "context",
    [FakeTensorMode, functools.partial(torch.autograd.set_detect_anomaly, True), lambda: torch.device("meta")],
)
def test_the_callers_modes_change_nothing(context):
    def price():
        model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.GELU())
        return priced(model, dtype="bf16"), small_census("llama", seq_len=8)

    plain = price()
    with context():
        assert price() == plain


def test_a_compiled_module_is_priced_and_nothing_is_compiled():
    graphs, model = [], Formula(torch.exp)
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
    frames = torch._dynamo.utils.counters["frames"]["total"]
    assert priced(compiled).peak_bytes == priced(model).peak_bytes
    assert (graphs, torch._dynamo.utils.counters["frames"]["total"]) == ([], frames)


@pytest.mark.skipif(not hasattr(torch._C._autograd, "_make_saved_tensor"), reason="older checkpoints use a node")
def test_a_checkpoint_is_named_as_the_holder_of_its_input():
    report = priced(Stack(lambda layer, x, state: x), recompute="full")
    held = [tensor for tensor in report.largest_tensors if tensor["saved"] and tensor["module"].startswith("layers")]
    assert {tensor["operator"] for tensor in held} == {"checkpoint"}


def test_what_the_settings_do_not_show_is_noted():
    model = real_model("llama")
    assert census(model, seq_len=8).notes == []
    getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
    notes = " ".join(census(model, seq_len=8, backend="triton").notes)
    assert "gradient checkpointing switched on" in notes
    assert "--backend is for the modules that a plan replaces" in notes


def test_only_step_counters_stay_on_the_host_even_where_a_parameter_is_a_scalar():
    model = Formula(torch.exp)
    model.weight = nn.Parameter(torch.ones(()))
    assert [priced(model, device=device).optimizer_bytes for device in ("cpu", "cuda")] == [12, 8]


@pytest.mark.parametrize(("name", "declared", "count"), [("ffn", 4, 4), ("experts", None, None)])
def test_experts_are_known_by_what_their_module_declares(name, declared, count):
    module = nn.ParameterDict({"weight": nn.Parameter(torch.ones(4, 2, 2))})
    module.num_experts = declared
    assert count_experts(nn.ModuleDict({name: module})) == count


def test_a_loss_function_and_keyword_inputs():
    report = census(Formula(lambda x: x), {"x": torch.ones(ROWS, WIDTH)}, loss=lambda y: y.exp().mean(), device="cpu")
    assert report.saved_bytes == ONE


def test_a_module_without_a_backward_or_without_inputs_is_refused():
    with pytest.raises(CensusError, match="no backward"):
        priced(Formula(lambda x: x.detach()))
    with pytest.raises(CensusError, match="needs example inputs"):
        census(nn.Linear(2, 2))


class Layer(nn.Module):
    def __init__(self, layer_idx, step):
        super().__init__()
        self.layer_idx, self.step, self.linear = layer_idx, step, nn.Linear(WIDTH, WIDTH)

    def forward(self, x, state):
        return x + self.step(self, self.linear(x), state).tanh()


class Stack(nn.Module):
    def __init__(self, step, make_state=dict, call=lambda layer, *args: layer(*args), depth=6):
        super().__init__()
        self.first = nn.Linear(WIDTH, WIDTH)
        self.layers = nn.ModuleList(Layer(index, step) for index in range(depth))
        self.make_state, self.call = make_state, call

    def forward(self, x):
        state, x = self.make_state(), self.first(x)
        for layer in self.layers:
            x = self.call(layer, x, state)
        return x


class Holder:
    last = None


def _by_number(layer, x, state):
    return x.repeat(1, 4).sin()[:, :WIDTH] if layer.layer_idx % 3 == 2 else x


def _first_writes_a_dict(layer, x, state):
    return x * state.setdefault("keys", x.sigmoid())


def _each_reads_the_one_before(layer, x, state):
    before, state.last = state.last, x.sigmoid()
    return x if before is None else x * before


def _history_grows(layer, x, state):
    state.append(x)
    return torch.stack(state).softmax(0).sum(0)


def _first_marks_an_argument(layer, x, state):
    if not hasattr(state, "widened"):
        state.widened = state.float()
    return x * state.widened


def _mask_in_an_object():
    holder = Holder()
    holder.last = torch.ones(ROWS, WIDTH)
    return holder


class Masks(NamedTuple):
    scale: torch.Tensor


def _first_selects(layer, x, state):
    if state.last is None:
        state.last = x.argsort(1)
    return x.gather(1, state.last)


@pytest.mark.parametrize(
    ("step", "make_state"),
    [
        (lambda layer, x, state: x, dict),
        (_by_number, dict),
        (_first_writes_a_dict, dict),
        (_each_reads_the_one_before, Holder),
        (_history_grows, list),
        (_first_selects, Holder),
        (_first_marks_an_argument, lambda: torch.ones(ROWS, WIDTH, dtype=torch.bool)),
        (lambda layer, x, state: x * state.last, _mask_in_an_object),
        (lambda layer, x, state: x * state.scale, lambda: Masks(torch.ones(ROWS, WIDTH))),
    ],
)
def test_layers_that_read_their_number_or_each_others_state(step, make_state):
    assert_as_real(Stack(step, make_state))


def test_layers_that_the_model_checkpoints_itself():
    model = Stack(
        lambda layer, x, state: x.repeat(1, 8).sin()[:, :WIDTH], call=functools.partial(checkpoint, use_reentrant=False)
    )
    x = torch.randn(ROWS, WIDTH)
    assert priced(model).peak_bytes == pytest.approx(real_peak_bytes(model, lambda: model(x).sum(), [x]), rel=0.01)


def test_a_kind_of_layer_runs_once_whatever_the_depth():
    calls = []
    reports = [priced(Stack(lambda layer, x, state: calls.append(1) or x, depth=depth)) for depth in (4, 400)]
    assert len(calls) == 2
    assert [report.saved_bytes for report in reports] == [(1 + 2 * depth) * ONE for depth in (4, 400)]


def test_layers_that_hold_a_cycle_are_still_told_apart():
    def step(layer, x, state):
        calls.append(1)
        return x.repeat(1, layer.notes["repeats"]).sin()[:, :WIDTH]

    calls, model = [], Stack(step, depth=6)
    for number, layer in enumerate(model.layers):
        layer.notes = {"repeats": 1 + number % 2, "others": []}
        layer.notes["others"] += [layer.notes, layer.notes["others"]]
    priced(model)
    assert len(calls) == 2
    assert_as_real(model)


def test_a_model_that_inspects_its_layers_finds_them_as_they_are():
    def call(layer, x, state):
        assert "forward" not in vars(layer)
        assert not layer._forward_hooks
        return layer(x, state)

    assert_as_real(Stack(lambda layer, x, state: x, call=call))


def test_a_mask_that_the_layers_cache_counts_once_and_keeps_them_alike():
    calls, cache = [], {}

    def step(layer, x, state):
        calls.append(1)
        if "mask" not in cache:
            cache["mask"] = torch.ones(ROWS, WIDTH, dtype=torch.bool).triu()
        return x.masked_fill(cache["mask"], 0)

    assert priced(Stack(step, depth=20)).saved_bytes == 41 * ONE + ROWS * WIDTH
    assert len(calls) == 2


@pytest.mark.parametrize("options", [{}, {"recompute": "full"}, {"lora": 4}, {"device": "910b3"}], ids=str)
@pytest.mark.parametrize("model_type", ["llama", pytest.param("qwen3_next", marks=pytest.mark.exhaustive)])
def test_replaying_layers_gives_what_tracing_them_all_does(model_type, options, monkeypatch):
    def price():
        return small_census(model_type, {"num_hidden_layers": 8}, seq_len=64, dtype="bf16", **options).to_dict()

    replayed = price()
    monkeypatch.setattr(_run, "Runner", functools.partial(_run.Runner, replay_layers=False))
    traced = price()
    for key in ("saved_bytes", "saved_by_module", "gradient_bytes", "optimizer_bytes"):
        assert replayed[key] == traced[key]
    assert replayed["phase_peak_bytes"] == pytest.approx(traced["phase_peak_bytes"], rel=0.005)


aten = torch.ops.aten
HALF, FULL = torch.ones(96, 64, dtype=torch.bfloat16), torch.ones(96, 64)
HEADS = torch.ones(1, 192, 4, 16).transpose(1, 2)


@pytest.mark.parametrize(
    ("operator", "arguments"),
    [
        (aten.mul.Tensor, (HALF, FULL)),
        (aten.mul.Tensor, (FULL, FULL.T.contiguous().T)),
        (aten.mul_.Tensor, (HALF.clone(), FULL[:, :1])),
        (aten.gt.Tensor, (HALF, FULL)),
        (aten.gt.Scalar, (FULL, 0)),
        (aten.sum.dim_IntList, (FULL > 0, [1])),
        (aten.cumsum.default, (FULL > 0, 1)),
        (aten.cat.default, ([HALF, FULL],)),
        (aten.mean.dim, (HALF, [1])),
        (aten._softmax.default, (FULL[:, :32], 1, False)),
        (aten._softmax_backward_data.default, (FULL[:, :32], FULL[:, :32].contiguous(), 1, torch.float32)),
        (aten._safe_softmax.default, (FULL, 1)),
        (aten.logsumexp.default, (FULL, [1])),
        (aten.mm.default, (FULL[:1, :1].expand(64, 96), FULL)),
        (aten._scaled_dot_product_flash_attention_for_cpu.default, (HEADS, HEADS, HEADS)),
        (
            aten._scaled_dot_product_flash_attention_for_cpu_backward.default,
            (HEADS.contiguous(), HEADS, HEADS, HEADS, HEADS, HEADS[..., 0], 0.0, True),
        ),
    ],
    ids=lambda value: str(value) if callable(value) else "",
)
def test_a_cpu_kernels_scratch_is_what_the_allocator_sees(operator, arguments):
    results = []
    levels = [0, *itertools.accumulate(allocations(lambda: results.append(operator(*arguments))))]
    assert scratch_bytes(operator, arguments, results[0]) == pytest.approx(max(levels) - levels[-1], abs=1024)


def test_a_frozen_layer_may_copy_its_weight_for_each_row_of_a_slice():
    arguments, results = (HALF[:, None].contiguous(), HALF.T.expand(96, -1, -1)), []
    levels = [0, *itertools.accumulate(allocations(lambda: results.append(torch.bmm(*arguments))))]
    # oneDNN also takes a few KiB for each thread.
    assert scratch_bytes(aten.bmm.default, arguments, results[0]) == pytest.approx(
        max(levels) - levels[-1], abs=1 << 18
    )


def test_autocast_is_followed():
    class Mixed(nn.Linear):
        def forward(self, x):
            with torch.autocast("cpu", torch.bfloat16):
                return functional.gelu(super().forward(x))

    model, x = Mixed(WIDTH, WIDTH), torch.randn(ROWS, WIDTH)
    assert priced(model).saved_bytes == real_saved_bytes(model, lambda: model(x).sum()) == ONE

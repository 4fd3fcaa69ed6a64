"""The Ascend C kernels' own source, compiled for the host and run through the launch code that an NPU gets."""

from unittest import mock

import pytest
import torch
from bundled_support import KernelFault, installed, on_stand_in
from conformance import CustomOpConformance, typical
from ops_support import INTERPRETING, SUITES, assert_close, assert_matches_reference, on_backend
from torch._subclasses.fake_tensor import FakeTensorMode

import hp_ops
from hp_ops._bundled import build, launch
from hp_ops._cli.main import main
from hp_ops._conformance.cases import Draw
from hp_ops._conformance.compare import evaluate, expected_results
from hp_ops._core.chips import CHIPS
from hp_ops._core.kernel_op import ExpandKernelOps
from hp_ops._core.simulation import Simulation, simulate
from hp_ops._ops.attention_residuals.cases import _case as attention_case
from hp_ops._ops.causal_filter.cases import _aggregate as aggregate_case
from hp_ops._ops.causal_filter.cases import _conv as conv_case
from hp_ops._ops.causal_filter.cases import _packed as packed_case
from hp_ops._ops.mhc_post.cases import case as mhc_case

pytestmark = [
    pytest.mark.skipif(not INTERPRETING, reason="the stand-in takes CPU tensors"),
    pytest.mark.stack_independent,
]

BACKEND = "ascendc_bundled"
MHC, ATTENTION = SUITES["mhc_post"], SUITES["block_attention_residuals"]
AGGREGATE, CONV = SUITES["aggregate_hidden"], SUITES["causal_conv1d"]


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cache")
    with installed(folder):
        assert main(["build"]) == 0
    return folder


@pytest.fixture(autouse=True)
def launches(cache):
    with installed(cache), on_stand_in() as reports:
        yield reports


def check(suite, case, dtype=torch.float32, **options):
    return assert_matches_reference(suite, BACKEND, case(Draw(dtype)), dtype, **options)


class TestBundled(CustomOpConformance):
    backend = BACKEND

    def test_a_dry_run_loads_and_launches_nothing(self, suite, tmp_path):
        planned = []
        for case in suite.model_sizes.values():
            simulation = Simulation(CHIPS["910b3"], dry_run=True, on_launch=planned.append)
            with installed(tmp_path), simulate(simulation), FakeTensorMode(), ExpandKernelOps():
                arguments = case(Draw(torch.bfloat16, values=False))
                assert evaluate(on_backend(suite, BACKEND), arguments, gradient=torch.ones_like)
        assert not planned

    @pytest.mark.parametrize("chip", ["cpu", "cuda", "950"])
    def test_other_chips_are_refused(self, suite, chip):
        with simulate(Simulation(CHIPS[chip])), pytest.raises(ValueError, match=f"A3 .*, not for {chip}"):
            suite.function(**typical(suite), backend=BACKEND)

    def test_auto_never_takes_it(self, suite):
        assert "never" in hp_ops.explain_backend(suite.function, **typical(suite)).passed_over[BACKEND]


SIZES = {
    "mhc_post at a model's width": (MHC, mhc_case(4, n=4, width=7168)),
    "the most streams": (MHC, mhc_case(2, n=16, width=1000)),
    "the widest tile": (MHC, mhc_case(2, n=1, width=13400)),
    "residuals at a model's width": (ATTENTION, attention_case(4, 8, 7168)),
    "residuals of one whole tile": (ATTENTION, attention_case(7, 4, 576)),
    "the most blocks": (ATTENTION, attention_case(2, 63, 200)),
    "runs that end within rows": (AGGREGATE, aggregate_case(77, 2, 100)),
    "rows shorter than the window": (AGGREGATE, aggregate_case(2, 90, 70)),
    "the filter at a model's width": (AGGREGATE, aggregate_case(5, 2, 7168)),
    "runs that end within sequences": (CONV, packed_case([0, 1, 66, 68, 133, 200], 100, 4)),
    "the most taps": (CONV, conv_case(1, 131, 70, 128)),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=["fp32", "fp16"])
@pytest.mark.parametrize("size", SIZES)
def test_sizes_that_fill_the_buffer_or_split_the_work(size, dtype):
    check(*SIZES[size], dtype)


def test_scores_that_overflow_exp_and_leave_one_block_all_the_weight():
    """fp32 holds a score of 100 to 1e-5, and exp turns that into the relative error of the other blocks' shares."""
    arguments = attention_case(4, 15, 64, spread=60.0)(Draw(torch.float32))
    assert_close(evaluate(on_backend(ATTENTION, BACKEND), arguments), expected_results(ATTENTION, arguments), 1e-4)


def test_a_frozen_filter_across_runs():
    check(*SIZES["runs that end within rows"], frozen=["weight"])
    check(*SIZES["runs that end within sequences"], frozen=["weight", "bias"])


@pytest.mark.parametrize(
    ("suite", "case", "counts"),
    [
        (MHC, lambda n, width: mhc_case(1, n=n, width=width), range(1, 17)),
        (ATTENTION, lambda blocks, width: attention_case(1, blocks, width), range(1, 64, 2)),
        (CONV, lambda taps, width: conv_case(1, 1, width, taps), [*range(1, 9), 31, 64, 128]),
    ],
    ids=["streams", "blocks", "taps"],
)
def test_the_largest_tile_fits_whatever_the_count(suite, case, counts):
    """The launch code and the kernels each count the buffers. A row of one largest tile shows whether they agree."""
    backend = f"hp_ops._ops.{suite.function.__module__.split('.')[2]}.ascendc_bundled_backend"

    def largest(chip, width, *floats):
        return max(launch.tile_columns(chip, size, *floats) for size in range(64, 16384, 64))

    for count in counts:
        with mock.patch(f"{backend}.tile_columns", largest):
            check(suite, case(count, 8))


@pytest.mark.parametrize(
    ("suite", "case", "reason"),
    [
        (MHC, mhc_case(1, n=17, width=8), "num_stream is 17"),
        (ATTENTION, attention_case(1, 64, 8), "history has 64 blocks"),
        (AGGREGATE, aggregate_case(2, 1, 8, 129), "weight has 129 taps"),
        (CONV, conv_case(1, 2, 8, 129), "weight has 129 taps"),
    ],
)
def test_counts_past_the_limits_are_refused(suite, case, reason, launches):
    with pytest.raises(ValueError, match=reason):
        suite.function(**case(Draw(torch.float32)), backend=BACKEND)
    assert not launches


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["fp16", "bf16"])
def test_every_half_precision_value_is_widened_and_rounded_as_torch_does(dtype):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(1, 1, -1)
    weight = torch.full((1, 2**16), 1.5)
    out = hp_ops.causal_conv1d(x, weight, backend=BACKEND)
    torch.testing.assert_close(out, (x.float() * 1.5).to(dtype), rtol=0, atol=0, equal_nan=True)


def test_nan_crosses_neither_a_mask_nor_a_boundary():
    x, weight = torch.ones(1, 6, 8), torch.ones(3, 8)
    x[0, 2] = torch.nan
    packed = hp_ops.causal_conv1d(x, weight, cu_seqlens=torch.tensor([0, 3, 6]), backend=BACKEND)
    assert packed[0, 3:, 0].tolist() == [1, 2, 3]
    mask = torch.tensor([[True, True, False, False, False, True]])
    assert hp_ops.aggregate_hidden(x[0, :, None], weight, mask, backend=BACKEND)[:, 0, 0].tolist() == [1, 2, 0, 0, 0, 3]


@pytest.mark.parametrize("stride", [0, 2**31 + 64], ids=["the same memory", "over 4 GiB apart"])
def test_rows_that_one_copy_cannot_reach(stride):
    torch._C._set_deterministic_algorithms(False)  # unfilled pages are never mapped
    arguments = attention_case(1, 2, 40)(Draw(torch.bfloat16))
    history = torch.empty_strided((1, 2, 40), (0, stride, 1), dtype=torch.bfloat16)
    for block in range(2):
        history[:, block] = arguments["history"][:, block]
    assert_matches_reference(ATTENTION, BACKEND, {**arguments, "history": history}, torch.bfloat16)


def check_last_token(suite, small_case, wide_names, frozen):
    """Gives the end of a huge call a small call's values, and runs only the core that gets them."""
    torch._C._set_deterministic_algorithms(False)
    small = small_case(Draw(torch.bfloat16))
    huge = next(iter(suite.huge.values()))(Draw(torch.bfloat16, values=False))
    for name, value in small.items():
        if name in wide_names:
            huge[name][-len(value) :] = value
        else:
            huge[name] = value

    def ones_at_the_end(output):
        gradient = output.new_empty(output.shape)
        gradient[-1] = 1
        return gradient

    with on_stand_in(cores=8192, only_last_core=True):
        results = evaluate(on_backend(suite, BACKEND), huge, frozen=frozen, gradient=ones_at_the_end)
    assert max(result.numel() for result in results.values()) > 2**31
    expected = expected_results(suite, small, frozen=frozen, gradient=torch.ones_like)
    ends = [{name: value[-1].flatten()[-64:] for name, value in found.items()} for found in (results, expected)]
    assert_close(*ends, suite.tolerance(torch.bfloat16))


HUGE = {
    "mhc_post": (MHC, mhc_case(1, n=4, width=256), ["x", "residual", "h_post", "h_res"], []),
    "residuals": (ATTENTION, attention_case(1, 8, 2048), ["prefix", "history"], ["projection", "norm_weight"]),
    "filter": (AGGREGATE, aggregate_case(3, 8, 4096, masked=False), ["input_tensor"], ["weight"]),
}


@pytest.mark.parametrize("name", HUGE)
def test_offsets_beyond_32_bits(name):
    check_last_token(*HUGE[name])


@pytest.mark.parametrize(
    ("suite", "case", "rows_read", "rows_written"),
    [
        # Rows of bf16 for one token, forward and backward: the least that the operator can move.
        (MHC, mhc_case(3, n=4, width=7168), (5, 9), (4, 5)),
        (AGGREGATE, aggregate_case(1024, 1, 256, masked=False), (1, 2), (1, 1)),
        # Each block also has two fp32 statistics, and each token adds to an fp32 row of the query's gradient.
        (ATTENTION, attention_case(96, 8, 576), (9, 10), (1 + 9 * 4 / 576, 9 + 2)),
    ],
    ids=["mhc_post", "aggregate_hidden", "residuals of one tile"],
)
def test_each_tensor_is_moved_once(suite, case, rows_read, rows_written, launches):
    arguments = case(Draw(torch.bfloat16))
    evaluate(on_backend(suite, BACKEND), arguments)
    row = next(iter(arguments.values())).nbytes
    assert [report.bytes_read / row for report in launches] == pytest.approx(rows_read, rel=0.03)
    assert [report.bytes_written / row for report in launches] == pytest.approx(rows_written, rel=0.03)


def test_wide_residuals_are_read_less_than_twice(launches):
    arguments = attention_case(3, 8, 7168)(Draw(torch.bfloat16))
    evaluate(on_backend(ATTENTION, BACKEND), arguments)
    forward, backward = (report.bytes_read / arguments["prefix"].nbytes for report in launches)
    assert 9 < forward - 2 < 2 * 9  # less the fp32 query
    assert 10 < backward - 2 < 2 * 10


def test_the_stream_is_read_anew_for_each_launch():
    """That is what empties torch_npu's task queue."""
    with mock.patch.object(launch._npu(), "current_stream", wraps=launch._npu().current_stream) as current_stream:
        check(MHC, mhc_case(2, n=2, width=8))
    assert current_stream.call_count == 2


ATOMIC_COPY = "AscendC::DataCopyPad(sums, copy, AscendC::DataCopyExtParams(1, transfer.bytes, 0, 0, 0));"
PLANTED = {
    "misaligned": ("raw[row * transfer.pitch], transfer.Row(row)", "raw[row * transfer.pitch + 4], transfer.Row(row)"),
    "overflow": ("InitBuffer(incoming_, 2, rows * columns", "InitBuffer(incoming_, 2, (rows - 1) * columns"),
    "never freed": ("incoming_.FreeTensor(raw);", ""),
    "race: an earlier write": ("AscendC::PipeBarrier<PIPE_V>();", ""),
    "race: an earlier write may": ("Await<AscendC::HardEvent::V_S>();", ""),
    "race: an earlier read": ("Await<AscendC::HardEvent::S_V>();", ""),
    "race: two copies": (ATOMIC_COPY, ATOMIC_COPY * 2),
    "race: two cores": ("first(count * AscendC::GetBlockIdx() / AscendC::GetBlockNum())", "first(0)"),
    "outside every argument": ("count = Least(columns_, width_ - column);", "count = columns_;"),
    "atomic copy": ("AscendC::SetAtomicNone();", ""),
}


def build_with(old, new, folder, tmp_path):
    """Compile and load one folder against a device.h with one change."""
    text = build._HEADER.read_text()
    assert text.count(old) == 1
    (tmp_path / "device.h").write_text(text.replace(old, new))
    with mock.patch.multiple(build, _HEADER=tmp_path / "device.h", all_folders=lambda: [folder]):
        build.build_libraries(print)
        launch.Launcher(folder).load()


@pytest.mark.stack_independent
class TestPlantedFaults:
    @pytest.mark.parametrize("message", PLANTED)
    def test_a_broken_rule_is_caught(self, message, tmp_path):
        with installed(tmp_path):
            build_with(*PLANTED[message], "attention_residuals", tmp_path)
            with pytest.raises(KernelFault, match=message):
                check(ATTENTION, attention_case(5, 2, 72))

    def test_bf16_arithmetic_does_not_compile(self, tmp_path):
        halves = "from.ReinterpretCast<bfloat16_t>()"
        cast = f"AscendC::Cast(to, {halves}, AscendC::RoundMode::CAST_NONE, count);"
        with installed(tmp_path), pytest.raises(build.BuildError) as caught:
            build_with(cast, f"AscendC::Mul({halves}, {halves}, {halves}, count);", "mhc_post", tmp_path)
        assert "LocalTensor<bfloat16_t>" in caught.value.log

    def test_an_offset_cut_to_32_bits_is_caught(self, tmp_path):
        with installed(tmp_path):
            build_with("address + start * size", "address + int32_t(start) * size", "causal_filter", tmp_path)
            with pytest.raises(KernelFault, match="outside every argument"):
                check_last_token(*HUGE["filter"])

    def test_a_tile_too_large_for_the_chip_is_caught(self):
        with mock.patch.object(launch, "_RESERVED_BYTES", -(2**16)), pytest.raises(KernelFault, match="buffer is full"):
            check(*SIZES["mhc_post at a model's width"])

"""`auto` checks a back end before it trusts it, and the check leaves no trace."""

import os
import random
import subprocess
import sys
import threading
import warnings
from unittest import mock

import pytest
import torch
from ops_support import DEVICE, SUITES, RecordKernelOps, assert_matches_reference, draw_for
from torch._dynamo.testing import CompileCounter
from torch.utils.checkpoint import checkpoint
from torch_npu_stand_in import torch_npu_installed

import hp_eager
import hp_ops
from hp_ops._core.backends import REGISTRY
from hp_ops._core.launch import Launch
from hp_ops._self_check import fingerprint
from hp_ops.backends import Backend, Kernel, record_backends, register
from hp_ops.simulation import simulate

pytestmark = [pytest.mark.usefixtures("registry"), pytest.mark.filterwarnings("error:auto passes over")]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HP_OPS_CHECK_CACHE", str(tmp_path / "checks"))
    return tmp_path / "checks"


def plug_in(spoil=lambda out: out, operator="rms_norm", name="planted", priority=50, **options):
    """Registers a kernel that `auto` prefers. Returns the list of the main tensors that the self-check gave it."""
    checked = []

    def run(**arguments):
        if not torch.compiler.is_dynamo_compiling() and "self-check" in threading.current_thread().name:
            checked.append(next(iter(arguments.values())))
        return spoil(getattr(hp_eager, operator)(**arguments))

    REGISTRY.pop(name, None)
    register(Backend(name, {operator: Kernel(run, **options)}, priority={DEVICE: priority}))
    return checked


def rows(count=8, width=32, **options):
    return torch.randn(count, width, device=DEVICE, **options).requires_grad_()


def crash(out):
    raise RuntimeError("ub overflow\n\x1b[2Jin the kernel")


class WrongBackward(torch.autograd.Function):
    forward = staticmethod(lambda ctx, out: out.clone())
    backward = staticmethod(lambda ctx, d_out: 1.05 * d_out)


class CrashingBackward(WrongBackward):
    backward = staticmethod(lambda ctx, d_out: crash(d_out))


FAULTS = {
    "wrong": (lambda out: 1.05 * out, "is off by 5.0e-02"),
    "wrong backward": (WrongBackward.apply, r"d \w+ is off by 5.0e-02"),
    "NaN": (lambda out: out * torch.nan, "is off by inf"),
    "no gradient": (torch.Tensor.detach, r"d \w+ is off by inf"),
    "another dtype": (lambda out: out.double(), "output 0 is torch.float64"),
    "crash": (crash, r"RuntimeError: ub overflow \?\[2Jin the kernel"),
    "crashing backward": (CrashingBackward.apply, "RuntimeError: ub overflow"),
    "exit": (lambda out: sys.exit(3), "SystemExit"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_kernel_is_passed_over_with_one_warning_and_the_step_is_right(fault):
    spoil, cause = FAULTS[fault]
    plug_in(spoil)
    suite = SUITES["rms_norm"]
    with pytest.warns(RuntimeWarning, match=f"passes over planted for rms_norm: .*{cause}") as caught:  # noqa: PT031
        for case in ("typical", "offset", "typical"):
            assert_matches_reference(suite, "auto", suite.cases[case](draw_for()))
    assert len([warning for warning in caught if "passes over" in str(warning.message)]) == 1


def test_the_next_back_end_is_checked_and_taken():
    plug_in(crash)
    checked = plug_in(name="second", priority=40)
    with record_backends() as ran, pytest.warns(RuntimeWarning, match="planted"):
        hp_ops.rms_norm(rows(), None)
    assert (ran, len(checked)) == ({"rms_norm": {"second"}}, 1)


def test_a_named_back_end_is_not_checked_and_never_falls_back():
    checked, x = plug_in(lambda out: 2 * out), rows()
    torch.testing.assert_close(hp_ops.rms_norm(x, None, backend="planted"), 2 * hp_eager.rms_norm(x, None))
    assert not checked
    plug_in(crash)
    with pytest.warns(RuntimeWarning):
        hp_ops.rms_norm(x, None)
    with pytest.raises(RuntimeError, match="ub overflow"):
        hp_ops.rms_norm(x, None, backend="planted")


def test_each_kind_is_checked_once_and_has_its_own_verdict():
    checked = plug_in(lambda out: 1.05 * out if out.dtype == torch.bfloat16 else out)
    for count in (8, 9, 700):
        hp_ops.rms_norm(rows(count), None)
    assert [tuple(x.shape) for x in checked] == [(17, 32)]
    with pytest.warns(RuntimeWarning):
        hp_ops.rms_norm(rows(dtype=torch.bfloat16), None)
    assert hp_ops.explain_backend(hp_ops.rms_norm, rows(), None).backend == "planted"
    choice = hp_ops.explain_backend(hp_ops.rms_norm, rows(dtype=torch.bfloat16), None)
    assert "failed its check" in choice.passed_over["planted"]


def test_a_call_without_gradients_needs_no_backward_and_vouches_for_none():
    plug_in(CrashingBackward.apply)
    with record_backends() as ran, torch.inference_mode():
        hp_ops.rms_norm(rows(), None)
    assert ran == {"rms_norm": {"planted"}}
    with pytest.warns(RuntimeWarning):
        hp_ops.rms_norm(rows(), None).sum().backward()


def test_the_case_runs_under_the_callers_autocast():
    plug_in(lambda out: 1.05 * out if torch.is_autocast_enabled(DEVICE) else out)
    hp_ops.rms_norm(rows(), None)
    with torch.autocast(DEVICE, torch.bfloat16), pytest.warns(RuntimeWarning):
        hp_ops.rms_norm(rows(), None)


def test_a_kernel_that_refuses_the_small_case_gets_a_larger_one_or_no_trust():
    checked = plug_in(refuse=lambda chip, x, **_: "ragged" if len(x) % 32 else None)
    hp_ops.rms_norm(rows(64), None)
    assert [len(x) for x in checked] == [32]
    plug_in(refuse=lambda chip, x, **_: "too short" if len(x) < 2000 else None, name="long", priority=60)
    with pytest.warns(RuntimeWarning, match="no case that is small enough to check .*too short"):
        hp_ops.rms_norm(rows(2000), None)


def test_a_kernel_that_hangs_is_passed_over():
    released = threading.Event()
    plug_in(lambda out: released.wait() and out)
    with mock.patch("hp_ops._self_check.trial.PATIENCE", 0.2), pytest.warns(RuntimeWarning, match="no answer"):
        hp_ops.rms_norm(rows(), None)
    released.set()
    for thread in threading.enumerate():
        if "self-check" in thread.name:
            thread.join()


@pytest.mark.parametrize(
    ("operator", "option", "first", "second"),
    [
        ("rms_norm", "eps", 0.0, 1e-6),
        ("attention", "scale", 0.25, 0.1),
        ("linear_cross_entropy", "softcap", None, 30.0),
    ],
)
def test_a_kernel_that_ignores_an_option_is_passed_over_where_that_matters(operator, option, first, second):
    def run(**arguments):
        return getattr(hp_eager, operator)(**{**arguments, option: first})

    register(Backend("planted", {operator: Kernel(run)}, priority={DEVICE: 50}))
    suite = SUITES[operator]
    arguments = suite.cases["typical"](draw_for(torch.bfloat16))
    suite.function(**{**arguments, option: first})
    with pytest.warns(RuntimeWarning, match="is off by"):
        suite.function(**{**arguments, option: second})


def test_a_kernel_that_writes_to_its_input_or_cannot_be_loaded_is_passed_over():
    def overwrite(x, weight, eps, offset):
        return x.copy_(hp_eager.rms_norm(x, weight, eps))

    register(Backend("planted", {"rms_norm": Kernel(overwrite)}, priority={DEVICE: 50}))
    register(Backend("absent", {"rms_norm": Kernel(overwrite)}, {DEVICE: 60}, mock.Mock(side_effect=OSError("no .so"))))
    with pytest.warns(RuntimeWarning, match="it wrote to x"):
        hp_ops.rms_norm(rows().detach(), None)
    with pytest.raises(OSError, match=r"no \.so"):
        hp_ops.rms_norm(rows(), None, backend="absent")


def test_a_kernel_for_inference_alone_is_checked_without_autograd():
    checked = plug_in(refuse=lambda chip, **_: "no backward" if torch.is_grad_enabled() else None)
    with torch.no_grad():
        hp_ops.rms_norm(rows(), None)
    assert len(checked) == 1


def test_a_device_that_was_already_unusable_condemns_no_kernel():
    plug_in()
    broken = mock.patch("hp_ops._self_check.trial.evaluate", side_effect=RuntimeError("device-side assert"))
    with broken, pytest.warns(RuntimeWarning, match="even without it"):
        hp_ops.rms_norm(rows(), None)
    checked = plug_in()
    hp_ops.rms_norm(rows(), None)
    assert len(checked) == 1


def test_a_compiled_kernel_may_first_be_met_in_a_compiled_model():
    run = torch.compile(lambda x, weight, eps, offset: hp_eager.rms_norm(x, weight, eps), backend="eager")
    register(Backend("planted", {"rms_norm": Kernel(run)}, priority={DEVICE: 50}))
    with mock.patch("hp_ops._self_check.trial.PATIENCE", 60), record_backends() as ran:
        torch.compile(lambda x: hp_ops.rms_norm(x, None), fullgraph=True, backend="eager")(rows())
    assert ran == {"rms_norm": {"planted"}}


def test_a_rebuilt_binary_of_the_same_size_is_another_kernel(tmp_path):
    for name in ("before", "after!"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "kernel.so").write_text(name)
    assert fingerprint._digest(str(tmp_path / "before")) != fingerprint._digest(str(tmp_path / "after!"))


def test_explaining_and_dry_runs_check_nothing():
    checked = plug_in(crash)
    assert hp_ops.explain_backend(hp_ops.rms_norm, rows(), None).backend == "planted"
    checked = plug_in()
    with simulate(DEVICE, dry_run=True):
        hp_ops.rms_norm(rows(), None)
    assert not checked


@pytest.mark.skipif(DEVICE != "cpu", reason="the stand-in computes on the host")
def test_a_vendor_norm_five_percent_off_gives_way_to_our_kernel_and_that_to_torch():
    x, weight = rows(dtype=torch.bfloat16), torch.ones(32, dtype=torch.bfloat16)
    with torch_npu_installed():
        library = sys.modules["torch_npu"]
        right = library.npu_rms_norm
        with simulate("910b3") as record:
            hp_ops.rms_norm(x, weight)
        assert record.choices == {"rms_norm": {"ascendc"}}
        wrong = mock.patch.object(library, "npu_rms_norm", lambda *given, **eps: (1.05 * right(*given, **eps)[0], None))
        with wrong, simulate("910b3") as record, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            warnings.simplefilter("ignore", DeprecationWarning)  # An old Triton's interpreter has them from numpy.
            hp_ops.rms_norm(x, weight)
            with mock.patch.object(Launch, "run", side_effect=RuntimeError("not compiled")):
                hp_ops.rms_norm(x.float(), weight).sum().backward()
    assert record.choices == {"rms_norm": {"triton", "torch"}}
    assert [str(warning.message).split()[3] for warning in caught] == ["ascendc", "triton"]


@pytest.mark.parametrize("step", ["grouped_matmul", "swiglu", "moe_token_unpermute"])
@pytest.mark.parametrize("case", ["typical", "gpt-oss"])
def test_the_steps_of_the_experts_are_checked(step, case):
    suite = SUITES["moe_experts"]
    plug_in(operator=step)
    with record_backends() as ran:
        assert_matches_reference(suite, "auto", suite.cases[case](draw_for(torch.bfloat16)), torch.bfloat16)
    assert ran[step] == {"planted", "eager"}
    plug_in(lambda out: 1.05 * out, operator=step)
    with pytest.warns(RuntimeWarning, match=step):
        assert_matches_reference(suite, "auto", suite.cases[case](draw_for(torch.bfloat16)), torch.bfloat16)


def test_it_disturbs_no_random_state():
    x = rows()
    checked = plug_in(lambda out: out + 0 * (torch.rand(()) + random.random()) if len(out) == 17 else out)
    before = torch.get_rng_state(), random.getstate()
    hp_ops.rms_norm(x, None)
    assert checked
    assert torch.equal(torch.get_rng_state(), before[0])
    assert random.getstate() == before[1]


def test_the_callers_modes_hooks_and_records_see_nothing_of_it():
    checked, packed = plug_in(lambda out: hp_ops.silu_mul(torch.full_like(out, 32), out, backend="torch") / 32), []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda each: packed.append(each) or each, lambda each: each)
    seen = []
    for _ in range(2):
        with RecordKernelOps() as mode, hooks, record_backends() as ran:
            hp_ops.rms_norm(rows(), None)
        seen.append((len(mode.calls), len(packed), ran))
        packed.clear()
    assert len(checked) == 1
    assert seen[0] == seen[1]


@pytest.mark.parametrize("reentrant", [True, False])
def test_it_may_come_inside_a_checkpoint_or_a_backward(reentrant):
    checked, x = plug_in(), rows()
    checkpoint(lambda x: hp_ops.rms_norm(x, None).exp(), x, use_reentrant=reentrant).sum().backward()
    torch.testing.assert_close(x.grad, torch.autograd.grad(hp_eager.rms_norm(x, None).exp().sum(), x)[0])
    assert checked[-1].requires_grad


def test_it_starts_none_of_the_callers_collectives():
    calls, suite = [], SUITES["compressed_causal_topk"]
    arguments = {**suite.cases["typical"](draw_for()), "reduce_sum": lambda part: calls.append(part) or part}
    suite.function(**arguments, backend="eager")
    expected = len(calls)
    checked = plug_in(operator=suite.operator)
    suite.function(**arguments)
    assert checked
    assert len(calls) == 2 * expected > 0


@pytest.mark.parametrize("is_right", [True, False])
def test_a_compiled_graph_is_whole_and_serves_every_length(is_right):
    def run(x, weight, eps, offset):
        return hp_eager.rms_norm(x, weight, eps) * (1.0 if is_right else 1.05)

    register(Backend("planted", {"rms_norm": Kernel(run)}, priority={DEVICE: 50}))
    torch._dynamo.reset()
    counter, weight = CompileCounter(), torch.ones(32, device=DEVICE)
    compiled = torch.compile(lambda x: hp_ops.rms_norm(x, weight), fullgraph=True, dynamic=True, backend=counter)
    with record_backends() as ran, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for count in (8, 11, 300):
            x = rows(count)
            torch.testing.assert_close(compiled(x), hp_eager.rms_norm(x, weight))
    torch.testing.assert_close(compiled(x), hp_eager.rms_norm(x, weight))
    assert counter.frame_count == 1
    assert ran == {"rms_norm": {"planted" if is_right else "torch"}}
    assert any("passes over" in str(warning.message) for warning in caught) != is_right


def test_a_stored_verdict_serves_until_the_chip_or_a_version_changes(cache):
    def checks(chip=DEVICE):
        checked = plug_in()
        REGISTRY["planted"].priority["npu"] = 50
        with simulate(chip):
            hp_ops.rms_norm(rows(), None)
        return len(checked)

    assert (checks(), checks()) == (1, 0)
    assert (checks("910b3"), checks("910b3"), checks("910c")) == (1, 0, 1)
    with mock.patch.object(torch, "__version__", "9.9"):
        assert checks() == 1
    with mock.patch.object(fingerprint, "cann_in_force", return_value="8.5.0"):
        assert checks() == 1


def test_a_new_version_of_a_back_ends_library_is_checked_again():
    def fingerprint_with(version):
        with mock.patch.object(fingerprint, "_version", return_value=version):
            return fingerprint.fingerprint(REGISTRY["triton"], "rms_norm", None, torch.device("cpu"))

    assert fingerprint_with("3.2.1") != fingerprint_with("3.2.2") == fingerprint_with("3.2.2")
    assert fingerprint_with(None) is None


DAMAGE = [b"", b"\xff\x00", b"[]", b'{"fault": null}', b'{"key": "other", "fault": null}', b"[" * 100_000]


@pytest.mark.parametrize("damage", DAMAGE, ids=range(len(DAMAGE)))
def test_a_damaged_verdict_is_found_again(cache, damage):
    for _ in range(2):
        checked = plug_in(lambda out: 1.05 * out)
        with pytest.warns(RuntimeWarning):
            hp_ops.rms_norm(rows(), None)
        assert len(checked) == 1
        (stored,) = cache.glob("*.json")
        stored.write_bytes(damage)


def test_a_cache_that_cannot_be_written_costs_one_check_a_process(cache):
    cache.write_text("a file where the folder should be")
    checked = plug_in()
    with record_backends() as ran:
        hp_ops.rms_norm(rows(8), None), hp_ops.rms_norm(rows(9), None)
    assert (ran, len(checked)) == ({"rms_norm": {"planted"}}, 1)


def test_a_full_device_is_no_lasting_verdict():
    is_full = [True]

    def spoil(out):
        if is_full:
            raise torch.OutOfMemoryError("NPU out of memory")
        return out

    plug_in(spoil)
    with pytest.warns(RuntimeWarning, match="out of memory"):
        hp_ops.rms_norm(rows(), None)
    is_full.clear()
    assert plug_in(spoil) == []
    with record_backends() as ran:
        hp_ops.rms_norm(rows(), None)
    assert ran == {"rms_norm": {"planted"}}


PROGRAM = """
import os, sys, torch, hp_ops, kernels
from hp_ops.backends import Backend, Kernel, record_backends, register

def run(x, weight, eps, offset):
    if len(x) != 3:
        print("checked", end=" ", flush=True)
    return kernels.normalise(x, eps)

register(Backend("planted", {"rms_norm": Kernel(run)}, priority={"cpu": 1}))
with record_backends() as ran:
    hp_ops.rms_norm(torch.ones(3, 8), None)
print(*ran["rms_norm"])
"""


def run_program(folder, result):
    (folder / "program.py").write_text(PROGRAM)
    (folder / "kernels.py").write_text(f"import os, hp_eager\ndef normalise(x, eps): return {result}\n")
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": "1"}
    return subprocess.run([sys.executable, folder / "program.py"], capture_output=True, text=True, env=environment)


def test_verdicts_outlive_the_process_but_not_an_edit_of_the_kernel(tmp_path):
    right, wrong = "1.0 * hp_eager.rms_norm(x, None, eps)", "1.1 * hp_eager.rms_norm(x, None, eps)"
    runs = [run_program(tmp_path, result) for result in (right, right, wrong, wrong)]
    assert [run.stdout for run in runs] == ["checked planted\n", "planted\n", "checked torch\n", "torch\n"]
    assert ["To check again, delete" in run.stderr for run in runs] == [False, False, True, True]


def test_a_kernel_that_has_killed_two_processes_is_passed_over(tmp_path):
    runs = [run_program(tmp_path, "os._exit(9)") for _ in range(3)]
    assert [(run.returncode, run.stdout) for run in runs] == [(9, "checked "), (9, "checked "), (0, "torch\n")]
    assert "the process died" in runs[2].stderr

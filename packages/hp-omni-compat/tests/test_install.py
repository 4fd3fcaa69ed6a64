import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from omni_support import run_python

import hp_omni_compat
import hp_ops
from hp_omni_compat._shim.define import define
from hp_ops.simulation import simulate

pytestmark = pytest.mark.usefixtures("no_omni")
HERE = Path(__file__).parent
MODULE = "omni_training_custom_ops"
LOGITS = torch.zeros(1, 4, 4)


@pytest.fixture
def command(monkeypatch, capsys):
    """`python -m hp_omni_compat`, in this process."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["hp_omni_compat", *map(str, arguments)])
        runpy.run_module("hp_omni_compat", run_name="__main__")
        return capsys.readouterr().out

    return run


def numbers(text):
    return [float(word) for word in text.split()]


def test_the_bridges_pass_over_a_strict_omni():
    # Importing first makes the run fail if the stand-in is not found, where the tests would take the shim.
    start = f"import sys, {MODULE}, pytest; sys.exit(pytest.main(sys.argv[1:]))"
    tests = [HERE / "test_bridges.py", "-q", "-p", "no:cacheprovider", "-k", "not refuses"]
    assert " passed" in run_python("-c", start, *tests, path=[HERE / "strict", HERE])


def test_an_unchanged_script_learns_a_filter(command):
    taps = numbers(command(HERE / "scripts" / "train_aggregate.py"))
    assert taps == pytest.approx([2, 0, 0.5], abs=0.01)


def test_an_unchanged_script_learns_to_mix_streams(command):
    learnt = numbers(command(HERE / "scripts" / "train_mhc_post.py"))
    assert learnt == pytest.approx([*torch.eye(4).roll(1, 1).flatten().tolist(), 0.5, 0.5, 0.5, 0.5], abs=0.01)


def test_a_spawned_worker_can_import_the_shim_which_loads_no_optional_library(tmp_path):
    (tmp_path / "job.py").write_text(
        f"import multiprocessing, sys, {MODULE}, torch\n"
        "def work():\n"
        "    print(torch.ops.custom.npu_sinkhorn, any(map(sys.modules.get, ['triton', 'torch_npu'])))\n"
        "if __name__ == '__main__':\n"
        "    multiprocessing.get_context('spawn').Process(target=work).start()\n"
    )
    assert run_python("-m", "hp_omni_compat", tmp_path / "job.py") == "custom.npu_sinkhorn False\n"


def test_a_script_gets_its_arguments_its_folder_and_its_exit_status(command, tmp_path, capsys):
    (tmp_path / "omni_neighbour.py").write_text("STATUS = 7")
    source = "import sys\r\nfrom omni_neighbour import STATUS\r\nprint(sys.argv[1:])\r\nsys.exit(STATUS)\r\n"
    (tmp_path / "my job.py").write_bytes(source.encode("utf-8-sig"))
    with pytest.raises(SystemExit, match="7"):
        command(tmp_path / "my job.py", "--", "-m", "--help", "a b")
    assert capsys.readouterr().out == "['--', '-m', '--help', 'a b']\n"


def test_a_module_runs_by_name(command, tmp_path):
    (tmp_path / "omni_job.py").write_text(f"import sys, {MODULE}; print(__name__, sys.argv[1:])")
    sys.path.insert(0, str(tmp_path))
    assert command("-m", "omni_job", "-h") == "__main__ ['-h']\n"


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ([], "required: script"),
        (["absent.py"], "no such file: 'absent.py'"),
        ([HERE / "scripts"], "has no __main__.py"),
        (["-m", "absent.job"], "no module named"),
        (["-m", ".job"], "no module named"),
        (["-m", "runpy.job"], "no module named"),
        (["-m", "email"], "the package 'email' has no __main__.py"),
        (["-m", HERE / "scripts" / "train_aggregate.py"], "leave out -m"),
    ],
)
def test_the_command_says_what_it_cannot_find(command, capsys, arguments, reason):
    with pytest.raises(SystemExit, match="2"):
        command(*arguments)
    assert reason in capsys.readouterr().err


def test_installing_twice_changes_nothing():
    assert hp_omni_compat.install()
    module, path = sys.modules[MODULE], list(sys.path)
    assert hp_omni_compat.install()
    assert (sys.modules[MODULE], sys.path) == (module, path)


@pytest.mark.parametrize("source", ["", "raise OSError('libcust_opapi.so')"])
def test_an_installed_omni_is_left_alone_even_if_it_is_broken(tmp_path, source):
    (tmp_path / f"{MODULE}.py").write_text(source)
    sys.path.append(str(tmp_path))
    assert not hp_omni_compat.install()
    assert (MODULE in sys.modules, sys.path[-1]) == (False, str(tmp_path))


def test_an_imported_omni_is_left_alone():
    sys.modules[MODULE] = module = mock.Mock()
    assert not hp_omni_compat.install()
    assert sys.modules[MODULE] is module


def test_an_empty_folder_is_not_omni(tmp_path):
    (tmp_path / MODULE).mkdir()
    sys.path.insert(0, str(tmp_path))
    assert hp_omni_compat.install()
    assert hp_ops.sinkhorn(LOGITS, backend="omni").sum().item() == pytest.approx(4, abs=1e-4)


@pytest.fixture
def npu_only_op():
    library = torch.library.Library("custom", "FRAGMENT")
    library.define("of_another_library(Tensor x) -> Tensor")
    library.impl("of_another_library", torch.clone, "PrivateUse1")
    yield torch.ops.custom.of_another_library
    library._destroy()


def test_another_librarys_operator_is_left_alone(npu_only_op):
    define("of_another_library(Tensor x) -> Tensor", fake=torch.clone)(torch.clone)
    with pytest.raises(NotImplementedError, match="CPU"):
        npu_only_op(LOGITS)


def test_without_omni_the_error_says_what_to_install():
    with pytest.raises(ImportError, match=r"set_env\.bash.*hp_omni_compat\.install\(\)") as raised:
        hp_ops.sinkhorn(LOGITS, backend="omni")
    assert isinstance(raised.value.__cause__, ModuleNotFoundError)


def test_a_dry_run_takes_an_absent_omni_only_when_it_is_named():
    with simulate("910b3", dry_run=True):
        assert "could not be imported" in hp_ops.explain_backend(hp_ops.sinkhorn, LOGITS).passed_over["omni"]
        assert hp_ops.explain_backend(hp_ops.sinkhorn, LOGITS, backend="omni").backend == "omni"


def test_a_build_without_the_kernel_is_refused(npu_only_op):
    hp_omni_compat.install()
    for op, reason in ((None, r"has no torch\.ops\.custom\.npu_sinkhorn_grad"), (npu_only_op, "do not run on cpu")):
        with mock.patch.object(torch.ops.custom, "npu_sinkhorn_grad", op), pytest.raises(ValueError, match=reason):
            hp_ops.sinkhorn(LOGITS, backend="omni")

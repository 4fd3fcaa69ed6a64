"""triton-ascend imports without its compilers, and fails only at a kernel's first launch."""

import json
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

import pytest
import torch
import torch._dynamo  # The compiler looks at Triton when it is imported, so it must see the real one.

import hp_ops
from hp_ops._cli.main import main
from hp_ops._core import libraries, operator
from hp_ops._core.chips import CHIPS
from hp_ops._core.simulation import Simulation, simulate

COMPILERS = ("g++", "bisheng", "bishengir-compile")


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Sets up a triton-ascend and an empty PATH. Returns a function that puts programs in or below that folder."""

    def add(*names):
        for name in names:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).touch(0o755)

    triton = ModuleType("triton")
    triton.__spec__ = ModuleSpec("triton", None, origin=str(tmp_path / "triton/__init__.py"))
    for name, module in {"triton": triton, "triton.backends.ascend": ModuleType("ascend"), "torch_npu": None}.items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(libraries, "triton_is_interpreting", lambda: False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("TRITON_NPU_COMPILER_PATH", str(tmp_path / "elsewhere"))
    monkeypatch.delenv("CC", raising=False)
    return add


@pytest.mark.parametrize("absent", COMPILERS)
def test_auto_moves_on_until_every_compiler_is_there(install, monkeypatch, absent):
    # torch has no "npu" device without torch_npu, so a meta tensor takes its place.
    monkeypatch.setattr(operator, "require_triton", lambda _: libraries.require_triton("npu"))
    x = torch.ones(2, 8, device="meta")
    install(*set(COMPILERS) - {absent})
    with simulate(Simulation(CHIPS["910b3"])):
        choice = hp_ops.explain_backend(hp_ops.rms_norm, x, None)
        assert choice.backend == "torch"
        assert f"finds no {absent}" in choice.passed_over["triton"]
        with pytest.raises(ImportError, match="compiles kernels at run time"):
            hp_ops.rms_norm(x, None, backend="triton")
        install(absent)
        assert hp_ops.explain_backend(hp_ops.rms_norm, x, None).backend == "triton"


@pytest.mark.parametrize(
    "programs",
    [
        ("clang++", "elsewhere/ccec", "elsewhere/npuc"),
        ("g++", "bisheng", "triton/backends/ascend/bishengir/bin/bishengir-compile"),
    ],
)
def test_the_other_places_where_triton_ascend_looks_count(install, programs):
    install(*programs)
    assert libraries.triton_ascend_compiler_problem() is None


def test_cc_takes_the_place_of_the_default_compilers(install, monkeypatch):
    install(*COMPILERS)
    monkeypatch.setenv("CC", "g++-13")
    assert "finds no g++" in libraries.triton_ascend_compiler_problem()
    install("g++-13")
    assert libraries.triton_ascend_compiler_problem() is None


def test_doctor_names_the_missing_compilers(install, tmp_path, monkeypatch, capsys):
    install("g++")
    (tmp_path / "triton_ascend-3.2.2.dist-info").mkdir()
    (tmp_path / "triton_ascend-3.2.2.dist-info/METADATA").write_text("Name: triton-ascend\nVersion: 3.2.2\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert main(["doctor", "--device", "cpu", "--json"]) == 1
    problems = json.loads(capsys.readouterr().out)["problems"]
    assert any("finds no bisheng, no bishengir-compile." in problem for problem in problems)

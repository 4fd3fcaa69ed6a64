"""`hp-ops build`, and which builds get loaded."""

import shutil
import sys
import zipfile
from pathlib import Path
from unittest import mock

import pytest
import torch
from bundled_support import CANN, FakeNpu, installed

import hp_ops
from hp_ops._bundled import build, launch
from hp_ops._cli.main import main

pytestmark = pytest.mark.stack_independent

REAL_NPU = launch._npu


def call():
    return hp_ops.aggregate_hidden(torch.ones(2, 1, 8), torch.ones(3, 8), None, backend="ascendc_bundled")


def cann_with(folder, script, where="bin", version="8.5.0"):
    """A CANN whose compiler is this shell script. Its last argument, `$output`, is the file to write."""
    compiler = folder / where / "bisheng"
    compiler.parent.mkdir(parents=True)
    compiler.write_text(f"#!/bin/sh\nfor output; do :; done\n{script}\n")
    compiler.chmod(0o755)
    (folder / "ascend_toolkit_install.info").write_text(f"version={version}\n")
    return folder


def contents(cache):
    return {path.name: path.read_bytes() for path in (cache / "hp-ops").iterdir()}


@pytest.fixture
def built(tmp_path):
    """A cache, with a space in its name, whose libraries cannot be loaded: any attempt shows."""
    cache = tmp_path / "my cache"
    with installed(cache, cann=cann_with(tmp_path / "first", 'echo first > "$output"')):
        assert main(["build"]) == 0
    assert list(contents(cache).values()) == [b"first\n"] * 3
    return cache


def test_without_cann_it_says_what_is_missing(tmp_path, monkeypatch, capsys):
    monkeypatch.delenv("ASCEND_HOME_PATH", raising=False)
    monkeypatch.delenv("ASCEND_TOOLKIT_HOME", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert main(["build"]) == 1
    message = capsys.readouterr().err
    assert "CANN was not found" in message
    assert "set_env.sh" in message
    assert not list(tmp_path.iterdir())


def test_without_the_compiler_it_says_so(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PATH", str(tmp_path))
    with installed(tmp_path, cann=tmp_path):
        assert main(["build"]) == 1
    assert f"bisheng, is neither under {tmp_path} nor on PATH" in capsys.readouterr().err


def test_canns_compiler_is_preferred_to_one_on_the_path(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(cann_with(tmp_path / "other", "exit 1") / "bin"))
    cann = cann_with(tmp_path / "cann", 'echo > "$output"', "aarch64-linux/ccec_compiler/bin")
    with installed(tmp_path, cann=cann):
        assert main(["build"]) == 0


@pytest.mark.parametrize("ending", ['echo half > "$output"; exit 3', "exit 0"], ids=["fails", "writes nothing"])
def test_a_failed_build_leaves_the_earlier_one(built, tmp_path, ending, capsys):
    before = contents(built)
    script = f"""case $* in *mhc_post*) printf 'error: \\033[2J\\377 no such type\\n' >&2; {ending};; esac
        echo second > "$output" """
    with installed(built, cann=cann_with(tmp_path / "second", script)):
        assert main(["build"]) == 1
    assert contents(built) == before
    message = capsys.readouterr().err
    assert all(part in message for part in ("--npu-arch=dav-2201", "no such type", "did not build mhc_post"))
    assert "\033" not in message


def test_a_cache_that_cannot_be_written_is_named(tmp_path, capsys):
    (tmp_path / "file").touch()
    with installed(tmp_path / "file"):
        assert main(["build"]) == 1
    assert "XDG_CACHE_HOME" in capsys.readouterr().err


def test_before_a_build_the_error_says_to_build(tmp_path):
    with installed(tmp_path), pytest.raises(ImportError, match=r"not built.*run `hp-ops build`"):
        call()


def test_a_library_that_does_not_load_is_an_import_error(built):
    with installed(built), pytest.raises(ImportError, match="`hp-ops build` again") as caught:
        call()
    assert isinstance(caught.value.__cause__, OSError)


@pytest.mark.parametrize("changed", ["kernel", "header", "architecture", "CANN", "host"])
def test_a_build_from_anything_else_is_not_loaded(built, tmp_path, changed, monkeypatch):
    def edited(path):
        copy = shutil.copy(path, tmp_path)
        with open(copy, "a") as file:
            file.write("// edited\n")
        return tmp_path / path.name

    source, cann = edited(build.source_of("causal_filter")), CANN
    if changed == "kernel":
        monkeypatch.setattr(build, "source_of", lambda folder: source)
    elif changed == "header":
        monkeypatch.setattr(build, "_HEADER", edited(build._HEADER))
    elif changed == "architecture":
        monkeypatch.setattr(build, "_FLAGS", ("--npu-arch=dav-3510", *build._FLAGS[1:]))
    elif changed == "host":
        monkeypatch.setattr("platform.machine", lambda: "another")
    else:
        cann = cann_with(tmp_path / "newer", "", version="9.0.0")
    with installed(built, cann=cann), pytest.raises(ImportError, match="not built"):
        call()


@pytest.mark.parametrize("name", ["Ascend950PR_9599", "Ascend310P3", "Ascend910ProB", "Ascend910B"])
def test_a_build_is_not_loaded_on_another_chip(built, name):
    with installed(built, FakeNpu(name)), pytest.raises(ImportError, match="the kernels are for Atlas A2"):
        call()


@pytest.mark.parametrize("name", ["Ascend910B1", "Ascend910B2C", "Ascend910B4-1", "Ascend910_9382"])
def test_a_build_is_loaded_on_every_a2_and_a3(built, name):
    with installed(built, FakeNpu(name)), mock.patch("ctypes.CDLL") as open_library:
        launch.Launcher("mhc_post").load()
        open_library.assert_called_once_with(str(build.library_of("mhc_post")))


def test_a_build_without_an_npu_says_what_is_missing(built, monkeypatch):
    absent = FakeNpu()
    absent.is_available = lambda: False
    with installed(built, absent), pytest.raises(ImportError, match="finds no NPU"):
        call()
    monkeypatch.setitem(sys.modules, "torch_npu", None)
    with (
        installed(built),
        mock.patch.object(launch, "_npu", REAL_NPU),
        pytest.raises(ImportError, match="Install the torch_npu"),
    ):
        call()


def test_the_sources_are_in_the_wheel(tmp_path):
    from hatchling.builders.wheel import WheelBuilder

    (wheel,) = WheelBuilder(str(Path(__file__).parent.parent)).build(directory=str(tmp_path), versions=["standard"])
    sources = [build._HEADER, *map(build.source_of, ("attention_residuals", "causal_filter", "mhc_post"))]
    with zipfile.ZipFile(wheel) as archive:
        for source in sources:
            assert archive.read(source.relative_to(build._HEADER.parents[2]).as_posix()) == source.read_bytes()

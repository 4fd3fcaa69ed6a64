"""`hp-fuse` runs a command as a shell would. The tests with real trainers are in tests-integration/trainers."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

HP_FUSE = str(Path(sys.executable).with_name("hp-fuse"))
pytestmark = pytest.mark.stack_independent


def run(*arguments, **environment):
    return subprocess.run([HP_FUSE, *arguments], capture_output=True, text=True, env=os.environ | environment)


def test_arguments_and_the_exit_status_pass_through():
    program = "import sys; print(sys.argv[1:]); sys.exit(7)"
    result = run("--", sys.executable, "-c", program, "--backend", "a b", "--", "-h")
    assert (result.returncode, result.stdout, result.stderr) == (7, "['--backend', 'a b', '--', '-h']\n", "")


def test_signals_reach_the_command():
    program = "import signal, sys; signal.signal(signal.SIGTERM, lambda *_: sys.exit(3)); print(flush=True); input()"
    with subprocess.Popen(
        [HP_FUSE, sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as job:
        job.stdout.readline()
        job.terminate()
        assert job.wait(timeout=60) == 3
    assert run("sh", "-c", "kill -PIPE $$").returncode == -signal.SIGPIPE


def test_nothing_is_imported_before_transformers():
    program = "import sys; print([name for name in ('torch', 'transformers', 'hp_modules') if name in sys.modules])"
    result = run(sys.executable, "-c", program, PYTHONPROFILEIMPORTTIME="1")
    assert result.stdout == "[]\n"
    assert "torch" not in result.stderr


@pytest.mark.parametrize("nested", [[], [HP_FUSE]], ids=["once", "nested"])
def test_a_users_sitecustomize_still_runs(tmp_path, nested):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.runs = getattr(sys, 'runs', 0) + 1; mine = True")
    program = "import sys, sitecustomize; print(sys.runs, sitecustomize.mine, sys.path)"
    alone = subprocess.check_output(
        [sys.executable, "-c", program], env=os.environ | {"PYTHONPATH": tmp_path}, text=True
    )
    assert alone.startswith("1 True")
    assert run(*nested, sys.executable, "-c", program, PYTHONPATH=str(tmp_path)).stdout == alone


def test_a_python_that_cannot_fuse_says_so_and_goes_on(tmp_path):
    (tmp_path / "transformers").mkdir()
    for name, text in {"transformers/__init__": "", "transformers/modeling_utils": "", "hp_modules": "1 / 0"}.items():
        (tmp_path / f"{name}.py").write_text(text)
    result = run(sys.executable, "-c", "import transformers.modeling_utils; print('ran')", PYTHONPATH=str(tmp_path))
    assert (result.returncode, result.stdout) == (0, "ran\n")
    assert "will fuse nothing: ZeroDivisionError" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ([], 2, "give the command to run"),
        (["no-such-trainer"], 127, "cannot run 'no-such-trainer': No such file"),
        ([__file__], 126, "for a script, put python before it"),
        (["--backend", "tritn", "true"], 2, "unknown backend 'tritn'"),
    ],
)
def test_mistakes_get_one_line(arguments, status, message):
    result = run(*arguments)
    assert result.returncode == status
    assert message in result.stderr.splitlines()[-1]

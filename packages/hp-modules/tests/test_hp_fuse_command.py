"""`hp-fuse` runs a command as a shell would. The tests with real trainers are in tests-integration/trainers."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from _hp_fuse.cli import main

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


NORMS = "plan_overrides: [{match: '*norm', replace_module: hp_modules.RMSNorm}]"
OWN = "plan_overrides: [{match: '*norm', replace_module: own.Norm}]"


@pytest.mark.parametrize(
    ("arguments", "plan", "setting", "message"),
    [
        (["--backend", "rmsnorm=torch"], None, "", "--backend: unknown operator 'rmsnorm'"),
        ([], None, "rms_norm=tritn", "HP_OPS_BACKEND: unknown backend 'tritn'"),
        (["--skip", ""], None, "", "not an empty text"),
        (["--activation-budget", "20"], None, "", "--activation-budget of '20' would be so many bytes"),
        (["--plan", "plan.yaml"], None, "", "'plan.yaml' is not a file"),
        (["--plan", "plan.yaml"], "plan_overrides: [", "", "cannot be read as YAML"),
        (["--plan", "plan.yaml"], "model: qwen3", "", "'plan.yaml' replaces no module"),
        (["--plan", "plan.yaml"], NORMS.replace("RMS", "Rms"), "", "no factory of ours stands for"),
        (["--plan", "plan.yaml"], OWN, "", "add --allow-import own"),
        (["--plan", "plan.yaml", "--allow-import", "own"], OWN, "", "own.Norm could not be imported"),
    ],
)
def test_bad_options_are_refused_before_the_command_starts(
    arguments, plan, setting, message, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HP_OPS_BACKEND", setting)
    monkeypatch.setattr(os, "execvpe", lambda *_: pytest.fail("the command started"))
    if plan is not None:
        Path("plan.yaml").write_text(plan)
    with pytest.raises(SystemExit, match="2"):
        main([*arguments, "true"])
    assert message in capsys.readouterr().err


def test_a_child_in_another_folder_gets_the_options_and_the_report_goes_to_standard_error(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("my plan.yaml").write_text(NORMS)
    program = (
        "import torch, transformers as t\n"
        "config = t.LlamaConfig(vocab_size=8, hidden_size=32, intermediate_size=8, num_hidden_layers=1)\n"
        "model, tokens = t.LlamaForCausalLM(config), torch.ones(1, 4).long()\n"
        "for _ in range(2): model(tokens, labels=tokens).loss.backward()\n"
        "print('trained')"
    )
    options = ["--plan", "my plan.yaml", "--backend", "rms_norm=eager", "--skip", "*.input_*", "--skip", "absent"]
    result = run(*options, "sh", "-c", 'cd / && "$@"', "sh", sys.executable, "-c", program)
    assert (result.returncode, result.stdout) == (0, "trained\n")
    assert result.stderr[result.stderr.index("hp-fuse:") :].splitlines() == [
        "hp-fuse: LlamaForCausalLM",
        "Replaced (2):",
        "  RMSNorm: model.layers.0.post_attention_layernorm, model.norm",
        "Left alone (1):",
        "  skip names *.input_*: model.layers.0.input_layernorm",
        "Note: skip 'absent' matches nothing that would be fused",
        "hp-fuse: after the first step",
        "Back ends:",
        "  eager: rms_norm",
    ]

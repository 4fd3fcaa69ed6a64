"""The command, and the two views of its report."""

import dataclasses
import errno
import html.parser
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from census_support import SMALL_MODELS, small_census

from hp_census._cli import main

SMALL = ["llama", "--plan", "none", "--seq-len", "64", *(f"--set={k}={v}" for k, v in SMALL_MODELS["llama"].items())]
HOSTILE = "<script>alert(1)</script> [red]x\x1b[2J"


@pytest.fixture(scope="module")
def report():
    return small_census("llama", seq_len=64)


def run_python(*arguments, **environment):
    command = [sys.executable, *arguments]
    return subprocess.run(command, capture_output=True, text=True, env={**os.environ, **environment}, timeout=300)


def test_json_has_the_documented_keys_and_is_all_that_is_printed(capsys, report, tmp_path):
    assert main([*SMALL, "--dtype", "fp32", "--device", "cpu", "--json", "--html", str(tmp_path / "a.html")]) == 0
    printed = capsys.readouterr()
    document = json.loads(printed.out)
    assert printed.err == ""
    assert document == report.to_dict()
    assert document["schema"] == 1
    assert all(document[f"{name}_bytes"] > 0 for name in ("saved", "peak", "parameter", "gradient", "optimizer"))
    assert max(max(values) for values in document["timeline"].values()) == document["peak_bytes"]
    assert (tmp_path / "a.html").read_text(encoding="utf-8") == report.to_html()


def test_a_job_that_does_not_fit_is_told_what_to_change(capsys):
    assert main([*SMALL, "--batch-size", "4", "--memory", "2MiB"]) == 0
    text = capsys.readouterr().out
    assert max(map(len, text.splitlines())) <= 80
    for expected in ("Does not fit", "on 910b3", "LlamaMLP", "layers.*.self_attn", "--recompute full", "workspaces"):
        assert expected in text


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ([], "MODEL"),
        (["llama", "--sequence", "4"], "unrecognized arguments"),
        (["lama", "--plan", "none"], "did you mean llama"),
        (["missing/folder/config.json", "--plan", "none"], "no file or folder"),
        ([*SMALL, "--set", "hidden_size"], "KEY=VALUE"),
        ([*SMALL, "--set", "hiden_size=8"], "did you mean hidden_size"),
        (["jetmoe", "--plan", "none", "--seq-len", "8"], "cannot price jetmoe at model.layers.0.self_attention"),
        ([*SMALL, "--cann", "7.0.0"], "--cann: there are no contracts"),
        ([*SMALL, "--compare"], "there is no plan"),
        ([*SMALL, "--tp", "4"], "does not divide the model's num_key_value_heads"),
        ([*SMALL, "--html", "no/such/folder/a.html"], "no folder"),
        ([HOSTILE, "--plan", "none"], "no file or folder"),
    ],
)
def test_a_mistake_gets_one_line(arguments, reason, capsys):
    assert main(arguments) == 2
    printed = capsys.readouterr()
    assert printed.out == ""
    assert reason in printed.err
    assert printed.err.removesuffix("\n").isprintable()


@pytest.mark.parametrize("name", ["train.yaml", "model.safetensors", "notes"])
def test_html_overwrites_no_other_kind_of_file(tmp_path, name):
    (tmp_path / name).write_text("mine")
    assert main([*SMALL, "--html", str(tmp_path / name)]) == 2
    assert (tmp_path / name).read_text() == "mine"


def test_html_replaces_an_earlier_page_of_any_name(tmp_path, monkeypatch, report):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "page").write_text(report.to_html(), encoding="utf-8")
    assert main([*SMALL, "--html=~/page"]) == 0
    assert "on 910b3" in (tmp_path / "page").read_text(encoding="utf-8")


def test_a_full_disk_leaves_the_earlier_page(tmp_path, monkeypatch, capsys):
    def write_a_part(path, text, encoding):
        path.write_bytes(text[:100].encode())
        raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / "a.html").write_text("earlier")
    monkeypatch.setattr(Path, "write_text", write_a_part)
    assert main([*SMALL, "--html", str(tmp_path / "a.html")]) == 2
    assert "No space left" in capsys.readouterr().err
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a.html": "earlier"}


def test_no_network_gets_one_line(tmp_path):
    done = run_python("-m", "hp_census", "owner/name", "--plan", "none", HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path))
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1)
    assert "the Hub cannot be reached" in done.stderr


@pytest.mark.parametrize("arguments", [SMALL, [*SMALL, "--json"], ["--help"]])
def test_a_reader_that_leaves_early_is_no_error(arguments, monkeypatch, capsys):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        assert main(arguments) == 0
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("arguments", [["--help"], ["llama", "--dtype", "int4"], ["missing.yaml"]])
def test_help_and_mistakes_import_nothing_heavy(arguments):
    imported = run_python("-X", "importtime", "-m", "hp_census", *arguments).stderr
    assert "hp_census._cli" in imported
    assert "torch" not in imported
    assert "transformers" not in imported


def test_without_hp_modules_a_plan_says_what_to_install_and_none_works(monkeypatch, capsys):
    for name in ("hp_modules", "hp_ops", "hp_eager", "peft"):
        for loaded in [module for module in sys.modules if module.startswith(f"{name}.")]:
            monkeypatch.delitem(sys.modules, loaded)
        monkeypatch.setitem(sys.modules, name, None)
    assert main([*SMALL, "--lora", "4"]) == 0
    assert main([*SMALL, "--plan", "fused"]) == 2
    assert "needs hp-modules" in capsys.readouterr().err


def test_names_stay_text_and_the_page_needs_no_other_file(report):
    hostile = dataclasses.replace(report, model=HOSTILE, notes=[HOSTILE], saved_by_kind={HOSTILE: 1}, stock=report)
    assert "<script>alert(1)</script> [red]x\\x1b[2J" in str(hostile)
    tags, links, text = set(), [], []

    class Reader(html.parser.HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.add(tag)
            links.extend(value for name, value in attributes if name in ("href", "src"))

        def handle_data(self, data):
            text.append(data)

    Reader().feed(hostile.to_html())
    assert "polyline" in tags
    assert "script" not in tags
    assert links == ["data:,"]
    assert "".join(text).count("<script>alert(1)</script>") == 4

"""Fused models that users have pickled go on loading, fused."""

import functools
import io
import lzma
import pickle
import pickletools
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from modules_support import FAMILIES, assert_same_training, fused_copy, kernel_calls, tiny_model
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import hp_modules

# Each was written by `torch.save` under hp-modules 0.1.0, and holds a fused model, tokens, its loss and its report.
STORED = sorted(Path(__file__).with_name("stored").glob("*-0.1.0.pt.xz"))


def our_names(data):
    strings = {argument for _, argument, _ in pickletools.genops(data) if isinstance(argument, str)}
    return {text for text in strings if text.startswith(("hp_modules", "hp_ops", "hp_eager"))}


@pytest.mark.filterwarnings("error:a stored")
@pytest.mark.parametrize("family", ["qwen3", "qwen3_next", "deepseek_v4", "inkling2"])
def test_a_model_that_the_first_release_pickled(family):
    (path,) = (path for path in STORED if path.name.startswith(f"{family}-"))
    stored = torch.load(io.BytesIO(lzma.decompress(path.read_bytes())), weights_only=False)
    model, tokens = stored["model"].eval().train(), stored["tokens"]
    assert model(tokens, labels=tokens).loss.item() == pytest.approx(stored["loss"], rel=1e-6)
    assert kernel_calls(model, tokens, labels=tokens)
    report = hp_modules.fuse(model, "torch" if family == "qwen3" else "auto", quiet=True)
    assert report.unchanged.items() >= stored["replaced"].items()
    assert our_names(pickle.dumps(model, 2)) == {"hp_modules._stored restore"}


@pytest.mark.filterwarnings("error:a stored")
def test_a_model_that_the_second_release_pickled():
    """It was fused with the back end "torch", and a user's factory then replaced its last norm."""
    data = lzma.decompress(Path(__file__).with_name("stored").joinpath("qwen3_next-0.2.0.pt.xz").read_bytes())
    stored = torch.load(io.BytesIO(data), weights_only=False)
    model, tokens = stored["model"], stored["tokens"]
    assert model(tokens, labels=tokens).loss.item() == pytest.approx(stored["loss"], rel=1e-6)
    assert {backend for _, backend in kernel_calls(model, tokens, labels=tokens)} == {"torch"}
    with pytest.raises(ValueError, match=r"a release before 0\.3\.0 made it"):
        hp_modules.unfuse(model)
    for layer in model.model.layers:
        hp_modules.unfuse(layer)
    assert model(tokens, labels=tokens).loss.item() == pytest.approx(stored["loss"], rel=1e-5)
    assert [name for name, _ in kernel_calls(model, tokens, labels=tokens)] == ["linear_cross_entropy_forward"]


def test_it_loads_in_a_process_that_has_not_imported_us():
    program = (
        "import io, lzma, sys, torch\n"
        "for path in sys.argv[1:]:\n"
        "    model = torch.load(io.BytesIO(lzma.open(path).read()), weights_only=False)['model']\n"
        "    print(model.model.norm.forward.is_fused)"
    )
    result = subprocess.run([sys.executable, "-c", program, *STORED], capture_output=True, text=True, check=True)
    assert result.stdout.split() == ["True"] * 4


@pytest.mark.parametrize("family", FAMILIES)
def test_a_pickle_names_one_function_of_ours(family):
    stock = tiny_model(family, **({"index_n_heads": 24} if family == "deepseek_v4" else {}))
    fused = fused_copy(stock, "torch")
    data = pickle.dumps(fused, 2)
    assert our_names(data) == {"hp_modules._stored restore"}
    loaded = pickle.loads(data)
    assert not hp_modules.fuse(loaded, "torch", quiet=True).replaced
    assert_same_training(stock, loaded)


def doubled(inner, x):
    return 2 * inner(x)


def test_a_wrapper_around_a_fused_forward_loads_around_it():
    norm, x = hp_modules.RMSNorm(module=LlamaRMSNorm(8)), torch.randn(2, 8)
    norm.forward = functools.partial(doubled, norm.forward)
    loaded = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(norm))))
    torch.testing.assert_close(loaded(x), norm(x))
    assert kernel_calls(loaded, x) == [("rms_norm_forward", "torch")]


def test_a_module_that_can_no_longer_be_fused_loads_as_stock_and_warns(monkeypatch):
    data, x = pickle.dumps(hp_modules.RMSNorm(module=LlamaRMSNorm(8))), torch.randn(2, 8)
    monkeypatch.setattr(LlamaRMSNorm, "forward", lambda self, x: x.relu())
    with pytest.warns(UserWarning, match="a stored LlamaRMSNorm is no longer fused"):
        loaded = pickle.loads(data)
    assert torch.equal(loaded(x), x.relu())

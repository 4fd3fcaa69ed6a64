import runpy
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

EXAMPLES = Path(__file__).parents[1] / "docs" / "examples"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
each_example = pytest.mark.parametrize("example", ["attention_residuals", "hyper_connections"])


@pytest.fixture
def run(example, monkeypatch, capsys):
    """The held-out losses of the checkpoint, once rewired and once trained, and all that was printed."""

    def run(*arguments):
        monkeypatch.syspath_prepend(EXAMPLES)
        monkeypatch.setattr(sys, "argv", [example, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / f"{example}.py"), run_name="__main__")
        printed = capsys.readouterr().out
        return *(float(line.split()[-1]) for line in printed.splitlines() if line.startswith("held-out")), printed

    return run


@pytest.fixture(scope="module")
def small_checkpoint(tmp_path_factory):
    """Its weights and its epsilon are large, so that a wrong connection shows in the loss."""
    folder, tokenizer = tmp_path_factory.mktemp("model"), AutoTokenizer.from_pretrained(SMOLLM2)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 5}
    torch.manual_seed(0)
    config = LlamaConfig(vocab_size=len(tokenizer), initializer_range=0.3, rms_norm_eps=0.5, **sizes)
    LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / "text.txt").write_text("One two three four. " * 20)
    return folder


@each_example
def test_the_loss_is_kept_and_then_falls(example, run, small_checkpoint):
    text = small_checkpoint / "text.txt"
    checkpoint, rewired, trained, printed = run(
        "--model", small_checkpoint, "--text", text, "--steps", 2, "--seq-len", 20
    )
    assert rewired == pytest.approx(checkpoint, abs=2e-4)
    assert trained < rewired - 0.01
    assert ("AttentionResiduals" in printed) == (example == "attention_residuals")


@pytest.mark.exhaustive
@each_example
def test_on_smollm2(run):
    checkpoint, rewired, trained, _ = run("--steps", 6)
    assert rewired == pytest.approx(checkpoint, abs=2e-4)
    assert trained < rewired - 0.05

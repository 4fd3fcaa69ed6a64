"""Running a real trainer on a tiny model, once as it is and once through `hp-fuse`. Nothing leaves this machine."""

import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import tokenizers
import torch
import transformers

HERE = Path(__file__).parent
CENSUS_PATHS = (HERE.parent, HERE.parents[1] / "packages/hp-census/tests")  # For importing `census_ranks`.
LAYERS = 2
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SUMS = [(f"Add {a} and {a * 7 % 23}.", f"It is {a + a * 7 % 23}{'!' * (a % 5)}", f"No idea {a}") for a in range(16)]
# For the census: a model in which weights, layers and logits all count, and answers that overrun the length limit.
SIZES = {"hidden_size": 128, "intermediate_size": 384, "head_dim": 32, "vocab_size": 2048}
LONG_SUMS = [(question, answer * 80, worse * 80) for question, answer, worse in SUMS] * 2
# For the heads: a vocabulary whose logits outweigh all else, and samples of about a hundred tokens.
CLASSES = 8192
WORDY_SUMS = [(f"{question} " * 4, f"{answer} " * 7, f"{worse} " * 6) for question, answer, worse in SUMS]
_VARIES = re.compile(r"runtime|per_second|time|speed|memory|flos|mfu")
_PRIVATE = {
    **dict.fromkeys(
        ("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "DO_NOT_TRACK", "USE_HF"), "1"
    ),
    "GRADIO_ANALYTICS_ENABLED": "False",
    "WANDB_MODE": "disabled",
    "MASTER_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
}


def save_tiny_model(folder, dtype=torch.float32, classes=0, **changes):
    """A Qwen3 with a tokenizer of bytes and a chat template. Numerals, which only a model writes, fill `classes`."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    alphabet += map(str, range(10, 10 + classes - len(alphabet) - 3))
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<|endoftext|>", eos_token="<|im_end|>", chat_template=CHAT_TEMPLATE
    )
    sizes = {"hidden_size": 32, "intermediate_size": 48, "head_dim": 16, "vocab_size": len(tokenizer)} | changes
    config = transformers.Qwen3Config(
        **sizes, num_hidden_layers=LAYERS, num_attention_heads=4, num_key_value_heads=2, initializer_range=0.1,
        pad_token_id=tokenizer.pad_token_id, eos_token_id=tokenizer.eos_token_id,
    )  # fmt: skip
    torch.manual_seed(0)
    transformers.Qwen3ForCausalLM(config).to(dtype).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def write_lines(path, rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def torchrun(*arguments):
    return ["torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}", *arguments]


class Run(NamedTuple):
    reported: str  # its standard error, where all of hp-fuse's lines go
    ranks: list  # for each rank, a list with the probe's record of each training run


def run(command, folder, name, paths=(), **variables):
    environment = os.environ | _PRIVATE | variables
    environment |= {"PROBE_FILE": str(folder / name), "MASTER_PORT": free_port()}
    environment |= {"HF_HOME": str(folder / "cache"), "MODELSCOPE_CACHE": str(folder / "cache")}
    environment["PYTHONPATH"] = os.pathsep.join(map(str, [HERE / "probe", *paths]))
    # The sessions share one torch, so its `torchrun` is not among their own commands.
    (folder / "torchrun").write_text(f'#!/bin/sh\nexec "{sys.executable}" -m torch.distributed.run "$@"\n')
    (folder / "torchrun").chmod(0o755)
    environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), str(folder), environment["PATH"]])
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, f"{result.stdout[-3000:]}\n{result.stderr[-8000:]}"
    files = sorted(folder.glob(f"{name}.[0-9]"))
    assert "hp-fuse:" not in result.stdout
    return Run(result.stderr, [[json.loads(line) for line in file.read_text().splitlines()] for file in files])


def stock_and_fused(command, folder, **variables):
    return run(command, folder, "stock", **variables), run(["hp-fuse", *command], folder, "fused", **variables)


def assert_head_is_ours(stock, fused, calls, operator="linear_log_probs"):
    """The last step ran our operator so often, and its peak is at most 0.35 of stock's. It needs PROBE_PEAKS."""
    ours, theirs = min(fused["peaks"]), min(stock["peaks"])
    print(f"peak: {ours >> 20} MiB against {theirs >> 20}, {ours / theirs:.2f}")
    assert fused["operators"].get(f"{operator}_forward") == calls
    assert ours <= 0.35 * theirs


def assert_same_logs(stock, fused, *expected_keys):
    """Each logged number but those of time and memory, in one training run's record."""
    assert not stock["operators"]
    assert {"loss", "grad_norm", *expected_keys} <= {key for entry in stock["logs"] for key in entry}
    worst = 0
    for ours, theirs in zip(fused["logs"], stock["logs"], strict=True):
        ours, theirs = ({key: value for key, value in log.items() if not _VARIES.search(key)} for log in (ours, theirs))
        assert ours == pytest.approx(theirs, rel=1e-4, abs=1e-4)
        worst = max(worst, *(abs(ours[key] - value) / max(abs(value), 1) for key, value in theirs.items() if value))
    print(f"largest difference in the logs: {worst:.1e}; operators in the last step: {fused['operators']}")


def assert_fused(record, *, passes, losses):
    """The last step ran `passes` whole fused forwards of a decoder, a fused backward, and the fused loss so often."""
    operators = record["operators"]
    assert operators["rotary_mul_qk_forward"] == passes * LAYERS
    assert operators["rms_norm_forward"] >= passes * 4 * LAYERS  # Qwen3 also normalises q and k.
    assert operators["silu_mul_backward"] > 0
    assert operators["rms_norm_backward"] > 0
    assert operators.get("linear_cross_entropy_forward", 0) == losses


def assert_same_peak(report, records, label):
    """The census against the fullest rank. `records` has each rank's record of one training run."""
    # The profiler misses a buffer that gloo's own thread frees, so a step can only seem too large.
    real = max(min(record["peaks"]) for record in records)
    print(f"{label}: {report.peak_bytes:,} against {real:,}, {report.peak_bytes / real - 1:+.1%}")
    assert report.unpriced == []
    assert report.peak_bytes == pytest.approx(real, rel=0.05)

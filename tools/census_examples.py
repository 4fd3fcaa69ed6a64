"""Counts the training examples of LLaMA-Factory and ms-swift that the census prices.

python -m tools.census_examples LLAMAFACTORY_CHECKOUT MS_SWIFT_CHECKOUT [--no-trace] [--verbose]

No model is downloaded: a small config of the same family stands in for each, as with --config. A YAML gets the
accelerate config that its comments name. The last count also gives the flags of `ANSWERS`, where they are asked for.
An example whose images are not counted has nothing unpriced only if their worst case fits, so it is counted apart.
"""

import argparse
import collections
import json
import logging
import re
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import transformers

from hp_census import CensusError
from hp_census._inputs.options import flag_of
from hp_census._inputs.request import Request
from hp_census._reading import read_named
from hp_census._run import Runner

# The first pattern that a model's name holds gives its stand-in. Other makers' models get Qwen's or Llama's.
FAMILIES = {
    r"qwen3\.\d.*-a\d+b": "qwen3_5_moe",
    r"qwen3\.\d": "qwen3_5",
    r"(vl|omni|gemma).*-a\d+b|glm-4\.6v$|llama-4": "qwen3_vl_moe",
    r"qwen3-vl": "qwen3_vl",
    r"qwen3-next": "qwen3_next",
    r"-vl|vl\d|vl-|omni|ocr|audio|tts|multimodal|gemma-4|\dv\b|cpm-v|ovis|emu3|m0": "qwen2_5_vl",
    r"-a\d|moe|gpt-oss|deepseek-v|-air": "qwen3_moe",
    r"glm-4-": "glm4",
    r"qwen3": "qwen3",
    r"qwen|qwq": "qwen2",
    r"": "llama",
}
# What a user knows, and a file may not say. A sample has an image if the example's words speak of them.
ANSWERS = {"world_size": 16, "seq_len": 16384}
_PICTURES = r"(?i)pixels|image|video|ocr|coco|mllm|clevr|geoqa|multimodal|[-_]vl|omni"
# The census makes up images for these models. For any other, the stand-in's would prove nothing.
_KNOWN_TOWERS = r"qwen[\d.]+-vl|qwen3\.\d|glm-4\.\dv"
_TEXT = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 8, "head_dim": 16, "vocab_size": 160_000}
_TEXT |= {"num_attention_heads": 16, "num_key_value_heads": 8, "max_position_embeddings": 1 << 20}
_TEXT |= {"num_experts": 64, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_VISION: dict[str, Any] = {
    "depth": 2,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_heads": 2,
    "out_hidden_size": 128,
}
_VISION |= {"deepstack_visual_indexes": [0], "fullatt_block_indexes": [1]}
_TRAINS = (
    r"^[^#\n]*(\b(swift|megatron) (sft|pt|rlhf)\b|swift/cli/(sft|pt|rlhf)\.py|llamafactory-cli train|src/train\.py)"
)


def examples(checkout: Path) -> Iterator[Path]:
    """Each script with a training command, and each YAML or JSON of a training job, whichever back end it is for."""
    for path in sorted((checkout / "examples").rglob("*")):
        if path.suffix in (".sh", ".yaml", ".json"):
            text = path.read_text(encoding="utf-8")
            has_data = re.search(r'^\s*"?(train_)?dataset"?:', text, re.MULTILINE)
            trains = has_data and not re.search(r"^(do_predict: true|export_dir:|sampler_engine:)", text, re.MULTILINE)
            if re.search(_TRAINS, text, re.MULTILINE) if path.suffix == ".sh" else trains:
                yield path


def words_of(path: Path) -> str:
    """The example without its comments, and then any job that it names."""
    text = re.sub(r"(?m)^\s*#.*", "", path.read_text(encoding="utf-8"))
    for name in re.findall(r"[\w.-]+\.(?:yaml|json)", text):
        text += (path.parent / name).read_text(encoding="utf-8") if (path.parent / name).is_file() else ""
    return text


def model_in(text: str) -> str:
    names = re.findall(r"""(?im)(?:--|^\s*"?)model(?:_name_or_path|_path)?"?[ =:]+["']?([^\s"']*[/\d][^\s"']*)""", text)
    return "".join(names[:1]).lower()


def stand_in(text: str, folder: Path) -> str:
    """A small config of the family of the first model that the text mentions."""
    family = next(family for words, family in FAMILIES.items() if re.search(words, model_in(text)))
    config = _small(family)
    if "_pipeline_num_layers" in text:  # The example counts on its model's own depth.
        config.get("text_config", config)["num_hidden_layers"] = 48
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder / "config.json")


def _small(family: str) -> dict[str, Any]:
    default = transformers.AutoConfig.for_model(family)
    text = {key: value for key, value in _TEXT.items() if hasattr(default.get_text_config(), key) or key == "head_dim"}
    if not hasattr(default, "vision_config"):
        return {"model_type": family, "dtype": "bfloat16", **text}
    text |= {"head_dim": 128, "vocab_size": 260_000} | ({"hidden_size": 2048} if family == "qwen2_5_vl" else {})
    vision = {key: value for key, value in _VISION.items() if hasattr(default.vision_config, key)}
    vision["out_hidden_size"] = text["hidden_size"]
    return {"model_type": family, "dtype": "bfloat16", "text_config": text, "vision_config": vision}


def outcomes_of(path: Path, folder: Path, *, traces: bool) -> tuple[list[str], Sequence[str]]:
    """The counts that an example adds to, and the lines that it gets."""
    named = re.search(r"(?m)^#.*--config_file +(\S+)", path.read_text(encoding="utf-8"))
    text = words_of(path)
    config = stand_in(text, folder)
    request = Request(config=config, accelerate=named[1] if named and path.suffix != ".sh" else None)

    def price(flags: dict[str, Any], *, traces: bool) -> Sequence[str]:
        try:
            source, job = read_named(str(path), flags, request, lambda stage: None)[:2]
            lines: Sequence[str] = job.unpriced
            if traces:
                runner = Runner(source, lambda stage: None, teacher=source if job.teacher else None)
                lines = runner.price_for_any_images(job, "", timed=False)[1].unpriced
        except CensusError as error:
            return [f"refused: {error}"]
        is_foreign = job.vision and not re.search(_KNOWN_TOWERS, model_in(text))
        return [*lines, "the encoders of a model that has no stand-in"] if is_foreign else lines

    asked = price({}, traces=False)
    lines = price({}, traces=traces)
    answers = {**ANSWERS, "images": int(bool(re.search(_PICTURES, text))), "image_pixels": 512 * 512}
    flags: dict[str, Any] = {}
    left = asked
    # An answer can bring a further question. Reading is much quicker than tracing, and finds most of what is left.
    while more := {name: answers[name] for name in answers.keys() - flags if flag_of(name) in "".join(left)}:
        flags |= more
        left = price(flags, traces=False)
    is_answered = bool(flags) and not left and not price(flags, traces=traces)
    found = {"examples": True, "with a figure": not any(line.startswith("refused") for line in lines)}
    found |= {"with nothing unpriced": not lines and not asked, "more if their images fit": bool(asked) and not lines}
    found["once answered"] = is_answered or found["with nothing unpriced"]
    return [name for name, holds in found.items() if holds], lines


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkouts", nargs="+", type=Path)
    parser.add_argument("--no-trace", action="store_true", help="only read the files, which takes seconds")
    parser.add_argument("--verbose", action="store_true", help="give each example's cause or unpriced items")
    options = parser.parse_args(arguments)
    logging.disable(logging.ERROR)
    warnings.simplefilter("ignore")
    counts: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    with tempfile.TemporaryDirectory() as folder:
        for checkout in options.checkouts:
            for path in examples(checkout):
                outcomes, lines = outcomes_of(path, Path(folder), traces=not options.no_trace)
                counts[str(checkout)].update(outcomes)
                for line in [*lines, f"counts: {', '.join(outcomes)}"] if options.verbose else ():
                    print(f"{path}\t{line}", flush=True)
    counts["all"] = sum(counts.values(), collections.Counter())
    for name, found in counts.items():
        print(f"{name}: " + ", ".join(f"{n} {what} ({n / found['examples']:.0%})" for what, n in found.items()))
    return 0


if __name__ == "__main__":
    raise SystemExit(main())

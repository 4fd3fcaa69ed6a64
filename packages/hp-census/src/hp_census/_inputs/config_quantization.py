"""Works out what a job does with a checkpoint whose config says that it is quantized."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from hp_census._errors import CensusError
from hp_census._inputs import parsing
from hp_census._inputs.config_keys import take_quantization
from hp_census._inputs.job import Job, read_setting
from hp_census._inputs.locate import RawConfig
from hp_census._inputs.quantization_keys import is_float

# AutoGPTQ, AutoAWQ, ModelOpt and msModelSlim may describe a checkpoint's quantization only in a file beside its config.
_QUANTIZERS_FILES = (
    "quantize_config.json",
    "quant_config.json",
    "hf_quant_config.json",
    "quant_model_description*.json",
)
# With any of these, GPTQ stores some layers in another way than the rest.
_UNEVEN = ("dynamic", "lm_head", "modules_in_block_to_quantize", "block_name_to_quantize")


class Quantized(NamedTuple):
    """One place that describes a checkpoint's quantization."""

    origin: str
    path: str  # The key that --set would change.
    value: Any

    def unpriced(self, reason: str = "") -> str:
        return (
            f"{self.origin}{reason}, for which unquantized weights are priced "
            f"(--set {self.path}=null if the job has those)"
        )


def find_quantization(raw: RawConfig, keys: dict[str, Any], *changes: dict[str, Any]) -> tuple[Quantized, ...]:
    """The keys that are found are removed, so that Transformers builds the plain model."""
    found = {path: (f"the config's {path}", value) for path, value in take_quantization(keys).items()}
    if raw.location and not any(value for _, value in found.values()):
        for file in (file for pattern in _QUANTIZERS_FILES for file in Path(raw.location).glob(pattern)):
            found["quantization_config"] = f"the quantization in {file.name}", True
    for path, value in (item for each in changes for item in take_quantization(each).items()):
        # As with any --set, a key reaches into `text_config` too.
        found = {other: entry for other, entry in found.items() if not f".{other}".endswith(f".{path}")}
        found[path] = f"the config's {path}", value
    return tuple(Quantized(origin, path, value) for path, (origin, value) in found.items() if value)


def with_checkpoint(job: Job, found: tuple[Quantized, ...]) -> Job:
    """As in Transformers, the checkpoint's method takes the place of one that the trainer's file asks for."""
    if not found:
        return job
    job, first = dataclasses.replace(job, quantize="none"), found[0]
    keys = first.value if isinstance(first.value, Mapping) and first.path.endswith("quantization_config") else {}
    method = str(keys.get("quant_method")).lower() if all(each.value == keys for each in found) else ""
    if _is_dequantized(job, method, keys):
        note = f"the checkpoint's {method.upper()} weights are priced dequantized, as Transformers 5 loads them here"
        return dataclasses.replace(job, notes=(*job.notes, note))
    reason = ""
    if method in ("bitsandbytes", "awq", "gptq"):
        if not job.lora:
            reason = " without LoRA, which Transformers refuses to train (--lora RANK)"
        elif job.tp > 1 or job.megatron:
            reason = " under Megatron" if job.megatron else " under --tp"
        elif method == "bitsandbytes":
            return _with_bitsandbytes(job, first.origin, keys)
        elif uneven := [key for key in _UNEVEN if keys.get(key)]:
            reason = f" with its {uneven[0]}"
        else:
            return _with_groups(job, first.origin, method, keys)
    return dataclasses.replace(job, unpriced=(*job.unpriced, *(each.unpriced(reason) for each in found)))


def _is_dequantized(job: Job, method: str, keys: Mapping[str, Any]) -> bool:
    """Transformers keeps FP8 and MXFP4 only where it has kernels for them. LLaMA-Factory and TRL never keep them."""
    if method not in ("fp8", "mxfp4"):
        return False
    if keys.get("dequantize") or (job.trainer is not None and job.trainer.name in ("llamafactory", "trl")):
        return True
    return job.device.type == "npu" or (method == "fp8" and job.device.name in ("a100", "cpu"))


def _with_bitsandbytes(job: Job, origin: str, keys: Mapping[str, Any]) -> Job:
    kind = parsing.choice(f"{origin}.bnb_4bit_quant_type", keys.get("bnb_4bit_quant_type") or "fp4", ("nf4", "fp4"))
    dtype = read_setting("dtype", keys.get("bnb_4bit_compute_dtype") or "float32", f"{origin}.bnb_4bit_compute_dtype")
    details = job.quantization._replace(
        skipped=_patterns(origin, keys, "llm_int8_skip_modules"),
        skips_head=keys.get("llm_int8_skip_modules") is None,
        compute_dtype=dtype,
        has_float_storage=is_float(keys.get("bnb_4bit_quant_storage")),
    )
    method, is_double = "int8" if keys.get("load_in_8bit") else kind, bool(keys.get("bnb_4bit_use_double_quant"))
    return dataclasses.replace(job, quantize=method, double_quant=is_double, quantization=details)


def _with_groups(job: Job, origin: str, method: str, keys: Mapping[str, Any]) -> Job:
    size = keys.get("group_size", 128)
    details = job.quantization._replace(
        bits=parsing.count(f"{origin}.bits", keys.get("bits", 4), least=2, most=8),
        group_size=-1 if size == -1 else parsing.count(f"{origin}.group_size", size, most=1 << 20),
        skipped=_patterns(origin, keys, "modules_to_not_convert"),
    )
    return dataclasses.replace(job, quantize=method, quantization=details)


def _patterns(origin: str, keys: Mapping[str, Any], key: str) -> tuple[str, ...]:
    names = keys.get(key) or []
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise CensusError(f"{origin}.{key} must be a list of names, not {parsing.shown(names)}")
    return tuple(names)

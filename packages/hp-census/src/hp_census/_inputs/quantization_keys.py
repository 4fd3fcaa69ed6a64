"""The keys with which each trainer asks for a quantized base. Call these once LoRA and the launcher are read."""

from hp_census._errors import CensusError
from hp_census._inputs import parsing
from hp_census._inputs.job_file import JobFile
from hp_census._inputs.layout import DTYPES
from hp_census._inputs.quantization import Quantization

# ms-swift leaves routers, encoders and their projectors as they are. These are the names in its models' tables.
_SWIFT_SKIPS = (
    *("mlp.gate", "mlp.shared_expert_gate"),
    r".*(visual|vision_\w+|audio_tower|multi_modal_projector|embed_vision|embed_audio)",
)


def read_llamafactory(file: JobFile) -> None:
    settings = {**file.settings, **file.overridden}
    is_sharded = "fsdp" in file.settings or bool(settings.get("zero"))
    if settings.get("lora") and settings.get("precision") == "mixed" and not is_sharded:
        file.settings["fp32_norms"] = file.is_on("upcast_layernorm")
    is_reentrant = file.switch("use_reentrant_gc") is not False and "fsdp" not in file.settings
    file.settings["quantization"] = Quantization(is_reentrant=is_reentrant)
    method = str(file.take("quantization_method") or "bnb").lower()
    file.ignore("quantization_type", "double_quantization")
    if method in ("bnb", "bitsandbytes") and file.peek("quantization_bit") is not None:
        _read_method(file, "quantization_bit", _bits(file, "quantization_bit"), "quantization_type")
        file.settings["double_quant"] = file.switch("double_quantization") is not False
    elif file.peek("quantization_bit") is not None:
        file.unpriced.append(f"quantization_method: {method}, with {file.take('quantization_bit')} bits")


def read_swift(file: JobFile) -> None:
    settings = {**file.settings, **file.overridden}
    is_reentrant = file.switch("gradient_checkpointing_kwargs.use_reentrant")
    if is_reentrant is None:  # Only plain DDP turns it off.
        is_reentrant = (settings.get("world_size") or 1) == 1 or "fsdp" in file.settings or bool(settings.get("zero"))
    details = Quantization(is_reentrant=is_reentrant)
    method = str(file.peek("quant_method") or "").lower()
    if method in ("", "awq", "gptq", "gptq_v2"):  # It leaves these to the checkpoint's config.
        file.ignore("quant_method", "quant_bits", "bnb_4bit_*")
    elif method == "bnb":
        file.ignore("quant_method")
        _read_method(file, "quant_bits", _bits(file, "quant_bits"), "bnb_4bit_quant_type")
        file.settings["double_quant"] = file.switch("bnb_4bit_use_double_quant") is not False
        loaded = file.parse("dtype", "torch_dtype") or file.checkpoint.dtype
        details = details._replace(
            skipped=_SWIFT_SKIPS,
            compute_dtype=file.parse("dtype", "bnb_4bit_compute_dtype")
            or ("float32" if loaded != "bfloat16" else None),
            has_float_storage=is_float(file.take("bnb_4bit_quant_storage")),
        )
    file.settings["quantization"] = details


def read_trl(file: JobFile) -> None:
    """TRL computes in the dtype in which it loads the model, and under `bf16` it narrows the adapters."""
    details = Quantization(half_adapters=file.is_on("bf16") or file.settings.get("dtype") == "bfloat16")
    keys = [key for key in ("load_in_4bit", "load_in_8bit") if file.is_on(key)]
    if len(keys) > 1:
        raise CensusError(f"{file.path}: load_in_4bit and load_in_8bit cannot both be true")
    file.ignore("bnb_4bit_quant_type", "bnb_4bit_quant_storage", "use_bnb_nested_quant")
    if keys:
        _read_method(file, keys[0], 4 if keys == ["load_in_4bit"] else 8, "bnb_4bit_quant_type")
        file.settings["double_quant"] = file.is_on("use_bnb_nested_quant")
        details = details._replace(
            compute_dtype="float32" if file.settings.get("fp32_frozen") else None,
            has_float_storage=is_float(file.peek("bnb_4bit_quant_storage")),
        )
    file.settings["quantization"] = details


def is_float(dtype: object) -> bool:
    return str(dtype).lower().removeprefix("torch.") in DTYPES


def _bits(file: JobFile, key: str) -> int:
    value = file.take(key)
    if str(value) not in ("4", "8"):
        raise CensusError(f"{file.path}: {key} must be 4 or 8 for bitsandbytes, not {parsing.shown(value)}")
    return int(value)


def _read_method(file: JobFile, key: str, bits: int, type_key: str) -> None:
    kind = parsing.choice(f"{file.path}: {type_key}", file.take(type_key) or "nf4", ("nf4", "fp4"))
    if file.overridden.get("lora", file.settings.get("lora")):
        file.settings["quantize"] = kind if bits == 4 else "int8"
    else:
        file.unpriced.append(f"{key}, which is priced only with LoRA")

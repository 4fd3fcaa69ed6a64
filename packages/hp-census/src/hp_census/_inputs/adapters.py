"""A job that goes on from a stored adapter has that adapter's settings, whatever its own keys for LoRA say."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hp_census._inputs.files import is_file, read_mapping
from hp_census._inputs.job import read_setting
from hp_census._inputs.job_file import JobFile
from hp_census._inputs.launch_files import find_file

_CONFIG = "adapter_config.json"
# With any of these, PEFT trains something other than adapters of one rank on all the targets.
_UNEVEN = (
    *("rank_pattern", "layers_to_transform", "exclude_modules", "target_parameters", "layer_replication"),
    *("trainable_token_indices", "lora_bias", "use_qalora"),
)


def read_stored(file: JobFile, key: str) -> None:
    """`key` may name the adapter's folder. Of several, the last trains. Call this once the keys for LoRA are read."""
    if not (given := file.take(key)):
        return
    folder = str(given[-1] if isinstance(given, list) else given).rpartition(",")[2]
    path = find_file(f"{folder}/{_CONFIG}", *file.places)
    config = {} if path is None else read_mapping(path)
    # A trainer names the targets of a multimodal model by their paths, or by a regular expression.
    if _is_plain(config) and not file.checkpoint.has_vision:
        for setting, name in (("lora", "r"), ("lora_targets", "target_modules"), ("lora_dropout", "lora_dropout")):
            file.settings[setting] = read_setting(setting, config.get(name, 0), f"{path}: {name}")
        saved = config.get("modules_to_save")
        file.settings["modules_to_save"] = read_setting("lora_targets", saved, str(path)) if saved else ()
        file.settings["dora"] = bool(config.get("use_dora"))
        file.notes.append(f"LoRA's settings are those of the adapter in {key}")
    elif not {"lora", "lora_targets"} <= set(file.overridden):
        cause = "is not at hand" if path is None else "has more than a rank and a list of a language model's layers"
        file.unpriced.append(f"the adapter in {key}, whose {_CONFIG} {cause} (--lora with --lora-targets)")


def _is_plain(config: Mapping[str, Any]) -> bool:
    is_lora = config.get("peft_type") == "LORA" and config.get("bias", "none") == "none"
    return is_lora and isinstance(config.get("target_modules"), list) and not any(map(config.get, _UNEVEN))


def check_model(file: JobFile) -> None:
    """Transformers loads an adapter that it finds in the model's folder, and freezes the rest."""
    if file.model and is_file(Path(file.model, _CONFIG).expanduser()):
        file.unpriced.append(f"the adapter in the model's folder, which has an {_CONFIG}")

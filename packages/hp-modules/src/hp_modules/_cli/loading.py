"""Loading a checkpoint, or only its first layers."""

import importlib.util
import os
import re
from typing import Any

import torch

# A list with such a name is as long as the model is deep only by chance.
_NOT_BY_LAYER = re.compile("token|architectures|section|^_")


def load_model(source: str, layers: int | None, dtype: torch.dtype, trust_remote_code: bool) -> Any:
    """The model, on the host. The config is cropped first, so the weights of later layers are never loaded."""
    if importlib.util.find_spec("transformers") is None:
        raise ValueError("this command needs Transformers: pip install transformers")
    import transformers

    source = os.path.expanduser(source)
    if os.path.isfile(source) or (os.path.isdir(source) and not os.path.isfile(os.path.join(source, "config.json"))):
        raise ValueError(f"{source!r} is not a checkpoint: give the folder that holds config.json and the weights")
    if not os.path.exists(source) and not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source):
        raise ValueError(f"{source!r} is neither a folder nor a Hub id")
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # It would list every weight that is cropped away.
    try:
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=trust_remote_code)
        if layers is not None:
            crop(config, layers)
        model, loading = _auto_class(config).from_pretrained(
            source, config=config, dtype=dtype, trust_remote_code=trust_remote_code, output_loading_info=True
        )
    except ValueError as error:
        if "trust_remote_code" in str(error):
            raise ValueError(f"{source} is built by its own code: add --trust-remote-code if you trust it") from error
        raise
    finally:
        transformers.logging.set_verbosity(verbosity)
    if missing := sorted(loading["missing_keys"]):
        raise ValueError(f"{source} lacks {len(missing)} weights of {type(model).__name__}, such as {missing[0]}")
    return model


def _auto_class(config: Any) -> Any:
    import transformers

    remote = getattr(config, "auto_map", None) or {}
    for name in ("AutoModelForCausalLM", "AutoModelForImageTextToText"):
        auto = getattr(transformers, name)
        if name in remote or type(config) in auto._model_mapping:
            return auto
    raise ValueError(f"{config.model_type} is not a causal language model: call hp_modules.check with its inputs")


def crop(config: Any, layers: int) -> None:
    """Keep the first layers of the language model, and their entries in each list that has one for every layer."""
    text = config.get_text_config()
    depth = getattr(text, "num_hidden_layers", None)
    if not isinstance(depth, int):
        raise ValueError(f"--layers cannot crop {config.model_type}, whose config has no num_hidden_layers")
    if layers >= depth:
        return
    overrides = text.to_dict().get("per_layer_config") or {}
    # Some lists go on into the layers that predict further tokens.
    lengths = (depth, depth + (getattr(text, "num_nextn_predict_layers", None) or 0))
    for name, value in list(vars(text).items()):
        if isinstance(value, (list, tuple)) and not _NOT_BY_LAYER.search(name):
            if _lists_layer_numbers(name, value):
                vars(text)[name] = type(value)(number for number in value if number < layers)
            elif len(value) in lengths:
                vars(text)[name] = value[:layers]
    if getattr(text, "num_kv_shared_layers", 0):  # These are the last layers.
        text.num_kv_shared_layers = max(0, text.num_kv_shared_layers - (depth - layers))
    text.num_hidden_layers = layers
    if overrides:
        text.per_layer_config = {number: each for number, each in overrides.items() if int(number) < layers}
    try:
        type(config).from_dict(config.to_dict())
    except Exception as error:  # Each config has rules of its own, and errors of its own for them.
        raise ValueError(f"{config.model_type} cannot be cropped to --layers {layers}: {error}") from error


def _lists_layer_numbers(name: str, value: Any) -> bool:
    """`mlp_only_layers` lists layers by number, whereas `no_rope_layers` has a flag for each."""
    is_increasing = all(type(each) is int for each in value) and list(value) == sorted(set(value))
    return is_increasing and re.search(r"(_layers|_ids|_idxs?|_indices)$", name) is not None and "rope" not in name

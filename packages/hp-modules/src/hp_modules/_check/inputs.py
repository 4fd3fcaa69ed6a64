"""The batch of the step."""

import contextlib
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

ROWS = 2  # A single row would hide a wrong stride.


def default_length(device: torch.device) -> int:
    """A CPU may be running Triton's interpreter, which is slow."""
    return 64 if device.type == "cpu" else 512


def as_keywords(model: nn.Module, inputs: object, device: torch.device) -> dict[str, Any]:
    """The keywords of the model's call, on its device. Token ids with no labels are their own labels."""
    if inputs is None:
        inputs = text_batch(model, min(default_length(device), longest_row(model) or 2**31), find_tokenizer(model))
    if isinstance(inputs, Tensor):
        inputs = {"input_ids": inputs}
    if not isinstance(inputs, Mapping):
        raise TypeError(f"inputs must be token ids or the keywords of the model's call, not {type(inputs).__name__}")
    keywords = dict(inputs)
    if any(keywords.get(name) is not None for name in ("past_key_values", "cache")):
        raise ValueError("inputs must not hold a cache, which each step would add to")
    tokens, mask = keywords.get("input_ids"), keywords.get("attention_mask")
    if isinstance(tokens, Tensor) and keywords.get("labels") is None and _takes_labels(model):
        keywords["labels"] = tokens
        if isinstance(mask, Tensor) and mask.shape == tokens.shape:
            keywords["labels"] = tokens.masked_fill(mask == 0, -100)
    moved: dict[str, Any] = tree_map_only(Tensor, lambda each: each.to(device) if each.is_cpu else each, keywords)
    return moved


def _takes_labels(model: nn.Module) -> bool:
    parameters = inspect.signature(model.forward).parameters
    return "labels" in parameters or any(each.kind is each.VAR_KEYWORD for each in parameters.values())


def longest_row(model: nn.Module) -> int | None:
    config = getattr(model, "config", None)
    config = config.get_text_config() if hasattr(config, "get_text_config") else config  # type: ignore[union-attr]
    return getattr(config, "max_position_embeddings", None)


def find_tokenizer(model: nn.Module, *, download: bool = False, trust_remote_code: bool = False) -> Any:
    """The tokenizer of the checkpoint that the model came from, or None."""
    if source := getattr(model, "name_or_path", None):
        from transformers import AutoTokenizer

        with contextlib.suppress(Exception):  # Each missing file or library has an error of its own.
            return AutoTokenizer.from_pretrained(
                source, local_files_only=not download, trust_remote_code=trust_remote_code
            )
    return None


def text_batch(model: Any, length: int, tokenizer: Any) -> dict[str, Any]:
    """`[ROWS, length]` tokens of English prose. Without a tokenizer that suits the model, each word is one token."""
    try:
        vocabulary = model.get_input_embeddings().num_embeddings
    except (AttributeError, NotImplementedError) as error:
        raise ValueError(f"{type(model).__name__} has no token embedding, so check needs its inputs") from error
    from pydoc_data import topics  # Python's own manual is real prose that every installation has.

    count = ROWS * length
    words = " ".join(topics.topics[name] for name in ("objects", "execmodel", "types", "compound")).split()[:count]
    ids = [] if tokenizer is None else tokenizer(" ".join(words), add_special_tokens=False, verbose=False).input_ids
    if len(set(ids)) < 2 or max(ids) >= vocabulary:
        numbers = {word: number for number, word in enumerate(dict.fromkeys(words), 1)}
        ids = [numbers[word] % vocabulary for word in words]
    tokens = torch.tensor((ids * -(-count // len(ids)))[:count], device="cpu").view(ROWS, length)
    if (first := getattr(tokenizer, "bos_token_id", None)) is not None and first < vocabulary:
        tokens[:, 0] = first
    return {"input_ids": tokens, "labels": tokens, "use_cache": False}

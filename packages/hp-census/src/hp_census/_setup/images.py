"""Vision-language models: which of their parts train, and a made-up batch with images."""

import dataclasses
import functools
import inspect
import math
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from hp_census import _internals
from hp_census._errors import CensusError
from hp_census._inputs.job import Job
from hp_census._inputs.unpriced import UNKNOWN_IMAGES

if TYPE_CHECKING:
    from hp_census._inputs.config import ModelSpec

_PROJECTOR = re.compile(r"(^|\.)(merger|\w*projector|connector|embed_vision|embed_audio)(\.|$)")
_MOST_WINDOWS = 8
_TOWER = re.compile(r"vis(ion|ual)|audio")


def part_of(name: str) -> str:
    """The value of --freeze that covers the module or the parameter with this name."""
    return "projector" if _PROJECTOR.search(name) else "tower" if _TOWER.search(name) else "language"


def freeze_parts(model: nn.Module, parts: tuple[str, ...]) -> None:
    for name, parameter in model.named_parameters():
        if part_of(name) in parts:
            parameter.requires_grad_(False)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise CensusError(f"--freeze {','.join(parts)} leaves nothing to train")


def prepare_tower(model: nn.Module, job: Job) -> None:
    """Set the vision tower up for a batch with images."""
    for name, module in model.named_modules():
        if part_of(name) != "tower":
            continue
        is_attention = type(module).__name__.endswith("Attention") and _internals.attention_of(module) == "sdpa"
        if is_attention and "cu_seqlens" in inspect.signature(module.forward).parameters:
            vars(module)["forward"] = functools.partial(_attend_in_one_call, module.forward)
        # Checkpointing makes a frozen tower's input need a gradient, but not under ms-swift or Megatron.
        is_whole_tower = part_of(name.rpartition(".")[0]) != "tower"
        is_cut_off = job.trainer is not None and job.trainer.name in ("ms-swift", "megatron")
        if is_whole_tower and is_cut_off and not any(parameter.requires_grad for parameter in module.parameters()):
            vars(module)["forward"] = torch.no_grad()(module.forward)


def _attend_in_one_call(forward: Callable[..., Any], x: Tensor, cu_seqlens: Tensor, **kwargs: Any) -> Any:
    """A tower calls attention for each image or window of `x`, `[T, H]`, and thousands of calls trace slowly.

    So many are traced as one call on a batch of equal windows, which allocates as much.
    """
    windows, functional = len(cu_seqlens) - 1, torch.nn.functional
    if windows <= _MOST_WINDOWS:
        return forward(x, cu_seqlens, **kwargs)
    rows = next(count for count in range(windows, 0, -1) if len(x) % count == 0)
    attention = functional.scaled_dot_product_attention

    def on_batch(*operands: Tensor, **options: Any) -> Tensor:
        query, key, value = (each[0].unflatten(1, (rows, -1)).transpose(0, 1) for each in operands)
        return attention(query, key, value, **options).transpose(1, 2).flatten(0, 1)[None].transpose(1, 2)

    with _internals.replacing(functional, {"scaled_dot_product_attention": on_batch}):
        return forward(x, cu_seqlens[::windows], **kwargs)


def filled_with_images(job: Job, spec: "ModelSpec") -> Job | None:
    """The worst case of a job whose images are not counted: its samples are all image. None if there is no such bound.

    A video's frames pass the same tower, and take as many tokens. Eager attention grows with the square of one
    image's size, and an audio encoder has inputs of its own.
    """
    others = tuple(item for item in job.unpriced if not item.startswith(UNKNOWN_IMAGES))
    vision: Any = getattr(spec.config, "vision_config", None)
    if others == job.unpriced or not hasattr(vision, "spatial_merge_size") or hasattr(spec.config, "audio_config"):
        return None
    if spec.options.get("attn_implementation") == "eager":
        return None
    token_pixels = (vision.patch_size * vision.spatial_merge_size) ** 2
    room = job.seq_len - 1
    fewest = max(-(-room // (job.image_pixels // token_pixels + 2)), 1)
    # Of a few counts, one leaves almost nothing of the room.
    sizes = {count: math.prod(_grid(max(room // count - 2, 1))) for count in range(fewest, fewest + 4)}
    count = max(sizes, key=lambda count: count * sizes[count])
    note = "the images are not counted, so the worst case is priced: samples that are all image or video (--images N)"
    return dataclasses.replace(
        job, images=count, image_pixels=sizes[count] * token_pixels, unpriced=others, notes=(*job.notes, note)
    )


def waiting_image_bytes(job: Job) -> int:
    """`Trainer` moves all micro-batches of a step to the device at once. These are the pixels of all but one."""
    if job.trainer is None or job.trainer.name not in ("llamafactory", "ms-swift", "trl"):
        return 0
    samples = max(job.rollout_batch or 0, job.micro_batches * job.batch_size) - job.batch_size
    is_narrowed = job.trainer.name == "llamafactory" and job.objective == "sft" and not job.classes
    itemsize: int = getattr(torch, job.dtype).itemsize if is_narrowed else 4
    # A processor repeats each image as two frames, of three colours.
    return samples * job.sequences_per_sample * job.images * job.image_pixels * 6 * itemsize


def _grid(most: int) -> tuple[int, int]:
    """The height and width, in tokens, of a nearly square image with at most so many."""
    height = math.isqrt(most)
    return height, most // height


def add_images(model: Any, tokens: Tensor, job: Job) -> dict[str, Tensor]:
    """Put each image's placeholders into `tokens`, `[B, S]`. Returns the other inputs that a processor would make.

    This is the scheme of Qwen's and GLM's models, in which an image's size decides its number of patches.
    """
    config, accepted = model.config, inspect.signature(type(model).forward).parameters
    if "image_grid_thw" not in accepted:
        raise CensusError(
            f"--images cannot make up the inputs of {type(model).__name__}, which takes no image_grid_thw: use "
            "--images 0, or give hp_census.census the module and a batch from its processor"
        )
    vision = config.vision_config
    patch, merge = vision.patch_size, vision.spatial_merge_size
    height, width = _grid(max(job.image_pixels // (patch * merge) ** 2, 1))
    stride = height * width + 2  # A token before and one after mark each image.
    if job.images * stride >= tokens.shape[1]:
        raise CensusError(
            f"--images {job.images} of {job.image_pixels:,} pixels take {job.images * stride:,} tokens, which leaves "
            f"no text in --seq-len {tokens.shape[1]:,}"
        )
    for start in range(0, job.images * stride, stride):
        tokens[:, start] = getattr(config, "vision_start_token_id", None) or tokens[0, -1]
        tokens[:, start + 1 : start + stride - 1] = config.image_token_id
    count, features = len(tokens) * job.images, vision.in_channels * vision.temporal_patch_size * patch**2
    inputs = {
        "pixel_values": torch.empty(count * height * width * merge**2, features, dtype=torch.float32, device="meta"),
        "image_grid_thw": torch.tensor([[1, height * merge, width * merge]] * count, device="cpu"),
        # A trainer's collator gives each token a position in time, height and width. Their values change no size.
        "position_ids": torch.arange(tokens.shape[1], device="cpu").repeat(3, len(tokens), 1),
    }
    if "mm_token_type_ids" in accepted:
        inputs["mm_token_type_ids"] = (tokens == config.image_token_id).long()
    return inputs

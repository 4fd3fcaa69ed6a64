"""The inputs that stock and fused models are compared on."""

import inspect
from dataclasses import dataclass, field
from typing import Any

import torch

from tools.fusion_sweep.shrink import FIRST_SPECIAL_TOKEN

ROWS, LENGTH = 2, 28
_IMAGE_START, _PADDING = 5, 3
_IGNORED = -100

Inputs = dict[str, Any]


@dataclass
class Batches:
    """Token ids are [ROWS, LENGTH]. With `images`, each row has one image."""

    model: Any
    images: Inputs = field(default_factory=dict)
    image_tokens: int = 0

    def unpadded(self) -> Inputs:
        inputs = self._inputs()
        labels = inputs["input_ids"].masked_fill(inputs["input_ids"] >= FIRST_SPECIAL_TOKEN, _IGNORED)
        return inputs | {"labels": labels, "use_cache": False}

    def padded(self) -> Inputs:
        """The first row is padded on the left, and the second on the right."""
        inputs = self.unpadded()
        inputs["attention_mask"][0, :_PADDING] = inputs["attention_mask"][1, -_PADDING:] = 0
        inputs["input_ids"][inputs["attention_mask"] == 0] = 0
        inputs["labels"][inputs["attention_mask"] == 0] = _IGNORED
        # A padding position predicts the first real token, and its output is undefined.
        inputs["labels"][0, _PADDING] = _IGNORED
        return inputs

    def prompt(self) -> Inputs:
        inputs = self._inputs()
        inputs["attention_mask"][0, :_PADDING] = inputs["input_ids"][0, :_PADDING] = 0
        return inputs

    def _inputs(self) -> Inputs:
        ids = torch.randint(4, FIRST_SPECIAL_TOKEN, (ROWS, LENGTH), generator=torch.Generator().manual_seed(1))
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        config, is_image = self.model.config, torch.zeros_like(ids)
        if self.images:
            is_image[:, _IMAGE_START : _IMAGE_START + self.image_tokens] = 1
            ids[is_image == 1] = config.image_token_id
            if getattr(config, "vision_start_token_id", None) is not None:
                ids[:, _IMAGE_START - 1] = config.vision_start_token_id
        if hasattr(config, "vision_config") and hasattr(config, "image_token_id"):
            inputs |= _accepted(self.model, mm_token_type_ids=is_image, token_type_ids=is_image)
        return inputs | self.images


def with_images(model: Any) -> Batches:
    """Raises if stock takes none of the usual layouts of pixels, or its loss does not depend on them."""
    failures = []
    for images in _layouts(model):
        for tokens in (4, 16, 1):  # Towers merge their 4 x 4 patches 2 x 2, not at all, or into one.
            batches = Batches(model, images, tokens)
            try:
                with torch.no_grad():
                    inputs = batches.unpadded()
                    loss = model(**inputs).loss
                    if model(**inputs | {"pixel_values": 1 - images["pixel_values"]}).loss != loss:
                        return batches
            except Exception as error:
                failures.append(error)
    raise failures[0] if failures else ValueError("the loss does not depend on the pixels")


def _accepted(model: Any, /, **inputs: Any) -> Inputs:
    parameters = inspect.signature(model.forward).parameters
    return {name: value for name, value in inputs.items() if name in parameters}


def _layouts(model: Any) -> list[Inputs]:
    vision = model.config.vision_config
    patch = vision.patch_size if isinstance(vision.patch_size, int) else vision.patch_size[0]

    def pixels(*shape: int) -> Inputs:
        return {"pixel_values": torch.rand(shape, generator=torch.Generator().manual_seed(2))}

    if grid := _accepted(model, image_grid_thw=torch.tensor([[1, 4, 4]] * ROWS)):
        frames = getattr(vision, "temporal_patch_size", getattr(vision, "patch_temporal", 1))
        return [pixels(ROWS * 16, 3 * frames * patch**2) | grid, pixels(ROWS * 16, 3, patch, patch) | grid]
    positions = torch.cartesian_prod(torch.arange(4), torch.arange(4)).flip(1).repeat(ROWS, 1, 1)
    if located := _accepted(model, image_position_ids=positions):
        return [pixels(ROWS, 16, 3 * patch**2) | located]
    image, tiles = (3, 4 * patch, 4 * patch), getattr(vision, "max_num_tiles", 1)
    if tiled := _accepted(
        model,
        aspect_ratio_ids=torch.ones(ROWS, 1, dtype=torch.long),
        aspect_ratio_mask=torch.ones(ROWS, 1, tiles, dtype=torch.long),
        cross_attention_mask=torch.ones(ROWS, LENGTH, 1, tiles, dtype=torch.long),
    ):
        return [pixels(ROWS, 1, tiles, *image) | tiled]
    sizes = _accepted(model, image_sizes=torch.tensor([image[1:]] * ROWS))
    return [pixels(ROWS, *image), pixels(ROWS, *image) | sizes, pixels(ROWS, 1, *image)]

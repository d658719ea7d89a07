"""A picture as transformers' models take it."""

import inspect
from typing import Any

import torch
import transformers
from PIL.Image import Image
from torch import Tensor

from ..models.checkpoint import Checkpoint
from ..models.tower_spec import CHANNELS
from .trace import Prompt

_FEATURES = ("pixel_values", "aspect_ratio_ids", "aspect_ratio_mask", "image_grid_thw", "image_position_ids")


def image_inputs(checkpoint: Checkpoint, model: Any, prompt: Prompt, picture: Image) -> dict[str, Tensor]:
    """What the model's whole processor would add, which for some models needs torchvision."""
    folder = next((part for part in checkpoint.parts if part.image_processor_config()), checkpoint).folder
    processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil", trust_remote_code=False)
    options = {"crop_to_patches": True} if model.config.model_type == "internvl" else {}
    features = processor([[picture]], return_tensors="pt", input_data_format="channels_last", **options)
    inputs = {name: features[name] for name in _FEATURES if name in features}
    is_image = torch.zeros(1, len(prompt.token_ids), dtype=torch.long)
    is_image[0, prompt.image_positions] = 1
    # Without the tokens' types, Gemma's images would attend one way and Qwen's would have the positions of text.
    for name in inspect.signature(model.forward).parameters.keys() & {"token_type_ids", "mm_token_type_ids"}:
        inputs[name] = is_image
    if "aspect_ratio_mask" in inputs:
        inputs["cross_attention_mask"] = is_image.cumsum(1).bool()[..., None, None] * inputs["aspect_ratio_mask"]
    return inputs


def tiles_of(inputs: dict[str, Tensor], tower: Any) -> Tensor:
    """Normalised, [tiles, 3, height, width]. Some processors give a picture as a list of its patches."""
    pixels = inputs["pixel_values"]
    if "image_grid_thw" in inputs:  # Qwen's come in squares, each with a still twice over
        size, merge = tower.patch_size, tower.spatial_merge_size
        _, rows, columns = inputs["image_grid_thw"][0].tolist()
        squares = pixels.view(rows // merge, columns // merge, merge, merge, CHANNELS, -1, size, size)[..., 0, :, :]
        return squares.permute(4, 0, 2, 5, 1, 3, 6).reshape(1, CHANNELS, rows * size, columns * size)
    if "image_position_ids" in inputs:  # Gemma 4's are followed by padding, and the model itself maps them to ±1
        size, (columns, rows) = tower.patch_size, (inputs["image_position_ids"][0].amax(0) + 1).tolist()
        patches = pixels[0, : rows * columns].view(rows, columns, size, size, CHANNELS)
        return 2 * patches.permute(4, 0, 2, 1, 3).reshape(1, CHANNELS, rows * size, columns * size) - 1
    return pixels.flatten(0, -4)

"""Vision towers. Each is imported only for its own models, since some need torch."""

from importlib import import_module
from typing import Literal

from ...common.errors import VlmeshError
from ...common.settings import DTypeName
from ...models.adapters.config import MERGE_IT
from ...models.checkpoint import Checkpoint
from ...models.family import Vision
from ...models.plugins import blaming, find_entry
from ...planning.tower_precision import needs_torch
from .base import Tower, TowerOptions

GROUP = "vlmesh.towers"

_CLASSES = {
    "gemma3": "Gemma3Tower",
    "gemma4": "Gemma4Tower",
    "idefics3": "Idefics3Tower",
    "internvl": "InternVLTower",
    "mllama": "MllamaTower",
    "qwen": "QwenTower",
}


def load_tower(
    checkpoint: Checkpoint,
    vision: Vision,
    dtype: DTypeName,
    num_threads: int,
    device: str = "cpu",
    quantization: Literal["int8"] | None = None,
) -> Tower:
    options = TowerOptions(dtype, num_threads, device, quantization)
    if quantization and needs_torch(vision, dtype, options.on_gpu):
        raise VlmeshError(
            "--mm-encoder-quantization needs the native kernels, and this tower would run in torch, "
            "as all do on a GPU and at --dtype float32"
        )
    if name := _CLASSES.get(vision.tower):
        tower: Tower = getattr(import_module(f".families.{vision.tower}", __name__), name)(checkpoint, vision, options)
        return tower
    if not (entry := find_entry(GROUP, vision.tower, "provide the tower")):
        raise VlmeshError(f"no installed plug-in provides the tower {vision.tower!r}; see docs/adding-a-model.md")
    with blaming(entry):
        tower = entry.load()(checkpoint, vision, options)
        if not isinstance(tower, Tower):
            raise TypeError(f"it returned a {type(tower).__name__}, which lacks a member of Tower")
    if vision.is_adapted and not isinstance(tower, import_module(".vit", __name__).VitTower):
        raise VlmeshError(f"the adapter changes the tower {vision.tower!r}, which reads its own weights. {MERGE_IT}")
    return tower

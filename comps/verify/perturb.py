"""Weights that hide a mix-up: an untrained model's norms are all 1 and its biases all 0."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from ..common.errors import VlmeshError, one_line
from ..llm_stage.weights import StageWeights
from ..models.checkpoint import Checkpoint
from ..models.family import Model

_NOISE_STD = 0.2


def equal_pair(weights: StageWeights, model: Model) -> tuple[str, str] | None:
    """Two of our norms, biases or gates that could be swapped unseen."""
    seen: dict[bytes, str] = {}
    for name, shape in model.decoder.tensors(range(model.decoder.num_layers)):
        if len(shape) == 1:
            first = seen.setdefault(weights.read(name).astype(np.float32).tobytes(), name)
            if model.stored_names(first) != model.stored_names(name):  # layers may share a norm
                return first, name
    return None


def perturb(checkpoint: Checkpoint, folder: Path) -> tuple[Checkpoint, int]:
    """A copy in `folder` with noise on each tensor that is constant or repeats a vector, and the number of these.

    It goes by stored tensors and never by the family's names, which may be the mistake. Unchanged files are links.
    """
    generator, count = torch.Generator().manual_seed(0), 0
    seen: set[bytes] = set()
    try:
        for shard in checkpoint.shards():
            tensors = load_file(checkpoint.fetch(shard))
            alike = [name for name, tensor in tensors.items() if "inv_freq" not in name and _is_alike(tensor, seen)]
            for name in alike:
                noise = _NOISE_STD * torch.randn(tensors[name].shape, generator=generator)
                tensors[name] = (tensors[name] + noise).to(tensors[name].dtype)
            if alike:
                save_file(tensors, folder / shard, {"format": "pt"})
            count += len(alike)
        if not count:
            return checkpoint, 0
        for path in checkpoint.folder.iterdir():
            if not ((folder / path.name).exists() or path.name.startswith("adapter_")):
                (folder / path.name).symlink_to(path.resolve())
    except (OSError, SafetensorError) as error:
        raise VlmeshError(f"cannot write varied weights to {folder}: {one_line(error)}") from None
    varied = Checkpoint.open(str(folder))
    if checkpoint.adapter:
        varied = varied.with_adapter(checkpoint.adapter)
    return replace(varied, name=checkpoint.name), count


def _is_alike(tensor: torch.Tensor, seen: set[bytes]) -> bool:
    if not tensor.is_floating_point() or not tensor.numel():
        return False
    if tensor.ndim == 1:
        data = tensor.float().numpy().tobytes()
        if data in seen:
            return True
        seen.add(data)
    values = tensor.flatten()
    if len(values) == 1:
        return bool(values == 0)  # a closed gate
    return bool(values[0] == values[-1] and values.min() == values.max())

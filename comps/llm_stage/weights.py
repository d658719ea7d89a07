"""One stage's share of a checkpoint."""

import numpy as np

from ..common.tensors import Array
from ..models.checkpoint import Checkpoint
from ..models.family import Model
from ..models.tensor_files import TensorFiles, refuse_unexpected


class StageWeights:
    """Checks every tensor of the stage when made, so a broken checkpoint fails before anything is loaded.

    Tensors are read on demand and not kept. One that belongs to another stage cannot be read at all.
    """

    def __init__(self, checkpoint: Checkpoint, model: Model, layers: range) -> None:
        self._files = TensorFiles(checkpoint)
        spec = model.decoder
        known = {stored for name, _ in spec.tensors(range(spec.num_layers)) for stored in model.stored_names(name)}
        vision = model.vision.tensor_prefixes if model.vision else ()
        self._stored = {name: self._files.find(model.stored_names(name), shape) for name, shape in spec.tensors(layers)}
        refuse_unexpected(
            name
            for name in self._files.names()
            if name not in known and not name.startswith(vision) and not name.endswith("rotary_emb.inv_freq")
        )

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def read(self, *names: str) -> Array:
        """The tensors as stored. Several are joined along the first axis, for one matrix product in place of many."""
        tensors = [self._files.read(self._stored[name]) for name in names]
        if len({tensor.dtype for tensor in tensors}) > 1:
            tensors = [tensor.astype(np.float32) for tensor in tensors]
        return tensors[0] if len(tensors) == 1 else np.concatenate(tensors)

    def read_linear(self, layer: int, *modules: str) -> tuple[Array, Array | None]:
        """The weight and bias of one or more of a layer's projections, fused."""
        weights, biases = ([f"layers.{layer}.{module}.{kind}" for module in modules] for kind in ("weight", "bias"))
        return self.read(*weights), self.read(*biases) if biases[0] in self else None

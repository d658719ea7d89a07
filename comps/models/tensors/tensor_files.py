"""Reads single tensors from a checkpoint's safetensors files. Only the encoder and the stages import this."""

import math
from collections.abc import Collection, Iterable, Iterator, KeysView
from pathlib import Path
from typing import Any

import numpy as np

from ...common.errors import VlmeshError
from ...common.rpc.tensors import Array
from ..checkpoint import Checkpoint
from ..files.checksums import checksum
from ..files.header import FLOATS
from ..layer_spec import Shape
from ..quantisation.settings import read_quantisation
from ..quantisation.tensor_names import FOR_ACTIVATIONS, tensors_of, weight_of
from .packed.matrix import PackedMatrix
from .shards import BLOCK_BYTES, TYPES, Shards


class TensorFiles:
    """The tensors of a quantised module go by the name of its weight, and are read as that, in float32."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self._shards = checkpoint, Shards(checkpoint)
        self._quantisation = read_quantisation(checkpoint.folder)
        self._packed: dict[str, PackedMatrix] = {}
        stored = self._shards.names()
        weights = {name: tensors_of(name, stored) for name in map(weight_of, stored)}
        hidden = {part for name, parts in weights.items() for part in parts if part != name}
        if self._quantisation:
            hidden |= {name for name in stored if name.endswith(FOR_ACTIVATIONS)}
        self._tensors = {name: parts for name, parts in weights.items() if name not in hidden}

    def names(self) -> KeysView[str]:
        return self._tensors.keys()

    def find(self, candidates: tuple[str, ...], shape: Shape, transposed: bool = False) -> str:
        """The first of the names that is stored, after checking its shape. `transposed` is for a stack of experts."""
        name = next((n for n in candidates if n in self._tensors and self._tensors[n][0] in self._shards), None)
        if name is None:
            raise VlmeshError(f"tensor {candidates[0]} is missing from {self._checkpoint.name}")
        tensors = [part for part in self._tensors[name] if part in self._shards]
        stored = self._shards[tensors[0]]
        if tensors == [name] and stored.dtype in FLOATS:
            if stored.shape != shape:
                raise VlmeshError(f"tensor {name} has shape {list(stored.shape)}; config.json implies {list(shape)}")
        elif self._quantisation:
            self._packed[name] = PackedMatrix.find(
                self._shards, self._quantisation, name, candidates, shape, transposed
            )
        elif tensors == [name]:
            raise VlmeshError(
                f"tensor {name} is stored as {stored.dtype}; "
                f"only {', '.join(FLOATS)} load unless config.json has a quantization_config"
            )
        else:
            part = next(part for part in tensors if part != name)
            raise VlmeshError(
                f"tensor {part} is that of a quantised module, but config.json has no quantization_config"
            )
        return name

    def packed(self, name: str) -> PackedMatrix | None:
        """Of a tensor that has been found, if it is quantised."""
        return self._packed.get(name)

    def without_idle_biases(self, names: Iterable[str]) -> Iterator[str]:
        """AutoGPTQ writes a bias of zeros for a module that has none. Whoever has found the module checks that."""
        for name in names:
            weight = name.removesuffix("bias") + "weight"
            is_spare = name.endswith(".bias") and self._tensors.get(weight, [weight])[0] != weight
            if not is_spare or (weight in self._packed and not self._is_zero(name)):
                yield name

    def paths(self, names: Collection[str]) -> list[Path]:
        """The files that decide these tensors."""
        paths = self._shards.paths(part for name in names for part in self._tensors[name] if part in self._shards)
        if self._quantisation and any(name in self._packed for name in names):
            paths.append(self._checkpoint.folder / self._quantisation.file)
        return sorted(paths)

    def dtype(self, name: str) -> np.dtype[Any]:
        """Of what is read."""
        return TYPES["F32" if name in self._packed else self._shards[name].dtype]

    def read(self, name: str, rows: range | None = None) -> Array:
        shape = self.stored_shape(name)
        rows = range(shape[0]) if rows is None else rows
        tensor = np.empty((len(rows), *shape[1:]), self.dtype(name))
        self.read_into(tensor, name, rows.start)
        return tensor

    def read_into(self, target: Array, name: str, first_row: int, first_column: int = 0) -> None:
        """Fills the target with the part of the tensor that starts at this row and column."""
        row_bytes = math.prod(self.stored_shape(name)[1:]) * self.dtype(name).itemsize
        columns = [slice(first_column, first_column + width) for width in target.shape[1:2]]
        step = max(BLOCK_BYTES // row_bytes, 1)
        for start in range(0, len(target), step):
            block = target[start : start + step]
            rows = slice(first_row + start, first_row + start + len(block))
            if name in self._packed:
                block[...] = self.read_part(name, rows, *columns)
            else:
                with self._shards.mapped(name) as tensor:
                    block[...] = tensor[rows, *columns]

    def read_part(self, name: str, *index: int | slice) -> Array:
        """A quantised matrix takes only slices."""
        if not (packed := self._packed.get(name)):
            return self._shards.read(name, *index)
        axes = [range(size) for size in packed.shape]
        for axis, part in enumerate(index):
            assert isinstance(part, slice)
            axes[axis] = axes[axis][part]
        return packed.read(axes[0], axes[1]).dequantised()

    def stored_bytes(self, name: str) -> Iterator[bytes]:
        """A whole tensor with its scales and zero points, a block at a time."""
        return self._packed[name].stored_bytes() if name in self._packed else self._shards.stored_bytes(name)

    def checksum(self, prefixes: tuple[str, ...]) -> int:
        """Of the weights whose names start with one of these."""

        def counts(name: str) -> bool:
            return name in self._shards and self._shards[name].dtype in FLOATS and bool(self._shards[name].shape)

        names = sorted(n for n in self._tensors if n.startswith(prefixes) and (n in self._packed or counts(n)))
        return checksum(block for name in names for block in self.stored_bytes(name))

    def stored_shape(self, name: str) -> Shape:
        is_module = name in self._packed and name.endswith(".weight")
        return self._packed[name].shape if is_module else self._shards[self._tensors[name][0]].shape

    def _is_zero(self, name: str) -> bool:
        return self._shards[name].dtype in FLOATS and not self._shards.read(name).any()


def refuse_unexpected(names: Iterable[str]) -> None:
    """A tensor that nothing reads means that the model differs from the one we would compute."""
    if unexpected := sorted(names):
        more = f" and {len(unexpected) - 1} more" if len(unexpected) > 1 else ""
        raise VlmeshError(f"unexpected tensor {unexpected[0]}{more}: config.json describes no such weight")

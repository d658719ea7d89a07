"""Finds a tower's tensors in a checkpoint."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from ...common.rpc.tensors import Array
from ...models.checkpoint import Checkpoint
from ...models.layer_spec import Shape
from ...models.tensors.tensor_files import TensorFiles, refuse_unexpected
from .merging import Merger


class Source(NamedTuple):
    """A stored tensor by the names that it may have, or one of its equal blocks of rows.

    Without names it is all ones, as for a norm that has no weights.
    """

    names: tuple[str, ...]
    part: int = 0
    num_parts: int = 1
    extra_axes: int = 0
    """Of length 1, before the others."""

    shape: Shape | None = None
    """As it is stored, for a tensor that is read whole and must be `convert`ed."""

    convert: Callable[[Array], Array] = np.asarray
    are_scalars: bool = False
    """Whether all of the names are stored, each with one of a vector's values."""


class TowerWeights:
    """Checks at once that the tensors under the prefixes are those described. Those under `unused` are not read."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        prefixes: tuple[str, ...],
        shapes: Mapping[str, Shape],
        source_of: Callable[[str], Source],
        unused: tuple[str, ...] = (),
    ) -> None:
        self._files, self._prefixes = TensorFiles(checkpoint), prefixes
        self.shapes = shapes
        self._sources = {name: source_of(name) for name in shapes}
        self._stored = {name: self._find(source, shapes[name]) for name, source in self._sources.items()}
        others = set(self._files.names()).difference(*self._stored.values())
        spare = (name for name in others if name.startswith(prefixes) and not name.startswith(unused))
        refuse_unexpected(self._files.without_idle_biases(spare))
        stored_shapes = {name: self._files.stored_shape(name) for names in self._stored.values() for name in names}
        self.merger = Merger(checkpoint, prefixes, stored_shapes, unused)

    def __contains__(self, name: str) -> bool:
        return name in self.shapes

    def shape(self, name: str) -> Shape:
        return self.shapes[name]

    def read(self, name: str) -> Array:
        """In the stored type, or float32 if it is quantised, or in the merger's if an adapter changes it."""
        return self.read_rows(name, range(self.shapes[name][0]))

    def read_rows(self, name: str, rows: range) -> Array:
        shape, source, stored = self.shapes[name], self._sources[name], self._stored[name]
        if not stored:
            whole = np.ones(shape, np.float32)
        elif source.extra_axes or source.are_scalars or source.shape:
            parts = (self.merger.merged(each, self._files.read_part(each)) for each in stored)
            whole = np.stack(list(map(source.convert, parts))).reshape(shape)
        else:
            own = range(source.part * shape[0], (source.part + 1) * shape[0])[rows.start : rows.stop]
            return self.merger.merged(stored[0], self._files.read(stored[0], own), own.start)
        return np.ascontiguousarray(whole[rows.start : rows.stop])

    def checksum(self) -> int:
        return self._files.checksum(self._prefixes)

    def _find(self, source: Source, shape: Shape) -> list[str]:
        if source.are_scalars or not source.names:
            return [self._files.find((name,), ()) for name in source.names]
        usual = (1,) * source.extra_axes + (source.num_parts * shape[0], *shape[1:])
        return [self._files.find(source.names, source.shape or usual)]

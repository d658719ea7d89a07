"""Finds a tower's tensors in a checkpoint."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from ...common.rpc.tensors import Array
from ...models.checkpoint import Checkpoint
from ...models.layer_spec import Shape
from ...models.tensors.tensor_files import TensorFiles, refuse_unexpected


class Source(NamedTuple):
    """A stored tensor by the names that it may have, or one of its equal blocks of rows."""

    names: tuple[str, ...]
    part: int = 0
    num_parts: int = 1
    extra_axes: int = 0
    """Of length 1, before the others."""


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
        self._places: dict[str, tuple[str, range]] = {}
        for name, (height, *rest) in shapes.items():
            source = source_of(name)
            stored = self._files.find(source.names, (1,) * source.extra_axes + (source.num_parts * height, *rest))
            rows = range(source.part * height, (source.part + 1) * height)
            self._places[name] = stored, range(1) if source.extra_axes else rows
        others = set(self._files.names()) - {stored for stored, _ in self._places.values()}
        refuse_unexpected(name for name in others if name.startswith(prefixes) and not name.startswith(unused))

    def __contains__(self, name: str) -> bool:
        return name in self.shapes

    def shape(self, name: str) -> Shape:
        return self.shapes[name]

    def read(self, name: str) -> Array:
        """In the stored type."""
        return self._files.read(*self._places[name]).reshape(self.shapes[name])

    def read_rows(self, name: str, rows: range) -> Array:
        stored, own = self._places[name]
        if len(own) < self.shapes[name][0]:  # it has extra axes
            return self.read(name)[rows.start : rows.stop]
        return self._files.read(stored, own[rows.start : rows.stop])

    def checksum(self) -> int:
        return self._files.checksum(self._prefixes)

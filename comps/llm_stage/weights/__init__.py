"""One stage's share of a checkpoint, or one rank's share of a stage."""

import functools
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...common.errors import VlmeshError
from ...common.rpc.tensors import Array
from ...models.checkpoint import Checkpoint
from ...models.family import Model
from ...models.files.checksums import checksum
from ...models.layer_spec import Shape
from ...models.tensors.int8_matrix import Int8Matrix
from ...models.tensors.ir_files import IrFiles
from ...models.tensors.quantised_matrix import QuantisedMatrix
from ...models.tensors.tensor_files import TensorFiles, refuse_unexpected
from .experts import ExpertSlices, each_stored_name, find_experts, is_experts
from .slices import Share, Slice, find_slice

_MAX_READERS = 4  # each holds a few blocks in memory


class Part(NamedTuple):
    """A layer, or a tensor outside the layers."""

    slices: dict[str, Slice | ExpertSlices]
    stored: list[str]
    """The names of the tensors that those are cut from, in order."""

    paths: list[Path]


class StageWeights:
    """Checks every tensor of the stage when made, so a broken checkpoint fails before anything is loaded.

    Tensors are read on demand and not kept. One that belongs to another stage cannot be read at all.
    """

    def __init__(self, checkpoint: Checkpoint, model: Model, layers: range, rank: int = 0, num_ranks: int = 1) -> None:
        self._files = files = IrFiles(checkpoint) if checkpoint.is_ir else TensorFiles(checkpoint)
        self._num_ranks, share = num_ranks, Share(layers, rank, num_ranks)
        self.origin = checkpoint, model, layers, rank, num_ranks
        self._slices: dict[str, Slice] = {}
        self._experts: dict[str, ExpertSlices] = {}
        for name, shape in model.decoder.tensors(layers):
            if not is_experts(name):
                self._slices[name] = find_slice(files, model, share, name, shape)
            elif isinstance(files, TensorFiles):
                self._experts[name] = find_experts(files, model, share, name, shape)
            else:
                raise VlmeshError("the IR of a mixture of experts is not supported; serve its original checkpoint")
        known = set(_stored_names(model))
        others = model.unused_prefixes + (model.vision.tensor_prefixes if model.vision else ())
        spare = (
            name
            for name in files.names()
            if name not in known and not name.startswith(others) and not name.endswith("rotary_emb.inv_freq")
        )
        refuse_unexpected(files.without_idle_biases(spare) if isinstance(files, TensorFiles) else spare)

    def __contains__(self, name: str) -> bool:
        return name in self._slices or name in self._experts

    def shape(self, name: str) -> Shape:
        """Of what `read` would give."""
        return (self._experts.get(name) or self._slices[name]).shape

    def read(self, *names: str) -> Array:
        """The tensors as stored, but quantised ones in float32.

        Several are joined along the axis of their outputs, for one matrix product in place of many.
        """
        if names[0] not in self._experts:
            return self._read([self._slices[name] for name in names])
        count, height, width = self.shape(names[0])
        dtypes = {self.read_expert(name, 0).dtype for name in names}
        result = np.empty((count, len(names), height, width), dtypes.pop() if len(dtypes) == 1 else np.float32)
        for number, place in np.ndindex(count, len(names)):
            result[number, place] = self.read_expert(names[place], number)
        return result.reshape(count, -1, width)

    def read_expert(self, name: str, number: int) -> Array:
        """`read(name)[number]`, without reading the other experts."""
        assert isinstance(self._files, TensorFiles)
        return self._experts[name].read(self._files, number)

    def read_rows(self, name: str, rows: range) -> Array:
        """`read(name)[rows.start : rows.stop]`, without reading the other rows."""
        piece = self._slices[name]
        return self._read([replace(piece, rows=piece.rows[rows.start : rows.stop])])

    def is_quantised(self, name: str) -> bool:
        """Whether `read_quantised` can give it. Experts must all be so, and alike but for their order of columns."""
        if name in self._experts:
            return self._experts[name].is_quantised
        return isinstance(self._files, TensorFiles) and self._files.packed(self._slices[name].stored) is not None

    def read_quantised(self, name: str, rows: range | None = None, expert: int | None = None) -> QuantisedMatrix:
        """What `read_rows` or `read_expert` would give, but with the stored codes, scales and zero points."""
        assert isinstance(self._files, TensorFiles)
        wanted = slice(None) if rows is None else slice(rows.start, rows.stop)
        if expert is not None:
            return self._experts[name].read_quantised(self._files, expert, self._experts[name].rows[wanted])
        piece = self._slices[name]
        packed, runs = self._files.packed(piece.stored), replace(piece, rows=piece.rows[wanted]).runs()
        assert packed and piece.columns
        return QuantisedMatrix.join([packed.read(range(first, first + size), piece.columns) for first, size in runs])

    def samples(self, name: str) -> list[QuantisedMatrix]:
        """A row that shows how it is quantised. Experts have one each only if each orders its columns its own way."""
        assert isinstance(self._files, TensorFiles)
        if name in self._experts:
            return self._experts[name].samples(self._files)
        return [self.read_quantised(name, range(1))]

    def read_int8(self, *names: str) -> Int8Matrix | None:
        """Like `read`, but as an IR stores them. None unless all are 8-bit and the stage has one rank."""
        files, pieces = self._files, [self._slices[name] for name in names]
        if not isinstance(files, IrFiles) or self._num_ranks > 1 or not all(files.is_int8(p.stored) for p in pieces):
            return None
        runs = [(piece.stored, range(first, first + length)) for piece in pieces for first, length in piece.runs()]
        return Int8Matrix.join([files.read_int8(stored, rows) for stored, rows in runs])

    def read_table(self, name: str) -> Array | Int8Matrix:
        """To index by token ids, and no wider in memory than it is stored."""
        return self.read_int8(name) or self.read(name)

    @functools.cached_property
    def parts(self) -> dict[str, Part]:
        slices: dict[str, dict[str, Slice | ExpertSlices]] = {}
        for name, piece in (self._slices | self._experts).items():
            slices.setdefault(".".join(name.split(".")[:2]) if name.startswith("layers.") else name, {})[name] = piece

        def part(own: dict[str, Slice | ExpertSlices]) -> Part:
            stored = sorted({name for piece in own.values() for name in each_stored_name(piece.stored, piece.shape[0])})
            return Part(own, stored, self._files.paths(stored))

        return {name: part(own) for name, own in slices.items()}

    def checksums(self, num_threads: int, names: Collection[str] = ()) -> dict[str, int]:
        """Of all parts or of those named, as stored: the same at any precision and for any rank."""
        parts = {name: self.parts[name] for name in names or self.parts}

        def of_part(part: Part) -> int:
            return checksum(block for name in part.stored for block in self._files.stored_bytes(name))

        with ThreadPoolExecutor(min(num_threads, _MAX_READERS)) as pool:
            return dict(zip(parts, pool.map(of_part, parts.values()), strict=True))

    def _read(self, pieces: list[Slice]) -> Array:
        dtypes = {self._files.dtype(piece.stored) for piece in pieces}
        width = pieces[0].shape[1:]
        result = np.empty((sum(len(p.rows) for p in pieces), *width), dtypes.pop() if len(dtypes) == 1 else np.float32)
        done = 0
        for piece in pieces:
            first_column = piece.columns.start if piece.columns else 0
            for first_row, length in piece.runs():
                self._files.read_into(result[done : done + length], piece.stored, first_row, first_column)
                done += length
        return result


def _stored_names(model: Model) -> Iterator[str]:
    """All that the decoder's tensors may have, whichever stage holds them."""
    for name, shape in model.decoder.tensors(range(model.decoder.num_layers)):
        for stored in model.stored_names(name):
            yield from each_stored_name(stored, shape[0])

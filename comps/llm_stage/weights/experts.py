"""Experts' matrices, which checkpoints store one by one, or stacked either way round with gate and up in one."""

from dataclasses import dataclass

import numpy as np

from ...common.errors import VlmeshError
from ...common.rpc.tensors import Array
from ...models.family import Model
from ...models.layer_spec import Shape
from ...models.names import EACH_EXPERT
from ...models.tensors.packed.matrix import PackedMatrix
from ...models.tensors.quantised_matrix import QuantisedMatrix
from ...models.tensors.tensor_files import TensorFiles
from .slices import Share


def is_experts(name: str) -> bool:
    return name.split(".")[-2] in ("experts_gate", "experts_up", "experts_down")


def each_stored_name(stored: str, count: int) -> list[str]:
    return [stored.replace(EACH_EXPERT, str(number)) for number in range(count)] if EACH_EXPERT in stored else [stored]


@dataclass(frozen=True)
class ExpertSlices:
    """The same rows and columns of every expert's matrix."""

    stored: str
    count: int
    rows: range
    columns: range
    transposed: bool = False
    is_quantised: bool = False
    """Whether all are, and in one way."""

    widens: bool = False
    """Whether they differ in their types, so that all are read as float32."""

    @property
    def shape(self) -> Shape:
        return self.count, len(self.rows), len(self.columns)

    def read(self, files: TensorFiles, number: int) -> Array:
        if self.is_quantised:
            return self.read_quantised(files, number, self.rows).dequantised()
        rows, columns = (slice(axis.start, axis.stop) for axis in (self.rows, self.columns))
        if EACH_EXPERT in self.stored:
            matrix = files.read_part(self.stored.replace(EACH_EXPERT, str(number)), rows, columns)
            return matrix.astype(np.float32) if self.widens else matrix
        if self.transposed:
            return files.read_part(self.stored, number, columns, rows).T
        return files.read_part(self.stored, number, rows, columns)

    def read_quantised(self, files: TensorFiles, number: int, rows: range) -> QuantisedMatrix:
        packed = self._packed(files, number)
        matrix = packed.read(rows, self.columns, 0 if EACH_EXPERT in self.stored else number)
        if packed.layout.groups and not packed.scheme.act_order and matrix.is_shuffled:  # `samples` relies on it
            raise VlmeshError(f"tensor {packed.layout.groups.name} has act-order, but the settings say that none has")
        return matrix

    def samples(self, files: TensorFiles) -> list[QuantisedMatrix]:
        count = self.count if self._packed(files, 0).scheme.act_order else 1
        return [self.read_quantised(files, number, self.rows[:1]) for number in range(count)]

    def _packed(self, files: TensorFiles, number: int) -> PackedMatrix:
        packed = files.packed(self.stored.replace(EACH_EXPERT, str(number)))
        assert packed
        return packed


def find_experts(files: TensorFiles, model: Model, share: Share, name: str, shape: Shape) -> ExpertSlices:
    count, height, width = shape
    rows, columns = share.of(model.decoder, name, shape[1:])
    assert columns is not None
    candidates = model.stored_names(name)
    for stored in candidates:
        if EACH_EXPERT in stored and each_stored_name(stored, 1)[0] in files.names():
            singles = [files.find((single,), (height, width)) for single in each_stored_name(stored, count)]
            forms = {packed.form if packed else None for packed in map(files.packed, singles)}
            is_quantised, widens = len(forms) == 1 and None not in forms, len(set(map(files.dtype, singles))) > 1
            return ExpertSlices(stored, count, rows, columns, False, is_quantised, widens)
    prefix, module, _ = name.rsplit(".", 2)
    size, hidden_size = (width, height) if module == "experts_down" else (height, width)
    transposed = _is_transposed(files, model, prefix, size, hidden_size)
    if module != "experts_down":
        first, height = size * (module == "experts_up"), 2 * size
        rows = range(first + rows.start, first + rows.stop)
    stored = files.find(candidates, (count, width, height) if transposed else (count, height, width), transposed)
    return ExpertSlices(stored, count, rows, columns, transposed, files.packed(stored) is not None)


def _is_transposed(files: TensorFiles, model: Model, prefix: str, size: int, hidden_size: int) -> bool:
    """Nothing but the shapes tells. Of a layer's two stacks, at least one is not square."""
    module, flipped = ("down", (size, hidden_size)) if size != hidden_size else ("gate", (hidden_size, 2 * size))
    names = (name for name in model.stored_names(f"{prefix}.experts_{module}.weight") if name in files.names())
    return any(files.stored_shape(name)[1:] == flipped for name in names)

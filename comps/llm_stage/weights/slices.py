"""Which part of which stored tensor a stage, or one of its ranks, holds."""

from collections.abc import Iterator
from dataclasses import dataclass

from ...models.family import Model
from ...models.layer_spec import Shape
from ...models.spec import HEAD, LAYER_EMBEDDING, DecoderSpec
from ...models.tensors.ir_files import IrFiles
from ...models.tensors.tensor_files import TensorFiles

_BY_ROWS = {"q", "q_gate", "k", "v", "gate", "up", "experts_gate", "experts_up", "decay_log", "decay_bias"}
_BY_ROWS |= {f"delta_{name}" for name in "qkvzba"} | {f"conv_{name}" for name in "qkv"}
_BY_COLUMNS = {"out", "down", "experts_down", "delta_out"}


@dataclass(frozen=True)
class Slice:
    """Rows and columns of one of our tensors, and where a stored tensor has them.

    The stored rows come in groups of `stride`. Each holds `run` of the tensor's rows, from `offset` on.
    """

    stored: str
    rows: range
    columns: range | None
    run: int
    offset: int
    stride: int
    depth: Shape = ()
    """The sizes of further axes, which come whole."""

    @property
    def shape(self) -> Shape:
        return (len(self.rows),) if self.columns is None else (len(self.rows), len(self.columns), *self.depth)

    def runs(self) -> Iterator[tuple[int, int]]:
        """The first stored row and the length of each stretch of rows."""
        row = self.rows.start
        while row < self.rows.stop:
            group, within = divmod(row, self.run)
            length = min(self.run - within, self.rows.stop - row)
            yield group * self.stride + self.offset + within, length
            row += length


@dataclass(frozen=True)
class Share:
    """A stage's layers, and which of its ranks is meant.

    Among several ranks, each gets its rows of what starts a branch and of the head, and its columns of what ends one.
    Ranks that outnumber the KV heads get the one that their queries use. All else comes whole, the biases of what ends
    a branch too.
    """

    layers: range
    rank: int
    num_ranks: int

    def of(self, spec: DecoderSpec, name: str, shape: Shape) -> tuple[range, range | None]:
        """Its rows, and of a matrix its columns."""
        module = name.split(".")[-2]
        rows, columns = range(shape[0]), range(shape[1]) if len(shape) > 1 else None
        if module in ("k", "v") and self.num_ranks > (heads := spec.attentions[_layer_of(name)]).num_kv_heads:
            head = self.rank * heads.num_kv_heads // self.num_ranks
            rows = range(head * heads.head_dim, (head + 1) * heads.head_dim)
        elif module in _BY_ROWS or name == HEAD:
            rows = self._part(shape[0])
        elif module in _BY_COLUMNS and columns:
            columns = self._part(shape[1])
        return rows, columns

    def _part(self, size: int) -> range:
        return range(size * self.rank // self.num_ranks, size * (self.rank + 1) // self.num_ranks)


def find_slice(files: TensorFiles | IrFiles, model: Model, share: Share, name: str, shape: Shape) -> Slice:
    spec, candidates = model.decoder, model.stored_names(name)
    if name == LAYER_EMBEDDING:
        size = shape[1] // len(share.layers)
        stored = files.find(candidates, (shape[0], spec.num_layers * size))
        own = range(share.layers.start * size, share.layers.stop * size)
        return Slice(stored, range(shape[0]), own, shape[0], 0, shape[0])
    num_groups, offset, stride = stored_rows(model, name, shape[0])
    stored = files.find(candidates, (num_groups * stride, *shape[1:]))
    return Slice(stored, *share.of(spec, name, shape), shape[0] // num_groups, offset, stride, shape[2:])


def _layer_of(name: str) -> int:
    return int(name.split(".")[1])


def stored_rows(model: Model, name: str, num_rows: int) -> tuple[int, int, int]:
    """The number of groups in the stored tensor, this tensor's offset in each, and their length."""
    module = name.split(".")[-2]
    if module == "input_projection":  # one tensor has those of all layers
        return 1, _layer_of(name) * num_rows, model.decoder.num_layers * num_rows
    for fusion in model.fusions:
        if module in fusion.modules:
            shapes = model.decoder.layers[_layer_of(name)].shapes()
            runs = [shapes[f"{member}.weight"][0] // fusion.num_groups for member in fusion.modules]
            return fusion.num_groups, sum(runs[: fusion.modules.index(module)]), sum(runs)
    return 1, 0, num_rows

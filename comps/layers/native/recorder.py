"""The operations, noted down in the kernels' terms."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...kernels.api import Pointer, constants
from ..ops import Heads, Linear, Mlp, Norm
from .packing import Packer


@dataclass(frozen=True, eq=False)
class Value:
    """Rows that will exist when the list runs. Adding to them keeps their identity."""

    width: int


class Operation(NamedTuple):
    kind: int
    source: Value
    target: Value
    fields: dict[str, Any]
    """The other fields of api.h's Operation."""


class Recorder:
    def __init__(self, packer: Packer, page_bytes: Callable[[int], int]) -> None:
        self._packer, self._page_bytes = packer, page_bytes
        self.operations: list[Operation] = []
        self.block_bytes = 0
        """The keys and values in one KV block, over all layers."""

        self.rope_widths: set[int] = set()

    def norm(self, x: Value, norm: Norm) -> Value:
        return self._normalize(x, Value(x.width), norm, 0, x.width)

    def linear(self, x: Value, linear: Linear, norm: Norm | None = None, add_to: Value | None = None) -> Value:
        matrix = self._packer.matrix(linear, x.width)
        return self._product(x, matrix, norm, add_to)

    def mlp(self, x: Value, mlp: Mlp, norm: Norm | None = None, add_to: Value | None = None) -> Value:
        up = self._packer.matrix(mlp.up, x.width, gated=len(mlp.up.modules) == 2)
        down = self._packer.matrix(mlp.down, up.num_outputs)
        return self._product(x, down, norm, add_to, up=up, activation=getattr(constants, mlp.activation.upper()))

    def attend(self, qkv: Value, heads: Heads) -> Value:
        spec = heads.spec
        if qkv.width != spec.query_size + 2 * spec.key_size:
            raise ValueError(f"{qkv.width} values are not the queries, keys and values of {spec}")
        if spec.norm_spans_heads and heads.query_norm and heads.key_norm:
            self._normalize(qkv, qkv, heads.query_norm, 0, spec.query_size)
            self._normalize(qkv, qkv, heads.key_norm, spec.query_size, spec.key_size)
            heads = Heads(heads.layer, spec)
        fields = {
            "num_heads": spec.num_heads,
            "num_kv_heads": spec.num_kv_heads,
            "head_dim": spec.head_dim,
            "query_norm": self._packer.norm(heads.query_norm, spec.head_dim),
            "key_norm": self._packer.norm(heads.key_norm, spec.head_dim),
            "first_byte": self.block_bytes,
        }
        if spec.sees == "past":
            self.block_bytes += spec.num_kv_heads * self._page_bytes(spec.head_dim)
            self.rope_widths.add(spec.head_dim)
        kind = {"past": constants.ATTEND, "tile": constants.ATTEND_TILE}[spec.sees]
        epsilon = heads.query_norm.spec.eps if heads.query_norm else 0
        return self._note(kind, qkv, Value(spec.query_size), heads=fields, epsilon=epsilon)

    def _normalize(self, x: Value, target: Value, norm: Norm, first_column: int, num_columns: int) -> Value:
        fields = self._normed(num_columns, norm) | {"first_column": first_column, "num_columns": num_columns}
        return self._note(constants.NORMALIZE, x, target, **fields)

    def _product(self, x: Value, matrix: Pointer, norm: Norm | None, add_to: Value | None, **more: Any) -> Value:
        if add_to and add_to.width != matrix.num_outputs:
            raise ValueError(f"{matrix.num_outputs} outputs cannot be added to {add_to.width} values")
        fields = {"matrix": matrix, "epilogue": constants.ADD if add_to else constants.STORE} | self._normed(
            x.width, norm
        )
        return self._note(constants.MULTIPLY, x, add_to or Value(matrix.num_outputs), **fields, **more)

    def _normed(self, width: int, norm: Norm | None) -> dict[str, Any]:
        return {"norm": self._packer.norm(norm, width), "epsilon": norm.spec.eps if norm else 0}

    def _note(self, kind: int, source: Value, target: Value, **fields: Any) -> Value:
        self.operations.append(Operation(kind, source, target, fields))
        return target

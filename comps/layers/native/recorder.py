"""Notes the operations down, and has their weights packed. It checks all sizes that the kernels trust."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ...kernels.api import Pointer, constants
from ...models.layer_spec import Attention
from ..ops import FurtherOps, Heads, Linear, Mixture, Mlp, Norm, Recurrence
from .low_ranks import LowRankPacker
from .operations import Operation, Value
from .packing import Packer
from .step import Needs


class Recorder(FurtherOps[Value]):
    def __init__(self, packer: Packer, low_ranks: LowRankPacker, page_bytes: Callable[[int], int]) -> None:
        self._packer, self._low_ranks, self._page_bytes = packer, low_ranks, page_bytes
        self._pages: dict[tuple[int, int, int, int], int] = {}
        self.operations: list[Operation] = []
        self.needs = Needs()
        self.unit_bytes: list[int] = [0] * constants.NUM_STORES
        """Of a block, a window's block and a state, over all layers."""

    def norm(self, x: Value, norm: Norm) -> Value:
        return self._change(constants.NORMALIZE, x, Value(x.width), **self._normed(x.width, norm))

    def linear(self, x: Value, linear: Linear, norm: Norm | None = None, add_to: Value | None = None) -> Value:
        if (bounded := self._packer.has_bounds(linear)) and add_to:
            return self.add(self.linear(x, linear, norm), add_to)
        if bounded and norm:
            x, norm = self.norm(x, norm), None
        matrices = {part: self._packer.matrix(part, x.width) for part in self._packer.parts(linear)}
        target, first = _target(sum(matrix.num_outputs for matrix in matrices.values()), add_to), 0
        for part, matrix in matrices.items():
            columns, first = range(first, first + matrix.num_outputs), first + matrix.num_outputs
            if not self._packer.has_bounds(part):
                self._product(x, target, part, matrix, norm, add_to, first_column=columns.start)
                continue
            low, high, least, most = self._packer.read(f"{part.modules[0]}.bounds", 4).tolist()
            clamped = self._change(constants.CLAMP, x, Value(x.width), low=low, high=high)
            self._product(clamped, target, part, matrix, None, None, first_column=columns.start)
            self._change(constants.CLAMP, target, target, columns, low=least, high=most)
        return target

    def mlp(self, x: Value, mlp: Mlp, norm: Norm | None = None, add_to: Value | None = None) -> Value:
        if self._packer.has_bounds(mlp.up) or self._packer.has_bounds(mlp.down) or len(self._packer.parts(mlp.up)) > 1:
            if len(mlp.up.modules) != 2:
                raise ValueError(f"{mlp.up.modules[0]} has no gate, and only a gated MLP can have bounds")
            x = self.norm(x, norm) if norm else x
            gates, values = (self.linear(x, Linear((module,))) for module in mlp.up.modules)
            return self.linear(self.gate(values, gates, mlp.activation), mlp.down, add_to=add_to)
        up = self._packer.matrix(mlp.up, x.width, gated=len(mlp.up.modules) == 2)
        down = self._packer.matrix(mlp.down, up.num_outputs)
        target = _target(down.num_outputs, add_to)
        first = {"up": up, "up_low_ranks": self._adapted(mlp.up, up), "activation": _activation(mlp.activation)}
        return self._product(x, target, mlp.down, down, norm, add_to, **first)

    def attend(self, qkv: Value, heads: Heads) -> Value:
        spec, rope, only_reads = heads.spec, heads.spec.rope_columns, heads.spec.kv_from is not None
        if qkv.width != spec.query_size + 2 * spec.key_size * (not only_reads) or spec.num_heads % spec.num_kv_heads:
            raise ValueError(f"{qkv.width} values are not the queries, keys and values of {spec}")
        if len(rope) > spec.head_dim or len(rope) % 2 or rope.start < 0:
            raise ValueError(f"rope cannot turn {len(rope)} of a head's {spec.head_dim} elements")
        fields = {name: getattr(spec, name) for name in ("num_heads", "num_kv_heads", "head_dim", "window")}
        fields |= {"score_scale": spec.scale, "first_angle": rope.start, "num_angles": len(rope)}
        fields |= {"is_two_way": spec.two_way_images, "only_reads": only_reads, **self._head_norms(qkv, heads)}
        if rope:
            self.needs.add("cos", "sin", num_columns=rope.stop)
        if spec.sees == "past":
            fields["first_byte"] = self._first_page(heads.layer, spec)
            self.needs.add("row_starts", "num_past", "block_starts", "window_block_ids" if spec.window else "block_ids")
            self.needs.add(*["visible_ends"] * spec.two_way_images)
        elif spec.window:
            self.needs.add("row_starts")
        kind = {"past": constants.ATTEND, "tile": constants.ATTEND_TILE}[spec.sees]
        epsilon = spec.qk_norm.eps if spec.qk_norm else 0
        return self._note(kind, {"source": qkv, "target": Value(spec.query_size)}, heads=fields, epsilon=epsilon)

    def add(self, x: Value, add_to: Value) -> Value:
        return self._change(constants.SUM, add_to, _target(x.width, add_to), other=x)

    def scale(self, x: Value, factor: float | str) -> Value:
        number = self._packer.read(f"{factor}.weight", 1).item() if isinstance(factor, str) else factor
        return self._change(constants.SCALE, x, x, factor=number)

    def gate(self, x: Value, gates: Value, activation: str) -> Value:
        if gates.width not in (1, x.width):
            raise ValueError(f"{gates.width} gates do not fit {x.width} values")
        return self._change(constants.GATE, x, x, other=gates, activation=_activation(activation))

    def cap(self, x: Value, limit: float) -> Value:
        return self._change(constants.CAP, x, x, factor=limit)

    def side(self, columns: range) -> Value:
        self.needs.add("side", num_columns=columns.stop)
        fields = {"first_side_column": columns.start, "num_columns": len(columns)}
        return self._note(constants.SIDE, {"target": Value(len(columns))}, **fields)

    def experts(self, x: Value, scores: Value, mixture: Mixture, add_to: Value | None = None) -> Value:
        spec, packer = mixture.spec, self._packer
        if not spec.num_active <= spec.count == scores.width:
            raise ValueError(f"{scores.width} scores cannot choose {spec.num_active} of {spec.count} experts")
        parts = packer.parts(mixture.mlp.up)
        *gates, up = (packer.expert_matrices(part, spec.count, x.width, gated=len(parts) == 1) for part in parts)
        down = packer.expert_matrices(mixture.mlp.down, spec.count, up[0].num_outputs)
        routing = {"count": spec.count, "num_active": spec.num_active, "renormalises": spec.renormalises}
        if mixture.scales:
            routing["scales"] = packer.keep(packer.read(f"{mixture.scales}.weight", spec.count))
        values = {"source": x, "other": scores, "target": _target(down[0].num_outputs, add_to)}
        fields = {"activation": _activation(mixture.mlp.activation), "epilogue": _epilogue(add_to)}
        fields |= {"gates": gates[0]} if gates else {}
        return self._note(constants.MIX, values, up=up, matrix=down, mixture=routing, **fields)

    def recur(self, x: Value, recurrence: Recurrence) -> Value:
        spec, prefix, packer = recurrence.spec, recurrence.prefix, self._packer
        if x.width != sum(spec.widths.values()) or spec.num_value_heads % spec.num_key_heads:
            raise ValueError(f"{x.width} values are not the projections of {spec}")
        conv = [packer.read(f"{prefix}conv_{name}.weight", spec.widths[name], 1, spec.conv_width) for name in "qkv"]
        logs, biases = (packer.read(f"{prefix}decay_{name}.weight", spec.num_value_heads) for name in ("log", "bias"))
        vectors = {"conv": np.concatenate(conv)[:, 0].T, "decay_rates": np.exp(logs), "decay_biases": biases}
        sizes = ("num_key_heads", "num_value_heads", "key_dim", "value_dim", "conv_width")
        net = {name: getattr(spec, name) for name in sizes} | {name: packer.keep(v) for name, v in vectors.items()}
        net["first_byte"] = self._claim(constants.STATES, 4 * spec.state_values)
        norm = {"weight": packer.keep(packer.read(f"{prefix}delta_norm.weight", spec.value_dim))}
        self.needs.add("row_starts", "num_past", "states_in", "states_out", "num_lasting")
        values = {"source": x, "target": Value(spec.value_size)}
        return self._note(constants.RECUR, values, recurrence=net, norm=norm, epsilon=spec.norm_eps)

    def _head_norms(self, qkv: Value, heads: Heads) -> dict[str, Any]:
        """Those that span the heads are operations of their own."""
        spec, norms = heads.spec, {"query_norm": heads.query_norm, "key_norm": heads.key_norm}
        fields = {"value_norm": {"weight": self._packer.keep(np.ones(spec.head_dim))}} if spec.value_norm else {}
        if not spec.norm_spans_heads:
            return fields | {name: self._packer.norm(norm, spec.head_dim) for name, norm in norms.items()}
        spans = range(spec.query_size), range(spec.query_size, spec.query_size + spec.key_size)
        for norm, columns in zip(norms.values(), spans, strict=True):
            if norm:
                self._change(constants.NORMALIZE, qkv, qkv, columns, **self._normed(len(columns), norm))
        return fields

    def _first_page(self, layer: int, spec: Attention) -> int:
        store = constants.WINDOW_BLOCKS if spec.window else constants.BLOCKS
        key = layer if spec.kv_from is None else spec.kv_from, store, spec.num_kv_heads, spec.head_dim
        if spec.has_cache:
            self._pages[key] = self._claim(store, spec.num_kv_heads * self._page_bytes(spec.head_dim))
        elif key not in self._pages:
            raise ValueError(f"layer {spec.kv_from} leaves no keys and values here that fit layer {layer}")
        return self._pages[key]

    def _claim(self, store: int, num_bytes: int) -> int:
        """Gives their place in each of the store's units."""
        self.unit_bytes[store] += num_bytes
        return self.unit_bytes[store] - num_bytes

    def _change(
        self, kind: int, x: Value, target: Value, columns: range | None = None, other: Value | None = None, **more: Any
    ) -> Value:
        columns, values = columns or range(x.width), {"source": x, "target": target}
        values |= {"other": other} if other else {}
        return self._note(kind, values, first_column=columns.start, num_columns=len(columns), **more)

    def _product(
        self, x: Value, target: Value, of: Linear, matrix: Pointer, norm: Norm | None, add_to: Value | None, **more: Any
    ) -> Value:
        fields = {"matrix": matrix, "low_ranks": self._adapted(of, matrix), "epilogue": _epilogue(add_to)}
        fields |= self._normed(x.width, norm)
        return self._note(constants.MULTIPLY, {"source": x, "target": target}, **fields, **more)

    def _adapted(self, linear: Linear, matrix: Pointer) -> Pointer:
        if low_ranks := self._low_ranks.pack(linear, matrix):
            self.needs.add("adapters")
        return low_ranks

    def _normed(self, width: int, norm: Norm | None) -> dict[str, Any]:
        return {"norm": self._packer.norm(norm, width), "epsilon": norm.spec.eps if norm else 0}

    def _note(self, kind: int, values: dict[str, Value], **fields: Any) -> Value:
        self.operations.append(Operation(kind, values, fields))
        return values["target"]


def _target(width: int, add_to: Value | None) -> Value:
    if add_to and add_to.width != width:
        raise ValueError(f"{width} outputs cannot be added to {add_to.width} values")
    return add_to or Value(width)


def _epilogue(add_to: Value | None) -> Any:
    return constants.ADD if add_to else constants.STORE


def _activation(name: str) -> Any:
    return getattr(constants, name.upper())

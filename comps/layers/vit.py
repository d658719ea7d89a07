"""What a vision transformer computes, before and after its rows are merged."""

from ..models.tower_spec import TowerSpec
from .ops import Linear, Mlp, Norm, Ops, Rows
from .transformer import Layer


def transform(ops: Ops[Rows], spec: TowerSpec, patches: Rows, positions: Rows) -> Rows:
    x = ops.linear(patches, Linear(("patches",)), add_to=positions)
    for number in range(spec.num_layers):
        x = Layer.of(spec.layer, number)(ops, x)
    return ops.norm(x, Norm("final_norm", spec.final_norm)) if spec.final_norm else x


def project(ops: Ops[Rows], spec: TowerSpec, merged: Rows) -> Rows:
    projector = spec.projector
    norm = Norm("projector.norm", projector.norm) if projector.norm else None
    if not projector.mlp:
        return ops.linear(merged, Linear(("projector.out",)), norm)
    up = Linear(("projector.gate", "projector.up") if projector.mlp.gated else ("projector.up",))
    return ops.mlp(merged, Mlp(up, projector.mlp.activation, Linear(("projector.down",))), norm)

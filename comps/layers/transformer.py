"""What a layer computes."""

from typing import NamedTuple, cast, get_args

from ..models.layer_spec import Activation, Dense, LayerSpec
from . import Feature
from .ops import Heads, ImageOps, Linear, Mlp, Norm, Ops, Rows

_FEATURES: dict[str, Feature] = {"past": "causal attention", "tile": "tile attention", "images": "cross-attention"}


def features(spec: LayerSpec) -> frozenset[Feature]:
    """What a back end must declare in order to be given this layer."""
    return frozenset({_FEATURES[spec.mixer.sees]}) | mlp_features(spec.mlp)


def mlp_features(spec: Dense) -> frozenset[Feature]:
    return frozenset(() if spec.activation in get_args(Activation) else {"transformers' other activations"})


class Layer(NamedTuple):
    """A spec with the names of its weights, which all start with `layers.{number}.`."""

    prefix: str
    attention_norm: Norm
    qkv: Linear
    heads: Heads
    out: Linear
    mlp_norm: Norm
    mlp: Mlp

    @classmethod
    def of(cls, spec: LayerSpec, number: int) -> "Layer":
        prefix, qk_norm = f"layers.{number}.", spec.mixer.qk_norm

        def linear(*modules: str, sums_ranks: bool = False) -> Linear:
            return Linear(tuple(prefix + module for module in modules), sums_ranks)

        head_norms = [Norm(prefix + module, qk_norm) for module in ("q_norm", "k_norm")] if qk_norm else []
        up = linear("gate", "up") if spec.mlp.gated else linear("up")
        return cls(
            prefix,
            Norm(prefix + "attention_norm", spec.norm),
            linear("q", "k", "v"),
            Heads(number, spec.mixer, *head_norms),
            linear("out", sums_ranks=True),
            Norm(prefix + "mlp_norm", spec.norm),
            Mlp(up, spec.mlp.activation, linear("down", sums_ranks=True)),
        )

    @property
    def linears(self) -> tuple[Linear, ...]:
        """All that it multiplies by."""
        first, rest = self.qkv.modules[:1], self.qkv.modules[1:]
        projections = (Linear(first), Linear(rest)) if self.heads.spec.sees == "images" else (self.qkv,)
        return (*projections, self.out, self.mlp.up, self.mlp.down)

    def __call__(self, ops: Ops[Rows], x: Rows) -> Rows:
        if self.heads.spec.sees == "images":
            return self._look_at_images(cast(ImageOps[Rows], ops), x)
        attended = ops.attend(ops.linear(x, self.qkv, self.attention_norm), self.heads)
        x = ops.linear(attended, self.out, add_to=x)
        return ops.mlp(x, self.mlp, self.mlp_norm, add_to=x)

    def _look_at_images(self, ops: ImageOps[Rows], x: Rows) -> Rows:
        queries, keys_and_values, *_ = self.linears

        def change(x: Rows) -> Rows:
            attended = ops.attend_images(ops.linear(x, queries, self.attention_norm), self.heads)
            x = ops.add_gated(ops.linear(attended, self.out), self.prefix + "attention_gate", add_to=x)
            return ops.add_gated(ops.mlp(x, self.mlp, self.mlp_norm), self.prefix + "mlp_gate", add_to=x)

        ops.remember_images(keys_and_values, self.heads)
        return ops.where_images_are_seen(x, change)

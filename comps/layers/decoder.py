"""What a decoder's stage computes: its layers, and after the last of all the final norm and the head."""

from dataclasses import dataclass

from ..models.spec import DecoderSpec
from . import Feature
from .ops import Linear, Norm, Ops, Rows
from .transformer import Layer, features


def features_of(spec: DecoderSpec) -> frozenset[Feature]:
    """Of all layers, since a stage may be given any of them."""
    return frozenset(feature for layer in spec.layers for feature in features(layer))


@dataclass(frozen=True)
class Stack:
    layers: tuple[Layer, ...]

    @classmethod
    def of(cls, spec: DecoderSpec, numbers: range) -> "Stack":
        return cls(tuple(Layer.of(spec.layer(number), number) for number in numbers))

    def __call__(self, ops: Ops[Rows], x: Rows) -> Rows:
        for layer in self.layers:
            x = layer(ops, x)
        return x


@dataclass(frozen=True)
class Head:
    norm: Norm
    linear: Linear

    @classmethod
    def of(cls, spec: DecoderSpec) -> "Head":
        return cls(Norm("norm", spec.norm_spec), Linear(("head",)))

    def states(self, ops: Ops[Rows], x: Rows) -> Rows:
        return ops.norm(x, self.norm)

    def logits(self, ops: Ops[Rows], x: Rows) -> Rows:
        return ops.linear(x, self.linear, self.norm)

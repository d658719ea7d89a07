"""The operations that layers are made of. They are coarse, since speed comes from fusing what is inside each.

`Rows` is whatever a back end passes between operations: torch's tensors, which it computes at once, or the nodes or
buffers of a graph or a list that it runs later. Weights are named and not passed, so that each back end keeps them in
its own form. A layer uses rows that it gave as `add_to` no more, so the result may take their place.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeVar

from ..models.layer_spec import Activation, Attention, NormSpec

Rows = TypeVar("Rows")


class Norm(NamedTuple):
    module: str
    """Its tensors are `{module}.weight` and, for a layer norm, `{module}.bias`."""

    spec: NormSpec


class Linear(NamedTuple):
    modules: tuple[str, ...]
    """Their outputs lie side by side. Each has `{module}.weight`, and perhaps `{module}.bias`.

    In a tower it may also have `{module}.scale`, which multiplies its outputs.
    """

    sums_ranks: bool = False
    """Whether tensor-parallel ranks each have some of its inputs, and so must add their results."""


class Mlp(NamedTuple):
    up: Linear
    """With two modules, the first is a gate: its activation multiplies the second."""

    activation: Activation
    down: Linear


class Heads(NamedTuple):
    """One layer's attention."""

    layer: int
    spec: Attention
    query_norm: Norm | None = None
    key_norm: Norm | None = None


class Ops(Protocol[Rows]):
    """What every back end has."""

    def norm(self, x: Rows, norm: Norm) -> Rows: ...

    def linear(self, x: Rows, linear: Linear, norm: Norm | None = None, add_to: Rows | None = None) -> Rows:
        """add_to + linear(norm(x))."""

    def mlp(self, x: Rows, mlp: Mlp, norm: Norm | None = None, add_to: Rows | None = None) -> Rows:
        """add_to + mlp(norm(x))."""

    def attend(self, qkv: Rows, heads: Heads) -> Rows:
        """From queries, keys and values side by side, which it may overwrite, to the heads' results side by side.

        It includes the heads' norms and, where rows see their past, rope and the write to the KV cache.
        """


class ImageOps(Ops[Rows], Protocol[Rows]):
    """What a back end with cross-attention has besides."""

    def remember_images(self, keys_and_values: Linear, heads: Heads) -> None:
        """Makes and keeps this layer's keys and values of the step's new images."""

    def where_images_are_seen(self, x: Rows, change: Callable[[Rows], Rows]) -> Rows:
        """Changes the rows that see an image, and leaves the others."""

    def attend_images(self, queries: Rows, heads: Heads) -> Rows: ...

    def add_gated(self, x: Rows, gate: str, add_to: Rows) -> Rows:
        """add_to + tanh(`{gate}.weight`) * x."""

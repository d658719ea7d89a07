"""What a back end needs to know to build a decoder, whatever family it comes from."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from .layer_spec import Attention, Dense, LayerSpec, NormSpec

Shape = tuple[int, ...]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]

EMBEDDING = "embedding.weight"
FINAL_NORM = "norm.weight"
FINAL_NORM_BIAS = "norm.bias"
HEAD = "head.weight"


@dataclass(frozen=True)
class RopeSpec:
    """Rotary positions over the whole head; element i pairs with element i + head_dim / 2."""

    theta: Positive
    scaling: Literal["none", "linear", "llama3", "longrope"] = "none"
    factor: Positive = 1.0
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    original_max_positions: NonNegativeInt = 0
    divisors: tuple[Positive, ...] = ()
    """Longrope's factors in effect, one for each frequency. `DecoderSpec.for_context` picks them."""

    short_factors: tuple[Positive, ...] = ()
    long_factors: tuple[Positive, ...] = ()
    amplitude: Positive = 1.0
    """Multiplies cosines and sines."""


@dataclass(frozen=True)
class DecoderSpec:
    """A pre-norm decoder with grouped-query attention."""

    num_layers: PositiveInt
    hidden_size: PositiveInt
    mlp_size: PositiveInt
    num_heads: PositiveInt
    num_kv_heads: PositiveInt
    head_dim: PositiveInt
    vocab_size: PositiveInt
    max_positions: PositiveInt
    norm_eps: Positive
    rope: RopeSpec
    activation: Literal["silu", "gelu", "gelu_tanh"] = "silu"
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    norm: Literal["rms", "layer"] = "rms"
    """A layer norm subtracts the mean and has a bias."""

    gated: bool = True
    """Whether the MLP is down(activation(gate x) * up x), or else down(activation(up x))."""

    qk_norm: bool = False
    """Whether each head's query and key get an RMS norm before rope."""

    cross_layers: tuple[NonNegativeInt, ...] = ()
    """These attend to images and not to the text: no rope, always `qk_norm`, each branch times tanh(its gate)."""

    max_image_rows: NonNegativeInt = 0
    """With `cross_layers`: the rows of the largest image."""

    extra_embeddings: NonNegativeInt = 0
    """Tokens past `vocab_size` that can be read but never written."""

    @property
    def default_context(self) -> int:
        """With longrope a longer context takes other factors, which would change the answers to short prompts."""
        if self.rope.scaling == "longrope":
            return min(self.max_positions, self.rope.original_max_positions)
        return self.max_positions

    def for_context(self, max_model_len: int) -> "DecoderSpec":
        """Settles longrope's factors for all sequences, since a switch in mid-sequence would leave stale keys."""
        rope = self.rope
        if rope.scaling != "longrope":
            return self
        divisors = rope.long_factors if max_model_len > rope.original_max_positions else rope.short_factors
        return replace(self, rope=replace(rope, divisors=divisors))

    def tensor_parallel_sizes(self) -> list[int]:
        """Those that give each rank whole query heads, and either whole KV heads or a copy of one."""
        heads, kv_heads = self.num_heads, self.num_kv_heads
        return [n for n in range(1, heads + 1) if heads % n == 0 and (kv_heads % n == 0 or n % kv_heads == 0)]

    def for_rank(self, num_ranks: int) -> "DecoderSpec":
        """With the heads of one rank. The MLP width and the vocabulary stay whole: ranks' shares of them may differ."""
        return replace(self, num_heads=self.num_heads // num_ranks, num_kv_heads=max(self.num_kv_heads // num_ranks, 1))

    @property
    def norm_spec(self) -> NormSpec:
        """Of the layers, and after the last of them."""
        return NormSpec(self.norm, self.norm_eps)

    @property
    def layers(self) -> tuple[LayerSpec, ...]:
        """Derived and not stored, so that `dataclasses.replace` of a field above changes them all."""
        return tuple(self.layer(number) for number in range(self.num_layers))

    def layer(self, number: int | None = None) -> LayerSpec:
        """Without a number, a text layer."""
        cross = number in self.cross_layers
        attention = Attention(
            self.num_heads,
            self.num_kv_heads,
            self.head_dim,
            "images" if cross else "past",
            NormSpec("rms", self.norm_eps) if self.qk_norm or cross else None,
            self.qkv_bias,
            self.out_bias,
        )
        mlp = Dense(self.mlp_size, self.activation, self.gated, self.mlp_bias)
        return LayerSpec(self.hidden_size, self.norm_spec, attention, mlp)

    def layer_shapes(self, layer: int | None = None) -> dict[str, Shape]:
        """One layer's tensors by our names; without a number, a text layer's. Linear weights are [out, in]."""
        return self.layer(layer).shapes()

    def tensors(self, layers: range) -> Iterator[tuple[str, Shape]]:
        """The names and shapes of all that the stage with these layers holds."""
        if layers.start == 0:
            yield EMBEDDING, (self.num_embeddings, self.hidden_size)
        for layer in layers:
            for name, shape in self.layer_shapes(layer).items():
                yield f"layers.{layer}.{name}", shape
        if layers.stop == self.num_layers:
            yield FINAL_NORM, (self.hidden_size,)
            if self.norm == "layer":
                yield FINAL_NORM_BIAS, (self.hidden_size,)
            yield HEAD, (self.vocab_size, self.hidden_size)

    @property
    def num_embeddings(self) -> int:
        return self.vocab_size + self.extra_embeddings

    @property
    def layer_parameters(self) -> int:
        return sum(math.prod(shape) for shape in self.layer_shapes().values())

    @property
    def head_parameters(self) -> int:
        """Also the size of the embedding."""
        return self.vocab_size * self.hidden_size

    @property
    def kv_values_per_token(self) -> int:
        """Keys and values together, in one layer."""
        return 2 * self.num_kv_heads * self.head_dim

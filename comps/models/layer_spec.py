"""One transformer layer, of a decoder or of a vision tower: its norms, its mixer and its MLP."""

from dataclasses import dataclass
from typing import Literal

Shape = tuple[int, ...]
Activation = Literal["silu", "gelu", "gelu_tanh"]


@dataclass(frozen=True)
class NormSpec:
    kind: Literal["rms", "layer"]
    """A layer norm subtracts the mean and has a bias."""

    eps: float

    def shapes(self, name: str, width: int) -> dict[str, Shape]:
        return {f"{name}.{part}": (width,) for part in (("weight", "bias") if self.kind == "layer" else ("weight",))}


def _linear_shapes(name: str, num_outputs: int, num_inputs: int, has_bias: bool) -> dict[str, Shape]:
    weight: dict[str, Shape] = {f"{name}.weight": (num_outputs, num_inputs)}
    return weight | {f"{name}.bias": (num_outputs,)} if has_bias else weight


@dataclass(frozen=True)
class Attention:
    num_heads: int
    num_kv_heads: int
    head_dim: int
    sees: Literal["past", "tile", "images"] = "past"
    """What a row attends to.

    past: its sequence up to itself, through the KV cache and with rope.
    tile: all rows that are computed with it, as in a vision tower. No rope and no cache.
    images: the states of its images. No rope, and both branches of the layer are scaled by tanh(their gate).
    """

    qk_norm: NormSpec | None = None
    """For each head's query and key, before rope."""

    qkv_bias: bool = False
    out_bias: bool = False
    norm_spans_heads: bool = False
    """Whether `qk_norm` takes all heads side by side as one."""

    @property
    def query_size(self) -> int:
        return self.num_heads * self.head_dim

    @property
    def key_size(self) -> int:
        return self.num_kv_heads * self.head_dim

    def shapes(self, hidden_size: int) -> dict[str, Shape]:
        shapes: dict[str, Shape] = {}
        if self.qk_norm:
            for name, size in (("q_norm", self.query_size), ("k_norm", self.key_size)):
                shapes |= self.qk_norm.shapes(name, size if self.norm_spans_heads else self.head_dim)
        if self.sees == "images":
            shapes |= {"attention_gate.weight": (1,), "mlp_gate.weight": (1,)}
        for name, size in (("q", self.query_size), ("k", self.key_size), ("v", self.key_size)):
            shapes |= _linear_shapes(name, size, hidden_size, self.qkv_bias)
        return shapes | _linear_shapes("out", hidden_size, self.query_size, self.out_bias)


@dataclass(frozen=True)
class Dense:
    size: int
    activation: Activation = "silu"
    gated: bool = True
    """Whether it is down(activation(gate x) * up x), or else down(activation(up x))."""

    bias: bool = False

    def shapes(self, hidden_size: int, output_size: int | None = None) -> dict[str, Shape]:
        shapes: dict[str, Shape] = {}
        for name in ("gate", "up") if self.gated else ("up",):
            shapes |= _linear_shapes(name, self.size, hidden_size, self.bias)
        return shapes | _linear_shapes("down", output_size or hidden_size, self.size, self.bias)


@dataclass(frozen=True)
class LayerSpec:
    """Each of the two branches starts with a norm, and its result is added to the rows."""

    hidden_size: int
    norm: NormSpec
    mixer: Attention
    mlp: Dense
    scaled: bool = False
    """Whether each branch's result is first multiplied by a vector, `out.scale` or `down.scale`."""

    def shapes(self) -> dict[str, Shape]:
        """Its tensors by our names. Linear weights are [out, in]."""
        size = self.hidden_size
        norms = self.norm.shapes("attention_norm", size) | self.norm.shapes("mlp_norm", size)
        scales: dict[str, Shape] = {"out.scale": (size,), "down.scale": (size,)} if self.scaled else {}
        return norms | self.mixer.shapes(size) | self.mlp.shapes(size) | scales

"""The sizes of a decoder's layers, in values."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from ..models.family import Model
from ..models.layer_spec import AnyLayer, DeltaNet, Dense, Experts, Shape
from ..models.spec import HEAD, DecoderSpec


class LayerSize(NamedTuple):
    """One rank's share of a layer."""

    weights: float
    activations: int
    """A row's largest live tensors: a gated MLP's three, and several copies of the hidden states."""

    kv_values: int
    """For each token or image row that it keeps."""

    kv_heads: int
    state_values: int
    keeps: str
    """The field of `Pools` for those, or "images", or "" if it reads another layer's."""

    @classmethod
    def of(cls, layer: AnyLayer, ranks: int) -> "LayerSize":
        """The layer has that rank's heads, and the whole MLP."""
        mixer, hidden, shapes = layer.mixer, layer.hidden_size, layer.shapes()
        split = layer.mlp.shapes(hidden)
        weights = sum(math.prod(s) / (ranks if name in split else 1) for name, s in shapes.items() if len(s) > 1)
        activations = _mlp_activations(layer.mlp, hidden, ranks) + 6 * hidden
        if isinstance(mixer, DeltaNet):
            return cls(weights, max(activations, 4 * mixer.conv_size + 6 * hidden), 0, 0, mixer.state_values, "states")
        weights += mixer.values_are_keys * (mixer.kv_from is None) * mixer.key_size * hidden  # held for both uses
        keeps = "images" if mixer.sees == "images" else "window_blocks" if mixer.window else "blocks"
        return cls(weights, activations, 2 * mixer.key_size, mixer.num_kv_heads, 0, keeps * (mixer.kv_from is None))


@functools.lru_cache(16)
def layer_sizes(spec: DecoderSpec, ranks: int) -> tuple[LayerSize, ...]:
    return tuple(LayerSize.of(layer, ranks) for layer in spec.for_rank(ranks).layers)


def stored_widths(model: Model, others: Callable[[str], float]) -> tuple[list[float], float]:
    """The mean bytes of a weight in each layer, and in the head. `others` is for modules that are not quantised."""
    spec = model.decoder

    def mean(shapes: dict[str, Shape]) -> float:
        sizes = {name: math.prod(shape) for name, shape in shapes.items() if len(shape) > 1}
        widths = {name: s.bytes_per_weight(shapes[name][-1]) for name in sizes if (s := model.schemes.get(name))}
        return sum(
            size * (widths.get(name) or others(name.removesuffix(".weight"))) for name, size in sizes.items()
        ) / sum(sizes.values())

    layers = [
        mean({f"layers.{number}.{name}": shape for name, shape in layer.shapes().items()})
        for number, layer in enumerate(spec.layers)
    ]
    return layers, mean({HEAD: (spec.vocab_size, spec.hidden_size)})


def active_parameters(layer: AnyLayer) -> int:
    """Those that one row is multiplied by."""
    return sum(map(math.prod, layer.shapes().values())) - _idle_parameters(layer)


def count_parameters(model: Model) -> tuple[int, int]:
    """All, and those that take part in one token. A tied head counts once, and the vision tower in both."""
    spec = model.decoder
    tensors = spec.tensors(range(spec.num_layers))
    total = sum(math.prod(shape) for name, shape in tensors if not (name == HEAD and model.is_tied))
    total += model.vision.num_parameters if model.vision else 0
    return total + model.unused_parameters, total - sum(map(_idle_parameters, spec.layers))


def _idle_parameters(layer: AnyLayer) -> int:
    mlp = layer.mlp
    return 3 * layer.hidden_size * mlp.size * (mlp.count - mlp.num_active) if isinstance(mlp, Experts) else 0


def _mlp_activations(mlp: Dense | Experts, hidden_size: int, ranks: int) -> int:
    if isinstance(mlp, Dense):
        return 3 * mlp.size // ranks
    return 3 * (mlp.num_active * mlp.size + mlp.shared_size) // ranks + 2 * mlp.num_active * hidden_size + mlp.count

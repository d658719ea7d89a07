"""What a back end must declare in order to be given a layer."""

from typing import get_args

from ..models.layer_spec import Activation, AnyLayer, Attention, DeltaNet, Dense, Experts
from ..models.spec import DecoderSpec
from . import Feature

_SEES: dict[str, Feature] = {"past": "causal attention", "tile": "tile attention", "images": "cross-attention"}
_FURTHER: Feature = "further norms, gates and scales"


def features_of(spec: DecoderSpec, has_adapters: bool = False) -> frozenset[Feature]:
    """Of all layers, since a stage may be given any of them."""
    is_further = spec.logit_scale != 1 or spec.logit_cap or spec.num_image_residuals
    own = _those({_FURTHER: is_further, "adapters": has_adapters})
    return own.union(*map(layer_features, set(spec.layers)))


def layer_features(spec: AnyLayer) -> frozenset[Feature]:
    is_plain = spec.norm_places == "before" and spec.branch_scale == 1 and not (spec.inputs or spec.output_scalar)
    return _those({_FURTHER: not is_plain or spec.norm.plus_one}) | _mixer_features(spec.mixer) | mlp_features(spec.mlp)


def mlp_features(spec: Dense | Experts) -> frozenset[Feature]:
    is_known = spec.activation in get_args(Activation)
    return _those({"transformers' other activations": not is_known, "experts": isinstance(spec, Experts)})


def _mixer_features(spec: Attention | DeltaNet) -> frozenset[Feature]:
    if isinstance(spec, DeltaNet):
        return frozenset({"recurrent layers"})
    is_past = spec.sees == "past"
    return _those(
        {
            _SEES[spec.sees]: True,
            "sliding windows": spec.window,
            "two-way images": spec.two_way_images,
            "shared keys and values": spec.kv_from is not None,
            "partial or mixed rope": spec.rope_columns != range(spec.head_dim * is_past),
            _FURTHER: spec.score_scale or spec.value_norm or spec.output_gate or (is_past and spec.norm_spans_heads),
        }
    )


def _those(needed: dict[Feature, object]) -> frozenset[Feature]:
    return frozenset(feature for feature, is_needed in needed.items() if is_needed)

"""Gemma's decoders: a norm on both sides of each branch, and sliding layers between a few that see everything."""

from collections.abc import Callable
from dataclasses import replace
from typing import Literal

from pydantic import BaseModel, ConfigDict, NonNegativeInt, PositiveFloat, PositiveInt

from ....common.errors import VlmeshError
from ... import llama
from ...config import Json, parse
from ...family import Model
from ...layer_spec import Experts, LayerInputs
from ...names import Placement
from ...rope_config import rope_spec
from ...spec import LAYER_EMBEDDING, DecoderSpec, Override

_SLIDING, _FULL = "sliding_attention", "full_attention"
_SIZES = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
}
_NAMES = llama.names_with(
    {
        "q_norm": "self_attn.q_norm",
        "k_norm": "self_attn.k_norm",
        "attention_out_norm": "post_attention_layernorm",
        "mlp_norm": "pre_feedforward_layernorm",
        "mlp_out_norm": "post_feedforward_layernorm",
        "output_scalar": "layer_scalar",
        "router": "router.proj",
        "router_norm": "router.scale",
        "experts_scale": "router.per_expert_scale",
        "experts": "experts",
        "experts_norm": "pre_feedforward_layernorm_2",
        "shared_out_norm": "post_feedforward_layernorm_1",
        "experts_out_norm": "post_feedforward_layernorm_2",
        "input_gate": "per_layer_input_gate",
        "input_out": "per_layer_projection",
        "input_out_norm": "post_per_layer_input_norm",
    }
)
_FOR_ALL_LAYERS = {
    LAYER_EMBEDDING: "embed_tokens_per_layer.weight",
    "input_projection.weight": "per_layer_model_projection.weight",
    "input_norm.weight": "per_layer_projection_norm.weight",
}
_GEMMA4_ROPES: Json = {
    _SLIDING: {"rope_theta": 1e4},
    _FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


class _Gemma(BaseModel):
    hidden_activation: str = "gelu_pytorch_tanh"
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    sliding_window_pattern: PositiveInt = 6
    final_logit_softcapping: PositiveFloat | None = None
    rope_parameters: dict[str, Json | None] | None = None

    def types(self, num_layers: int) -> list[str]:
        usual = [_SLIDING if (number + 1) % self.sliding_window_pattern else _FULL for number in range(num_layers)]
        return list(self.layer_types or usual)


class _Gemma3(_Gemma):
    query_pre_attn_scalar: PositiveFloat = 256
    rope_theta: PositiveFloat = 1e6
    rope_local_base_freq: PositiveFloat = 1e4
    rope_scaling: Json | None = None


class _OwnHeads(BaseModel):
    model_config = ConfigDict(extra="forbid")
    head_dim: PositiveInt | None = None
    num_key_value_heads: PositiveInt | None = None


class _Gemma4(_Gemma):
    use_bidirectional_attention: Literal["vision"] | None = None
    global_head_dim: PositiveInt = 512
    num_global_key_value_heads: PositiveInt | None = None
    per_layer_config: dict[NonNegativeInt, _OwnHeads] | None = None
    attention_k_eq_v: bool = False
    num_kv_shared_layers: NonNegativeInt = 0
    use_double_wide_mlp: bool = False
    hidden_size_per_layer_input: NonNegativeInt | None = 256
    vocab_size_per_layer_input: PositiveInt = 262144
    pad_token_id: NonNegativeInt | None = 0
    enable_moe_block: bool = False


class _Experts(BaseModel):
    num_experts: PositiveInt
    top_k_experts: PositiveInt
    moe_intermediate_size: PositiveInt


def gemma3(values: Json, placement: Placement) -> Model:
    config = parse(_Gemma3, values, "config.json")
    values = {"vocab_size": 262208, "num_hidden_layers": 26, "sliding_window": 4096} | values
    spec = _spec(config, values)
    types, given = config.types(spec.num_layers), config.rope_parameters or {}
    full, sliding = (
        rope_spec({"rope_theta": theta, "rope_parameters": parameters}, spec.head_dim, spec.max_positions)
        for theta, parameters in (
            (config.rope_theta, (given.get("full_attention") or {}) | (config.rope_scaling or {})),
            (config.rope_local_base_freq, given.get("sliding_attention")),
        )
    )
    overrides = (Override(llama.layers_of_type(spec, types, _SLIDING), rope=sliding),)
    scale = config.query_pre_attn_scalar**-0.5
    spec = replace(spec, rope=full, norm_plus_one=True, score_scale=scale, overrides=overrides, overflows_float16=True)
    return Model(llama.with_window(spec, values, types), _NAMES.under(placement))


def gemma4(values: Json, placement: Placement) -> Model:
    config = parse(_Gemma4, values, "config.json")
    values = {"vocab_size": 262144, "num_hidden_layers": 30, "sliding_window": 512} | values
    spec = replace(_spec(config, values), score_scale=1.0, value_norm=True, output_scalar=True)
    types = [*config.types(spec.num_layers)[:-1], _FULL]  # transformers overrules any other last layer
    spec = llama.with_window(spec, values, types)
    overrides = tuple(_gemma4_layer(config, spec, types, number) for number in range(spec.num_layers))
    spec = replace(spec, overrides=spec.overrides + overrides)
    if size := config.hidden_size_per_layer_input:
        inputs = LayerInputs(size, config.vocab_size_per_layer_input, spec.activation, pad_id=config.pad_token_id or 0)
        spec = replace(spec, layer_inputs=inputs)
    if config.enable_moe_block:
        spec = _with_experts(spec, parse(_Experts, values, "config.json"))
    unused = tuple(
        f"{prefix}layers.{number}.self_attn.{module}."
        for number, attention in spec.attentions.items()
        if attention.kv_from is not None
        for prefix in placement.body
        for module in ("k_proj", "v_proj", "k_norm")
    )
    return Model(spec, _gemma4_names(placement), unused_prefixes=unused)


def _spec(config: _Gemma, values: Json) -> DecoderSpec:
    """Without rope's settings, which are by the type of layer."""
    plain = {"hidden_act": config.hidden_activation, "mlp_bias": False, "rope_parameters": None, "rope_scaling": None}
    spec = llama.decoder_spec(_SIZES | values | plain)
    cap = config.final_logit_softcapping or 0.0
    return replace(spec, qk_norm=True, norm_places="both", embedding_scale=spec.hidden_size**0.5, logit_cap=cap)


def _gemma4_layer(config: _Gemma4, spec: DecoderSpec, types: list[str], number: int) -> Override:
    kind, first_sharing = types[number], spec.num_layers - config.num_kv_shared_layers
    heads = _OwnHeads()
    if config.per_layer_config is not None:
        heads = config.per_layer_config.get(number, heads)
    elif kind == _FULL:
        num_kv_heads = config.num_global_key_value_heads if config.attention_k_eq_v else None
        heads = _OwnHeads(head_dim=config.global_head_dim, num_key_value_heads=num_kv_heads)
    source = None
    if number >= first_sharing:
        source = max((earlier for earlier in range(first_sharing) if types[earlier] == kind), default=None)
        if source is None:
            raise VlmeshError(f"config.json: num_kv_shared_layers leaves no {kind} layer with keys of its own")
    ropes = config.rope_parameters or _GEMMA4_ROPES
    return Override(
        (number,),
        num_kv_heads=heads.num_key_value_heads,
        head_dim=heads.head_dim,
        mlp_size=2 * spec.mlp_size if config.use_double_wide_mlp and source is not None else None,
        rope=rope_spec({"rope_parameters": ropes.get(kind)}, heads.head_dim or spec.head_dim, spec.max_positions),
        two_way_images=kind == _SLIDING and config.use_bidirectional_attention == "vision",
        values_are_keys=kind == _FULL and config.attention_k_eq_v,
        kv_from=source,
    )


def _with_experts(spec: DecoderSpec, config: _Experts) -> DecoderSpec:
    """Each layer's MLP becomes the one that all rows take."""
    experts = Experts(config.num_experts, config.top_k_experts, config.moe_intermediate_size, spec.activation)
    overrides = tuple(
        Override((number,), experts=replace(experts, shared_size=layer.mlp.size, normed_apart=True))
        for number, layer in enumerate(spec.layers)
    )
    return replace(spec, overrides=spec.overrides + overrides)


def _gemma4_names(placement: Placement) -> Callable[[str], tuple[str, ...]]:
    usual = _NAMES.under(placement)

    def names(name: str) -> tuple[str, ...]:
        stored = _FOR_ALL_LAYERS.get(".".join(name.split(".")[-2:]))
        if stored:
            return tuple(prefix + stored for prefix in placement.body)
        own = usual(name)  # some of ModelOpt's checkpoints have one more module around the experts
        return *own, *(each.replace(".experts.", ".moe.experts.") for each in own if ".experts." in each)

    return names

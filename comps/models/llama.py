"""The Llama family: Llama 2 and 3, SmolLM2, TinyLlama, and the decoders inside many vision models."""

from collections.abc import Callable
from typing import Any, Literal

from pydantic import AliasChoices, BaseModel, Field, PositiveFloat, PositiveInt

from ..common.errors import VlmeshError
from .checkpoint import Checkpoint
from .config import Json, parse
from .family import Model
from .spec import EMBEDDING, FINAL_NORM, HEAD, DecoderSpec, RopeSpec

_ACTIVATIONS: dict[str, Literal["silu", "gelu", "gelu_tanh"]] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
_MODULES = {
    "attention_norm": "input_layernorm",
    "q": "self_attn.q_proj",
    "k": "self_attn.k_proj",
    "v": "self_attn.v_proj",
    "out": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
}


class _Rope(BaseModel):
    kind: str = Field("default", validation_alias=AliasChoices("rope_type", "type"))
    rope_theta: PositiveFloat | None = None
    factor: PositiveFloat = 1.0
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    original_max_position_embeddings: PositiveInt | None = None


class _Config(BaseModel):
    """Checkpoints leave out values that equal transformers' defaults, so these are the same."""

    num_hidden_layers: PositiveInt = 32
    hidden_size: PositiveInt = 4096
    intermediate_size: PositiveInt = 11008
    num_attention_heads: PositiveInt = 32
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    vocab_size: PositiveInt = 32000
    max_position_embeddings: PositiveInt = 2048
    rms_norm_eps: PositiveFloat = 1e-6
    hidden_act: str = "silu"
    attention_bias: bool = False
    mlp_bias: bool = False
    rope_theta: PositiveFloat = 10000.0
    rope_scaling: _Rope | None = None
    rope_parameters: _Rope | None = None


def _rope_spec(config: _Config) -> RopeSpec:
    rope = config.rope_scaling or config.rope_parameters or _Rope()
    theta = rope.rope_theta or config.rope_theta
    # Dynamic scaling changes nothing up to max_position_embeddings, and no sequence may be longer.
    if rope.kind in ("default", "dynamic"):
        return RopeSpec(theta)
    if rope.kind == "linear":
        return RopeSpec(theta, "linear", rope.factor)
    if rope.kind == "llama3":
        original = rope.original_max_position_embeddings or config.max_position_embeddings
        return RopeSpec(theta, "llama3", rope.factor, rope.low_freq_factor, rope.high_freq_factor, original)
    raise VlmeshError(f"config.json: rope scaling {rope.kind!r} is not supported")


def decoder_spec(values: Any) -> DecoderSpec:
    config = parse(_Config, values, "config.json")
    num_kv_heads = config.num_key_value_heads or config.num_attention_heads
    if config.num_attention_heads % num_kv_heads:
        raise VlmeshError(f"config.json: {num_kv_heads} KV heads do not divide {config.num_attention_heads} heads")
    if config.hidden_act not in _ACTIVATIONS:
        raise VlmeshError(f"config.json: activation {config.hidden_act!r} is not supported")
    return DecoderSpec(
        num_layers=config.num_hidden_layers,
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size,
        num_heads=config.num_attention_heads,
        num_kv_heads=num_kv_heads,
        head_dim=config.head_dim or config.hidden_size // config.num_attention_heads,
        vocab_size=config.vocab_size,
        max_positions=config.max_position_embeddings,
        norm_eps=config.rms_norm_eps,
        rope=_rope_spec(config),
        activation=_ACTIVATIONS[config.hidden_act],
        qkv_bias=config.attention_bias,
        out_bias=config.attention_bias,
        mlp_bias=config.mlp_bias,
    )


def stored_names(prefix: str, tied: bool) -> Callable[[str], tuple[str, ...]]:
    embedding, head = f"{prefix}embed_tokens.weight", "lm_head.weight"
    outer = {
        EMBEDDING: (embedding, head) if tied else (embedding,),
        HEAD: (head, embedding) if tied else (head,),
        FINAL_NORM: (f"{prefix}norm.weight",),
    }

    def names(name: str) -> tuple[str, ...]:
        if name in outer:
            return outer[name]
        _, layer, module, kind = name.split(".")
        return (f"{prefix}layers.{layer}.{_MODULES[module]}.{kind}",)

    return names


def read(checkpoint: Checkpoint, config: Json) -> Model:
    return Model(decoder_spec(config), stored_names("model.", tied=bool(config.get("tie_word_embeddings"))))

"""Random bfloat16 weights in the shape of InternVL2-2B's decoder, with SmolLM2's tokenizer. They take 3.4 GB."""

import math
from pathlib import Path

from support.environments import made_once
from support.quantised import quantised_copy

from ..random_checkpoints import write_random

LAYERS, HIDDEN, MLP, HEADS, KV_HEADS, VOCABULARY = 24, 2048, 8192, 16, 8, 49152
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "num_hidden_layers": LAYERS,
    "hidden_size": HIDDEN,
    "intermediate_size": MLP,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "vocab_size": VOCABULARY,
    "hidden_act": "silu",
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_KV = HIDDEN // HEADS * KV_HEADS
_MATRICES = {
    "self_attn.q_proj": (HIDDEN, HIDDEN),
    "self_attn.k_proj": (_KV, HIDDEN),
    "self_attn.v_proj": (_KV, HIDDEN),
    "self_attn.o_proj": (HIDDEN, HIDDEN),
    "mlp.gate_proj": (MLP, HIDDEN),
    "mlp.up_proj": (MLP, HIDDEN),
    "mlp.down_proj": (HIDDEN, MLP),
}
LAYER_WEIGHTS = LAYERS * sum(map(math.prod, _MATRICES.values()))
"""Every token is multiplied by these."""
STEP_WEIGHTS = LAYER_WEIGHTS + VOCABULARY * HIDDEN
"""A decoding step reads these: the head too, and only a row of the embedding."""


def two_billion() -> Path:
    """The folder, which is made on first use."""
    return made_once("2b", CONFIG, lambda folder: write_random(folder, CONFIG, _MATRICES))


def two_billion_as(kind: str) -> Path:
    """In one of `support.quantised.FORMATS`. As in published files, the embedding and the head keep their 16 bits."""
    source = two_billion()
    return made_once(f"2b-{kind}", CONFIG, lambda folder: quantised_copy(source, folder, kind))

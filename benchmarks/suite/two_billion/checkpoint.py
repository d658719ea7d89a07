"""Random bfloat16 weights in the shape of InternVL2-2B's decoder, with SmolLM2's tokenizer. They take 3.4 GB."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import save_file

from support.environments import made_once
from support.mesh import SMOLLM
from vlmesh.common.rpc.tensors import BFLOAT16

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
    return made_once("2b", CONFIG, _write)


def _write(folder: Path) -> None:
    folder.mkdir(parents=True)
    rng = np.random.default_rng(0)
    noise = (rng.standard_normal(VOCABULARY * HIDDEN + (1 << 20), np.float32) * 0.02).astype(BFLOAT16)

    def tensor(shape: tuple[int, ...]) -> np.ndarray:
        """Each matrix is another stretch of the same noise, which saves drawing 1.7 billion numbers."""
        start = rng.integers(len(noise) - math.prod(shape))
        return noise[start : start + math.prod(shape)].reshape(shape) if shape[1:] else np.ones(shape, BFLOAT16)

    layer = _MATRICES | {"input_layernorm": (HIDDEN,), "post_attention_layernorm": (HIDDEN,)}
    shards = [{f"model.layers.{n}.{name}": shape for name, shape in layer.items()} for n in range(LAYERS)]
    shards += [{"model.embed_tokens": (VOCABULARY, HIDDEN)}, {"model.norm": (HIDDEN,), "lm_head": (VOCABULARY, HIDDEN)}]
    weight_map = {}
    for number, shapes in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        tensors = {f"{name}.weight": tensor(shape) for name, shape in shapes.items()}
        save_file(tensors, folder / file)
        weight_map |= dict.fromkeys(tensors, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps(CONFIG))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(hf_hub_download(SMOLLM, name), folder / name)

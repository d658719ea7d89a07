"""Writes a Qwen3 checkpoint with random weights, which it makes on the device."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from safetensors.torch import save_file

from . import words
from .job import SHIPPED_SAMPLING, Job, Sizes

_LOGIT_SPREAD = 2.5  # so that a few hundred tokens hold most of the probability, and top_p has work to do
_WRITERS = 8

Shard = dict[str, tuple[tuple[int, ...], float]]
"""The shape of each tensor, and its values' standard deviation."""


def _shards(sizes: Sizes) -> list[Shard]:
    """Layers add little to the token's own embedding. Else every position would predict the same few tokens."""
    hidden, queries, keys = sizes.hidden, sizes.heads * sizes.head_dim, sizes.kv_heads * sizes.head_dim
    inward, depth = hidden**-0.5, 2 * sizes.layers
    layer = {
        "input_layernorm": ((hidden,), 0.1),
        "self_attn.q_proj": ((queries, hidden), inward),
        "self_attn.k_proj": ((keys, hidden), inward),
        "self_attn.v_proj": ((keys, hidden), inward),
        "self_attn.q_norm": ((sizes.head_dim,), 0.1),
        "self_attn.k_norm": ((sizes.head_dim,), 0.1),
        "self_attn.o_proj": ((hidden, queries), (depth * queries) ** -0.5),
        "post_attention_layernorm": ((hidden,), 0.1),
    }
    for mlp in [f"mlp.experts.{number}" for number in range(sizes.experts)] or ["mlp"]:
        layer[f"{mlp}.gate_proj"] = layer[f"{mlp}.up_proj"] = ((sizes.mlp, hidden), inward)
        layer[f"{mlp}.down_proj"] = ((hidden, sizes.mlp), (depth * sizes.mlp) ** -0.5)
    if sizes.experts:
        layer["mlp.gate"] = ((sizes.experts, hidden), inward)
    return [
        {"model.embed_tokens": ((sizes.vocabulary, hidden), 1.0)},
        {"model.norm": ((hidden,), 0.1), "lm_head": ((sizes.vocabulary, hidden), _LOGIT_SPREAD * inward)},
        *({f"model.layers.{n}.{name}": tensor for name, tensor in layer.items()} for n in range(sizes.layers)),
    ]


def run(job: Job) -> None:
    write_checkpoint(Path(job.weights), job.sizes, job.device)


def write_checkpoint(folder: Path, sizes: Sizes, device: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)

    def write(number: int, shard: Shard) -> dict[str, str]:
        generator, file = torch.Generator(device).manual_seed(number), f"model-{number:05}.safetensors"
        tensors = {}
        for name, (shape, spread) in shard.items():
            values = torch.empty(shape, dtype=torch.bfloat16, device=device)
            tensors[f"{name}.weight"] = values.normal_(float(len(shape) == 1), spread, generator=generator).cpu()
        save_file(tensors, folder / file, {"format": "pt"})
        return dict.fromkeys(tensors, file)

    shards = _shards(sizes)
    with ThreadPoolExecutor(_WRITERS) as pool:
        written = pool.map(write, range(len(shards)), shards)
        words.tokenizer(sizes.vocabulary).save(str(folder / "tokenizer.json"))
        places = {name: file for shard in written for name, file in shard.items()}
    template = "{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}<|im_start|>"
    end = {"eos_token_id": sizes.vocabulary - 1}
    mixture = {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "num_experts": sizes.experts,
        "num_experts_per_tok": sizes.active_experts,
        "moe_intermediate_size": sizes.mlp,
        "norm_topk_prob": True,
    }
    files = {
        "model.safetensors.index.json": {"metadata": {}, "weight_map": places},
        "tokenizer_config.json": {"eos_token": "<|im_end|>", "chat_template": template},
        "generation_config.json": {"do_sample": True} | SHIPPED_SAMPLING | end,
        "config.json": {  # last, since it marks the checkpoint as whole
            "architectures": ["Qwen3ForCausalLM"],
            "model_type": "qwen3",
            "dtype": "bfloat16",
            "num_hidden_layers": sizes.layers,
            "hidden_size": sizes.hidden,
            "intermediate_size": sizes.mlp,
            "num_attention_heads": sizes.heads,
            "num_key_value_heads": sizes.kv_heads,
            "head_dim": sizes.head_dim,
            "vocab_size": sizes.vocabulary,
            "max_position_embeddings": sizes.positions,
            "rope_theta": 5e6,
            "rms_norm_eps": 1e-6,
            "tie_word_embeddings": False,
            **end,
            **(mixture if sizes.experts else {}),
        },
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))

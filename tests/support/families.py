"""A tiny random checkpoint of each vision family, saved by transformers with its processor, and their oracle."""

import copy
import json
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.video_utils import VideoMetadata

from vlmesh.models.families.internvl.chats import CHAT_FORMATS

from . import random_decoders, tiny
from .reference import Reference

TWIN = "transformers-twin"
"""Beside a checkpoint that transformers cannot load, this folder has the same model in a form that it can."""

_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
_QWEN3 = {"head_dim": 32, "rope_parameters": {"rope_theta": 1e3, "mrope_section": [6, 5, 5]}}
_TOWER = {"hidden_size": 48, "intermediate_size": 76, "num_hidden_layers": 2, "num_attention_heads": 2}


class _Parts(NamedTuple):
    config: dict
    tokenizer: transformers.PreTrainedTokenizerFast
    images: object
    processor: Callable
    """Makes it, which for videos takes torchvision."""


def _tokenizer(image, video, **tokens):
    """Its template writes `image` and `video` for those parts. The tokens become attributes, as processors want."""
    part = f"{json.dumps(image)} if p.type == 'image' else {json.dumps(video)} if p.type == 'video' else p.text"
    plain = tiny.tokenizer(None)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=plain.backend_tokenizer,
        eos_token=plain.eos_token,
        pad_token=tiny.CONTROL[5],
        extra_special_tokens=tokens,
        chat_template=tiny.VISION_TEMPLATE.replace("'<image>' if p.type == 'image' else p.text", part),
    )


def _ids(tokenizer, *names):
    return {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in names}


def _qwen(model_type, text, tower):
    """Tokens of 8 pixels, 4 to 48 of them for a picture. Qwen2.5's windows are 3 tokens a side."""
    names = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start", "vision_end": "vision_end"}
    tokenizer = _tokenizer(
        *(f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "video")),
        **{f"{name}_token": f"<|{token}|>" for name, token in names.items()},
    )
    sizes = {"depth": 4, "hidden_size": 48, "intermediate_size": 76, "num_heads": 2, "patch_size": 4}
    tower = sizes | {"out_hidden_size": tiny.DECODER["hidden_size"]} | tower
    config = {"model_type": model_type, "text_config": text, "vision_config": tower} | _ids(tokenizer, *names)
    pixels = {"patch_size": 4, "size": {"shortest_edge": 4 * 64, "longest_edge": 48 * 64}}
    if model_type == "qwen2_5_vl":
        kind, videos = transformers.Qwen2_5_VLProcessor, transformers.Qwen2VLVideoProcessor
    else:
        pixels |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
        kind, videos = transformers.Qwen3VLProcessor, transformers.Qwen3VLVideoProcessor
    images = transformers.Qwen2VLImageProcessorPil(**pixels)
    return _Parts(config, tokenizer, images, lambda: kind(images, tokenizer, videos(**pixels)))


def _gemma3():
    """A tile of 48 pixels is 16 tokens."""
    tokens = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    tokenizer = _tokenizer("<start_of_image>", "", **tokens)
    config = {
        "model_type": "gemma3",
        "text_config": random_decoders.GEMMA3 | {"final_logit_softcapping": 3.0},  # which is not applied
        "vision_config": _TOWER | {"image_size": 48, "patch_size": 4, "vision_use_head": False},
        "mm_tokens_per_image": 16,
        **{f"{name}_index": tokenizer.convert_tokens_to_ids(token) for name, token in tokens.items()},
    }
    images = transformers.Gemma3ImageProcessorPil(size={"height": 48, "width": 48})
    kind = transformers.Gemma3Processor
    return _Parts(config, tokenizer, images, lambda: kind(images, tokenizer, image_seq_length=16))


def _gemma4(text, is_small=False):
    """Up to 70 tokens of 12 pixels. The small kind has clamps and a tower for sound, and the large standardises."""
    tokens = {"image": "<|image|>", "boi": "<|image>", "eoi": "<image|>", "video": "<|video|>"}
    tokens |= {"audio": "<|audio|>", "boa": "<|audio>", "eoa": "<audio|>"}
    tokenizer = _tokenizer("<|image|>", "<|video|>", **{f"{name}_token": token for name, token in tokens.items()})
    tower = _TOWER | {"num_key_value_heads": 2, "head_dim": 24, "patch_size": 4, "position_embedding_size": 3360}
    sound = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "subsampling_conv_channels": [8, 4]}
    config = {
        "model_type": "gemma4",
        "text_config": text | {"pad_token_id": tokenizer.pad_token_id},
        "vision_config": tower | {"use_clipped_linears": is_small, "standardize": not is_small},
        "audio_config": sound | {"output_proj_dims": 16} if is_small else None,
        **_ids(tokenizer, "image", "boi", "eoi", "video", "audio"),
    }
    images = transformers.Gemma4ImageProcessorPil(patch_size=4, max_soft_tokens=70)

    def processor():
        sounds, videos = transformers.Gemma4AudioFeatureExtractor(), transformers.Gemma4VideoProcessor(patch_size=4)
        return transformers.Gemma4Processor(sounds, images, tokenizer, videos)

    return _Parts(config, tokenizer, images, processor)


def _internvl(text):
    """Up to 4 tiles and a thumbnail, each of 56 pixels and 4 tokens."""
    tokens = {"start_image": "<img>", "end_image": "</img>", "context_image": "<IMG_CONTEXT>", "video": "<video>"}
    tokenizer = _tokenizer("<IMG_CONTEXT>\n", "<video>\n", **{f"{name}_token": token for name, token in tokens.items()})
    config = {
        "model_type": "internvl",
        "text_config": text | {"head_dim": 32},
        "vision_config": _TOWER | {"image_size": 56, "attention_bias": True},
        "image_token_id": tokenizer.context_image_token_id,
        "tie_word_embeddings": False,
    }
    pixels = {
        "size": {"height": 56, "width": 56},
        "image_mean": [0.485, 0.456, 0.406],
        "image_std": [0.229, 0.224, 0.225],
    }
    images = transformers.GotOcr2ImageProcessorPil(max_patches=4, **pixels)
    kind, videos = transformers.InternVLProcessor, transformers.InternVLVideoProcessor
    return _Parts(config, tokenizer, images, lambda: kind(images, tokenizer, videos(**pixels), image_seq_length=4))


def _smolvlm():
    """Tiles of 32 pixels and 16 tokens, at most two to a side."""
    tokenizer = _tokenizer("<image>", "<video>", image_token="<image>")
    config = {
        "model_type": "smolvlm",
        "text_config": {"model_type": "llama"},
        "vision_config": _TOWER | {"image_size": 32, "patch_size": 4},
        "image_token_id": tokenizer.image_token_id,
        "pad_token_id": None,
    }
    pixels = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    images = transformers.SmolVLMImageProcessorPil(**pixels)
    kind, videos = transformers.SmolVLMProcessor, transformers.SmolVLMVideoProcessor
    return _Parts(config, tokenizer, images, lambda: kind(images, tokenizer, videos(**pixels), image_seq_len=16))


_POSITIONS = {"num_position_embeddings": 49}
_DEEPSTACK = _POSITIONS | {"deepstack_visual_indexes": [0, 1, 3]}
_QWEN3_5_MOE = random_decoders.QWEN3_5 | _EXPERTS | {"shared_expert_intermediate_size": 32}
_BUILDERS = {
    "smolvlm2": _smolvlm,
    "qwen2.5-vl": partial(
        _qwen,
        "qwen2_5_vl",
        {"rope_parameters": {"rope_theta": 1e3, "mrope_section": [2, 3, 3]}},
        {"window_size": 24, "fullatt_block_indexes": [1, 3]},
    ),
    "qwen3-vl": partial(_qwen, "qwen3_vl", _QWEN3, _DEEPSTACK),
    "qwen3-vl-moe": partial(_qwen, "qwen3_vl_moe", _QWEN3 | _EXPERTS, _DEEPSTACK),
    "qwen3.5": partial(_qwen, "qwen3_5", random_decoders.QWEN3_5, _POSITIONS),
    "qwen3.5-moe": partial(_qwen, "qwen3_5_moe", _QWEN3_5_MOE, _POSITIONS),
    "gemma3": _gemma3,
    "gemma4-e": partial(_gemma4, random_decoders.GEMMA4_SMALL, is_small=True),
    "gemma4-dense": partial(_gemma4, random_decoders.GEMMA4_LARGE),
    "gemma4-moe": partial(_gemma4, random_decoders.GEMMA4_EXPERTS),
    "internvl3.5": partial(_internvl, {"model_type": "qwen3"}),
    "internvl3.5-moe": partial(_internvl, {"model_type": "qwen3_moe"} | _EXPERTS),
}
FAMILIES = [*_BUILDERS, "internvl3.5-original", "internvl3.5-moe-original"]


def save(folder, name, dtype=torch.float32, has_oracle=True):
    """One of `FAMILIES`. An `Oracle` needs the whole processor, and so torchvision, which a bare GPU machine lacks."""
    if name.endswith("-original"):
        return _in_publishers_format(save(folder / TWIN, name.removesuffix("-original"), dtype), folder)
    values, tokenizer, images, make_processor = _BUILDERS[name]()
    values = copy.deepcopy(values | {"text_config": tiny.DECODER | values["text_config"]})
    model = transformers.AutoModelForImageTextToText.from_config(transformers.AutoConfig.for_model(**values))
    _randomise_tower(random_decoders.randomise(model)).to(dtype).save_pretrained(folder)
    if has_oracle:
        processor = make_processor()
        processor.chat_template = tokenizer.chat_template
    for part in [processor] if has_oracle else [tokenizer, images]:
        part.save_pretrained(folder)
    return folder


@torch.no_grad()
def _randomise_tower(model):
    """Every bound cuts some values off, each at a place of its own."""
    generator = torch.Generator().manual_seed(1)
    for name, tensor in model.state_dict().items():
        values = torch.rand(tensor.shape, generator=generator)
        if name.endswith(("put_min", "put_max")):
            tensor.copy_((1 + values) * (-1 if name.endswith("min") else 1))
        elif name.endswith(("std_scale", "lambda_1", "lambda_2")):
            tensor.copy_(0.5 + values)
        elif name.endswith(("std_bias", "position_embedding_table")):
            tensor.copy_((values - 0.5) * (8 if name.endswith("bias") else 1))
    return model


_PUBLISHERS_NAMES = {
    "^vision_tower": "vision_model",
    "patch_embeddings.projection": "patch_embedding",
    "position_embeddings": "position_embedding",
    "cls_token": "class_embedding",
    r"encoder\.layer\.": "encoder.layers.",
    "layernorm_before": "norm1",
    "layernorm_after": "norm2",
    "attention.projection_layer": "attn.proj",
    "lambda_": "ls",
    "multi_modal_projector.layer_norm": "mlp1.0",
    "multi_modal_projector.linear_1": "mlp1.1",
    "multi_modal_projector.linear_2": "mlp1.3",
}


def _in_publishers_format(twin, folder):
    """The twin's template gets the system message that the publisher's chat code adds."""
    tensors = {}
    for name, tensor in load_file(twin / "model.safetensors").items():
        for pattern, theirs in _PUBLISHERS_NAMES.items():
            name = re.sub(pattern, theirs, name)
        tensors[name] = tensor
    for name in [name for name in tensors if ".attention.q_proj." in name]:
        parts = [tensors.pop(name.replace("q_proj", f"{module}_proj")) for module in "qkv"]
        tensors[name.replace("attention.q_proj", "attn.qkv")] = torch.cat(parts)
    save_file(tensors, folder / "model.safetensors")
    text = json.loads((twin / "config.json").read_text())["text_config"]
    architecture = "Qwen3MoeForCausalLM" if text["model_type"] == "qwen3_moe" else "Qwen3ForCausalLM"
    config = {
        "model_type": "internvl_chat",
        "llm_config": text | {"architectures": [architecture]},
        "vision_config": _TOWER
        | {"image_size": 56, "norm_type": "layer_norm", "qkv_bias": True, "qk_normalization": False},
        "template": "internvl2_5",
        "ps_version": "v2",
        "dynamic_image_size": True,
        "use_thumbnail": True,
        "max_dynamic_patch": 4,
    }
    (folder / "config.json").write_text(json.dumps(config))
    transformers.AutoTokenizer.from_pretrained(twin).save_pretrained(folder)
    system = f"<|im_start|>system\n{CHAT_FORMATS['internvl2_5'].system_message}<|im_end|>\n"
    opening = "{% if messages[0].role != 'system' %}" + system + "{% endif %}"
    (twin / "chat_template.jinja").write_text(opening + (twin / "chat_template.jinja").read_text())
    return folder


class Answer(NamedTuple):
    prompt_ids: list[int]
    token_ids: list[int]
    logprobs: torch.Tensor
    """[tokens, vocabulary]."""


class Oracle(Reference):
    """It takes messages in OpenAI's form, and `mm_processor_kwargs` by transformers' names."""

    def __init__(self, model):
        super().__init__(twin if (twin := Path(model, TWIN)).exists() else model)

    @torch.inference_mode()
    def answer(self, messages, max_tokens=8, **image_options):
        """Greedy. The processor adds the types of the tokens, by which Gemma's images attend both ways."""
        return self.answer_to(self.inputs(messages, **image_options), max_tokens)

    def video_inputs(self, frames, rate, picture, **options):
        """For one turn of a video, a picture and "what". The processor samples the frames."""
        parts = [{"type": "video"}, {"type": "image"}, {"type": "text", "text": "what"}]
        text = self.processor.apply_chat_template([{"role": "user", "content": parts}], add_generation_prompt=True)
        metadata = VideoMetadata(len(frames), rate, duration=len(frames) / rate)
        videos = {"videos": [np.stack(frames)], "video_metadata": [metadata], "do_sample_frames": True}
        return self.processor(text=text, images=[[picture]], return_tensors="pt", **videos, **options)

    @torch.inference_mode()
    def answer_to(self, inputs, max_tokens=8):
        options = {"do_sample": False, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
        output = self.model.generate(**inputs, max_new_tokens=max_tokens, **options)
        prompt = inputs["input_ids"][0].tolist()
        return Answer(prompt, output.sequences[0, len(prompt) :].tolist(), torch.cat(output.logits).log_softmax(-1))

    @torch.inference_mode()
    def image_rows(self, inputs):
        """What an encoder must give for all images of the inputs."""
        extras = {name: inputs[name] for name in ("image_grid_thw", "image_position_ids") if name in inputs}
        features = self.model.model.get_image_features(inputs["pixel_values"], **extras, return_dict=True)
        parts = [features.pooler_output, *(getattr(features, "deepstack_features", None) or ())]
        return torch.hstack([torch.vstack(list(part)) for part in parts]).numpy()

"""A tiny Llama-3.2-Vision, and transformers adjusted to compute it as Meta's code does."""

import base64
import io

import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from vlmesh.verify.meta import follow_meta

from . import tiny
from .reference import Reference

TILE = 28
CONTROL = ["<|begin_of_text|>", "<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>", "<|python_tag|>"]
# Like the published one, it writes the BOS, takes the system message for a string, and refuses it beside images.
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n"
    "{% if m.role == 'system' %}{{ m.content | trim }}{% elif m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{% if p.type == 'image' and messages[0].role == 'system' %}"
    "{{ raise_exception('no images after a system message') }}{% endif %}"
    "{{ '<|image|>' if p.type == 'image' else p.text }}{% endfor %}{% endif %}<|eot_id|>{% endfor %}"
    "{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}"
)
ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


def tokenizer():
    """As in the published one, the image's token comes last and has no row in the head."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=CONTROL, initial_alphabet=alphabet, show_progress=False)
    core.train_from_iterator([tiny.CORPUS], trainer)
    core.add_special_tokens(["<|image|>"])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, bos_token=CONTROL[0], eos_token=CONTROL[1])


def checkpoint(folder, cross_layers=(1, 3), num_layers=5, tile=TILE, **tower):
    """With the published 131,072 positions. A tile of 560 pixels gives the published 1,601 rows."""
    text = tokenizer()
    image_token = text.convert_tokens_to_ids("<|image|>")
    decoder = {"num_hidden_layers": num_layers, "cross_attention_layers": list(cross_layers), "vocab_size": image_token}
    sizes = {"hidden_size": 16, "intermediate_size": 32, "attention_heads": 2, "vision_output_dim": 48}
    layers = {"num_hidden_layers": 4, "num_global_layers": 2, "intermediate_layers_indices": [1, 3]}
    config = transformers.MllamaConfig(
        text_config=tiny.DECODER | decoder | {"max_position_embeddings": 131072, "rope_parameters": dict(ROPE)},
        vision_config=sizes | layers | {"image_size": tile} | tower,
        image_token_index=image_token,
    )
    model = tiny.randomise(transformers.MllamaForConditionalGeneration(config), 0)
    with torch.no_grad():  # a gate near zero would hide its branch
        for index, gate in enumerate(p for p in model.parameters() if p.shape == (1,)):
            gate.fill_((0.5 + 0.15 * (index % 5)) * (-1) ** index)
    model.save_pretrained(folder)
    statistics = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.25]}
    images = transformers.MllamaImageProcessorPil(size={"height": tile, "width": tile}, **statistics)
    transformers.MllamaProcessor(images, text, chat_template=TEMPLATE).save_pretrained(folder)
    return folder


class MetaReference(Reference):
    def __init__(self, model):
        super().__init__(model)
        follow_meta(self.model)

    def inputs(self, messages):
        """Every image gets the publisher's tiling."""
        pictures, turns = [], []
        for message in messages:
            if not isinstance(parts := message["content"], str):
                urls = [part["image_url"]["url"] for part in parts if part["type"] == "image_url"]
                pictures += [Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))) for url in urls]
                parts = [part if part["type"] == "text" else {"type": "image"} for part in parts]
            turns.append(message | {"content": parts})
        text = self.processor.tokenizer.apply_chat_template(
            turns, chat_template=TEMPLATE, add_generation_prompt=True, tokenize=False
        )
        return self.processor(text=text, images=[pictures] if pictures else None, return_tensors="pt")

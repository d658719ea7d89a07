"""Tiny checkpoints with random weights, saved by transformers as a publisher would."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

CONTROL = ["<|im_start|>", "<|im_end|>", "<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
CONTROL += [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
VOCAB_SIZE = 448
CORPUS = "the quick brown fox jumps over the lazy dog and asks what is in this picture, then tells a long story\n\n"

TEXT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
VISION_CONTENT = (
    "{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ '<image>' if p.type == 'image' else p.text }}{% endfor %}{% endif %}"
)
VISION_TEMPLATE = TEXT_TEMPLATE.replace("{{ m.content }}", VISION_CONTENT)
# Weights this large make every token and every image matter to the answer.
DECODER = {
    "num_hidden_layers": 4,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": VOCAB_SIZE,
    "max_position_embeddings": 8192,
    "initializer_range": 0.15,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": None,
}


def tokenizer(template):
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=CONTROL, initial_alphabet=alphabet, show_progress=False)
    core.train_from_iterator([CORPUS], trainer)
    assert core.get_vocab_size() < VOCAB_SIZE  # as in many real models, some rows of the head have no token
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|im_end|>", chat_template=template)


def randomise(model, seed):
    """transformers starts norms at one and biases at zero, which would hide a mix-up between them."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            values = torch.randn(parameter.shape, generator=generator)
            if parameter.ndim > 1:
                parameter.copy_(values * (1.0 if "embed_tokens" in name else 1.3 * parameter[0].numel() ** -0.5))
            else:
                parameter.copy_(0.1 * values + name.endswith("weight"))
    return model


def llama(folder, seed=0, dtype=torch.float32, max_shard_size="1GB", **overrides):
    model = randomise(transformers.LlamaForCausalLM(transformers.LlamaConfig(**DECODER | overrides)), seed)
    model.to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)
    tokenizer(TEXT_TEMPLATE).save_pretrained(folder)
    return folder


def idefics3(folder, seed=0, tower=None):
    """Tiles of 64 pixels and 64 tokens, at most three to a side: a 3:2 picture takes seven."""
    # By its short name, transformers 5.17 refuses it without torchvision, which it does not use.
    from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.Idefics3Config(
        text_config=DECODER | {"model_type": "llama"},
        vision_config=sizes | {"image_size": 64, "patch_size": 4} | (tower or {}),
        scale_factor=2,
        image_token_id=CONTROL.index("<image>"),
        pad_token_id=None,
    )
    randomise(transformers.Idefics3ForConditionalGeneration(config), seed).save_pretrained(folder)
    images = Idefics3ImageProcessorPil(size={"longest_edge": 192}, max_image_size={"longest_edge": 64})
    processor = transformers.Idefics3Processor(images, tokenizer(None), image_seq_len=64, chat_template=VISION_TEMPLATE)
    processor.save_pretrained(folder)
    return folder


def edit_tensors(folder, edit):
    tensors = load_file(folder / "model.safetensors")
    edit(tensors)
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors.new")
    (folder / "model.safetensors.new").replace(folder / "model.safetensors")


def edit_config(folder, name="config.json", **values):
    (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | values))


def text_model(folder, model_type, **overrides):
    """Of any family that transformers has."""
    config = transformers.AutoConfig.for_model(model_type, **DECODER | overrides)
    randomise(transformers.AutoModelForCausalLM.from_config(config), 0).save_pretrained(folder)
    tokenizer(TEXT_TEMPLATE).save_pretrained(folder)
    return folder


def internvl_hf(folder, tower=None, **overrides):
    """Tiles of 56 pixels and 4 tokens. Its tokenizer does not mark the image's tokens as special."""
    text = tokenizer(VISION_TEMPLATE.replace("'<image>'", "'<IMG_CONTEXT>\\n'"))
    text.add_tokens(["<img>", "</img>", "<IMG_CONTEXT>"])
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 3, "num_attention_heads": 2}
    config = transformers.InternVLConfig(
        text_config=DECODER | {"model_type": "qwen2"},
        vision_config=sizes | {"image_size": 56, "attention_bias": True} | (tower or {}),
        image_token_id=text.convert_tokens_to_ids("<IMG_CONTEXT>"),
        **{"tie_word_embeddings": False} | overrides,
    )
    randomise(transformers.InternVLForConditionalGeneration(config), 0).save_pretrained(folder)
    text.save_pretrained(folder)
    images = {"size": {"height": 56, "width": 56}, "image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.25]}
    transformers.GotOcr2ImageProcessorPil(**images).save_pretrained(folder)
    return folder

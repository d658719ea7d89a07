"""Generated sentencepiece tokenizers, with the quirks of those that InternVL's decoders come with."""

import functools
import io
import json

import sentencepiece

from .tiny import CORPUS

NUM_PIECES = 320
IMAGE_TOKENS = ["<img>", "</img>", "<IMG_CONTEXT>"]
UNUSED = ["[UNUSED_TOKEN_145]", "[UNUSED_TOKEN_146]"]
PHI3_ROLES = ["<|assistant|>", "<|system|>", "<|end|>", "<|user|>"]


@functools.cache
def _train(user_defined, dummy_prefix):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([CORPUS.strip(), "system user assistant"]),
        model_writer=model,
        model_type="bpe",
        vocab_size=NUM_PIECES,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        add_dummy_prefix=dummy_prefix,
        user_defined_symbols=list(user_defined),
        num_threads=1,
        minloglevel=2,
    )
    return model.getvalue()


def _write(folder, model, added, **config):
    tokens = {0: "<unk>", 1: "<s>", 2: "</s>"} | added
    listed = {i: {"content": t, "special": True, "rstrip": t in PHI3_ROLES} for i, t in tokens.items()}
    names = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer.model").write_bytes(model)
    (folder / "tokenizer_config.json").write_text(json.dumps(names | {"added_tokens_decoder": listed} | config))
    return folder


def internlm2(folder):
    """The chat tokens rename pieces, and added_tokens.json has only those beyond the pieces."""
    beyond = dict(enumerate(IMAGE_TOKENS, NUM_PIECES))
    (folder / "added_tokens.json").write_text(json.dumps({token: i for i, token in beyond.items()}))
    return _write(folder, _train(tuple(UNUSED), False), {3: "<|im_end|>", 4: "<|im_start|>"} | beyond)


def yi(folder):
    """No BOS. The chat tokens, <img> and </img> are pieces that sentencepiece finds in any text."""
    own = ("<|im_start|>", "<|im_end|>", "<|endoftext|>", "<img>", "</img>")
    added = {3: own[0], 4: own[1], NUM_PIECES: "<IMG_CONTEXT>"}
    return _write(folder, _train(own, False), added, add_bos_token=False, legacy=True, eos_token="<|im_end|>")


def phi3(folder):
    """A dummy prefix at the start of a text, and role tokens that swallow the white space after them."""
    added = dict(enumerate(["<|endoftext|>", *PHI3_ROLES, *IMAGE_TOKENS], NUM_PIECES))
    return _write(folder, _train((), True), added, add_bos_token=True, legacy=False, eos_token="<|endoftext|>")

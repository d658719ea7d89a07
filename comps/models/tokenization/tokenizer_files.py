"""Finds a checkpoint's tokenizer files, and checks them without building a tokenizer."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from pydantic import BaseModel, NonNegativeInt, RootModel

from ...common.errors import VlmeshError
from ..checkpoint import Checkpoint
from ..config import Json, parse, read_json
from ..family import Model

TOKENIZER_JSON = "tokenizer.json"
SENTENCEPIECE = "tokenizer.model"
VOCAB, MERGES = "vocab.json", "merges.txt"
CONFIG, ADDED = "tokenizer_config.json", "added_tokens.json"
SPECIAL = "special_tokens_map.json"

_LFS_POINTER = b"version https://git-lfs"
_USUAL_NAMES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")


class ListedToken(BaseModel):
    """A token that is cut out of a text before the rest is encoded."""

    content: str
    special: bool = False
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False
    normalized: bool | None = None


class TokenizerConfig(BaseModel):
    added_tokens_decoder: dict[NonNegativeInt, ListedToken] = {}
    add_bos_token: bool | None = None
    add_eos_token: bool | None = None
    add_prefix_space: bool | None = None
    legacy: bool | None = None
    tokenizer_class: str | None = None
    additional_special_tokens: list[str | ListedToken] | None = None


class _Named(BaseModel):
    names: dict[str, str | ListedToken]
    others: list[str | ListedToken]


class _Vocabulary(BaseModel):
    vocab: dict[str, int] | list[tuple[str, float]]


class _TokenizerJson(BaseModel):
    added_tokens: list[ListedToken] = []
    model: _Vocabulary


@dataclass(frozen=True)
class TokenizerFiles:
    path: Path
    """tokenizer.json, tokenizer.model, or the vocab.json that has merges.txt beside it."""

    config: TokenizerConfig
    added: dict[int, ListedToken]
    """By id. A tokenizer.json lists its own besides."""

    special: tuple[ListedToken, ...]
    """Named as special, with no id. Those that the vocabulary lacks get the next free ids, in this order."""

    names: dict[str, str]
    """bos_token, eos_token and their like, which templates use as variables."""

    joins_marks: bool
    """Whether accents and vowel signs belong to their word, which is where Qwen3.5's rule differs from Qwen2's."""


def _find(checkpoint: Checkpoint, model: Model) -> TokenizerFiles:
    order = [SENTENCEPIECE, TOKENIZER_JSON] if model.prefers_sentencepiece else [TOKENIZER_JSON, SENTENCEPIECE]
    folder = checkpoint.path(TOKENIZER_JSON).parent
    path = next((folder / name for name in (*order, VOCAB) if (folder / name).exists()), None)
    if path is None:
        wanted = VOCAB if (folder / MERGES).exists() else f"{order[0]}, {order[1]}, or {VOCAB} with {MERGES}"
        raise VlmeshError(f"the checkpoint has no {wanted} (looked in {folder})")
    _check_present(path)
    if path.name == VOCAB:
        _check_present(folder / MERGES)
    values = checkpoint.optional_json(CONFIG) if path.name == TOKENIZER_JSON else checkpoint.json(CONFIG)
    config = parse(TokenizerConfig, values, CONFIG)
    # In transformers, `added_tokens_decoder` supersedes the two older files.
    superseded, older = "added_tokens_decoder" in values, checkpoint.optional_json(SPECIAL)
    names, others = _named(values if superseded else values | older)
    # One character, such as a pad token "!", is text as well, and must not vanish from answers.
    special = {token.content: token for token in (*names.values(), *others) if len(token.content) > 1}
    ids = {} if superseded and path.name == TOKENIZER_JSON else checkpoint.optional_json(ADDED)
    listed = {token.content for token in config.added_tokens_decoder.values()}
    added = {
        token_id: special.get(content) or ListedToken(content=content)
        for content, token_id in parse(RootModel[dict[str, NonNegativeInt]], ids, ADDED).root.items()
        if content not in listed
    }
    variables = {key: token.content for key, token in (_named(older | values)[0] | names).items()}
    kinds = (checkpoint.optional_json("config.json").get("model_type"), config.tokenizer_class)
    joins_marks = any(str(kind).lower().startswith("qwen3_5") for kind in kinds)
    added |= config.added_tokens_decoder
    return TokenizerFiles(path, config, added, tuple(special.values()), variables, joins_marks)


def _named(values: Json) -> tuple[dict[str, ListedToken], list[ListedToken]]:
    """The special tokens that have a name, and the others."""
    extra = values.get("extra_special_tokens")
    names = dict.fromkeys(_USUAL_NAMES) | {key: value for key, value in values.items() if key.endswith("_token")}
    names |= extra if isinstance(extra, dict) else {}
    others = (isinstance(extra, list) and extra) or values.get("additional_special_tokens") or []
    names = {key: value for key, value in names.items() if isinstance(value, str | dict)}
    named = parse(_Named, {"names": names, "others": others}, f"{CONFIG} or {SPECIAL}")

    def special(token: str | ListedToken) -> ListedToken:
        return (ListedToken(content=token) if isinstance(token, str) else token).model_copy(update={"special": True})

    return {key: special(token) for key, token in named.names.items()}, list(map(special, named.others))


def check_tokenizer_files(checkpoint: Checkpoint, model: Model) -> TokenizerFiles:
    """Raises an error that names the file if one is missing or incomplete. It needs no weights."""
    files = _find(checkpoint, model)
    required, listing = list(model.required_tokens), TOKENIZER_JSON
    if files.path.name == TOKENIZER_JSON:
        content = parse(_TokenizerJson, read_json(files.path), TOKENIZER_JSON)
        known = dict(content.model.vocab).keys() | {token.content for token in content.added_tokens}
        known |= {token.content for token in (*files.added.values(), *files.special)}
    else:
        is_bpe = files.path.name == VOCAB
        known = _merged_tokens(files) if is_bpe else {entry.piece for entry in read_sentencepiece(files.path).pieces}
        known |= {token.content for token in files.added.values()}
        required += [t if isinstance(t, str) else t.content for t in files.config.additional_special_tokens or ()]
        listing = CONFIG
    if missing := [token for token in dict.fromkeys(required) if token not in known]:
        raise VlmeshError(f"{checkpoint.path(listing)} is incomplete: it gives no id to {', '.join(missing)}")
    return files


def read_sentencepiece(path: Path) -> Any:
    """The library is imported only for a checkpoint that needs it."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    with contextlib.suppress(DecodeError):
        proto = ModelProto.FromString(path.read_bytes())
        # The normalizer follows the pieces. A piece that is no UTF-8 comes as bytes.
        if proto.HasField("normalizer_spec") and all(isinstance(entry.piece, str) for entry in proto.pieces):
            return proto
    raise VlmeshError(f"cannot read {path}: it is cut short, or no sentencepiece model")


def read_merges(path: Path) -> list[tuple[str, str]]:
    """The tokenizers library's own reader fails on a byte-order mark."""
    lines = path.read_text("utf-8-sig", errors="replace").split("\n")
    return [line.strip().partition(" ")[::2] for line in lines if line.strip() and not line.startswith("#version")]


def _merged_tokens(files: TokenizerFiles) -> set[str]:
    """The tokens of vocab.json, after checking that merges.txt makes just those."""
    if not (kind := files.config.tokenizer_class or "Qwen2").startswith(("Qwen2", "Qwen3_5")):
        raise VlmeshError(
            f"the checkpoint has no {TOKENIZER_JSON}, which a {kind} needs (looked in {files.path.parent})"
        )
    tokens, path = set(read_json(files.path)), files.path.with_name(MERGES)
    made = {left + right for left, right in read_merges(path)}
    listed = {token.content for token in files.added.values()} | set(files.names.values())
    if num_unmade := sum(len(token) > 1 for token in tokens - made - listed):
        raise VlmeshError(f"{path} is incomplete: no merge makes {num_unmade} of the tokens in {VOCAB}")
    if unknown := made - tokens:
        raise VlmeshError(f"{files.path} is incomplete: it lacks {len(unknown)} of the tokens that {MERGES} makes")
    return tokens


def _check_present(path: Path) -> None:
    try:
        with path.open("rb") as file:
            start = file.read(len(_LFS_POINTER))
    except FileNotFoundError:
        raise VlmeshError(f"the checkpoint has no {path.name} (looked in {path.parent})") from None
    except OSError as error:
        raise VlmeshError(f"cannot read {path}: {error.strerror}") from None
    if not start or start == _LFS_POINTER:
        raise VlmeshError(f"{path} is {'a Git LFS pointer' if start else 'empty'}; download the file itself")

"""Text to token ids and back, from a checkpoint's tokenizer.json."""

import json
import re
import secrets
from typing import Any

from tokenizers import AddedToken, Tokenizer

from ..common.errors import BadInputError, VlmeshError
from ..models.checkpoint import Checkpoint
from .control import ControlTokens


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE writes a printable byte as itself, and the others as the characters from U+0100 on."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != 0x20]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + index): byte for index, byte in enumerate(others)}


class Codec:
    """The library's tokenizer is told to read control tokens as plain text, and each gets a secret alias that it
    does recognise. A prompt is thus encoded in one piece, as the model saw it in training, with control tokens
    only where we let them be.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        path = checkpoint.folder / "tokenizer.json"
        if not path.exists():
            raise VlmeshError(f"the checkpoint has no tokenizer.json (looked in {checkpoint.folder})")
        try:
            self._tokenizer = tokenizer = Tokenizer.from_str(path.read_text("utf-8-sig"))
        except Exception as error:  # the library raises nothing more specific
            raise VlmeshError(f"cannot read {path}: {error}") from None
        tokenizer.no_padding()
        tokenizer.no_truncation()
        tokenizer.encode_special_tokens = True
        self.size: int = max(tokenizer.get_vocab().values()) + 1
        self._added: dict[int, AddedToken] = tokenizer.get_added_tokens_decoder()
        special = {token_id: token for token_id, token in self._added.items() if token.special}
        self.control = ControlTokens(token.content for token in special.values())
        secret = secrets.token_hex(16)
        self._aliases = {token.content: f"<{secret}:{token_id}>" for token_id, token in special.items()}
        tokenizer.add_tokens(
            [
                AddedToken(self._aliases[token.content], lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
                for token in special.values()
            ]
        )
        self._real_ids = {self.token_id(self._aliases[token.content]): token_id for token_id, token in special.items()}

    def token_id(self, token: str) -> int | None:
        token_id: int | None = self._tokenizer.token_to_id(token)
        return token_id

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        """Control tokens in the text are read as such, unless they were shielded."""
        text = self.control.unshield(self.control.pattern.sub(lambda match: self._aliases[match[0]], text))
        # Unlike `encode`, this skips the offsets and lets other threads run.
        (encoding,) = self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return [self._real_ids.get(token_id, token_id) for token_id in encoding.ids]

    def decode(self, token_ids: list[int]) -> str:
        if token_ids and max(token_ids) >= self.size:
            raise BadInputError(f"token id {max(token_ids)} is outside the vocabulary of {self.size}")
        return str(self._tokenizer.decode(token_ids, skip_special_tokens=False))

    def pieces(self) -> tuple[list[bytes], bool]:
        """The bytes of each id in an answer, and whether a text's first space is the tokenizer's own."""
        decoder = self._tokenizer.decoder
        root: dict[str, Any] = json.loads(decoder.__getstate__()) if decoder else {"type": "missing"}
        steps = {step["type"]: step for step in root.get("decoders", [root])}
        if steps.keys().isdisjoint({"ByteLevel", "Metaspace", "Replace"}):
            raise VlmeshError(f"tokenizer.json: a decoder of type {root['type']} is not supported")
        alphabet = _byte_level_alphabet()

        def piece(token_id: int) -> bytes:
            if token_id in self._added:
                return b"" if self._added[token_id].special else self._added[token_id].content.encode()
            token: str = self._tokenizer.id_to_token(token_id) or ""
            if "ByteLevel" in steps:
                return bytes(alphabet[c] for c in token) if alphabet.keys() >= set(token) else token.encode()
            if "ByteFallback" in steps and re.fullmatch("<0x[0-9A-F]{2}>", token):
                return bytes.fromhex(token[3:5])
            return token.replace("\u2581", " ").encode()

        strips = steps.get("Strip", {}).get("start", 0) > 0 or (
            "Metaspace" in steps and steps["Metaspace"].get("prepend_scheme") != "never"
        )
        return [piece(token_id) for token_id in range(self.size)], strips

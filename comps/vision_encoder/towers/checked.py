"""The weights whose tower may be rounded to int8 unasked."""

import hashlib

from ...models.checkpoint import SINGLE_FILE, Checkpoint

# The weight files that read small print at int8 as they do in transformers (`make bench ARGS=small-print`): each one's
# SHA-256, by its size. What rounding costs depends on the weights, so a fine-tuned copy is not among them.
CHECKED = {
    513_028_808: "74dea5904032e5ae99a2e0eef5179e6ac0f1dedc3ab0c7c2a5d4d387c843203e",  # SmolVLM-256M-Instruct
}


def was_checked(checkpoint: Checkpoint) -> bool:
    if checkpoint.shards() != [SINGLE_FILE]:
        return False
    path = checkpoint.fetch(SINGLE_FILE)
    digest = CHECKED.get(path.stat().st_size)
    with path.open("rb") as file:
        return digest is not None and hashlib.file_digest(file, "sha256").hexdigest() == digest

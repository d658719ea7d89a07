"""The floating-point type that a vision tower computes in. The encoder and the planning of its memory both ask here."""

from typing import Literal

from ..common import host
from ..common.settings import DTypeName
from ..models.family import Vision

_GPU_BATCH = 8  # some 8,000 rows fill a card, and a tile that arrives waits behind no more


def tower_dtype(
    vision: Vision, asked: DTypeName, on_gpu: bool, gpu_has_bfloat16: bool
) -> Literal["float32", "bfloat16", "float16"]:
    """Unasked, 16 bits are used only where they are the publisher's own arithmetic and the device computes in them."""
    wanted = vision.published_dtype if asked == "auto" else asked
    if wanted == "float16" and on_gpu:
        return "float16"
    if wanted == "bfloat16" or asked == "float16":
        if gpu_has_bfloat16 if on_gpu else host.has_fast_bfloat16():
            return "bfloat16"
        if on_gpu and asked != "auto":
            return "float16"
    return "float32"


def batch_size(vision: Vision, on_gpu: bool) -> int:
    """The most tiles that go through the tower at once."""
    return _GPU_BATCH if on_gpu and vision.spec else 1

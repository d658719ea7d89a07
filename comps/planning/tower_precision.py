"""How a vision tower is computed and what memory that takes. Encoder and planning both ask here, with no runtime."""

from typing import Literal, NamedTuple

from .. import kernels
from ..common import host
from ..common.devices import GPU_RUNTIME_BYTES, Gpu
from ..common.settings import DTypeName
from ..layers import native
from ..layers.vit import tower_features
from ..models.family import Vision

_GPU_BATCH = 8  # some 8,000 rows fill a card, and a tile that arrives waits behind no more
# The process on a CPU, with decoded pictures and its cache of embeddings.
_NATIVE_RUNTIME_BYTES = 400_000_000
_TORCH_RUNTIME_BYTES = 1_000_000_000
_USUAL_CACHE_BYTES = 256 << 20


class TowerFootprint(NamedTuple):
    backend: Literal["native", "torch"]
    weight_bytes: int
    """A tower that turns out to run at int8 takes less: only its weights tell."""

    needed_bytes: int
    runtimes: tuple[str, ...]
    """The packages that it imports."""

    @classmethod
    def of(cls, vision: Vision, asked: DTypeName, gpu: Gpu | None) -> "TowerFootprint":
        more_cache = default_cache_bytes(vision) - _USUAL_CACHE_BYTES
        if not needs_torch(vision, asked, bool(gpu)):
            # Weights that are merged or dequantised are not rounded.
            stored = "float32" if vision.is_adapted or vision.is_quantised else vision.published_dtype
            is_narrow = (stored if asked == "auto" else asked) in ("bfloat16", "float16")
            weights = vision.num_parameters * (2 if is_narrow else 4)
            needed = weights + 4 * vision.activation_values + _NATIVE_RUNTIME_BYTES + more_cache
            return cls("native", weights, needed, ())
        width = 4 if torch_dtype(vision, asked, bool(gpu), bool(gpu and gpu.has_bfloat16)) == "float32" else 2
        weights, values = (
            vision.num_parameters * width,
            vision.activation_values * batch_size(vision, bool(gpu)) * width,
        )
        needed = weights + values + (GPU_RUNTIME_BYTES if gpu else _TORCH_RUNTIME_BYTES + more_cache)
        borrows = not vision.spec or "transformers' other activations" in tower_features(vision.spec)
        return cls("torch", weights, needed, ("torch", "transformers") if borrows else ("torch",))


def default_cache_bytes(vision: Vision) -> int:
    """Of embeddings. It holds the largest tile, or each new question about a photo would have all of it encoded."""
    return max(_USUAL_CACHE_BYTES, 4 * vision.spec.tokens_per_tile * vision.spec.row_size if vision.spec else 0)


def needs_torch(vision: Vision, asked: DTypeName, on_gpu: bool) -> bool:
    """If not, the native kernels run it."""
    if on_gpu or asked == "float32" or vision.spec is None or kernels.unavailable():
        return True
    return not tower_features(vision.spec) <= native.FEATURES


def batch_size(vision: Vision, on_gpu: bool) -> int:
    """The most tiles that go through the tower at once. Those that differ in size go one by one."""
    return _GPU_BATCH if on_gpu and vision.spec and not vision.spec.max_tokens else 1


def torch_dtype(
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

"""A page's tiles through a tower of InternViT-300M's shape and its projector, ours and transformers'."""

import tempfile

import numpy as np
import torch
import transformers

from support.pictures import noise
from vlmesh.common import host
from vlmesh.models import open_model
from vlmesh.vision_encoder.towers import load_tower

from .job import Job, Sizes
from .timing import seconds_of

_PAGE = (1700, 2200)  # US Letter at 200 dpi
_PATCH = 14


def _config(sizes: Sizes) -> transformers.InternVLConfig:
    """The decoder never runs, so only its width is real."""
    decoder = {"model_type": "qwen2", "hidden_size": sizes.hidden, "num_hidden_layers": 1, "intermediate_size": 64}
    decoder |= {"num_attention_heads": sizes.heads, "num_key_value_heads": sizes.kv_heads, "vocab_size": 64}
    tower = {"num_hidden_layers": sizes.tower_layers, "hidden_size": sizes.tower_hidden, "attention_bias": True}
    tower |= {"intermediate_size": 4 * sizes.tower_hidden, "num_attention_heads": sizes.tower_hidden // 64}
    tower |= {"image_size": sizes.tile, "patch_size": _PATCH}
    return transformers.InternVLConfig(text_config=decoder, vision_config=tower, image_token_id=0)


def run(job: Job) -> None:
    sizes, page = job.sizes, noise(*_PAGE)
    transformers.logging.disable_progress_bar()
    with torch.device(job.device):
        theirs = transformers.InternVLForConditionalGeneration(_config(sizes)).to(torch.bfloat16).eval()
    with tempfile.TemporaryDirectory(prefix="vlmesh-") as folder:
        theirs.save_pretrained(folder)
        checkpoint, model = open_model(folder)
        dtype = "auto" if job.on_gpu else "float32"
        tower = load_tower(checkpoint, model.vision, dtype, host.default_threads(), job.device)
    layout = model.vision.layout(*_PAGE, None)
    tiles = tower.cut(page, layout)
    rows, width = (sizes.tile // _PATCH) ** 2 + 1, sizes.tower_hidden
    flop = len(tiles) * sizes.tower_layers * rows * (24 * width**2 + 4 * rows * width)

    def ours() -> None:
        for first in range(0, len(tiles), tower.batch_size):
            tower.encode(tiles[first : first + tower.batch_size])

    @torch.inference_mode()
    def with_transformers() -> None:
        """From the same bytes to the same float32 rows on the host."""
        pixels = torch.from_numpy(np.stack(tiles)).to(job.device).permute(0, 3, 1, 2).to(torch.bfloat16) / 255
        theirs.model.get_image_features(pixel_values=pixels).pooler_output.float().cpu()

    for name, work in {"tower": ours, "transformers tower": with_transformers}.items():
        job.measure(
            name, lambda work=work: {"seconds": (s := seconds_of(work)), "flop_s": flop / s, "tiles": len(tiles)}
        )
